"""Transformations in words."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

_WAYS = ("right", "down", "in depth")


def describe_vector(vector: NDArray[Any]) -> str:
    return "(" + ", ".join(f"{entry + 0.0:.3g}" for entry in vector.round(12)) + ")"


def describe_permutation(axis: str, order: NDArray[Any]) -> str:
    moved = np.flatnonzero(order != np.arange(len(order)))
    if len(moved) == 2:
        return f"swap of {axis} {moved[0]} and {moved[1]}"
    return f"reordering of {len(moved)} along {axis}" if len(moved) else ""


def describe_shift(shift: tuple[int, ...]) -> str:
    if len(shift) == 1:
        return f"shift by {shift[0]} along the last axis"
    steps = [f"{pixels} px {way}" for pixels, way in zip(shift, _WAYS, strict=False)]
    return f"shift by {', '.join(steps[:-1])} and {steps[-1]}"


def describe_matrix(matrix: NDArray[Any]) -> str:
    dim = len(matrix)
    identity = np.eye(dim)
    if np.allclose(matrix, identity, rtol=0, atol=1e-12):
        return ""
    if not np.allclose(matrix @ matrix.T, identity):
        return f"a linear map of {dim} dimensions"
    if np.linalg.det(matrix) > 0:
        return _describe_rotation(matrix)
    if np.isclose(np.trace(matrix), dim - 2):
        normal = np.linalg.eigh(matrix)[1][:, 0]
        return f"mirror that reverses {describe_direction(normal * np.sign(max(normal, key=abs)))}"
    if np.allclose(matrix, -identity):
        return "inversion through the origin"
    return f"inversion with {_describe_rotation(-matrix)}" if dim == 3 else "mirror with a rotation"


def _describe_rotation(matrix: NDArray[Any]) -> str:
    if len(matrix) == 2:
        degrees = np.degrees(np.arctan2(matrix[1, 0], matrix[0, 0])) % 360
        return f"rotation by {degrees:.4g}°"
    if len(matrix) == 3:
        turn = Rotation.from_matrix(matrix).as_rotvec(degrees=True)
        degrees = np.linalg.norm(turn)
        return f"rotation by {degrees:.4g}° about {describe_direction(turn / degrees)}"
    return f"rotation in {len(matrix)} dimensions"


def describe_direction(unit: NDArray[Any]) -> str:
    axis = int(np.abs(unit).argmax())
    if not np.isclose(abs(unit[axis]), 1):
        return describe_vector(unit)
    name = "xyz"[axis] if len(unit) <= 3 else f"axis {axis}"
    return name if unit[axis] > 0 else f"-{name}"
