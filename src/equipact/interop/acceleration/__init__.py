"""Other libraries' models on Equipact's kernels."""

from equipact.interop.acceleration.swapping import accelerate

__all__ = ["accelerate"]
