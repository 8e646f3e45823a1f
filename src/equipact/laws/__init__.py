"""Laws: how a value changes under a group."""

from equipact.laws.base import Axes, Law, Traits
from equipact.laws.batched import BatchedElements
from equipact.laws.cartesian import (
    cell,
    point,
    pseudoscalar,
    pseudovector,
    scalar,
    tensor,
    vector,
    voigt,
)
from equipact.laws.finite import irrep, labels, quotient, regular
from equipact.laws.images import Image, image
from equipact.laws.rep import Rep, Sum, direct_sum
from equipact.laws.rep_text import parse_rep, restricted
from equipact.laws.spherical import Wigner, irreps
from equipact.laws.structure import batch, custom, fixed, ignore, index
from equipact.laws.text import is_storable, parse_law

__all__ = [
    "Axes",
    "BatchedElements",
    "Image",
    "Law",
    "Rep",
    "Sum",
    "Traits",
    "Wigner",
    "batch",
    "cell",
    "custom",
    "direct_sum",
    "fixed",
    "ignore",
    "image",
    "index",
    "irrep",
    "irreps",
    "is_storable",
    "labels",
    "parse_law",
    "parse_rep",
    "point",
    "pseudoscalar",
    "pseudovector",
    "quotient",
    "regular",
    "restricted",
    "scalar",
    "tensor",
    "vector",
    "voigt",
]
