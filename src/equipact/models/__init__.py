"""Complete networks. Each takes plain tensors and states its `.contract`."""

from equipact.models.graph import *
from equipact.models.image import *
