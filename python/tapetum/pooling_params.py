"""How embeddings and scores are made. What is `None` comes from the checkpoint's files."""

from dataclasses import dataclass

__all__ = ["PoolingParams"]


@dataclass(kw_only=True)
class PoolingParams:
    dimensions: int | None = None
    """How many of an embedding's first values are kept, before it is normalised."""
    use_activation: bool | None = None
    """Whether an embedding has unit length, and a reranker's score goes through a sigmoid."""
    normalize: bool | None = None
    """An older name for `use_activation`."""
    truncate_prompt_tokens: int | None = None
    """How many tokens of a prompt are kept. -1 keeps as many as fit."""
    instruction: str | None = None
    """What the model is told about its task, in place of the checkpoint's default."""
    prompt_name: str | None = None
    """The name of an instruction in the checkpoint's config_sentence_transformers.json."""
