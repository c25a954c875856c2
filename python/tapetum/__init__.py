"""Vision-language models in Python, with the calls of vLLM's `LLM` and `AsyncLLM`."""

from tapetum._async_llm import AsyncLLM
from tapetum._llm import LLM
from tapetum._native import VERSION
from tapetum.engine.arg_utils import AsyncEngineArgs
from tapetum.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from tapetum.pooling_params import PoolingParams
from tapetum.sampling_params import SamplingParams

AsyncLLMEngine = AsyncLLM
"""vLLM's older name for it."""

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
]
__version__ = VERSION
