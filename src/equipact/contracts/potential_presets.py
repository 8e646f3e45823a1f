"""The contracts of interatomic potentials."""

from typing import Any

from equipact.contracts.claims import CLAIMS, FOR_DYNAMICS
from equipact.contracts.contract import Contract


def potential(
    *, mirrors: bool = True, conservative: bool = True, distinguishes: Any = ()
) -> Contract:
    """An interatomic potential: an ASE calculator, or a function from `ase.Atoms` to a dict.

    Beside E(3) and the order of atoms it claims the identities that every correct potential
    obeys: "conservative", "periodic", "stress", "lattice" and "stateless". If `conservative` is
    false, forces and stress need not be the energy's derivatives. Without `mirrors` the group is
    SE(3), for a model that is built with no parity.
    """
    identities = [name for name in CLAIMS if name not in FOR_DYNAMICS]
    return _claiming(identities, mirrors, conservative, distinguishes)


def potential_md(
    *, mirrors: bool = True, conservative: bool = True, distinguishes: Any = ()
) -> Contract:
    """`potential`, with what dynamics needs beside: "smooth", "additive" and "repulsive".

    >>> potential_md().claims[-3:]
    ('smooth', 'additive', 'repulsive')
    """
    return _claiming(list(CLAIMS), mirrors, conservative, distinguishes)


def _claiming(claims: list[str], mirrors: bool, conservative: bool, distinguishes: Any) -> Contract:
    per_atom = ("numbers", "masses", "initial_charges", "initial_magmoms")
    return Contract(
        f"{'E' if mirrors else 'SE'}(3) * S(atom)",
        inputs={"positions": "point[atom]", "cell": "cell", "momenta": "vector[atom]"}
        | dict.fromkeys(per_atom, "scalar[atom]"),
        outputs={"energy": "scalar", "forces": "vector[atom]", "stress": "voigt"},
        distinguishes=distinguishes,
        claims=[name for name in claims if conservative or name not in ("conservative", "stress")],
    )


POTENTIALS = {"potential": potential, "potential-md": potential_md}
