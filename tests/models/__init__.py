"""Families, tokenizers, quantization and downloading checkpoints."""
