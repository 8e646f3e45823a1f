"""Projection heads: experts, routers and the equivariance predictor."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from equipact.errors import InputError, suggest
from equipact.ssl.augment.views import PARAMETERS

METHODS = ("simclr", "equimod", "equimod-published", "star-ss", "star-mmoe")
EMBEDDING = 128
PREDICTOR_WIDTH = 512
# The weight of each expert in the invariant embedding, then in the equivariant one.
FIXED_ROUTES = {
    "simclr": [[1.0]],
    "equimod": [[1.0, 0.0], [0.0, 1.0]],
    "equimod-published": [[1.0, 0.0], [0.0, 1.0]],
    "star-ss": [[1.0, 1.0, 0.0], [0.0, 1.0, 1.0]],
}


class Experts(nn.Module):
    """`count` MLPs in parallel: (B, features) to (B, count, size).

    Each is Linear, batch norm and ReLU twice at the input's width, then Linear(features, size),
    and with `normalise` a last batch norm. They run as three batched products.

    >>> Experts(32, count=4)(torch.randn(5, 32)).shape
    torch.Size([5, 4, 128])
    """

    def __init__(
        self, features: int, count: int, size: int = EMBEDDING, *, normalise: bool = False
    ) -> None:
        super().__init__()
        if min(features, count, size) < 1:
            raise InputError(
                f"features, count and size must be at least 1; got {features}, {count} and {size}."
            )

        def as_in_linear(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(count, *shape).uniform_(-1, 1) / features**0.5)

        self.count = count
        self.weights = nn.ParameterList(
            as_in_linear(n, features) for n in (features, features, size)
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(count * features) for _ in range(2))
        self.bias = as_in_linear(size, 1)
        self.last_norm = nn.BatchNorm1d(count * size) if normalise else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        # With samples on the last axis, products and norms share one layout and nothing is copied.
        first, second, third = self.weights
        hidden = first.flatten(0, 1) @ features.T
        hidden = second @ self._normalised(self.norms[0], hidden).relu_()
        output = torch.baddbmm(self.bias, third, self._normalised(self.norms[1], hidden).relu_())
        return self._normalised(self.last_norm, output).permute(2, 0, 1)

    def _normalised(self, norm: nn.Module, values: Tensor) -> Tensor:
        samples = values.shape[-1]
        normalised: Tensor = norm(values.view(1, -1, samples))
        return normalised.view(self.count, -1, samples)


class Router(nn.Linear):
    """`softmax(Linear(y))`: (B, features) to (B, experts) weights that add up to 1.

    >>> Router(32, 4)(torch.randn(5, 32)).sum().round().item()
    5.0
    """

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).softmax(-1)


class Embeddings(NamedTuple):
    """(B, size) embeddings, the (B, experts, size) outputs and the (B, tasks, experts) routes."""

    invariant: Tensor
    equivariant: Tensor | None
    experts: Tensor
    routes: Tensor


class Head(nn.Module):
    """(B, features) to `Embeddings`: each a weighted sum of experts, `z = sum(w_k E_k(y))`.

    simclr has one expert and no equivariant embedding. equimod has an expert for each task.
    star-ss has (invariant, shared, equivariant), and each task adds the shared one to its own.
    star-mmoe has `experts` of them and a `Router` for each task. equimod-published ends each of its
    experts with a batch norm.

    >>> Head("star-mmoe", 32, experts=4)(torch.randn(5, 32)).routes.shape
    torch.Size([5, 2, 4])
    """

    fixed_routes: Tensor

    def __init__(
        self, method: str, features: int, *, experts: int = 8, size: int = EMBEDDING
    ) -> None:
        super().__init__()
        if method not in METHODS:
            raise InputError(f"There is no method {method!r}. {suggest(method, METHODS)}")
        routes = FIXED_ROUTES.get(method, [])
        count = len(routes[0]) if routes else experts
        self.experts = Experts(features, count, size, normalise=method == "equimod-published")
        self.routers = nn.ModuleList(Router(features, count) for _ in range(0 if routes else 2))
        self.register_buffer("fixed_routes", torch.tensor(routes), persistent=False)

    def forward(self, features: Tensor) -> Embeddings:
        outputs = self.experts(features)
        if self.routers:
            routes = torch.stack([router(features) for router in self.routers], dim=1)
        else:
            routes = self.fixed_routes.expand(len(features), -1, -1)
        # Multiplied in the experts' own layout: (tasks, experts, 1, B) by (experts, size, B).
        weights = routes.permute(1, 2, 0).contiguous()[:, :, None]
        invariant, *equivariant = (weights * outputs.permute(1, 2, 0)).sum(1).mT
        return Embeddings(invariant, equivariant[0] if equivariant else None, outputs, routes)


class Predictor(nn.Module):
    """A view's embedding from the original's and the view's z-scored parameters: (B, size).

    `z + phi([z, psi(a)])`, with psi linear and phi an MLP with two hidden layers of 512.
    With `residual=False` it is EquiMod's own: `BatchNorm(Linear([z, psi(a)]))`.

    >>> Predictor()(torch.randn(5, 128), torch.randn(5, 11)).shape
    torch.Size([5, 128])
    """

    def __init__(
        self, size: int = EMBEDDING, parameters: int = len(PARAMETERS), *, residual: bool = True
    ) -> None:
        super().__init__()
        self.residual = residual
        self.psi = nn.Linear(parameters, size)
        if residual:
            self.phi = nn.Sequential(
                *_normalised_linear(2 * size, PREDICTOR_WIDTH),
                nn.ReLU(inplace=True),
                *_normalised_linear(PREDICTOR_WIDTH, PREDICTOR_WIDTH),
                nn.ReLU(inplace=True),
                nn.Linear(PREDICTOR_WIDTH, size),
            )
        else:
            self.phi = nn.Sequential(*_normalised_linear(2 * size, size))

    def forward(self, embedding: Tensor, parameters: Tensor) -> Tensor:
        change: Tensor = self.phi(torch.cat([embedding, self.psi(parameters)], dim=1))
        return embedding + change if self.residual else change


def _normalised_linear(inputs: int, outputs: int) -> tuple[nn.Module, nn.Module]:
    return nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs)
