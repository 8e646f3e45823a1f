"""Make any model exactly equivariant to continuous rotations, by averaging over a few frames."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from equipact.contracts import Contract
from equipact.contracts.leaves import Leaf, in_context
from equipact.errors import ContractError, InputError
from equipact.groups import Orthogonal
from equipact.groups.rotations import plane_of
from equipact.laws import BatchedElements
from equipact.symmetrize.canonical import Placement
from equipact.symmetrize.frames import Frames, frames_of
from equipact.symmetrize.layout import Layout, is_joinable
from equipact.symmetrize.ordering import sort, unsort
from equipact.symmetrize.wrapper import Call, Result, Wrapper, added, embedded, from_means

_MOST_JOINED = 32  # Frames for each sample, on average, that may share one call.


class FrameAverage(Wrapper):
    """The mean of `g · model(g⁻¹ · x)` over the frames g of x: a module called like `model`.

    It is exact for SO(n), O(n), SE(n) and E(n), also about one axis. A generic 3-D cloud takes 8
    calls of the model (4 without reflections), and a symmetric one more: 24 for methane. Axes under
    `S(...)` are sorted in each frame. Gradients pass through the frames, so the gradient of an
    averaged energy is a conservative force.

    Each sample of a batch gets its own frames. Samples are told apart by a `batch` input, or lie on
    axis 0 where the laws start with `_` or points are (samples, points, dim); `batched` overrules
    that guess. The model must not mix the samples, as batch norm does in training. Padding that a
    `mask` input marks enters no frame, and reaches the model as zeros.

    >>> mlp = torch.nn.Sequential(torch.nn.Flatten(0), torch.nn.Linear(12, 1), torch.nn.Tanh())
    >>> energy = FrameAverage(mlp, Contract("E(3)", "point[atom]", "scalar"))
    >>> x = torch.randn(4, 3)
    >>> torch.allclose(energy(x), energy(x.flip(1) + 1), atol=1e-4)
    True
    """

    exact = True

    def __init__(
        self, model: Callable[..., Any], contract: Contract, *, batched: bool | None = None
    ) -> None:
        super().__init__(model, contract)
        linear = contract.group.linear
        if not isinstance(linear, Orthogonal) or contract.group.has("shift"):
            raise ContractError(
                f"FrameAverage needs SO(n), O(n), SE(n) or E(n), got {contract.group}. "
                "Use GroupAverage."
            )
        moved = {p: law for p, law in contract.laws().items() if law.is_moved(contract.group)}
        for place, law in moved.items():
            if law.polynomial_degree is None:
                raise ContractError(f"{place}: {law} has no frames. Use GroupAverage.")
        self.linear, self.batched = linear, batched
        outputs = (law for place, law in moved.items() if place.startswith("outputs"))
        self.degree = max((law.polynomial_degree or 0 for law in outputs), default=0)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = Call.of(self, args, kwargs)
        leaves = call.leaves()
        layout = Layout(leaves, self.contract.group, self.batched)
        placement = Placement.of(leaves, layout)
        leaves = placement.remove(leaves)
        frames = self._frames(leaves, layout)
        is_batch = layout.stacked and layout.count > 1 and is_joinable(leaves, layout)
        if is_batch and frames.weights.count_nonzero() <= _MOST_JOINED * layout.count:
            result = self._joined(call, leaves, frames)
        else:
            result = self._summed(call, leaves, layout, frames)
        shapes = Result.of(self.contract, result.output, leaves)
        return result.with_leaves(placement.restore(from_means(result.leaves, leaves, shapes)))

    def _summed(self, call: Call, leaves: list[Leaf], layout: Layout, frames: Frames) -> Result:
        named = {axis for leaf in leaves for axis, _ in leaf.law.sizes(leaf.shape)}
        axes = [axis for axis in self.contract.group.permuted_axes if axis in named]
        total: list[Leaf] = []
        for weights, inward, outward in self._elements(frames):
            posed, orderings = sort([layout.move(inward, leaf) for leaf in leaves], layout, axes)
            result = call.with_leaves(posed)
            back = [embedded(layout.move(outward, x)) for x in unsort(result.leaves, orderings)]
            total = added(
                total, [replace(leaf, value=layout.weigh(weights, leaf)) for leaf in back]
            )
        return replace(result, leaves=total)

    def _joined(self, call: Call, leaves: list[Leaf], frames: Frames) -> Result:
        """Call the model once, with each frame of each sample as a sample of its own."""
        owner, which = frames.weights.nonzero().T
        count, firsts = len(frames.weights), owner.diff(prepend=owner[:1] - 1) > 0
        tiled = in_context([replace(x, value=x.value[owner]) if x.shape else x for x in leaves])
        parts = (frames.weights, frames.axes, frames.spanned)
        apart = Frames(*(part[owner, which, None] for part in parts))
        result = self._summed(call, tiled, Layout(tiled, self.contract.group, True), apart)

        def summed(rows: Tensor) -> Tensor:
            return rows.new_zeros(count, *rows.shape[1:]).index_add(0, owner.to(rows.device), rows)

        # Outputs without a law pass through as they are in each sample's first frame.
        outputs = self.contract.leaves("outputs", result.output)
        passed = [leaf for leaf in outputs if leaf.shape[:1] == (len(owner),)]
        return Result(
            result.with_leaves(replace(leaf, value=leaf.value[firsts]) for leaf in passed),
            [replace(leaf, value=summed(leaf.value)) for leaf in result.leaves],
        )

    def extra_repr(self) -> str:
        return f"{self.contract.group}, exact"

    def _frames(self, leaves: Sequence[Leaf], layout: Layout) -> Frames:
        rows, owner = _directions(leaves, layout)
        if self.linear.axis is not None:
            rows = rows @ torch.from_numpy(plane_of(self.linear.axis))
        frames = frames_of(rows, owner, layout.count, self.linear.mirrors, self.degree)
        if not frames.spanned.all():
            for leaf in leaves:
                kinds = (field.traits for field in leaf.law.primitives)
                is_fixed = all(kind.spatial or kind.entrywise or kind.classes for kind in kinds)
                if leaf.law.is_moved(layout.group) and not is_fixed:
                    raise InputError(
                        f"The points and vectors lie on a line, which leaves {leaf.name} free to "
                        "rotate about it: there is no frame. Use GroupAverage for this input."
                    )
        return frames

    def _elements(
        self, frames: Frames
    ) -> Iterator[tuple[Tensor, BatchedElements, BatchedElements]]:
        """Yield each frame's weights, the maps into it, and the maps back out."""
        # Dropping the rounding along open axes makes all their completions see one input.
        axes, spanning = frames.axes, frames.axes * frames.spanned[..., None, :]
        if self.linear.axis is not None:
            plane = torch.from_numpy(plane_of(self.linear.axis))
            along = torch.eye(3, dtype=plane.dtype) - plane @ plane.T
            axes, spanning = (plane @ part @ plane.T + along for part in (axes, spanning))
        for frame, weights in enumerate(frames.weights.T):
            outward = BatchedElements.linear(self.contract.group, axes[:, frame])
            yield weights, replace(outward, matrix=spanning[:, frame].mT), outward


def _directions(leaves: Sequence[Leaf], layout: Layout) -> tuple[Tensor, Tensor]:
    """Return every input vector and its sample, each field scaled to unit size within a sample."""
    rows, owners = [], []
    for field, vectors, owner in layout.vectors(leaves):
        if field.traits.odd:
            vectors, owner = torch.cat([vectors, -vectors]), owner.repeat(2)
        squared = layout.mean(vectors.square().sum(1, keepdim=True), owner)
        rows.append(vectors * torch.where(squared > 0, squared, 1.0).rsqrt()[owner])
        owners.append(owner)
    if not rows:
        raise ContractError("Frames need a point, vector, cell or pose input. Use GroupAverage.")
    joined = torch.cat(rows)
    if not joined.isfinite().all():
        raise InputError(
            "The points or vectors hold NaN or infinity, so they have no frame. If that is "
            "padding, give a `mask` input that marks it."
        )
    return joined, torch.cat(owners)
