"""Parts for building equivariant networks from typed features."""

from equipact.nn.typed.linear import TypedLinear
from equipact.nn.typed.nonlinear import Gate, NormActivation, TypedLayerNorm
from equipact.nn.typed.product import TensorProduct
from equipact.nn.typed.sequential import TypedSequential

__all__ = [
    "Gate",
    "NormActivation",
    "TensorProduct",
    "TypedLayerNorm",
    "TypedLinear",
    "TypedSequential",
]
