"""`LoRARequest`, with which a call names the adapter that is to answer it."""

import dataclasses
import os
from pathlib import Path

__all__ = ["LoRARequest"]


@dataclasses.dataclass(frozen=True)
class LoRARequest:
    """An adapter as PEFT has saved it. The model loads it on first use, and needs `enable_lora=True`.

    Requests with the same name, id and path share one loaded copy.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""
    """A folder, or a name on the hub."""
    base_model_name: str | None = None
    """It is only a label."""
    load_inplace: bool = False
    """Whether a folder is read again once its files have changed. The new weights then replace the loaded copy."""

    def __post_init__(self) -> None:
        if not isinstance(self.lora_name, str):
            raise TypeError(f"`lora_name` is a {type(self.lora_name).__name__}, but must be a string")
        if self.lora_int_id < 1:
            raise ValueError(f"`lora_int_id` is {self.lora_int_id}, but must be at least 1")
        if not os.fspath(self.lora_path):
            raise ValueError("`lora_path` must be an adapter's folder, or its name on the hub")

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)


def describe(request: LoRARequest | None) -> tuple[str, str, str, str | None] | None:
    """Gives the name, id, source and version, by which the engine tells whether it has the adapter already."""
    if request is None:
        return None
    if not isinstance(request, LoRARequest):
        raise TypeError(f"`lora_request` holds a {type(request).__name__}, but must be a LoRARequest")
    version = None
    if request.load_inplace:
        version = str([file.stat().st_mtime_ns for file in sorted(Path(request.path).glob("adapter_*"))])
    return request.name, str(request.lora_int_id), request.path, version
