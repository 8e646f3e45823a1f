"""Averages over batches of unequal size."""

from collections import defaultdict

from torch import Tensor


class Means:
    """Running means over every element that is added, kept in float64.

    >>> import torch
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
