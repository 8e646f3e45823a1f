"""Estimates that a few extreme values do not decide."""

from collections.abc import Callable

import numpy as np
from scipy.spatial.transform import Rotation

from equipact.groups.element import Array

# In radians: small enough for a derivative, or large enough for a change to show above noise.
EXACT_ANGLE, NOISY_ANGLE = 0.003, 0.3
_OUTLYING = 10  # Times the median deviation: 6.7 standard deviations of a normal label.


def outlier_limit(deviations: Array) -> float:
    """Return the distance from the centre beyond which a label is an outlier."""
    if not len(deviations):
        return np.inf
    return _OUTLYING * float(np.quantile(deviations, 0.5, method="lower"))


def symmetry_axis(rotated: Callable[[Array], Array], angle: float) -> tuple[float, ...]:
    """Return the axis about which small rotations change `rotated(matrix)` least."""
    steps = Rotation.from_rotvec(angle * np.eye(3)).as_matrix()
    slopes = np.array([rotated(step) - rotated(step.T.copy()) for step in steps])
    # Each number counts about alike, so that a few chaotic ones do not decide.
    lengths = np.linalg.norm(slopes, axis=0)
    slopes /= lengths + np.quantile(lengths, 0.9) + 1e-300
    axis = np.linalg.eigh(slopes @ slopes.T)[1][:, 0]
    return tuple((axis * np.sign(max(axis, key=abs))).tolist())
