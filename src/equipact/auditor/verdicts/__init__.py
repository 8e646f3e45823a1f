"""Stage 2: measuring the equivariance error, and judging it against rounding."""
