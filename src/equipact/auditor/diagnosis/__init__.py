"""Stage 5: the cause of a failure, its line, and the subgroup that still holds."""
