"""Statistics that know nothing of samples or groups."""
