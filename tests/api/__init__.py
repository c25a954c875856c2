"""The OpenAI, TGI and LocalAI dialects."""
