"""Translations, scaling and pixel shifts."""

from dataclasses import KW_ONLY, dataclass
from typing import final

import numpy as np

from equipact.errors import ContractError
from equipact.groups.base import MAX_DIM, Domain, Group, Probe
from equipact.groups.element import Element
from equipact.groups.rotations import SO, O
from equipact.utils.arguments import whole_number

_FAR = 100  # in units of the cloud's own size
_MAX_PIXELS = 65_536


@final
@dataclass(frozen=True, repr=False)
class T(Group):
    """Translations of n dimensions."""

    n: int
    kind = "translation"

    def __post_init__(self) -> None:
        whole_number("The dimension", self.n, 1, MAX_DIM, ContractError)

    @property
    def dim(self) -> int:
        return self.n

    def probes(self, rng: np.random.Generator, domain: Domain, trials: int) -> list[Probe]:
        length = domain.length
        steps = [float(f"{length:.0e}") * np.eye(self.n)[0]]
        steps += [size * length * rng.normal(size=self.n) for size in (0.01, _FAR)]
        if domain.centre is not None and np.linalg.norm(domain.centre) > 3 * length:
            # Far from the origin a saturating fault looks constant, so move the cloud back to it.
            steps.append(length * rng.normal(size=self.n) - domain.centre)
        steps += [length * rng.normal(size=self.n) for _ in range(max(1, trials // 4))]
        return [Probe(self.label, Element(translation=step, group=self)) for step in steps]

    def __str__(self) -> str:
        return f"T({self.n})"


@final
@dataclass(frozen=True, repr=False)
class Scaling(Group):
    """Uniform scaling about the origin. Each law states its degree."""

    kind = "scale"

    def probes(self, rng: np.random.Generator, domain: Domain, trials: int) -> list[Probe]:
        factors = [2.0, 1.01, 0.1, 10.0, *np.exp(rng.uniform(-1, 1, max(1, trials // 4)))]
        return [Probe(self.label, Element(scale=float(factor), group=self)) for factor in factors]

    def __str__(self) -> str:
        return "Scale"


@final
@dataclass(frozen=True, repr=False)
class Shift(Group):
    """Cyclic shifts by multiples of `step` pixels, along the last `dim` axes of an `image`.

    `dim` is 1 for a signal (N, C, L), 2 by default, and 3 for a volume. Pixels within `margin` of
    an edge, before or after the shift, are not compared: give the receptive field's radius to
    audit a network that pads with zeros.

    >>> Shift(2, dim=3, margin=4)
    Shift(2, dim=3, margin=4)
    """

    step: int = 1
    _: KW_ONLY
    dim: int | None = None
    margin: int = 0
    kind = "shift"

    def __post_init__(self) -> None:
        whole_number("The step of a shift", self.step, 1, _MAX_PIXELS, ContractError)
        whole_number("The margin of a shift", self.margin, 0, _MAX_PIXELS, ContractError)
        if self.dim is not None and whole_number("dim", self.dim, 1, 3, ContractError) == 2:
            object.__setattr__(self, "dim", None)

    def probes(self, rng: np.random.Generator, domain: Domain, trials: int) -> list[Probe]:
        dim = self.dim or 2
        counts = [max(2, size // self.step) for size in domain.canvas or (16 * self.step,) * dim]
        multiples = [*np.eye(dim, dtype=int).tolist(), [count // 2 for count in counts]]
        multiples += [
            [int(rng.integers(1, count)) for count in counts] for _ in range(max(1, trials // 2))
        ]
        shifts = dict.fromkeys(tuple(self.step * n for n in multiple) for multiple in multiples)
        elements = (Element(shift=shift, canvas=domain.canvas, group=self) for shift in shifts)
        return [Probe(self.label, g) for g in elements]

    def __str__(self) -> str:
        options = {"dim": self.dim, "margin": self.margin}
        return f"Shift({self.step}{''.join(f', {k}={v}' for k, v in options.items() if v)})"


Scale = Scaling()


def SE(n: int) -> Group:
    """Rotations and translations of n dimensions."""
    return SO(n) * T(n)


def E(n: int) -> Group:
    """Rotations, reflections and translations of n dimensions."""
    return O(n) * T(n)
