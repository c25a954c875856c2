"""vLLM's classes for the values of keywords. A dict does as well."""

from dataclasses import dataclass

__all__ = ["PoolerConfig"]


@dataclass(kw_only=True)
class PoolerConfig:
    """For `pooler_config`. What is `None` comes from the checkpoint's files."""

    task: str | None = None
    """`embed` or `classify`."""
    pooling_type: str | None = None
    """`LAST` or `MEAN`."""
    seq_pooling_type: str | None = None
    """Another name for `pooling_type`."""
    use_activation: bool | None = None
    normalize: bool | None = None
    """An older name for `use_activation`."""
    dimensions: int | None = None
