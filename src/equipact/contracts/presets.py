"""Contracts for the usual cases.

>>> image_classifier("D(1)")
Contract('D(1)', inputs='image', outputs='scalar')
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from equipact.contracts.containers import children
from equipact.contracts.contract import Contract
from equipact.contracts.leaves import pair
from equipact.contracts.potential_presets import POTENTIALS, potential, potential_md
from equipact.errors import ContractError, suggest
from equipact.groups import Group
from equipact.laws import box, image, keypoint, labels
from equipact.laws.images import likely_dim
from equipact.utils.arguments import whole_number

__all__ = [
    "dense_image",
    "detector",
    "graph",
    "image_classifier",
    "keypoints",
    "point_cloud",
    "potential",
    "potential_md",
    "segmentation",
]

_POSITION_NAMES = ("pos", "positions", "coors", "coords", "coordinates", "points", "xyz")
_FEATURE_NAMES = ("x", "h", "z", "feats", "features", "numbers", "mask")


def point_cloud(
    outputs: Any = "scalar",
    *,
    positions: str = "pos",
    features: Sequence[str] = (),
    batched: bool = False,
    dim: int = 3,
    mirrors: bool = True,
    distinguishes: Any = (),
) -> Contract:
    """A model of points, (nodes, dim), or (batch, nodes, dim) if `batched`. The axis is `node`.

    With no `features` the example is the one array. Otherwise it is a dict or PyG `Data` with
    the `positions`, the scalar `features`, and optionally `batch`, `edge_index` and `y`.
    """
    axes = "[_, node]" if batched else "[node]"
    inputs: Any = f"point{axes}"
    if features:
        names = [features] if isinstance(features, str) else features
        inputs = {positions: inputs, **dict.fromkeys(names, f"scalar{axes}")}
        inputs |= {"batch": "batch(node)", "edge_index": "index(node)", "y": "fixed"}
    group = f"{'E' if mirrors else 'SE'}({dim}) * S(node)"
    return Contract(group, inputs, outputs, distinguishes=distinguishes)


def graph(outputs: Any = "scalar[node]", *, distinguishes: Any = ()) -> Contract:
    """A graph model with PyG's names, as arguments or in a `Data`. Nodes and edges are permuted."""
    inputs = {"x": "scalar[node]", "edge_index": "index(node, edge)", "batch": "batch(node)"}
    inputs |= dict.fromkeys(("edge_attr", "edge_weight", "edge_type"), "scalar[edge]")
    return Contract(
        "S(node) * S(edge)", inputs | {"y": "fixed"}, outputs, distinguishes=distinguishes
    )


def image_classifier(
    group: str | Group = "D(4)", *, flip: Sequence[int] | None = None, distinguishes: Any = ()
) -> Contract:
    """Scores that no element changes. With `flip`, a mirror turns class i into `flip[i]`."""
    return Contract(
        group, "image", "scalar" if flip is None else labels(flip), distinguishes=distinguishes
    )


def dense_image(group: str | Group = "D(4)", outputs: Any = "image") -> Contract:
    """An image out that turns with the image in. For a flow field give `"image(vector)"`."""
    return Contract(group, "image", outputs)


def segmentation(
    group: str | Group | None = None, *, dim: int = 2, flip: Sequence[int] | None = None
) -> Contract:
    """Scores or classes for each pixel under D(4), or with `dim=3` each voxel under Cube(48).

    With `flip`, a reflection turns class i into `flip[i]`, as it does the left kidney.
    """
    usual = "D(4)" if whole_number("dim", dim, 2, 3, ContractError) == 2 else "Cube(48)"
    return Contract(group or usual, "image", image if flip is None else image(labels(flip)))


def detector(group: str | Group = "D(1)", *, flip: Sequence[int] | None = None) -> Contract:
    """torchvision's layout: a dict of `boxes`, or a list of such dicts, in any order.

    Its `scores`, `labels` and `masks` are checked too, where it has them. With `flip`, a
    reflection turns label i into `flip[i]`.
    """
    outputs = {"boxes": box["found"]} | ({} if flip is None else {"labels": labels(flip)["found"]})
    return Contract(group, "image", outputs, unordered="found")


def keypoints(
    group: str | Group = "D(1)", *, pairs: Sequence[Sequence[int]] = (), heatmaps: int = 0
) -> Contract:
    """(..., keypoints, 2) as (column, row). A reflection swaps the left-right `pairs`.

    For a model that gives one map for each keypoint, set `heatmaps` to their number.

    >>> keypoints(pairs=[(1, 2)], heatmaps=3).outputs
    image(labels(flip=[0, 2, 1]))
    """
    law = keypoint(pairs)
    return Contract(group, "image", image(labels(law.flip(heatmaps))) if heatmaps else law)


def named(name: str, example: Any = None) -> Contract:
    """The preset of this name. "point-cloud" and "segmentation" look at the example's shape."""
    builders: dict[str, Callable[[], Contract]] = {
        **POTENTIALS,
        "point-cloud": lambda: _point_cloud_like(example),
        "graph": graph,
        "image-classifier": image_classifier,
        "dense-image": dense_image,
        "segmentation": lambda: segmentation(dim=3 if _is_volume(example) else 2),
        "detector": detector,
        "keypoints": keypoints,
    }
    key = name.casefold().replace("_", "-")
    if key not in builders:
        raise ContractError(f"{name!r} is no contract file and no preset. {suggest(key, builders)}")
    return builders[key]()


def _is_volume(example: Any) -> bool:
    return any(likely_dim(image, leaf.shape) == 3 for leaf in pair(image, example, "inputs"))


def _point_cloud_like(example: Any) -> Contract:
    if example is None:
        return point_cloud()
    parts = children(example) or {0: example}
    positions = next((key for key in _POSITION_NAMES if key in parts), None)
    if positions is None and len(parts) > 1:
        raise ContractError(
            f"The point-cloud preset finds no positions among {list(parts)}. "
            'Name them "pos", or write a contract.'
        )
    points = parts[positions] if positions else next(iter(parts.values()))
    shape = tuple(getattr(points, "shape", None) or np.shape(points))
    if len(shape) not in (2, 3):
        raise ContractError(f"Points are (nodes, dim) or (batch, nodes, dim), got shape {shape}.")
    features = [key for key in _FEATURE_NAMES if key in parts] if len(parts) > 1 else []
    return point_cloud(
        positions=positions or "pos",
        features=features or (_FEATURE_NAMES[:1] if len(parts) > 1 else ()),
        batched=len(shape) == 3,
        dim=shape[-1],
    )
