"""What the wrappers share: calling a model on other values, and averaging what it returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from equipact.contracts import Contract
from equipact.contracts.containers import (
    Path,
    children,
    is_atoms,
    is_graph,
    part_at,
    replace_leaves,
)
from equipact.contracts.leaves import Leaf, in_context, number_kind
from equipact.errors import ContractError
from equipact.laws import Law
from equipact.laws.arrays import from_tensor, map_tensor, to_tensor
from equipact.laws.rep import fields_of

# The sign is chosen near w > 0, but off it: half turns, which frames often give, have w = 0.
_TILT = (0.031, 0.0173, 0.0112, 0.0067)


class Wrapper(nn.Module):
    """A module that is called like `model`, and has a contract."""

    def __init__(self, model: Callable[..., Any], contract: Contract) -> None:
        super().__init__()
        if not callable(model) or not isinstance(contract, Contract):
            raise ContractError(
                f"{type(self).__name__} takes a model and then an eq.Contract, got "
                f"{type(model).__name__} and {type(contract).__name__}."
            )
        if contract.unordered:
            raise ContractError(
                f"Items along {contract.unordered[0]} have no order, so they have no mean over "
                "poses. Average a dense output, such as a heatmap, and pick the items afterwards."
            )
        self.model = model
        self.contract = contract
        self.training = getattr(model, "training", True)


@dataclass(frozen=True)
class Call:
    """One call of a model, which can be repeated with other values in its arguments.

    `lone` says that `inputs` is the one argument. Otherwise the first `positional` go by place.
    """

    model: Callable[..., Any]
    contract: Contract
    inputs: Any
    positional: int
    lone: bool

    @classmethod
    def of(cls, wrapper: Wrapper, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> "Call":
        contract = wrapper.contract
        model = innermost(wrapper.model)
        lone = len(args) == 1 and not kwargs and _covers(contract, model, args[0])
        inputs = args[0] if lone else contract.bind(model, args, kwargs)
        return cls(wrapper.model, contract, inputs, len(args), lone)

    def leaves(self) -> list[Leaf]:
        return standardized(self.contract.leaves("inputs", self.inputs))

    def with_leaves(self, leaves: Iterable[Leaf]) -> "Result":
        leaves = standardized(leaves)
        # Copies, since a model may edit its arguments and the next call needs them as they were.
        inputs = _put(self.inputs, {leaf.path: _copy(leaf.value) for leaf in leaves})
        if self.lone:
            output = self.model(inputs)
        elif isinstance(self.contract.inputs, dict):
            named = list(inputs.items())
            args = (value for _, value in named[: self.positional])
            output = self.model(*args, **dict(named[self.positional :]))
        else:
            output = self.model(*inputs)
        return Result.of(self.contract, output, leaves)


@dataclass(frozen=True)
class Result:
    """A model's return value, and those of its leaves that have a law to meet."""

    output: Any
    leaves: Sequence[Leaf]

    @classmethod
    def of(cls, contract: Contract, output: Any, inputs: Sequence[Leaf]) -> "Result":
        leaves = [
            leaf
            for leaf in contract.leaves("outputs", output, inputs)
            if not leaf.law.traits.ignored
            and (not leaf.law.is_inert or number_kind(leaf.value) == "float")
        ]
        for leaf in leaves:
            if number_kind(leaf.value) != "float":
                raise ContractError(
                    f"{leaf.name} holds whole numbers, which have no average. "
                    "Return scores and take their argmax afterwards, or declare it `ignore`."
                )
        return cls(output, leaves)

    def with_leaves(self, leaves: Iterable[Leaf]) -> Any:
        return _put(self.output, {leaf.path: leaf.value for leaf in leaves})


def innermost(model: Callable[..., Any]) -> Callable[..., Any]:
    """Return the model whose signature names the arguments."""
    return innermost(model.model) if isinstance(model, Wrapper) else model


def standardized(leaves: Iterable[Leaf]) -> list[Leaf]:
    """Inputs with constant padding and one sign for each quaternion, so that neither matters."""
    found = []
    for leaf in in_context(list(leaves)):
        value = leaf.blanked()
        if any(field.traits.unsigned for field in leaf.law.primitives):
            value = map_tensor(partial(_with_one_sign, leaf), value)
        found.append(replace(leaf, value=value))
    return found


def _with_one_sign(leaf: Leaf, value: Tensor) -> Tensor:
    assert leaf.context.group is not None
    signs = torch.ones_like(value)
    blocks = (fields_of(leaf.law, part, leaf.context.group) for part in (value.detach(), signs))
    for (field, block), (_, target) in zip(*blocks, strict=True):
        if field.traits.unsigned:
            side = (block * (field.blank(block) + block.new_tensor(_TILT))).sum(-1, keepdim=True)
            target.masked_fill_(side < 0, -1)
    return value * signs


def embedded(leaf: Leaf) -> Leaf:
    """An output in the form in which it is averaged."""
    if not _has_orientations(leaf) or leaf.context.group is None:
        return leaf
    return replace(leaf, value=leaf.law.embedding(to_tensor(leaf.value), leaf.context.group))


def from_means(means: Sequence[Leaf], inputs: Sequence[Leaf], sample: Result) -> list[Leaf]:
    """Undo `embedded`. `sample` is any result of the original shapes."""
    found, shapes = [], {leaf.path: leaf.shape for leaf in sample.leaves}
    for mean in in_context(means, inputs):
        if _has_orientations(mean) and (group := mean.context.group):
            value = mean.value
            if (real := mean.real) is not None:  # padding need not have a mean
                blank = mean.law.blank(value.new_zeros(shapes[mean.path]), group)
                value = torch.where(real.to(value.device), value, mean.law.embedding(blank, group))
            mean = replace(mean, value=mean.law.from_mean(value, group))
        found.append(mean)
    return found


def _has_orientations(leaf: Leaf) -> bool:
    return any(field.traits.manifold for field in leaf.law.primitives)


def added(total: Sequence[Leaf], term: Sequence[Leaf]) -> list[Leaf]:
    """Add leaf by leaf. An empty total is zero."""
    if not total:
        return list(term)
    for left, right in zip(total, term, strict=True):
        if left.shape != right.shape:
            raise ContractError(
                f"{left.name} has shape {left.shape} in one pose and {right.shape} in another, "
                f"after moving back by {left.law}. Only outputs of one shape can be averaged."
            )
    return [replace(a, value=_plus(a.value, b.value)) for a, b in zip(total, term, strict=True)]


def _plus(left: Any, right: Any) -> Any:
    if isinstance(left, Tensor) or isinstance(right, Tensor):
        return to_tensor(left) + to_tensor(right)
    return left + right


def _put(nest: Any, values: Mapping[Path, Any]) -> Any:
    """Replace leaves. Poses are computed with tensors, but a numpy model deals in numpy."""

    def like_the_old(path: Path, new: Any) -> Any:
        old = part_at(nest, path)
        if isinstance(old, Tensor) or not isinstance(new, Tensor) or new.requires_grad:
            return new
        return from_tensor(new, old)

    return replace_leaves(nest, {path: like_the_old(path, new) for path, new in values.items()})


def _covers(contract: Contract, model: Callable[..., Any], argument: Any) -> bool:
    """Whether the laws are those of this one argument, as they can be of a container's fields."""
    laws = contract.inputs
    if not isinstance(laws, dict):
        return isinstance(laws, Law)
    if not laws.keys() & (children(argument) or {}).keys():
        return False
    (name,) = contract.bind(model, (argument,), {})
    return is_graph(argument) or is_atoms(argument) or name not in laws


def _copy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    return value.clone() if hasattr(value, "clone") else value
