"""Averages over batches of unequal size, and results by class."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor


class Means:
    """Running means over every element that is added, kept in float64.

    >>> means = Means()
    >>> means.add(mae=torch.tensor([1.0, 2.0]))
    >>> means.add(mae=torch.tensor([6.0]))
    >>> means.result()
    {'mae': 3.0}
    """

    def __init__(self) -> None:
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._counts: defaultdict[str, int] = defaultdict(int)

    def add(self, **values: Tensor) -> None:
        for name, value in values.items():
            self._sums[name] += value.detach().cpu().double().sum().item()
            self._counts[name] += value.numel()

    def result(self) -> dict[str, float]:
        return {name: self._sums[name] / count for name, count in self._counts.items() if count}


def confusion_matrix(labels: Tensor, predicted: Tensor, classes: int) -> Tensor:
    """Count each (true class, predicted class), in float64."""
    counts = torch.bincount(labels * classes + predicted, minlength=classes**2)
    return counts.view(classes, classes).double()


def by_class(
    classes: Sequence[str], confusion: Tensor, unit: str, **others: Tensor
) -> dict[str, float]:
    """Return "recall/cat" and the like. A share of nothing is left out.

    >>> by_class(["cat", "dog"], torch.tensor([[3.0, 0], [1, 0]]), "images")["precision/cat"]
    0.75
    """
    hits, true, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    shares = {**others, "recall": hits / true, "precision": hits / predicted}
    return {
        f"{name}/{label}": value.item()
        for name, values in {unit: true, "predicted": predicted, **shares}.items()
        for label, value in zip(classes, values, strict=True)
        if not value.isnan()
    }
