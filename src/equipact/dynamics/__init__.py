"""Simulate particles, and judge a learnt dynamics on separate claims."""

from equipact.dynamics.atoms import rollout_atoms
from equipact.dynamics.functions import ForceStep, rollout
from equipact.dynamics.nbody import NBody
from equipact.dynamics.report import RolloutReport

__all__ = ["ForceStep", "NBody", "RolloutReport", "rollout", "rollout_atoms"]
