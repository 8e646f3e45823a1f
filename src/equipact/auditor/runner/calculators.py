"""An ASE calculator as a function from atoms to energy, forces, stress and per-atom energies."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class CalculatorFunction:
    """Each call starts as a fresh calculator's would, except within `reused`."""

    def __init__(self, calculator: Any) -> None:
        self.calculator = calculator
        self._offers = set(calculator.implemented_properties)
        self._refused: set[str] = set()
        self._is_reused = False
        self._moving: Any = None
        nested = (part for part in vars(calculator).values() if type(part) in (dict, list, set))
        self._tables = [(table, table.copy()) for table in (vars(calculator), *nested)]

    def __call__(self, atoms: Any) -> dict[str, Any]:
        if self._moving is None:
            # With no atoms to compare, ASE answers from no cache and no old neighbour list.
            self.calculator.atoms, self.calculator.results = None, {}
            atoms.calc = self.calculator
            self._moving = atoms if self._is_reused else None
        else:
            for key, array in atoms.arrays.items():
                self._moving.arrays[key][...] = array
            self._moving.cell[...] = atoms.cell.array
            atoms = self._moving
        found = {
            "energy": atoms.get_potential_energy(force_consistent="free_energy" in self._offers),
            "forces": atoms.get_forces() if "forces" in self._offers else None,
            "stress": None,
        }
        if "stress" in self._offers and atoms.pbc.all():
            found["stress"] = atoms.get_stress()
        elif atoms.pbc.any() and atoms.cell.rank == 3:
            found["stress"] = self._if_given("stress", atoms.get_stress)
        energies = self._if_given("energies", atoms.get_potential_energies)
        return found if energies is None else found | {"energies": energies}

    @contextmanager
    def reused(self) -> Iterator[None]:
        """As in dynamics: one `Atoms` is moved in place, and the calculator keeps its state."""
        self._is_reused = True
        try:
            yield
        finally:
            self._is_reused, self._moving = False, None

    def restore(self) -> None:
        """Give the calculator the attributes and results that it had at first."""
        for table, saved in self._tables:
            table.clear()
            (table.extend if isinstance(table, list) else table.update)(saved)

    def _if_given(self, name: str, get: Callable[[], Any]) -> Any:
        """Many calculators list a slab's stress or per-atom energies, and refuse them."""
        if name in self._offers - self._refused:
            try:
                return get()
            except (RuntimeError, ValueError):  # ASE's PropertyNotImplementedError is the first
                self._refused.add(name)
        return None


@contextmanager
def calculating(calculator: Any) -> Iterator[CalculatorFunction]:
    """The function. Afterwards the calculator holds the results that it held before."""
    function = CalculatorFunction(calculator)
    try:
        yield function
    finally:
        function.restore()
