"""Finding the operation at which a symmetry is lost, for the diagnosis."""
