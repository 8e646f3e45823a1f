"""Reading laws from their text."""

from equipact.errors import ContractError
from equipact.laws import images, patches, rep_text
from equipact.laws.base import Law

_VOCABULARY = rep_text.VOCABULARY | rep_text.exported(images, patches)


def parse_law(law: str | Law) -> Law:
    """Read a law from its text; a `Law` is returned as it is.

    >>> parse_law("(point+4*scalar)[atom]")
    (point + 4*scalar)[atom]
    """
    return rep_text.read(law, _VOCABULARY)


def is_storable(law: Law) -> bool:
    """Whether the law's text reads back as the law. That of the user's own law does not."""
    try:
        return list(map(type, parse_law(str(law)).primitives)) == list(map(type, law.primitives))
    except ContractError:
        return False
