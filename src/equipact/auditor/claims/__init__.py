"""Stage 3: what a contract claims beside equivariance."""
