"""The place where vLLM has `AsyncLLM`."""
