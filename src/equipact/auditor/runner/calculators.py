"""An ASE calculator as a function from atoms to energy, forces and stress."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def calculating(calculator: Any) -> Iterator[Callable[[Any], dict[str, Any]]]:
    """The function. Afterwards the calculator holds the results that it held before."""
    offers = calculator.implemented_properties

    def calculate(atoms: Any) -> dict[str, Any]:
        # With no atoms to compare, ASE answers from no cache and no old neighbour list.
        calculator.atoms, calculator.results = None, {}
        atoms.calc = calculator
        return {
            "energy": atoms.get_potential_energy(force_consistent="free_energy" in offers),
            "forces": atoms.get_forces() if "forces" in offers else None,
            "stress": atoms.get_stress() if "stress" in offers and atoms.pbc.all() else None,
        }

    before = dict(vars(calculator))
    try:
        yield calculate
    finally:
        vars(calculator).clear()
        vars(calculator).update(before)
