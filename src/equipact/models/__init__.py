"""Complete networks. Each takes plain tensors and states its `.contract`."""
