"""The place where vLLM has the arguments of its engine."""
