"""The contracts of interatomic potentials."""

from typing import Any

from equipact.contracts.contract import Contract


def potential(
    *, mirrors: bool = True, conservative: bool = True, distinguishes: Any = ()
) -> Contract:
    """An interatomic potential: an ASE calculator, or a function from `ase.Atoms` to a dict.

    Beside E(3) and the order of atoms it claims that forces are minus the energy's gradient,
    unless `conservative` is false, and that wrapping atoms or doubling the cell changes nothing.
    Without `mirrors` the group is SE(3), for a model that is built with no parity.
    """
    per_atom = ("numbers", "masses", "initial_charges", "initial_magmoms")
    return Contract(
        f"{'E' if mirrors else 'SE'}(3) * S(atom)",
        inputs={"positions": "point[atom]", "cell": "cell", "momenta": "vector[atom]"}
        | dict.fromkeys(per_atom, "scalar[atom]"),
        outputs={"energy": "scalar", "forces": "vector[atom]", "stress": "voigt"},
        distinguishes=distinguishes,
        claims=("conservative", "periodic") if conservative else ("periodic",),
    )


POTENTIALS = {"potential": potential}
