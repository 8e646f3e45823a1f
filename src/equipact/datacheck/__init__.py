"""Does the task have the symmetry, and what does it cost to enforce it?"""

from equipact.datacheck.check import check_data
from equipact.datacheck.cost.comparison import CostReport
from equipact.datacheck.cost.study import symmetry_cost
from equipact.datacheck.cost.sweep import SweepPoint, mixing_sweep
from equipact.datacheck.report.results import DataReport

__all__ = [
    "CostReport",
    "DataReport",
    "SweepPoint",
    "check_data",
    "mixing_sweep",
    "symmetry_cost",
]
