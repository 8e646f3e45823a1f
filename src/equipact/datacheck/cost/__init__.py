"""What enforcing a symmetry costs or gains, measured by training."""
