"""The Clebsch-Gordan convolution of NequIP, MACE and SevenNet."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from equipact.contracts import Contract
from equipact.errors import ContractError, InputError
from equipact.laws import Law, Wigner, direct_sum
from equipact.laws.coupling import clebsch_gordan, couples
from equipact.nn.arguments import check_floats
from equipact.nn.graph.checks import check_range
from equipact.nn.graph.edges import check_edge_index
from equipact.nn.kernels.forms import Form, Layout, Path
from equipact.nn.kernels.multilinear import contract
from equipact.nn.typed.fields import packed, spherical_fields

Field = tuple[int, int, int]  # multiplicity, order and parity
Coupling = tuple[int, int, int, NDArray[np.float64]]  # an input, harmonic and output field; table

# e3nn keeps its tables in float32 unless it was told otherwise when it built them.
_FLOAT32_TOLERANCE = 1e-5


def convolution_form(
    fields: Sequence[Sequence[Field]], couplings: Sequence[Coupling], *, channels_last: bool
) -> Form:
    """The form of (weights, h, harmonics, output), given the fields of the last three."""
    weights = Layout(tuple((fields[0][source][0], 1) for source, *_ in couplings))
    layouts = [
        Layout(tuple((copies, 2 * order + 1) for copies, order, _ in side), channels_last)
        for side in fields
    ]
    paths = [Path((n, i, j, k), table[None]) for n, (i, j, k, table) in enumerate(couplings)]
    return Form([weights, *layouts], paths)


def coupling_table(first: int, second: int, result: int) -> NDArray[np.float64]:
    """Clebsch-Gordan coefficients with e3nn's "component" normalization."""
    return clebsch_gordan(first, second, result) * math.sqrt(2 * result + 1)


class TensorProductConv(nn.Module):
    """Channel-wise tensor product of senders' features with edge harmonics, summed at receivers.

        out[i, path, u, c] = Σ_j weights[j→i, path, u] Σ_ab C[a, b, c] h[j, u, a] harmonics[j→i, b]

    This is e3nn's "uvu" `TensorProduct` with a gather before it and a scatter after it, in e3nn's
    basis and layout. No message is stored, and the layer has no parameters of its own.

    Args:
        in_law: the irreps of h, which is (atoms, size of `in_law`).
        harmonics_law: the irreps of harmonics, one copy of each, as (edges, its size).
        keep: the irreps that paths may end in; multiplicities are ignored. By default all.

    Paths are sorted by the order and parity that they end in, then by input and harmonic.
    `.out_law` gives the result's layout, and weights is (edges, `.weight_numel`) in the same order.
    `edge_index` is (2, edges) with senders in row 0, in any order. With `weight_index` (edges,),
    edges share rows of weights: edge e uses `weights[weight_index[e]]`.

    >>> conv = TensorProductConv('irreps("8x0e+4x1o")', 'irreps("0e+1o")', 'irreps("0e+1o")')
    >>> conv.out_law, conv.weight_numel
    (irreps("12x0e+12x1o"), 24)
    >>> edge_index = torch.tensor([[0, 1], [1, 2]])
    >>> tuple(conv(torch.randn(3, 20), torch.randn(2, 4), torch.randn(2, 24), edge_index).shape)
    (3, 48)
    """

    def __init__(
        self, in_law: str | Law, harmonics_law: str | Law, keep: str | Law | None = None
    ) -> None:
        super().__init__()
        inputs, harmonics = _fields(in_law), _fields(harmonics_law)
        if any(copies > 1 for copies, *_ in harmonics):
            raise ContractError(f"harmonics_law needs one copy of each irrep, got {harmonics_law}.")
        kept = None if keep is None else {field[1:] for field in _fields(keep)}
        paths = sorted(
            (order, p * q, i, j)
            for i, (_, a, p) in enumerate(inputs)
            for j, (_, b, q) in enumerate(harmonics)
            for order in range(abs(a - b), a + b + 1)
            if kept is None or (order, p * q) in kept
        )
        if not paths:
            raise ContractError(f"No product of {in_law} and {harmonics_law} is any of {keep}.")
        outputs = [(inputs[i][0], order, parity) for order, parity, i, _ in paths]
        couplings = [
            (i, j, k, coupling_table(inputs[i][1], harmonics[j][1], order))
            for k, (order, _, i, j) in enumerate(paths)
        ]
        self._build([inputs, harmonics, outputs], couplings)

    def _build(self, fields: list[list[Field]], couplings: list[Coupling]) -> None:
        self._form = convolution_form(fields, couplings, channels_last=False)
        self.weight_numel = self._form.widths[0]
        self.in_law, self.harmonics_law, self.out_law = (
            direct_sum((copies, Wigner(order, parity)) for copies, order, parity in side)
            for side in fields
        )

    @classmethod
    def from_e3nn(cls, product: Any) -> Self:
        """The convolution of an `e3nn.o3.TensorProduct`, with its paths, weight order and signs.

        Every instruction must be a weighted "uvu" with one copy of the harmonic, and the weights
        must come with each edge (`shared_weights=False`).
        """
        _check_product(product)
        sides = product.irreps_in1, product.irreps_in2, product.irreps_out
        fields = [[(copies, ir.l, ir.p) for copies, ir in side] for side in sides]
        conv = cls.__new__(cls)
        nn.Module.__init__(conv)
        conv._build(fields, _measured_couplings(product, fields))
        return conv

    @property
    def contract(self) -> Contract:
        inputs = {
            "h": str(self.in_law["atom"]),
            "harmonics": str(self.harmonics_law["edge"]),
            "weights": "scalar",
            "weight_index": "scalar[edge]",
            "edge_index": "index(atom, edge)",
        }
        return Contract("O(3) * S(atom)", inputs=inputs, outputs=str(self.out_law["atom"]))

    def extra_repr(self) -> str:
        return f"({self.in_law}) x ({self.harmonics_law}) -> {self.out_law}"

    def forward(
        self,
        h: Tensor,
        harmonics: Tensor,
        weights: Tensor,
        edge_index: Tensor,
        *,
        weight_index: Tensor | None = None,
    ) -> Tensor:
        operands = {"weights": weights, "h": h, "harmonics": harmonics}
        for name, value in operands.items():
            check_floats(name, value)
        for (name, value), width in zip(operands.items(), self._form.widths, strict=False):
            if value.ndim != 2 or value.shape[1] != width:
                rows = "atoms" if name == "h" else "edges"
                raise InputError(f"{name} needs shape ({rows}, {width}), got {tuple(value.shape)}.")
            mixed = value.dtype != h.dtype and not torch.is_autocast_enabled(h.device.type)
            if mixed or value.device != h.device:
                raise InputError(
                    f"{name} is {value.dtype} on {value.device}, but h is {h.dtype} on {h.device}. "
                    f"Convert it with {name}.to(h)."
                )
        sender, receiver = check_edge_index(edge_index, h.shape[0])
        per_edge = {"harmonics": harmonics, "weights": weights}
        if weight_index is not None:
            remedy = "It picks a row of weights for each edge."
            weight_index = check_range("weight_index", weight_index, weights.shape[0], remedy)
            per_edge = {"harmonics": harmonics, "weight_index": weight_index.flatten()}
        for name, value in per_edge.items():
            if value.shape[0] != sender.shape[0]:
                raise InputError(
                    f"{name} needs a row for each of {len(sender)} edges, got {len(value)}."
                )
        indices = (per_edge.get("weight_index"), sender, None, receiver)
        return contract(self._form, [weights, h, harmonics], indices, h.shape[0])


def _fields(law: str | Law) -> list[Field]:
    return spherical_fields(packed(law), "TensorProductConv")


def _check_product(product: Any) -> None:
    if not all(hasattr(product, name) for name in ("instructions", "irreps_in2", "shared_weights")):
        raise InputError(f"from_e3nn takes an e3nn.o3.TensorProduct, got {type(product).__name__}.")
    for number, step in enumerate(product.instructions):
        copies = product.irreps_in2[step.i_in2].mul
        if step.connection_mode != "uvu" or not step.has_weight or copies != 1:
            raise InputError(
                f"Instruction {number} is {'a ' if step.has_weight else 'an un'}weighted "
                f"{step.connection_mode!r} with {product.irreps_in2[step.i_in2]} as its second "
                "input. A convolution needs a weighted 'uvu' with one copy of each harmonic."
            )
    if product.shared_weights or not product.weight_numel:
        raise InputError(
            "A convolution needs weights for each edge. Build the product with at least one path, "
            "shared_weights=False and internal_weights=False."
        )


def _measured_couplings(product: Any, fields: list[list[Field]]) -> list[Coupling]:
    """Read each path's table from the product's outputs, since signs differ between versions."""
    sides = product.irreps_in1, product.irreps_in2, product.irreps_out
    columns = [side.slices() for side in sides]
    steps = [step[:3] for step in product.instructions]
    shapes = [[side[n].ir.dim for side, n in zip(sides, step, strict=True)] for step in steps]
    counts = [a * b for a, b, _ in shapes]
    # One row for each pair of components of each path, with ones in the path's first channel.
    widths = sides[0].dim, sides[1].dim, product.weight_numel
    probes = [product.output_mask.new_zeros(sum(counts), width) for width in widths]
    weight = 0
    for (i, j, _), (a, b, _), x, y, w in zip(
        steps, shapes, *(probe.split(counts) for probe in probes), strict=True
    ):
        if copies := fields[0][i][0]:
            x[:, columns[0][i]][:, :a] = torch.eye(a).repeat_interleave(b, dim=0)
            y[:, columns[1][j]] = torch.eye(b).repeat(a, 1)
            w[:, weight] = 1
        weight += copies
    with torch.no_grad(), torch.autocast(probes[0].device.type, enabled=False):
        results = product(*probes).cpu().double().split(counts)
    couplings = []
    for (i, j, k), shape, result in zip(steps, shapes, results, strict=True):
        table = np.zeros(shape)
        if fields[0][i][0]:
            table = result[:, columns[2][k]][:, : shape[2]].reshape(shape).numpy()
        couplings.append((i, j, k, _refined(table)))
    return couplings


def _refined(table: NDArray[np.float64]) -> NDArray[np.float64]:
    """Remove float32's rounding from a multiple of a Clebsch-Gordan table, to suit float64 too."""
    orders = [size // 2 for size in table.shape]
    if couples(*orders):
        exact = clebsch_gordan(*orders)
        fitted: NDArray[np.float64] = exact * (exact * table).sum()
        if np.abs(fitted - table).max() <= _FLOAT32_TOLERANCE * np.abs(table).max():
            return fitted
    return table
