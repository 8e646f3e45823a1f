"""Layers. Each takes plain tensors and states its `.contract`."""
