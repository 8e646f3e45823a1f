"""How large a change of a label is, beside a spread that neither outliers nor rounding can set."""

from dataclasses import dataclass

import numpy as np

from equipact.datacheck.relabelling import Labelling
from equipact.groups.element import Array

_OUTLYING = 10  # Times the median deviation: 6.7 standard deviations of a normal label.
_DROWNED = 5  # A deviation within this many times the sample's noise is itself noise.
_RESOLVED = 1e3
_BY_CHANCE = 0.1  # The share of samples whose rounding can repeat in every control.
_FLOOR_MARGIN = 100
_TINY = 1e-5  # Beside the inputs and the other labels: the rounding of a single-precision sum.


def outlier_limit(deviations: Array) -> float:
    """Return the distance from the centre beyond which a label is an outlier."""
    if not len(deviations):
        return np.inf
    return _OUTLYING * float(np.quantile(deviations, 0.5, method="lower"))


@dataclass(frozen=True)
class Scales:
    """`units` is (samples, labels): each label's spread, or for an outlier its own deviation.

    The rest have one entry for each label. Where most samples show only noise, no change below
    `floor` counts. `is_rounding` says that this noise is rounding, and `is_void` that it is all.
    """

    units: Array
    floor: Array
    is_rounding: Array
    is_void: Array
    varies: Array

    @classmethod
    def of(cls, labels: Labelling, noise: Array, input_size: float) -> "Scales":
        """`noise` is (samples, labels): how far rounding the inputs moves each label."""
        deviations, rounding = labels.deviations(), labels.rounding()
        magnitudes, spreads = np.sqrt(labels.magnitudes()), labels.spreads()
        tiny = _TINY * max(input_size, np.median(magnitudes, 0).max())
        by_label = zip(deviations.T, noise.T, rounding.T, strict=True)
        levels = np.array([_noise_level(*parts, tiny) for parts in by_label])
        is_rounding, floor = (levels > 0) & (levels <= tiny), _FLOOR_MARGIN * levels
        visible = deviations > rounding + floor * is_rounding
        units = np.ones_like(deviations)
        for at, own in enumerate(deviations.T):
            limit = outlier_limit(own[visible[:, at]])
            outlying, spread = own > limit, spreads[at]
            if outlying.any():
                spread = min(spread, np.sqrt(np.mean(own.clip(max=limit) ** 2)))
            size = np.sqrt(np.mean(magnitudes[:, at] ** 2))
            units[:, at] = np.where(outlying, own, spread or size or 1.0)
        is_void = is_rounding & ~visible.any(0)
        return cls(units, floor, is_rounding, is_void, (spreads > 0) & ~is_void)


def _noise_level(deviations: Array, noise: Array, rounding: Array, tiny: float) -> float:
    """Return the largest noise of a label that is mostly noise, and 0 for any other.

    One sample's controls cannot show it: rounding takes few values, so they often agree by chance.
    """
    drowned = deviations <= _DROWNED * (noise + rounding)
    if 2 * (drowned & (deviations > 0)).sum() <= (deviations > 0).sum():
        return 0.0
    level = float((noise + rounding)[drowned].max())
    # Regular orbits among chaotic ones are sharp and no larger, and must still be judged.
    sharp = (noise > 0) & (deviations > _RESOLVED * noise) & (deviations < _FLOOR_MARGIN * level)
    return 0.0 if level > tiny and (sharp & ~drowned).mean() > _BY_CHANCE else level
