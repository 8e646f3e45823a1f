"""Reading laws from their text."""

from equipact.errors import ContractError
from equipact.groups import VOCABULARY as GROUPS
from equipact.groups import syntax
from equipact.laws import cartesian, finite, structure
from equipact.laws.base import Law
from equipact.laws.images import image
from equipact.laws.rep import Rep
from equipact.laws.spherical import irreps

_VOCABULARY = {
    name: getattr(module, name)
    for module, names in (
        (cartesian, "scalar pseudoscalar point vector pseudovector tensor voigt cell"),
        (finite, "regular quotient restricted irrep labels"),
        (structure, "index batch fixed ignore custom"),
    )
    for name in names.split()
} | {"irreps": irreps, "image": image}


def parse_law(law: str | Law) -> Law:
    """Read a law from its text; a `Law` is returned as it is.

    >>> parse_law("(point+4*scalar)[atom]")
    (point + 4*scalar)[atom]
    """
    example = '"vector[atom]", "(point + 4*scalar)[atom]" or \'irreps("2x0e+1x1o")\''
    found = syntax.parse(law, _VOCABULARY, "law", example, GROUPS) if isinstance(law, str) else law
    if not isinstance(found, Law):
        raise ContractError(f"{law!r} is not a whole law. Write it like {example}.")
    return found


def is_storable(law: Law) -> bool:
    """Whether the law's text reads back as the law. That of the user's own law does not."""
    try:
        return list(map(type, parse_law(str(law)).primitives)) == list(map(type, law.primitives))
    except ContractError:
        return False


def parse_rep(rep: str | Law) -> Rep:
    """Read a linear law, the feature type of a layer."""
    found = parse_law(rep)
    if not isinstance(found, Rep) or not found.is_linear:
        raise ContractError(
            f'{found} is not a feature type. Use a sum such as "3*scalar + 8*regular + vector".'
        )
    return found
