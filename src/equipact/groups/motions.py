"""Translations, scaling and pixel shifts."""

from dataclasses import dataclass
from typing import final

import numpy as np

from equipact.errors import ContractError
from equipact.groups.base import MAX_DIM, Domain, Group, Probe
from equipact.groups.element import Element
from equipact.groups.rotations import SO, O
from equipact.utils.arguments import whole_number

_FAR = 100  # in units of the cloud's own size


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
    """Cyclic shifts of an image by multiples of `step` pixels."""

    step: int = 1
    kind = "shift"

    def __post_init__(self) -> None:
        whole_number("The step of a shift", self.step, 1, 65_536, ContractError)

    def probes(self, rng: np.random.Generator, domain: Domain, trials: int) -> list[Probe]:
        counts = [max(2, size // self.step) for size in domain.canvas or (16 * self.step,) * 2]
        multiples = [(1, 0), (0, 1), (counts[0] // 2, counts[1] // 2)]
        multiples += [
            (int(rng.integers(1, counts[0])), int(rng.integers(1, counts[1])))
            for _ in range(max(1, trials // 2))
        ]
        return [
            Probe(
                self.label,
                Element(shift=(self.step * x, self.step * y), canvas=domain.canvas, group=self),
            )
            for x, y in dict.fromkeys(multiples)
        ]

    def __str__(self) -> str:
        return f"Shift({self.step})"


Scale = Scaling()


def SE(n: int) -> Group:
    """Rotations and translations of n dimensions."""
    return SO(n) * T(n)


def E(n: int) -> Group:
    """Rotations, reflections and translations of n dimensions."""
    return O(n) * T(n)
