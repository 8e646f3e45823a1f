"""Make any model meet a contract by averaging it over the group."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from equipact.contracts import Contract
from equipact.contracts.leaves import Leaf, flatten
from equipact.errors import ContractError, InputError
from equipact.groups import Element, Group, Orthogonal, Polygon, Shift
from equipact.groups.rotations import MAX_ORDER
from equipact.symmetrize.canonical import Placement
from equipact.symmetrize.layout import Layout, is_joinable
from equipact.symmetrize.ordering import sort, unsort
from equipact.symmetrize.wrapper import Call, Result, Wrapper, added, embedded, from_means

MOST_ELEMENTS = 10_000
_LONGEST_AVERAGED_AXIS = 5


class GroupAverage(Wrapper):
    """The mean of `g⁻¹ · model(g · x)` over the group: a module that is called like `model`.

    It is `exact` for a finite group, unless images are rotated off their grid. A continuous group
    is replaced by `samples` fixed rotations, and the result is approximate: see `FrameAverage`.
    Translations and scaling are canonicalized. Permutations of up to five items are averaged, and
    longer axes are sorted.

    `batched` says that axis 0 holds samples which the model does not mix. Each is then centred and
    sorted apart, and all poses go through the model in one call. By default that is assumed of NCHW
    images and of laws whose first axis is `_`.

    >>> stretch = lambda v: v * torch.tensor([2.0, 1.0])
    >>> GroupAverage(stretch, Contract("C(4)", "vector", "vector"))(torch.tensor([1.0, 0.0]))
    tensor([1.5000, 0.0000])
    """

    def __init__(
        self,
        model: Callable[..., Any],
        contract: Contract,
        *,
        samples: int = 32,
        batched: bool | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(model, contract)
        if not 1 <= samples <= MOST_ELEMENTS:
            raise InputError(f"samples must be from 1 to {MOST_ELEMENTS:,}, got {samples}.")
        linear = contract.group.linear
        self.batched = batched
        self.elements = tuple(
            replace(g, group=contract.group) for g in _linear_elements(linear, samples, seed)
        )
        has_images = any(law.traits.pixels for law in contract.laws().values())
        group = contract.group
        if group.translates or group.has("scale") or (group.has("shift") and not has_images):
            for place, law in contract.laws().items():
                if law.traits.opaque:
                    raise ContractError(
                        f"{place}: {law} does not say where a value lies or how large it is, so "
                        f"{group} cannot be canonicalized. Keep only its rotations and reflections."
                    )
        for law in flatten(contract.outputs).values() if group.has("shift") else ():
            if any(field.traits.on_canvas for field in law.primitives):
                raise ContractError(
                    f"A {law} wraps around under a cyclic Shift, so has no mean. Leave out Shift."
                )
        interpolates = has_images and not all(g.on_grid for g in self.elements)
        self.exact = (linear is None or linear.is_finite or linear.dim == 1) and not interpolates

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = Call.of(self, args, kwargs)
        leaves = call.leaves()
        layout = Layout(leaves, self.contract.group, self.batched)
        placement = Placement.of(leaves, layout)
        leaves = placement.remove(leaves)
        permutations, sorted_axes = _permutations(leaves, layout)
        elements = _products(self.elements, _shifts(leaves, self.contract.group), permutations)
        poses = ((g, [leaf.after(g) for leaf in leaves]) for g in elements)
        joinable = is_joinable(leaves, layout) if self.batched is None else self.batched
        if joinable and not sorted_axes and not layout.graphs:
            results = _call_joined(call, list(poses))
        else:
            results = _call_apart(call, poses, layout, sorted_axes)
        total: list[Leaf] = []
        first = None
        for g, result in results:
            first, back = first or result, g.inverse()
            total = added(total, [embedded(leaf.after(back)) for leaf in result.leaves])
        mean = [replace(leaf, value=leaf.value / len(elements)) for leaf in total]
        return (first or result).with_leaves(placement.restore(from_means(mean, leaves, result)))

    def extra_repr(self) -> str:
        quality = "exact" if self.exact else "approximate"
        return f"{self.contract.group}, {len(self.elements)} rotations and reflections, {quality}"


def _linear_elements(linear: Group | None, samples: int, seed: int) -> Sequence[Element]:
    if linear is None:
        return [Element()]
    if linear.is_finite:
        return linear.elements()
    if isinstance(linear, Orthogonal) and linear.n == 2:
        # Evenly spaced angles cancel every frequency below their number, and random ones none.
        turns = min(max(1, samples // (1 + linear.mirrors)), MAX_ORDER)
        return Polygon(turns, linear.mirrors, linear.axis).elements()
    if not isinstance(linear, Orthogonal):
        raise ContractError(
            f"{linear} has no uniform distribution that Equipact can draw from, so there is no "
            "mean over it. Build the model from invariants, or average over a finite subgroup."
        )
    if linear.n == 1:
        return [Element(sign * np.eye(1)) for sign in (1, -1)[: 1 + linear.mirrors]]
    rng = np.random.default_rng(seed)
    return [linear.sample(rng) for _ in range(samples)]


def _shifts(leaves: Sequence[Leaf], group: Group) -> list[Element]:
    step = next((factor.step for factor in group.factors if isinstance(factor, Shift)), None)
    image = next((leaf for leaf in leaves if leaf.law.traits.pixels), None)
    if step and image is None and any(leaf.law.traits.tokens for leaf in leaves):
        raise ContractError("Shift needs an `image` input. Reshape the tokens to one.")
    if step is None or image is None:
        return [Element()]
    canvas = image.context.canvas or ()
    if any(side % step for side in canvas):
        size = "x".join(map(str, canvas[::-1]))
        raise ContractError(f"{image.name} is {size}, but Shift({step}) needs multiples of {step}.")
    _refuse_beyond_limit(math.prod(side // step for side in canvas))
    shifts = itertools.product(*(range(0, side, step) for side in canvas))
    return [Element(shift=shift, canvas=canvas) for shift in shifts]


def _permutations(leaves: Sequence[Leaf], layout: Layout) -> tuple[list[Element], list[str]]:
    """Return every order of the short axes, and the names of the others."""
    lengths = dict(pair for leaf in leaves for pair in leaf.law.sizes(leaf.shape))
    axes = [axis for axis in layout.group.permuted_axes if axis in lengths]
    short = [a for a in axes if lengths[a] <= _LONGEST_AVERAGED_AXIS and not layout.graphs]
    orders = itertools.product(*(itertools.permutations(range(lengths[axis])) for axis in short))
    elements = [
        Element(permutations=dict(zip(short, map(np.array, o), strict=True))) for o in orders
    ]
    return elements, [axis for axis in axes if axis not in short]


def _products(*factors: Sequence[Element]) -> list[Element]:
    _refuse_beyond_limit(math.prod(map(len, factors)))
    return [g @ shift @ order for g, shift, order in itertools.product(*factors)]


def _refuse_beyond_limit(count: int) -> None:
    if count > MOST_ELEMENTS:
        raise InputError(
            f"The group has {count:,} elements on this input, and the limit is {MOST_ELEMENTS:,}. "
            "Leave out of this contract the factors that the model already respects."
        )


def _call_apart(
    call: Call, poses: Iterator[tuple[Element, list[Leaf]]], layout: Layout, axes: Sequence[str]
) -> Iterator[tuple[Element, Result]]:
    for g, leaves in poses:
        ordered, orderings = sort(leaves, layout, axes)
        result = call.with_leaves(ordered)
        yield g, replace(result, leaves=unsort(result.leaves, orderings))


def _call_joined(
    call: Call, poses: Sequence[tuple[Element, list[Leaf]]]
) -> Iterator[tuple[Element, Result]]:
    # A quarter turn of an oblong image has another shape, and needs a call of its own.
    by_shape: dict[Any, list[tuple[Element, list[Leaf]]]] = {}
    for g, leaves in poses:
        by_shape.setdefault(tuple(leaf.shape for leaf in leaves), []).append((g, leaves))
    for alike in by_shape.values():
        columns = zip(*(leaves for _, leaves in alike), strict=True)
        result = call.with_leaves(map(_joined, columns))
        count = next(leaf.shape[0] for leaf in alike[0][1] if leaf.shape)
        outputs = call.contract.leaves("outputs", result.output)
        stacked = [leaf for leaf in outputs if leaf.shape[:1] == (count * len(alike),)]
        if {leaf.path for leaf in result.leaves} - {leaf.path for leaf in stacked}:
            # An output that is not one row for each sample shows that the model mixes them.
            yield from ((g, call.with_leaves(leaves)) for g, leaves in alike)
            continue
        for place, (g, leaves) in enumerate(alike):
            rows = slice(place * count, (place + 1) * count)
            own = result.with_leaves(replace(leaf, value=leaf.value[rows]) for leaf in stacked)
            yield g, Result.of(call.contract, own, leaves)


def _joined(column: Sequence[Leaf]) -> Leaf:
    first = column[0]
    if first.law.is_inert or not first.shape:
        return first
    join: Any = torch.cat if isinstance(first.value, torch.Tensor) else np.concatenate
    return replace(first, value=join([leaf.value for leaf in column]))
