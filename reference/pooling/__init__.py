"""Embeddings and scores: checkpoints in the published layouts, and what `transformers` gives for them."""
