"""Does the task have the symmetry, and what does it cost to enforce it?"""

from equipact.datacheck.check import check_data
from equipact.datacheck.cost import symmetry_cost
from equipact.datacheck.cost_report import CostReport
from equipact.datacheck.report import DataReport
from equipact.datacheck.sweep import SweepPoint, mixing_sweep

__all__ = [
    "CostReport",
    "DataReport",
    "SweepPoint",
    "check_data",
    "mixing_sweep",
    "symmetry_cost",
]
