"""SOAP: Adam in the eigenbasis of Shampoo's preconditioner (Vyas et al., arXiv 2409.11321)."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

MAX_SIDE = 512  # a longer axis is left unrotated, as its eigenvectors would cost too much

State = dict[str, Tensor]  # of a batch of matrices, which are on axis 0


class Soap(torch.optim.Optimizer):
    """Adam on Qₗᵀ G Qᵣ, where Qₗ and Qᵣ are eigenvectors of the running G Gᵀ and Gᵀ G.

    A weight is seen as a matrix (first axis, the rest); a vector gets plain Adam. The weights in
    `stacks` hold one matrix for each index of their first axis. The eigenvectors take one power
    iteration every `refresh` steps. Matrices of one shape are updated together, by a few batched
    products, and on small regression problems a step is worth several of Adam's.

    >>> weight = torch.nn.Parameter(torch.ones(2, 2))
    >>> optimizer = Soap([weight], lr=0.1)
    >>> weight.square().sum().backward()
    >>> optimizer.step()
    >>> bool(weight.sum() < 4)
    True
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.95, 0.99),
        weight_decay: float = 0.0,
        eps: float = 1e-12,
        refresh: int = 20,
        stacks: Iterable[Tensor] = (),
    ) -> None:
        settings = {"betas": betas, "weight_decay": weight_decay, "eps": eps, "refresh": refresh}
        super().__init__(params, {"lr": lr, **settings})
        self._stacks = set(stacks)
        self._joined: dict[tuple[int, ...], State] = {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._joined.clear()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        joined = {}
        for group in self.param_groups:
            for (shape, step, *_), weights in self._batches(group["params"]).items():
                key = tuple(map(id, weights))
                joined[key] = state = self._joined.get(key) or self._join(weights, shape)
                grads = [weight.grad.reshape(-1, *shape) for weight in weights]  # type: ignore[union-attr]
                state["step"].add_(1)
                updates = _direction(state, torch.cat(grads), step + 1, group)
                for weight, update in zip(weights, updates.split([*map(len, grads)]), strict=True):
                    if group["weight_decay"]:
                        weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(update.view(weight.shape), alpha=group["lr"])
        self._joined = joined
        return loss

    def _batches(self, weights: list[Tensor]) -> dict[tuple[Any, ...], list[Tensor]]:
        """The weights that have a gradient, by matrix shape, steps taken and kind."""
        batches = defaultdict(list)
        for weight in weights:
            if weight.grad is not None:
                matrix = weight.shape[1:] if weight in self._stacks else weight.shape or (1,)
                shape = matrix[0], torch.Size(matrix[1:]).numel()
                step = int(self.state[weight].get("step", 0))
                batches[shape, step, weight.ndim > 1, weight.dtype, weight.device].append(weight)
        return batches

    def _join(self, weights: list[Tensor], shape: tuple[int, int]) -> State:
        """Put the weights' states in one batch. Each keeps views of it, which are what is saved."""
        states = [self.state[weight] for weight in weights]
        leading = [weight.shape[:1] if weight in self._stacks else () for weight in weights]
        for weight, state, lead in zip(weights, states, leading, strict=True):
            if not state:
                state.update(_fresh_state(weight, lead, shape))
        joined = {"step": torch.stack([state["step"] for state in states]).cpu()}
        for state, step in zip(states, joined["step"], strict=True):
            state["step"] = step
        for name in states[0].keys() - {"step"}:
            parts = [state[name].reshape(-1, *state[name].shape[-2:]) for state in states]
            joined[name] = torch.cat(parts)
            for state, view in zip(states, joined[name].split([*map(len, parts)]), strict=True):
                state[name] = view.view(state[name].shape)
        return joined


def _fresh_state(weight: Tensor, leading: tuple[int, ...], shape: tuple[int, int]) -> State:
    state = {"step": torch.zeros((), dtype=torch.float32)}
    state |= {name: weight.new_zeros(*leading, *shape) for name in ("mean", "square")}
    for side, size in enumerate(shape):
        if 1 < size <= MAX_SIDE and weight.ndim > 1:
            state[f"covariance{side}"] = zeros = weight.new_zeros(*leading, size, size)
            state[f"basis{side}"] = zeros + torch.eye(size).to(weight)
    return state


def _direction(state: State, grad: Tensor, step: int, group: dict[str, Any]) -> Tensor:
    beta1, beta2 = group["betas"]
    sides = [side for side in (0, 1) if f"basis{side}" in state]
    rotated, mean = grad, state["mean"].lerp_(grad, 1 - beta1)
    if 0 in sides:
        rotated, mean = (state["basis0"].mT @ matrix for matrix in (rotated, mean))
    if 1 in sides:
        rotated, mean = (matrix @ state["basis1"] for matrix in (rotated, mean))
    state["square"].lerp_(rotated.square(), 1 - beta2)
    correction = (1 - beta2**step) ** 0.5 / (1 - beta1**step)
    update: Tensor = (mean / state["square"].sqrt().add_(group["eps"])).mul_(correction)
    if 0 in sides:
        update = state["basis0"] @ update
    if 1 in sides:
        update = update @ state["basis1"].mT
    for side in sides:
        rows, covariance = grad.mT if side else grad, state[f"covariance{side}"]
        covariance.baddbmm_(rows, rows.mT, beta=beta2, alpha=1 - beta2)
        if step % group["refresh"] == 0:
            _refresh(state, side, first=step == group["refresh"])
    return update


def _refresh(state: State, side: int, *, first: bool) -> None:
    """Turn the bases of the matrices that have had a gradient."""
    covariance, basis, square = state[f"covariance{side}"], state[f"basis{side}"], state["square"]
    trace = covariance.diagonal(dim1=1, dim2=2).sum(1)
    if (active := trace > 0).any():
        unit = covariance[active] / trace[active, None, None]
        basis[active], square[active] = (
            _first_basis(unit, square[active], side)
            if first
            else _next_basis(unit, square[active], side, basis[active])
        )


def _first_basis(covariance: Tensor, square: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Split Adam's second moments by eigenvalue. Rotating them would swamp the small ones."""
    values, vectors = (
        part.flip(-1).to(covariance) for part in torch.linalg.eigh(covariance.double())
    )
    return vectors, square.sum(1 + side, keepdim=True) * values.clamp(min=1e-6).unsqueeze(2 - side)


def _next_basis(
    covariance: Tensor, square: Tensor, side: int, basis: Tensor
) -> tuple[Tensor, Tensor]:
    # The shift keeps directions that no gradient has touched, where QR would pick any.
    iterate = torch.baddbmm(basis, covariance, basis, beta=1e-7)
    order = (basis * iterate).sum(1, keepdim=True).argsort(dim=2, descending=True, stable=True)
    rotated = torch.linalg.qr(iterate.take_along_dim(order, dim=2)).Q
    # Carry Adam's variances over to the new axes, so that none starts with too small a one.
    overlap = (rotated.mT @ basis).square()
    return rotated, square @ overlap.mT if side else overlap @ square
