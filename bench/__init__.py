"""Side-by-side benchmarks. Run them as modules from the repository root, with reference/requirements.txt installed."""
