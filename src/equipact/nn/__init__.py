"""Layers. Each takes plain tensors and states its `.contract`."""

from equipact.nn import graph, image, kernels, typed
from equipact.nn.graph import *
from equipact.nn.image import *
from equipact.nn.kernels import *
from equipact.nn.typed import *

__all__ = [*graph.__all__, *image.__all__, *kernels.__all__, *typed.__all__]
