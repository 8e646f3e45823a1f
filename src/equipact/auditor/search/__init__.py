"""Stage 3: searching rare poses and other inputs for a failure, and listing what never ran."""
