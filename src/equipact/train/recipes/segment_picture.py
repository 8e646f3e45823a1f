"""A picture of some images beside their masks and a network's predictions."""

from collections.abc import Sequence

import numpy as np
from matplotlib.patches import Patch

from equipact.data.masks import class_colours
from equipact.render.plots import figure, picture, plain
from equipact.train.recipes.segment_data import IGNORED

_COLUMNS = ("image", "mask", "prediction", "errors")
_IGNORED_COLOUR = (255, 255, 255)
_MOST_PIXELS_A_SIDE = 600
_MOST_IN_LEGEND = 21


def draw_examples(examples: Sequence[Sequence[np.ndarray]], classes: Sequence[str]) -> bytes:
    """Draw a row for each (image, mask, prediction). A volume shows its most labelled slice."""
    colours = np.concatenate([class_colours(len(classes)), [_IGNORED_COLOUR]]) / 255
    rows = [_plane(*example) for example in examples]
    heights = [np.clip(mask.shape[0] / mask.shape[1], 0.25, 2) for _, mask, _ in rows]
    drawn = figure(9, 2.2 * sum(heights) + 0.8)
    grid = drawn.subplots(len(rows), len(_COLUMNS), squeeze=False, height_ratios=heights)
    for axes, (image, mask, prediction) in zip(grid, rows, strict=True):
        shown, ignored = _stretched(image), mask == IGNORED
        wrong = ((mask != prediction) & ~ignored)[..., None]
        errors = np.where(wrong, (1, 0, 0), 0.5 + shown.mean(2, keepdims=True) / 2)
        panels = (shown, colours[np.where(ignored, -1, mask)], colours[prediction], errors)
        for panel, values in zip(axes, panels, strict=True):
            panel.imshow(values, interpolation="nearest")
            panel.set(xticks=[], yticks=[])
    for panel, title in zip(grid[0], _COLUMNS, strict=True):
        panel.set_title(title)
    entries = list(zip(classes, colours, strict=False))[:_MOST_IN_LEGEND]
    if any((mask == IGNORED).any() for _, mask, _ in rows):
        entries.append(("ignored", colours[-1]))
    keys = [Patch(facecolor=colour, edgecolor="grey") for _, colour in entries]
    names = [plain(name) for name, _ in entries]
    drawn.legend(keys, names, loc="outside lower center", ncols=6, frameon=False)
    return picture(drawn, "").png


def _plane(image: np.ndarray, mask: np.ndarray, prediction: np.ndarray) -> Sequence[np.ndarray]:
    if mask.ndim == 3:
        depth = (mask > 0).sum((1, 2)).argmax()
        image, mask, prediction = image[:, depth], mask[depth], prediction[depth]
    step = -(-max(mask.shape) // _MOST_PIXELS_A_SIDE)
    return [values[..., ::step, ::step] for values in (image, mask, prediction)]


def _stretched(image: np.ndarray) -> np.ndarray:
    """Return the first three bands as colour, or the first as grey, at full contrast."""
    bands = image[:3] if len(image) >= 3 else image[[0, 0, 0]]
    low, high = np.percentile(
        bands, [0.5, 99.5], axis=None if len(image) == 3 else (1, 2), keepdims=True
    )
    scaled: np.ndarray = (bands - low) / np.where(high > low, high - low, 1)
    return np.moveaxis(scaled.clip(0, 1), 0, -1)
