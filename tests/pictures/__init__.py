"""Fetching, decoding and sizing pictures."""
