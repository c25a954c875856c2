"""The place where vLLM has its requests for adapters."""
