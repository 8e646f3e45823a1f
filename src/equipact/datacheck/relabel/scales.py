"""The unit of each label's changes: a spread that is robust to outliers and to rounding."""

from dataclasses import dataclass

import numpy as np

from equipact.datacheck.relabel.labeller import Labelling
from equipact.datacheck.stats.robust import outlier_limit
from equipact.groups.element import Array

_WITHIN_NOISE = 5  # A deviation within this many times the sample's noise is itself noise.
_RESOLVED = 1e3  # A deviation this many times its noise is certainly a signal.
_BY_CHANCE = 0.1  # The share of samples whose rounding can repeat in every control.
_FLOOR_MARGIN = 100  # A few controls understate the largest rounding, but not by this much.
_TINY = 1e-5  # Beside the inputs and the other labels: the rounding of a single-precision sum.


@dataclass(frozen=True)
class Scales:
    """`units` is (samples, labels): each label's spread, or for an outlier its own deviation.

    The rest have one entry for each label. Where most samples show only noise, no change below
    `floor` counts. `is_rounding`: that noise is rounding. `is_only_rounding`: there is no more.
    """

    units: Array
    floor: Array
    is_rounding: Array
    is_only_rounding: Array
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
        is_only_rounding = is_rounding & ~visible.any(0)
        return cls(units, floor, is_rounding, is_only_rounding, (spreads > 0) & ~is_only_rounding)


def _noise_level(deviations: Array, noise: Array, rounding: Array, tiny: float) -> float:
    """Return the largest noise of a label that is mostly noise, and 0 for any other.

    One sample's controls cannot show it: rounding takes few values, so they often agree by chance.
    """
    is_noise = deviations <= _WITHIN_NOISE * (noise + rounding)
    if 2 * (is_noise & (deviations > 0)).sum() <= (deviations > 0).sum():
        return 0.0
    level = float((noise + rounding)[is_noise].max())
    # Regular orbits among chaotic ones are sharp and no larger, and must still be judged.
    sharp = (noise > 0) & (deviations > _RESOLVED * noise) & (deviations < _FLOOR_MARGIN * level)
    return 0.0 if level > tiny and (sharp & ~is_noise).mean() > _BY_CHANCE else level
