"""Simulate particles, and judge a learnt dynamics on separate claims."""

from equipact.dynamics.nbody import NBody

__all__ = ["NBody"]
