"""Compositions of image layers, whose types are checked when they are built."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from equipact.errors import ContractError, InputError
from equipact.nn.image.activations import Pointwise2d, Pointwise3d, check_pointwise, is_pointwise
from equipact.nn.image.convolution import GroupConv2d, GroupConv3d
from equipact.nn.image.fields import FieldType
from equipact.nn.image.layer import FieldLayer
from equipact.nn.image.normalization import (
    FieldBatchNorm2d,
    FieldBatchNorm3d,
    FieldDropout2d,
    FieldDropout3d,
)
from equipact.nn.image.retyping import Restrict2d
from equipact.nn.image.sampling import size_text

_REPLACEMENTS = {
    "GroupConv{0}d": (nn.Conv2d, nn.Conv3d),
    "FieldBatchNorm{0}d": (
        *(nn.BatchNorm2d, nn.BatchNorm3d, nn.InstanceNorm2d, nn.InstanceNorm3d),
        *(nn.GroupNorm, nn.LayerNorm),
    ),
    "FieldDropout{0}d": (nn.Dropout, nn.Dropout2d, nn.Dropout3d),
    "MaxPool{0}d": (nn.MaxPool2d, nn.MaxPool3d),
    "AvgPool{0}d": (nn.AvgPool2d, nn.AvgPool3d),
    "Upsample{0}d": (nn.Upsample, nn.ConvTranspose2d, nn.ConvTranspose3d),
    "GroupPool{0}d, then GlobalAvgPool{0}d": (
        *(nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d),
        *(nn.Flatten, nn.Linear),
    ),
    "Sequential": (nn.Sequential,),
}
_FOLDED = ((GroupConv2d, FieldBatchNorm2d), (GroupConv3d, FieldBatchNorm3d))


def _first_typed(name: str, layers: tuple[nn.Module, ...]) -> FieldLayer:
    for layer in layers:
        if isinstance(layer, FieldLayer):
            return layer
    raise ContractError(
        f"{name} needs at least one layer that states its types, such as GroupConv2d, and takes "
        "its layers as separate arguments."
    )


def _type_after(layer: nn.Module, given: FieldType, place: str) -> FieldType:
    """Return what `layer` makes of the `given` type, or say why it cannot take it."""
    name = type(layer).__name__
    if isinstance(layer, FieldLayer):
        if not layer.in_type.acts_like(given):
            remedy = f"Build it with the input type '{given.law}'."
            if layer.in_type.group != given.group:
                remedy = "Use one group, or step down to a subgroup with Restrict2d."
            raise ContractError(
                f"{place} ({name}) takes {layer.in_type}, but is given {given}. {remedy}"
            )
        return layer.out_type
    if is_pointwise(layer):
        try:
            check_pointwise(layer, given)
        except ContractError as error:
            raise ContractError(f"{place}: {error}") from None
    elif type(layer) is not nn.Identity:
        ours = [
            t.format(given.dim) for t, kinds in _REPLACEMENTS.items() if isinstance(layer, kinds)
        ]
        remedy = f"Use eq.nn.{ours[0]}." if ours else "Subclass eq.nn.FieldLayer to state them."
        raise ContractError(
            f"{place} ({name}) states no types, so it may break the symmetry of {given}. {remedy}"
        )
    return given


def _is_pooled(layer: nn.Module) -> bool:
    return isinstance(layer, FieldLayer) and layer.pooled


class Sequential(FieldLayer):
    """Layers in a row. A type mismatch or an illegal nonlinearity is refused here, not at run time.

    Torch's own activations may stand between typed layers, and any module may follow a
    global pool of scalars. Inside, maps are kept channels-last, which is faster.

    >>> net = Sequential(
    ...     GroupConv2d("C(4)", "scalar", "4*regular", 3),
    ...     nn.ReLU(),
    ...     GroupConv2d("C(4)", "4*regular", "vector", 3),
    ... )
    >>> net(torch.randn(1, 1, 9, 8)).shape
    torch.Size([1, 2, 9, 8])
    """

    def __init__(self, *layers: nn.Module) -> None:
        source = _first_typed("Sequential", layers).in_type
        super().__init__(source.group, source.law)
        for index, layer in enumerate(layers):
            if not self.pooled:
                self.out_type = _type_after(layer, self.out_type, f"Layer {index}")
                self.pooled = _is_pooled(layer)
            elif isinstance(layer, FieldLayer) or not self.out_type.invariant:
                raise ContractError(
                    f"Layer {index} ({type(layer).__name__}) follows a global pool of "
                    f"{self.out_type}. Only plain torch modules may, and only on scalars: "
                    f"put GroupPool{self.dim}d or NormPool{self.dim}d before the global pool."
                )
            self.add_module(str(index), layer)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[nn.Module]:
        # Unlike `children()`, this repeats a layer that is used twice.
        return iter([layer for layer in self._modules.values() if layer is not None])

    def __getitem__(self, index: int | slice) -> nn.Module:
        layers = list(self)
        return Sequential(*layers[index]) if isinstance(index, slice) else layers[index]

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        relayout = not isinstance(x, fx.Proxy) and x.is_contiguous()
        if relayout:
            x = _channels_last(x)
        for layer in self:
            x = layer(x)
        return x.contiguous() if relayout else x

    def export(self) -> nn.Module:
        inner = super().export()
        layers = inner if isinstance(inner, nn.Sequential) else [inner]
        before, after = fx.symbolic_trace(_channels_last), fx.symbolic_trace(_contiguous)
        return nn.Sequential(before, *layers, after).eval()

    def to_plain(self) -> nn.Module:
        waiting: list[Any] = list(self)
        done = []
        while waiting:
            layer = waiting.pop(0)
            following = waiting[0] if waiting else None
            if following is not None and (type(layer), type(following)) in _FOLDED:
                done.append(layer.to_plain(*following.scale_and_shift()))
                waiting.pop(0)
            else:
                done.append(layer.to_plain() if isinstance(layer, FieldLayer) else layer)
        return nn.Sequential(*done)


def _channels_last(x: Tensor) -> Tensor:
    # Unlike `contiguous(memory_format=...)`, this works under vmap and on one channel.
    return x.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)


def _contiguous(x: Tensor) -> Tensor:
    return x.contiguous()


def _steps(layer: nn.Module) -> list[nn.Module]:
    if isinstance(layer, Sequential):
        return [step for part in layer for step in _steps(part)]
    return [layer.activation if isinstance(layer, Pointwise2d | Pointwise3d) else layer]


def _may_return_its_input(layer: nn.Module) -> bool:
    if isinstance(layer, Restrict2d):
        return layer.matrix is None
    # Nothing is known of a user's own forward.
    is_known = type(layer).forward.__module__.startswith(("equipact.", "torch."))
    return isinstance(layer, nn.Identity | FieldDropout2d | FieldDropout3d) or not is_known


def _edits_its_input(branch: nn.Module) -> bool:
    for step in _steps(branch):
        if getattr(step, "inplace", False):
            return True
        if not _may_return_its_input(step):
            break
    return False


class _Branches(FieldLayer):
    """Layers that read the same input, and give maps of one size under one group."""

    def __init__(self, branches: dict[str, nn.Module]) -> None:
        name = type(self).__name__
        source = _first_typed(name, tuple(branches.values())).in_type
        super().__init__(source.group, source.law)
        self.results = []
        for key, branch in branches.items():
            if _is_pooled(branch):
                raise ContractError(f"{name} joins feature maps: pool globally after it.")
            if _edits_its_input(branch):
                raise ContractError(
                    f"{name}'s branch {key} starts with an in-place activation, or has one behind "
                    "layers that can return their input, as dropout does. It would edit the input "
                    "of the other branches: build it with inplace=False."
                )
            self.results.append(_type_after(branch, source, f"{name}'s branch {key}"))
            self.add_module(key, branch)

    def _run(self, x: Tensor) -> list[Tensor]:
        self.check(x)
        maps = [branch(x) for branch in self._modules.values() if branch is not None]
        if not isinstance(x, fx.Proxy) and any(y.shape[2:] != maps[0].shape[2:] for y in maps):
            sizes = " and ".join(size_text(y.shape[2:]) for y in maps)
            raise InputError(
                f"The branches of {type(self).__name__} gave maps of {sizes} pixels. "
                "Give them the same stride and padding."
            )
        return maps


class Residual(_Branches):
    """body(x) + shortcut(x), where the shortcut is the identity by default. The types must agree.

    >>> block = Residual(GroupConv2d("D(4)", "2*regular", "2*regular", 3))
    >>> block(torch.randn(1, 16, 9, 8)).shape
    torch.Size([1, 16, 9, 8])
    """

    def __init__(self, body: nn.Module, shortcut: nn.Module | None = None) -> None:
        shortcut = nn.Identity() if shortcut is None else shortcut
        super().__init__({"body": body, "shortcut": shortcut})
        self.out_type, other = self.results
        if not self.out_type.acts_like(other):
            raise ContractError(
                f"A residual sum needs equal types, but the body gives {self.out_type} and the "
                f"shortcut gives {other}. Use a convolution to '{self.out_law}' as the shortcut."
            )

    def forward(self, x: Tensor) -> Tensor:
        body, shortcut = self._run(x)
        return body + shortcut


class Concat(_Branches):
    """The outputs of several branches side by side, with the sum of their types.

    `nn.Identity()` stands for the input itself.

    >>> layer = Concat(nn.Identity(), GroupConv2d("C(4)", "scalar", "vector", 3))
    >>> print(layer.out_law, layer(torch.randn(1, 1, 9, 8)).shape)
    scalar + vector torch.Size([1, 3, 9, 8])
    """

    def __init__(self, *branches: nn.Module) -> None:
        super().__init__({str(index): branch for index, branch in enumerate(branches)})
        first, *others = self.results
        law = first.law
        for other in others:
            if other.group != first.group:
                raise ContractError(
                    f"Concat's branches end under {first.group} and {other.group}. "
                    "Bring them to one group with Restrict2d."
                )
            law = law + other.law
        self.out_type = FieldType.parse(first.group, law)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat(self._run(x), 1)
