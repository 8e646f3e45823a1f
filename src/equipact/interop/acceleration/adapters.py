"""What `accelerate` knows of each library. Modules are recognized without importing any."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from equipact.errors import InputError
from equipact.interop.acceleration.contraction import SymmetricContraction
from equipact.nn import TensorProductConv
from equipact.nn.graph.pairs import opposite_pairs

Random = Callable[..., Tensor]  # normal numbers of a given shape, in the module's dtype

# The graph on which a swap is checked: three edges, then their reverses. Atom 3 has none.
_ATOMS, _EDGES = 4, [[0, 1, 0, 1, 2, 2], [1, 2, 2, 0, 1, 0]]
_COUNT = len(_EDGES[0])
_ROUNDING = 1e-6  # by which the radial basis of opposite edges may differ


class Adapter(ABC):
    """Stands in for a module's `forward`. It is no submodule, so the state dict is unchanged."""

    def __init__(self, module: Any, parent: Any) -> None:
        self.module, self.parent = module, parent
        self.read_coefficients()

    @staticmethod
    @abstractmethod
    def recognizes(module: Any) -> bool: ...

    @abstractmethod
    def read_coefficients(self) -> None: ...

    @staticmethod
    @abstractmethod
    def example(module: Any, random: Random) -> tuple[Any, ...]:
        """Arguments for the module."""

    def install(self) -> None:
        """Only add attributes: a swap is undone by deleting them."""
        self.module.forward = self

    def refuse_torchscript(self) -> None:
        raise InputError(
            "TorchScript cannot compile an accelerated model. Load its state dict into a model "
            "that was not accelerated, and deploy that."
        )

    def after_loading(self, *_: Any) -> None:
        """A state dict holds e3nn's tables too, and another checkpoint's may have other signs."""
        self.read_coefficients()


def _has(module: Any, *names: str) -> bool:
    scripted = isinstance(module, torch.jit.ScriptModule)
    return not scripted and all(hasattr(module, name) for name in names)


class SevenNetConvolution(Adapter):
    """sevenn's `IrrepsConvolution`, which has senders in row 1."""

    @staticmethod
    def recognizes(module: Any) -> bool:
        return _has(module, "convolution", "weight_nn", "denominator", "key_edge_idx")

    def read_coefficients(self) -> None:
        self.conv = TensorProductConv.from_e3nn(self.module.convolution)

    @staticmethod
    def example(module: Any, random: Random) -> tuple[Any, ...]:
        vectors = random(_COUNT // 2, 3)
        data = {
            module.key_x: random(_ATOMS, module.convolution.irreps_in1.dim),
            module.key_filter: random(_COUNT, module.convolution.irreps_in2.dim),
            module.key_weight_input: random(_COUNT // 2, module.weight_nn.hs[0]).repeat(2, 1),
            module.key_edge_idx: torch.tensor(_EDGES),
            "edge_vec": torch.cat([vectors, -vectors]),
        }
        return (data,)

    def __call__(self, data: Any) -> Any:
        m = self.module
        basis, pair = self._shared_basis(data)
        operands = data[m.key_x], data[m.key_filter], m.weight_nn(basis)
        total = self.conv(*operands, data[m.key_edge_idx].flip(0), weight_index=pair)
        data[m.key_x] = total / m.denominator
        return data

    def _shared_basis(self, data: Any) -> tuple[Tensor, Tensor | None]:
        """One row for two opposite edges, which halves the radial network's work.

        That moves gradient between the two, which forces and stress do not see, and virials of
        single atoms do. So it is done only for a model that is known to give none.
        """
        basis = data[self.module.key_weight_input]
        if not getattr(getattr(self.parent, "force_output", None), "use_atomic_virial", True):
            sender, receiver = data[self.module.key_edge_idx]
            if pairs := opposite_pairs(sender, receiver, data["edge_vec"].detach()):
                shared = basis.index_select(0, pairs[0])
                if torch.allclose(shared[pairs[1]], basis, atol=_ROUNDING):
                    return shared, pairs[1]
        return basis, None


class MaceInteraction(Adapter):
    """mace's interaction blocks, which pass `conv_tp` the edges if they have `conv_fusion`."""

    @staticmethod
    def recognizes(module: Any) -> bool:
        return _has(module, "conv_tp", "conv_tp_weights", "edge_feats_irreps")

    def read_coefficients(self) -> None:
        self.conv = TensorProductConv.from_e3nn(self.module.conv_tp)

    @staticmethod
    def example(module: Any, random: Random) -> tuple[Any, ...]:
        nodes = [
            random(_ATOMS, x.dim) for x in (module.node_attrs_irreps, module.node_feats_irreps)
        ]
        edges = [
            random(_COUNT, x.dim) for x in (module.edge_attrs_irreps, module.edge_feats_irreps)
        ]
        return *nodes, *edges, torch.tensor(_EDGES)

    def install(self) -> None:
        self.module.conv_tp.forward, self.module.conv_fusion = self, True

    def __call__(self, *operands: Tensor) -> Any:
        product = self.module.conv_tp
        has_edges = len(operands) == 4
        return self.conv(*operands) if has_edges else type(product).forward(product, *operands)


class MaceContraction(Adapter):
    """mace's `SymmetricContraction`, which takes most of the time once convolutions are fast."""

    @staticmethod
    def recognizes(module: Any) -> bool:
        return _has(module, "contractions", "irreps_in", "irreps_out")

    def read_coefficients(self) -> None:
        m = self.module
        bases = [[c.U_tensors(n) for n in range(c.correlation, 0, -1)] for c in m.contractions]
        in_orders, out_orders = ([ir.l for _, ir in side] for side in (m.irreps_in, m.irreps_out))
        self.product = SymmetricContraction(in_orders, out_orders, bases, m.irreps_in[0].mul)

    @staticmethod
    def example(module: Any, random: Random) -> tuple[Any, ...]:
        elements, _, channels = module.contractions[0].weights_max.shape
        return random(_ATOMS, channels, module.irreps_in.dim // channels), random(_ATOMS, elements)

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        weights = [w for c in self.module.contractions for w in (c.weights_max, *c.weights)]
        return self.product(x, torch.tensordot(y, torch.cat(weights, dim=1), dims=1))


ADAPTERS: tuple[type[Adapter], ...] = (SevenNetConvolution, MaceInteraction, MaceContraction)
