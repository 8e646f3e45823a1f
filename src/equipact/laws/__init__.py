"""Laws: how a value changes under a group."""

from equipact.laws.base import Axes, Law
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
from equipact.laws.locations import box, keypoint
from equipact.laws.patches import tokens
from equipact.laws.poses import pose, quaternion, rotation
from equipact.laws.rep import Rep, Sum, direct_sum
from equipact.laws.rep_text import parse_rep, restricted
from equipact.laws.spherical import Wigner, irreps
from equipact.laws.structure import batch, custom, fixed, ignore, index, mask
from equipact.laws.text import is_storable, parse_law
from equipact.laws.traits import Traits
from equipact.laws.user_matrices import representation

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
    "box",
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
    "keypoint",
    "labels",
    "mask",
    "parse_law",
    "parse_rep",
    "point",
    "pose",
    "pseudoscalar",
    "pseudovector",
    "quaternion",
    "quotient",
    "regular",
    "representation",
    "restricted",
    "rotation",
    "scalar",
    "tensor",
    "tokens",
    "vector",
    "voigt",
]
