"""What relaxed models and layers share: the weight of the free path, and the cap on it."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn

from equipact.errors import InputError

Weight: TypeAlias = float | Literal["learnt"] | Callable[[int], float]

_FIRST_LEARNT_WEIGHT = 0.1


class Relaxation(nn.Module):
    """A weight from 0 (strict) to 1 that is fixed, a function of the step, or learnt."""

    steps: Tensor

    def __init__(self, weight: Weight, cap: float | None) -> None:
        super().__init__()
        if cap is not None and not (isinstance(cap, Real) and 0 < cap < math.inf):
            raise InputError(f"cap must be a positive number or None, got {cap!r}.")
        self.cap, self.rule = cap, weight
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))
        learnt = isinstance(weight, str) and weight.lower() in ("learnt", "learned")
        self.raw = nn.Parameter(torch.tensor(_FIRST_LEARNT_WEIGHT)) if learnt else None
        self.weight()

    def weight(self) -> Tensor:
        if self.raw is not None:
            # Unlike a sigmoid, this reaches 0, and has a gradient on the way there.
            return self.raw.tanh().abs()
        value = self.rule(int(self.steps)) if callable(self.rule) else self.rule
        if not (isinstance(value, Real) and 0 <= float(value) <= 1):
            raise InputError(
                'weight must be a number from 0 to 1, "learnt", or a function that maps the step '
                f"to such a number; got {value!r}."
            )
        return torch.tensor(float(value), dtype=torch.float64)

    def limit(self, size: Tensor) -> Tensor:
        """Return the factor that brings a length down to the cap, and leaves shorter ones."""
        return torch.ones_like(size) if self.cap is None else self.cap / size.clamp_min(self.cap)

    def extra_repr(self) -> str:
        return f"weight={self.weight().item():.3g}, cap={self.cap}"
