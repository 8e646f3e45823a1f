"""Nonlinearities, and which types of field each is equivariant on."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equipact.errors import ContractError
from equipact.groups import Group
from equipact.laws import Rep, scalar
from equipact.laws.rep import unpack
from equipact.nn.image.fields import Action, FieldType, join
from equipact.nn.image.layer import FieldLayer

_ODD = (nn.Tanh, nn.Softsign, nn.Tanhshrink, nn.Softshrink, nn.Hardshrink)
_POINTWISE = (
    *_ODD,
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.CELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish),
    *(nn.Softplus, nn.Sigmoid, nn.LogSigmoid, nn.Hardsigmoid, nn.Hardswish, nn.Hardtanh),
    nn.Threshold,
)


def is_pointwise(module: object) -> bool:
    """Whether this is one of torch's activations that apply one function to every number."""
    if isinstance(module, nn.PReLU):
        return module.num_parameters == 1
    return type(module) in _POINTWISE


def check_pointwise(activation: nn.Module, field_type: FieldType) -> None:
    """Refuse an activation that does not commute with the type, and name those that do."""
    allowed = Action.PERMUTES_AND_FLIPS if type(activation) in _ODD else Action.PERMUTES
    worst = max(field_type.runs, key=lambda run: run.action)
    if worst.action <= allowed:
        return
    reason, legal = "mixes their channels", "NormActivation{0}d or Gate{0}d"
    if worst.action == Action.PERMUTES_AND_FLIPS:
        reason, legal = "flips their signs", "NormActivation{0}d, Gate{0}d or nn.Tanh"
        legal = f"ConcatReLU2d, {legal}" if field_type.dim == 2 else legal
    raise ContractError(
        f"{type(activation).__name__} is not equivariant on {worst.kind} fields, because "
        f"{field_type.group} {reason}. Use {legal.format(field_type.dim)}, or regular fields."
    )


class _Pointwise(FieldLayer):
    def __init__(
        self, group: Group | str, law: Rep | str, activation: nn.Module | None = None
    ) -> None:
        super().__init__(group, law)
        self.activation = nn.ReLU() if activation is None else activation
        if not is_pointwise(self.activation):
            raise ContractError(
                f"{type(self).__name__} takes one of torch's activation modules, such as "
                f"nn.GELU(), got {activation!r}."
            )
        check_pointwise(self.activation, self.in_type)

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        return self.activation(x)  # type: ignore[no-any-return]

    def to_plain(self) -> nn.Module:
        return self.activation


class Pointwise2d(_Pointwise):
    """One of torch's activations, ReLU by default, refused where it would break the symmetry.

    Any is equivariant on scalar, regular and quotient fields. (N, C, H, W) keeps its shape. In a
    `Sequential` the bare activation is checked in the same way.

    >>> Pointwise2d("C(8)", "regular", nn.GELU())(torch.randn(1, 8, 5, 5)).shape
    torch.Size([1, 8, 5, 5])
    """

    _only_dim = 2


class Pointwise3d(_Pointwise):
    """`Pointwise2d` for volumes. (N, C, D, H, W) keeps its shape.

    >>> Pointwise3d("Cube(24)", "regular")(torch.randn(1, 24, 2, 3, 4)).shape
    torch.Size([1, 24, 2, 3, 4])
    """

    _only_dim = 3


class _NormActivation(FieldLayer):
    def __init__(self, group: Group | str, law: Rep | str) -> None:
        super().__init__(group, law)
        self.weight = nn.Parameter(torch.ones(self.in_type.fields))
        self.bias = nn.Parameter(torch.zeros(self.in_type.fields))

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        parts = self.in_type.split(x)
        # The floor keeps every derivative finite where a field is zero.
        lengths = (join([part.square().sum(2) for part in parts]) + 1e-6).sqrt()
        gates = torch.sigmoid(lengths * self.over_pixels(self.weight) + self.over_pixels(self.bias))
        by_run = unpack(gates.to(x.dtype), [(run.count, 1) for run in self.in_type.runs], 1)
        return join([(part * by_run[i]).flatten(1, 2) for i, part in enumerate(parts)])


class NormActivation2d(_NormActivation):
    """Scale each field by a function of its length: y = x sigmoid(weight |x| + bias).

    It is equivariant on every type. (N, C, H, W) keeps its shape.

    >>> NormActivation2d("C(8)", "2*vector")(torch.randn(1, 4, 5, 5)).shape
    torch.Size([1, 4, 5, 5])
    """

    _only_dim = 2


class NormActivation3d(_NormActivation):
    """`NormActivation2d` for volumes. (N, C, D, H, W) keeps its shape.

    >>> NormActivation3d("Cube(48)", "2*vector")(torch.randn(1, 6, 2, 3, 4)).shape
    torch.Size([1, 6, 2, 3, 4])
    """

    _only_dim = 3


class _Gate(FieldLayer):
    def __init__(self, group: Group | str, law: Rep | str) -> None:
        target = FieldType.parse(group, law)
        gates = sum(run.count for run in target.runs if run.action != Action.PERMUTES)
        super().__init__(group, target.law + gates * scalar if gates else law, law)

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        runs = self.out_type.runs
        gates = [(run.count, 1) for run in runs if run.action != Action.PERMUTES]
        blocks = unpack(x, self.out_type.layout + gates, 1)
        parts = []
        for run, block in zip(runs, blocks[: len(runs)], strict=True):
            is_gated = run.action != Action.PERMUTES
            parts.append(block * blocks.pop(len(runs)).sigmoid() if is_gated else F.silu(block))
        return join([part.flatten(1, 2) for part in parts])


class Gate2d(_Gate):
    """SiLU on scalar, regular and quotient fields; each other field times sigmoid(its gate).

    `law` is the output type. The input has one more scalar per gated field, at the end: give
    `.in_law` to the convolution before it. (N, C + gates, H, W) becomes (N, C, H, W).

    >>> gate = Gate2d("C(8)", "regular + 2*vector")
    >>> print(gate.in_law, gate(torch.randn(1, 14, 5, 5)).shape)
    regular + 2*vector + 2*scalar torch.Size([1, 12, 5, 5])
    """

    _only_dim = 2


class Gate3d(_Gate):
    """`Gate2d` for volumes: (N, C + gates, D, H, W) becomes (N, C, D, H, W).

    >>> print(Gate3d("Cube(48)", "scalar + 2*vector").in_law)
    scalar + 2*vector + 2*scalar
    """

    _only_dim = 3
