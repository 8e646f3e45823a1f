"""Readers for users' files: structures, arrays, graphs and images."""

from equipact.data.image_set import ImageSet
from equipact.data.image_sources import read_images
from equipact.data.images import read_image
from equipact.data.structure import Structure
from equipact.data.structures import read_structures

__all__ = ["ImageSet", "Structure", "read_image", "read_images", "read_structures"]
