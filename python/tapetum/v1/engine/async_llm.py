"""`AsyncLLM`, under the path that it has in vLLM."""

from tapetum._async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
