"""The permutation tests, for stored labels."""
