"""Reading representations from their text, for the laws and layers that are built on one."""

from collections.abc import Mapping
from typing import Any

from equipact.errors import ContractError
from equipact.groups import VOCABULARY as GROUPS
from equipact.groups import Group, parse_group, syntax
from equipact.laws import cartesian, finite, locations, poses, spherical, structure, user_matrices
from equipact.laws.base import Law
from equipact.laws.rep import Rep


def read(law: str | Law, vocabulary: Mapping[str, Any]) -> Law:
    example = '"vector[atom]", "(point + 4*scalar)[atom]" or \'irreps("2x0e+1x1o")\''
    found = syntax.parse(law, vocabulary, "law", example, GROUPS) if isinstance(law, str) else law
    if not isinstance(found, Law):
        raise ContractError(f"{law!r} is not a whole law. Write it like {example}.")
    return found


def parse_rep(rep: str | Law) -> Rep:
    """Read a linear representation, the feature type of a layer."""
    found = read(rep, VOCABULARY)
    if not isinstance(found, Rep) or not found.is_linear:
        raise ContractError(
            f'{found} is not a feature type. Use a sum such as "3*scalar + 8*regular + vector".'
        )
    return found


def restricted(law: str | Rep, parent: str | Group) -> finite.Restricted:
    """The restriction of a representation of `parent` to a subgroup, with the parent's channels.

    >>> restricted("regular", "D(4)").size(parse_group("C(4)"))
    8
    """
    return finite.Restricted(parse_rep(law), parse_group(parent))


def exported(*modules: Any) -> dict[str, Any]:
    """Each module's `__all__` names the laws that it adds to the text form."""
    return {name: getattr(module, name) for module in modules for name in module.__all__}


VOCABULARY = exported(cartesian, finite, locations, poses, spherical, structure, user_matrices)
VOCABULARY |= {"restricted": restricted}
