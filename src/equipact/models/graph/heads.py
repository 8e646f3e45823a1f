"""Readout heads: typed outputs from the last layer's node features."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equipact.errors import ContractError
from equipact.nn.graph.edges import Edges
from equipact.nn.graph.passing import init_basis_weights, perceptron, propagate

_KINDS = ("scalar", "pseudoscalar", "vector", "pseudovector", "tensor(2)", "voigt")
_TERMS = 4  # products of vectors that are summed into one pseudoscalar, pseudovector or tensor
_RADIAL = 16
_VOIGT = ([0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1])


@dataclass(frozen=True)
class Nodes:
    scalars: Tensor  # (N, features)
    vectors: Tensor | None = None  # (N, channels, dim)
    pos: Tensor | None = None  # where the layers have moved the nodes, if they do


@dataclass(frozen=True)
class Output:
    """One declared output, such as `3*vector[atom]`."""

    kind: str
    copies: int
    per_node: bool
    packed: bool = False  # whether the law counts copies, as even `1*scalar` does

    @staticmethod
    def parse(name: str, text: str, dim: int) -> "Output":
        body = text.removesuffix("[atom]")
        if body.startswith("(") and body.endswith(")"):
            body = body[1:-1]
        copies, _, kind = body.rpartition("*")
        known = kind in _KINDS and (copies.isdigit() or not copies)
        if not known and text != "point[atom]":
            raise ContractError(
                f"outputs[{name!r}]: there is no head for {text}. Use point[atom], or one of "
                f"{', '.join(_KINDS)}; write 3*scalar for three copies and scalar[atom] for one "
                "on each node."
            )
        allowed = {"pseudoscalar": (2, 3), "pseudovector": (3,), "voigt": (3,)}.get(kind, (dim,))
        if dim not in allowed:
            raise ContractError(
                f"outputs[{name!r}]: {kind} needs dim={' or '.join(map(str, allowed))}, got {dim}."
            )
        return Output(kind, int(copies or 1), text.endswith("[atom]"), bool(copies))

    def shape(self, dim: int) -> tuple[int, ...]:
        """The shape on one node or graph. Copies are packed along one axis, as in the law."""
        shapes = {"scalar": (), "pseudoscalar": (), "tensor(2)": (dim, dim), "voigt": (6,)}
        one = shapes.get(self.kind, (dim,))
        return (self.copies * math.prod(one),) if self.packed else one


class PlainHead(nn.Module):
    """An MLP on the invariant features, for scalar outputs and for all of the plain GNN's."""

    def __init__(self, features: int, size: int) -> None:
        super().__init__()
        self.perceptron = perceptron(features, features, size)

    def forward(self, nodes: Nodes, edges: Edges) -> Tensor:
        values: Tensor = self.perceptron(nodes.scalars)
        return values


class DirectionalHead(nn.Module):
    """Outputs built from vectors u = Σ_j w(h_i, h_j, d) r/d + Σ_c g_c(h_i) v_c.

    The v_c are the network's own vectors. A pseudovector is a sum of u × u', a pseudoscalar a sum
    of determinants, and a tensor is s·I + Σ_j w r rᵀ/d² + Σ u u'ᵀ.
    """

    def __init__(
        self,
        output: Output,
        features: int,
        vectors: int,
        edge_features: int,
        sum_divisor: float,
        dim: int,
    ) -> None:
        super().__init__()
        self.output, self.sum_divisor, self.dim = output, sum_divisor, dim
        self.is_tensor = output.kind in ("tensor(2)", "voigt")
        factors = {"vector": 0, "point": 0, "pseudoscalar": dim}.get(output.kind, 2)
        self.count = output.copies * (_TERMS * factors or 1)
        self.tensors = output.copies if self.is_tensor else 0
        self.width = width = max(features, 16)
        self.ends = nn.Linear(features, 2 * width)
        self.along = nn.Linear(_RADIAL + edge_features, width, bias=False)
        init_basis_weights(self.along, 0, _RADIAL)
        self.weights = nn.Linear(width, self.count + self.tensors)
        self.mix = perceptron(features, width, self.count * vectors) if vectors else None
        self.trace = perceptron(features, width, self.tensors) if self.tensors else None

    def forward(self, nodes: Nodes, edges: Edges) -> Tensor:
        own, other = self.ends(nodes.scalars).chunk(2, dim=1)
        along = [edges.with_attr(edges.basis(_RADIAL)), edges.directions(), edges.envelope]
        sums = propagate(
            self._message, edges, receivers=[own], senders=[other], along=along, width=self.width
        )
        u = sums[0] / self.sum_divisor
        if self.mix is not None and nodes.vectors is not None:
            mix = self.mix(nodes.scalars).unflatten(1, (self.count, -1, 1))
            u = u + (mix * nodes.vectors[:, None]).sum(2)
        if self.output.kind in ("vector", "point"):
            return u.flatten(1)
        terms: Tensor = u.unflatten(1, (self.output.copies, _TERMS, -1))
        a, b, *c = terms.unbind(3)
        if self.trace is not None:
            identity = torch.eye(self.dim, dtype=u.dtype, device=u.device)
            tensor = sums[1] / self.sum_divisor + (a[..., None] * b[..., None, :]).mean(2)
            trace: Tensor = self.trace(nodes.scalars)
            tensor = tensor + trace[..., None, None] * identity
            if self.output.kind == "voigt":
                tensor = (tensor + tensor.mT)[..., _VOIGT[0], _VOIGT[1]] / 2
            return tensor.flatten(1)
        if self.dim == 2:
            return (a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]).mean(2)
        crossed: Tensor = torch.linalg.cross(a, b)
        return (crossed * c[0]).sum(3).mean(2) if c else crossed.mean(2).flatten(1)

    def _message(
        self, own: Tensor, other: Tensor, basis: Tensor, direction: Tensor, envelope: Tensor | None
    ) -> list[Tensor]:
        weights = self.weights(F.silu(own + other + self.along(basis)))
        if envelope is not None:
            weights = weights * envelope
        moments = weights[..., None] * direction[:, None]
        if not self.tensors:
            return [moments]
        return [
            moments[:, : self.count],
            moments[:, self.count :, :, None] * direction[:, None, None],
        ]
