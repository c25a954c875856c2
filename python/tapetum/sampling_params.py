"""How answers are drawn. The fields are those of the HTTP API, and the engine checks their values in the same way."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

__all__ = [
    "BeamSearchParams",
    "GuidedDecodingParams",
    "RepetitionDetectionParams",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
]


class RequestOutputKind(Enum):
    """What each output of an `AsyncLLM` stream holds."""

    CUMULATIVE = 0
    """The answers so far."""
    DELTA = 1
    """What has been added since the output before it."""
    FINAL_ONLY = 2
    """The whole answers. There is only one output."""


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """A format that the answer must follow. Set one field."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None


@dataclass(kw_only=True)
class GuidedDecodingParams(StructuredOutputsParams):
    """The older name of `StructuredOutputsParams`. `backend` has no effect."""

    backend: str | None = None


@dataclass
class RepetitionDetectionParams:
    """Ends an answer whose last tokens are one pattern, `min_count` times in a row. Sizes count tokens."""

    max_pattern_size: int = 0
    """0 turns the detection off."""
    min_pattern_size: int = 0
    min_count: int = 0
    """It is at least 2."""


@dataclass(kw_only=True)
class SamplingParams:
    """The defaults are neutral, whatever the checkpoint's generation_config.json says."""

    n: int = 1
    best_of: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    max_tokens: int | None = 16
    """`None` is the rest of the context."""
    min_tokens: int = 0
    thinking_token_budget: int | None = None
    """The most tokens of reasoning in a chat."""
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    repetition_detection: RepetitionDetectionParams | None = None
    prediction: str | None = None
    """Text that the answer is likely to repeat in part. It saves steps, and changes no answer."""
    skip_special_tokens: bool | None = None
    """`None` skips all but those that are part of an answer, such as the marks around a box."""
    logprobs: int | None = None
    """How many of the likeliest tokens to report at each position, beside the chosen one."""
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    use_beam_search: bool = False
    length_penalty: float = 1.0
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: GuidedDecodingParams | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    """Only `AsyncLLM` reads it."""


@dataclass
class BeamSearchParams:
    """`temperature` has no effect: a search draws nothing."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
