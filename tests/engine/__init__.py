"""Caches, beam search, structured output and tensor parallelism."""
