"""Vision-language models in Python, with the calls of vLLM's `LLM` and `AsyncLLM`."""

from tapetum._async_llm import AsyncLLM
from tapetum._llm import LLM
from tapetum._native import VERSION
from tapetum.engine.arg_utils import AsyncEngineArgs
from tapetum.outputs import CompletionOutput, RequestOutput
from tapetum.sampling_params import SamplingParams

AsyncLLMEngine = AsyncLLM
"""vLLM's older name for it."""

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "RequestOutput",
    "SamplingParams",
]
__version__ = VERSION
