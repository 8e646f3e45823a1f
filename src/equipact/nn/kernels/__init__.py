"""CPU kernels, generated and compiled at run time. docs/kernels.md gives the design."""

from equipact.nn.kernels.selection import use_kernels

__all__ = ["use_kernels"]
