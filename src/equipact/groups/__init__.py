"""Groups and their elements."""

from equipact.errors import ContractError
from equipact.groups import syntax
from equipact.groups.base import Domain, Group, Probe, product
from equipact.groups.cube import Cube
from equipact.groups.element import Element
from equipact.groups.factor import Factor
from equipact.groups.generated import Generated, generated
from equipact.groups.haar import HaarSampler
from equipact.groups.lorentz import Lorentz
from equipact.groups.motions import SE, E, Scale, Shift, T
from equipact.groups.permutations import S
from equipact.groups.rotations import SO, C, D, O, Orthogonal, Polygon

__all__ = [
    "SE",
    "SO",
    "C",
    "Cube",
    "D",
    "Domain",
    "E",
    "Element",
    "Factor",
    "Generated",
    "Group",
    "HaarSampler",
    "Lorentz",
    "O",
    "Orthogonal",
    "Polygon",
    "Probe",
    "S",
    "Scale",
    "Shift",
    "T",
    "generated",
    "parse_group",
    "product",
]

VOCABULARY: dict[str, object] = {
    build.__name__: build for build in (SO, O, T, SE, E, C, D, Cube, S, Shift, generated)
} | {"Scale": Scale, "Lorentz": Lorentz}


def parse_group(group: str | Group) -> Group:
    """Read a group from its text; a `Group` is returned as it is.

    >>> parse_group("S(atom) * E(3)")
    E(3) * S(atom)
    """
    example = '"E(3) * S(atom)"'
    found = (
        syntax.parse(group, VOCABULARY, "group", example, {}) if isinstance(group, str) else group
    )
    if not isinstance(found, Group):
        raise ContractError(f"{group!r} is not a whole group. Write it like {example}.")
    return found
