"""Encoders, projection heads and contrastive losses."""
