"""The CUDA backend, without a card."""
