"""Give any model a symmetry, exactly or within a bound."""

from equipact.symmetrize.frame_average import FrameAverage
from equipact.symmetrize.group_average import GroupAverage
from equipact.symmetrize.projection import project_filter, project_linear
from equipact.symmetrize.relaxed import Relaxed
from equipact.symmetrize.relaxed_layer import RelaxedLayer

__all__ = [
    "FrameAverage",
    "GroupAverage",
    "Relaxed",
    "RelaxedLayer",
    "project_filter",
    "project_linear",
]
