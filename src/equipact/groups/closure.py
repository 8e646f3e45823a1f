"""All the products of a set of matrices."""

import numpy as np

from equipact.errors import ContractError
from equipact.groups.element import Array

MAX_ELEMENTS = 4_096


def fingerprint(matrix: Array) -> bytes:
    """Equal for matrices that differ by rounding. The offset keeps round values off bin edges."""
    return bytes(np.floor(matrix * 1e5 + 0.3183).astype(np.int64).tobytes())


def close(generators: Array) -> list[Array]:
    """The finite group that (k, n, n) generators make, the identity first."""
    matrices = [np.eye(generators.shape[-1])]
    known = {fingerprint(matrices[0]): matrices[0]}
    for matrix in matrices:
        for candidate in generators @ matrix:
            if len(matrices) > MAX_ELEMENTS or np.abs(candidate).max() > 1e6:
                raise ContractError(
                    f"These matrices generate more than {MAX_ELEMENTS:,} elements, the limit. "
                    "If the group is finite, give them to full float64 precision; "
                    "if it is continuous, give its Lie generators as `lie=`."
                )
            twin = known.setdefault(fingerprint(candidate), candidate)
            if twin is candidate:
                matrices.append(candidate)
            elif (error := np.abs(twin - candidate).max()) > 1e-11:
                raise ContractError(
                    f"These matrices form a group only to within {error:.0e}, which would be "
                    "blamed on the model. Give them to full float64 precision."
                )
    return matrices
