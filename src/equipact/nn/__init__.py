"""Layers. Each takes plain tensors and states its `.contract`."""

from equipact.nn.graph import *
from equipact.nn.image import *
from equipact.nn.typed import *
