"""Scripts that ask `transformers` and Pillow for the right answers. Run them as modules from the repository root."""
