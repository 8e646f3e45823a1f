"""Complete networks. Each takes plain tensors and states its `.contract`."""

from equipact.models import graph, image
from equipact.models.graph import *
from equipact.models.image import *

__all__ = [*graph.__all__, *image.__all__]
