"""The plots of an evaluation."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from equipact.render import Picture, plots

TASKS = ("invariant", "equivariant")
History = Sequence[Mapping[str, float]]


def routing(weights: Mapping[str, list[list[float]]]) -> Picture:
    """A heat map of each encoder's mean weights, by task and expert."""
    widest = max(len(rows[0]) for rows in weights.values())
    figure = plots.figure(min(12, 2.5 + 0.5 * widest), 0.2 + 1.35 * len(weights))
    panels = figure.subplots(len(weights), squeeze=False)[:, 0]
    for axes, (name, rows) in zip(panels, weights.items(), strict=True):
        values = np.array(rows)
        axes.imshow(values, cmap="Blues", vmin=0, aspect="auto")
        for (row, column), value in np.ndenumerate(values):
            colour = "white" if value > 0.6 * values.max() else "black"
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", size=8, color=colour)
        axes.set_xticks(range(values.shape[1]), [str(k + 1) for k in range(values.shape[1])])
        axes.set_yticks(range(2), TASKS)
        axes.set_title(plots.plain(name), size=10)
    panels[-1].set_xlabel("expert")
    return plots.picture(figure, "The mean weight that each task gives to each expert.")


def convergence(histories: Mapping[str, History]) -> Picture:
    """Each head's loss against the epoch, and nearest-neighbour accuracy if it was tracked."""
    titles = {task: f"{task} loss" for task in TASKS} | {"knn": "nearest-neighbour accuracy, %"}
    keys = [k for k in titles if any(f"validation_{k}" in rows[0] for rows in histories.values())]
    figure = plots.figure(max(5, 3.2 * len(keys)), 3.2)
    panels = figure.subplots(1, len(keys), squeeze=False)[0]
    for axes, key in zip(panels, keys, strict=True):
        for number, rows in enumerate(histories.values()):
            for column, style in ((f"validation_{key}", ".-"), (f"train_{key}", ":")):
                if column in rows[0]:
                    points = np.array([[row["epoch"], row[column]] for row in rows])
                    axes.plot(*points.T, style, color=f"C{number}")
        axes.set_xlabel("epoch")
        axes.set_title(titles[key], size=10)
    names = [plots.plain(name) for name in histories]
    figure.legend(panels[0].lines[::2], names, loc="outside lower center", ncols=4, frameon=False)
    return plots.picture(figure, "Solid lines are on validation images, dotted ones in training.")


def retrieval(
    name: str, spaces: Mapping[str, list[list[str]]], thumbnails: Mapping[str, Tensor]
) -> Picture:
    """A row for each space. In each panel the query is left of its nearest neighbours."""
    queries = len(spaces["encoder"])
    figure = plots.figure(9, 0.35 + 0.5 * len(spaces))
    for query, axes in enumerate(figure.subplots(1, queries, gridspec_kw={"wspace": 0.08})):
        strips = [_strip([thumbnails[key] for key in grid[query]]) for grid in spaces.values()]
        axes.imshow(np.concatenate(strips), interpolation="nearest")
        middles = (np.arange(len(spaces)) + 0.5) * len(strips[0])
        axes.set_yticks(*(([],) if query else (middles, list(spaces))))
        width = strips[0].shape[1]
        axes.set_xticks([0.09 * width, 0.61 * width], ["query", "nearest"], size=9)
        axes.set_frame_on(False)
        axes.tick_params(length=0, labeltop=True, labelbottom=False)
    return plots.picture(figure, f"{name}: {queries} queries, each with its nearest images.")


def _strip(pictures: list[Tensor]) -> np.ndarray:
    side = pictures[0].shape[-1]
    gap = max(1, side // 16)
    tiles = [
        np.pad(
            picture.movedim(0, -1).clamp(0, 1).numpy(),
            ((0, gap), (0, gap if place else 4 * gap), (0, 0)),
            constant_values=1,
        )
        for place, picture in enumerate(pictures)
    ]
    return np.concatenate(tiles, axis=1)
