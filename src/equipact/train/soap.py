"""SOAP: Adam in the eigenbasis of Shampoo's preconditioner (Vyas et al., arXiv 2409.11321)."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

MAX_SIDE = 512  # a longer axis is left unrotated, as its eigenvectors would cost too much


class Soap(torch.optim.Optimizer):
    """Adam on Qₗᵀ G Qᵣ, where Qₗ and Qᵣ are eigenvectors of the running G Gᵀ and Gᵀ G.

    A weight is seen as a matrix (first axis, the rest); a vector gets plain Adam. The eigenvectors
    take one power iteration every `refresh` steps. A step costs a few products of a weight's size,
    and on small regression problems it is worth several of Adam's.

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
    ) -> None:
        settings = {"betas": betas, "weight_decay": weight_decay, "eps": eps, "refresh": refresh}
        super().__init__(params, {"lr": lr, **settings})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    update = _direction(self.state[weight], weight.grad, group)
                    if group["weight_decay"]:
                        weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(update.reshape(weight.shape), alpha=group["lr"])
        return loss


def _direction(state: dict[str, Tensor], grad: Tensor, group: dict[str, Any]) -> Tensor:
    beta1, beta2 = group["betas"]
    sides = [0, 1] if grad.ndim > 1 else []
    grad = grad.reshape(len(grad) if grad.ndim else 1, -1)
    sides = [side for side in sides if 1 < grad.shape[side] <= MAX_SIDE]
    if not state:
        state["step"] = torch.zeros((), dtype=torch.float32)
        state["mean"], state["square"] = torch.zeros_like(grad), torch.zeros_like(grad)
        for side in sides:
            size = grad.shape[side]
            state[f"covariance{side}"] = grad.new_zeros(size, size)
            state[f"basis{side}"] = torch.eye(size, dtype=grad.dtype, device=grad.device)
    step = int(state["step"].add_(1))
    state["mean"].lerp_(grad, 1 - beta1)
    both = torch.stack([grad, state["mean"]])
    if 0 in sides:
        both = state["basis0"].T @ both
    if 1 in sides:
        both = both @ state["basis1"]
    rotated, mean = both
    state["square"].lerp_(rotated.square_(), 1 - beta2)
    correction = (1 - beta2**step) ** 0.5 / (1 - beta1**step)
    update: Tensor = mean.div_(state["square"].sqrt().add_(group["eps"])).mul_(correction)
    if 0 in sides:
        update = state["basis0"] @ update
    if 1 in sides:
        update = update @ state["basis1"].T
    for side in sides:
        rows = grad.T if side else grad
        state[f"covariance{side}"].addmm_(rows, rows.T, beta=beta2, alpha=1 - beta2)
        if step % group["refresh"] == 0 and (trace := state[f"covariance{side}"].trace()) > 0:
            refresh = _first_basis if step == group["refresh"] else _next_basis
            refresh(state, side, state[f"covariance{side}"] / trace)
    return update


def _first_basis(state: dict[str, Tensor], side: int, covariance: Tensor) -> None:
    """Split Adam's second moments by eigenvalue. Rotating them would swamp the small ones."""
    values, vectors = (
        part.flip(-1).to(covariance) for part in torch.linalg.eigh(covariance.double())
    )
    shares = values.clamp(min=1e-6).unsqueeze(1 - side)
    state["square"] = state["square"].sum(side, keepdim=True) * shares
    state[f"basis{side}"] = vectors.contiguous()


def _next_basis(state: dict[str, Tensor], side: int, covariance: Tensor) -> None:
    basis = state[f"basis{side}"]
    # The shift keeps directions that no gradient has touched, where QR would pick any.
    iterate = torch.addmm(basis, covariance, basis, beta=1e-7)
    order = (basis * iterate).sum(0).argsort(descending=True, stable=True)
    rotated = torch.linalg.qr(iterate[:, order]).Q.contiguous()
    # Carry Adam's variances over to the new axes, so that none starts with too small a one.
    overlap = (rotated.T @ basis).square()
    state["square"] = state["square"] @ overlap.T if side else overlap @ state["square"]
    state[f"basis{side}"] = rotated
