"""Stage 4: what a contract claims beside equivariance."""
