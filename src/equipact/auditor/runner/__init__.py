"""Stage 1: calling the model on inputs that can be moved, and restoring its state afterwards."""
