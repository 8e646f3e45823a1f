"""A model's symmetry error over a data set, in its outputs' own units."""

from equipact.measurement.pipeline import measure
from equipact.measurement.report import Measurement

__all__ = ["Measurement", "measure"]
