"""The arguments of `AsyncLLM.from_engine_args`."""

import os
from typing import Any

__all__ = ["AsyncEngineArgs"]


class AsyncEngineArgs:
    """Holds the arguments of `LLM` as attributes. They are checked when the engine is made."""

    def __init__(self, model: str | os.PathLike[str], **flags: Any) -> None:
        self.model = model
        vars(self).update(flags)
