"""Elements from the atom names of PDB and GRO files, where CA may be carbon or calcium."""

import re
from collections.abc import Sequence

from equipact.errors import InputError, require
from equipact.utils.notices import Notices

VIRTUAL_SITE = ""
_LIGHT = "HCNOSP"
_AMINO_ACIDS = (
    "ALA ARG ASN ASP CYS GLN GLU GLY HIS ILE LEU LYS MET PHE PRO SER THR TRP TYR VAL "
    "HID HIE HIP HSD HSE HSP CYX CYM ASH GLH LYN MSE SEC UNK"
)
_CHARMM_IONS = {
    **{"SOD": "Na", "CLA": "Cl", "POT": "K", "CAL": "Ca", "CES": "Cs"},
    **{"LIT": "Li", "RUB": "Rb", "BAR": "Ba", "CAD": "Cd"},
}
_VIRTUAL = re.compile(r"M|MW|OM|EPW?|LP[A-Z]?|MN|MCH|DW|DUM")  # Beside their numbers.
# In an organic residue these are a light atom and its place, as in CA, the alpha carbon.
_PLACES = re.compile(r"[CNOSP][ABDEGHZ]|H[A-Z]|C[FMNS]|N[OP]|OS|PO|SM")
_ALWAYS_HEAVY = ("CL", "SI", "SE")


def residue_elements(
    names: Sequence[str], residue: str, source: str, notices: Notices
) -> list[str]:
    """Return the symbol of each atom of one residue, or `VIRTUAL_SITE`.

    A name from a PDB file that aligns its names is given with its leading blank.
    """
    symbols = require("ase.data", "atoms").atomic_numbers
    words = [next(iter(re.findall("[A-Za-z]+", name)), "") for name in names]
    certain = {w[:1].upper() for w in words if len(w) < 2 or w[:2].title() not in symbols}
    is_protein = any(code in _AMINO_ACIDS.split() for code in (residue[:3], residue[1:]))
    is_organic = is_protein or (len(names) > 1 and bool(certain & set("CH")))
    found = []
    for name, word in zip(names, words, strict=True):
        upper, one, two = word.upper(), word[:1].upper(), word[:2].title()
        is_manganese = upper == "MN" and not is_protein
        if len(names) == 1 and upper in _CHARMM_IONS and not is_protein:
            symbol = _CHARMM_IONS[upper]
        elif len(names) > 1 and _VIRTUAL.fullmatch(word) and not is_manganese:
            notices.add(source, f"virtual sites, such as {name.strip()}, are dropped.")
            symbol = VIRTUAL_SITE
        elif len(word) < 2 or two not in symbols:
            symbol = "H" if one == "D" else one
        elif word[:2] == two or one not in _LIGHT or upper[:2] in _ALWAYS_HEAVY or not is_organic:
            symbol = two
        elif _PLACES.match(upper) or name.startswith(" ") or len(word) > 2:
            symbol = one
        else:
            raise InputError(
                f"{source}: the atom {name.strip()} of {residue} could be {one} or {two}. Write "
                f"its name as {two} or {one}1, or in a PDB file its element in columns 77 and 78."
            )
        if symbol not in (*symbols, VIRTUAL_SITE) or not word or symbol == "X":
            raise InputError(f"{source}: the atom name {name.strip()!r} names no element.")
        if word not in (one, two) and one in _LIGHT and two in symbols and not is_protein:
            notices.add(source, f"the atom name {word} in {residue or 'it'} is read as {symbol}.")
        found.append(symbol)
    notices.add(source, "no elements are stated, so they are taken from the atoms' names.")
    return found
