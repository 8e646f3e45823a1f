"""Probes of a frozen encoder. `pipeline.evaluate` runs them."""
