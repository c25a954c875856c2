"""The `LLM` class, which answers many prompts in one blocking call."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, TypeAlias, TypeVar, cast

from tapetum import _pooling, _requests
from tapetum._pooling import Content
from tapetum._progress import progress_bar
from tapetum._requests import Conversation, Prompt, Request
from tapetum._runner import Reader, Runner, answer_reader
from tapetum.lora.request import LoRARequest, describe
from tapetum.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
)
from tapetum.pooling_params import PoolingParams
from tapetum.sampling_params import BeamSearchParams, SamplingParams

_Item = TypeVar("_Item")
_Output = TypeVar("_Output")
_Own = TypeVar("_Own", SamplingParams, PoolingParams, LoRARequest)
_OwnParams = TypeVar("_OwnParams", SamplingParams, PoolingParams)
_Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
_Adapters: TypeAlias = LoRARequest | Sequence[LoRARequest | None] | None
_PoolingParams: TypeAlias = PoolingParams | Sequence[PoolingParams] | None


@contextlib.contextmanager
def _errors_with_index(index: int, total: int | None) -> Iterator[None]:
    """Among several prompts, an error says which one is at fault."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if total == 1:
            raise
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"prompt at index {index}: {error}") from None


def _with_own(
    items: Iterable[_Item], total: int | None, given: _Own | Sequence[_Own | None] | None, name: str
) -> Iterator[tuple[_Item, _Own | None]]:
    """Pairs each prompt with its own value of the argument `name`, or with the one for all."""
    if isinstance(given, str) or not isinstance(given, Sequence):
        return zip(items, itertools.repeat(given))
    if total is not None and total != len(given):
        raise ValueError(f"there are {total} prompts and {len(given)} `{name}`; give one, or one each")
    return zip(items, given, strict=True)


def _beam_search_output(result: RequestOutput) -> BeamSearchOutput:
    sequences = [
        BeamSearchSequence(
            text=result.prompt + beam.text,
            tokens=result.prompt_token_ids + beam.token_ids,
            cum_logprob=cast(float, beam.cumulative_logprob),
        )
        for beam in result.outputs
    ]
    return BeamSearchOutput(sequences=sequences, images_shrunk_to_tokens=result.images_shrunk_to_tokens)


class LLM:
    """A model, loaded in this process until the object is dropped. Any thread may call it.

    A request that the server would refuse raises `ValueError`, and a failure of the engine `RuntimeError`. Either, or
    Ctrl-C, cancels the rest of that call.
    """

    def __init__(self, model: str | os.PathLike[str], tokenizer: str | None = None, **flags: Any) -> None:
        """`model` is a folder or a name on the hub, and `flags` are those of `tapetum serve`, with `_` for `-`."""
        self._runner = Runner({"model": model, "tokenizer": tokenizer, **flags})

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt] | None = None,
        sampling_params: _Params = None,
        use_tqdm: bool = True,
        *,
        lora_request: _Adapters = None,
        prompt: str | None = None,
        multi_modal_data: Mapping[str, Any] | None = None,
        media_io_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers raw prompts, to which no chat template applies. The list is in the order of `prompts`.

        A prompt is text, or a dict of `prompt` or `prompt_token_ids`, `multi_modal_data` with `"image"` or `"video"`,
        `mm_processor_kwargs` and `media_io_kwargs`. The keywords serve the prompts that have none of their own.
        """
        if (prompts is None) == (prompt is None):
            raise TypeError("give either `prompts` or `prompt`")
        given = prompt if prompts is None else prompts

        def build(item: Prompt, params: SamplingParams | None) -> Request:
            if isinstance(item, str | Mapping):
                entries = {"prompt": item} if isinstance(item, str) else item
                item = {"multi_modal_data": multi_modal_data, "media_io_kwargs": media_io_kwargs, **entries}
            return _requests.completion(item, params)

        items = cast(Iterable[Prompt], [given] if isinstance(given, str | Mapping) else given)
        return self._answer(items, sampling_params, build, answer_reader, use_tqdm, lora_request)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: _Params = None,
        use_tqdm: bool = True,
        lora_request: _Adapters = None,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        media_io_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or many. The list is in their order.

        Messages are OpenAI's. Python's own objects go in the parts `{"type": "image", "image": picture}`,
        `{"type": "file", "file": document}`, `{"type": "video", "video": video}` and vLLM's `image_pil`, or before a
        message's content as `"images"` and `"videos"`.
        """
        fields = {
            "chat_template": chat_template,
            "chat_template_kwargs": chat_template_kwargs,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "mm_processor_kwargs": mm_processor_kwargs,
            "media_io_kwargs": media_io_kwargs,
        }
        if isinstance(messages, str | Mapping):
            raise TypeError("`messages` must be a list of messages, or a list of such lists")
        is_one = isinstance(messages, Sequence) and len(messages) > 0 and isinstance(messages[0], Mapping)
        items = cast(Iterable[Conversation], [messages] if is_one else messages)
        build = functools.partial(_requests.chat, template_fields=fields)
        return self._answer(items, sampling_params, build, answer_reader, use_tqdm, lora_request)

    def beam_search(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: BeamSearchParams,
        use_tqdm: bool = False,
        *,
        lora_request: _Adapters = None,
    ) -> list[BeamSearchOutput]:
        """Finds the likeliest answers to raw prompts, by the search of `generate` in `transformers`."""
        sampling = SamplingParams(
            use_beam_search=True,
            n=params.beam_width,
            max_tokens=params.max_tokens,
            ignore_eos=params.ignore_eos,
            length_penalty=params.length_penalty,
        )
        results = self.generate(prompts, sampling, use_tqdm, lora_request=lora_request)
        return [_beam_search_output(result) for result in results]

    def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling_params: _PoolingParams = None,
        use_tqdm: bool = True,
        lora_request: _Adapters = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        media_io_kwargs: Mapping[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Embeds each prompt. It needs an embedding model, or `runner="pooling"`.

        A prompt has a form that `generate` or `score` takes. It is written into the checkpoint's own prompt, unless it
        begins with a special token.
        """
        shared = _pooling.shared_fields(
            tokenization_kwargs,
            truncate_prompt_tokens=truncate_prompt_tokens,
            mm_processor_kwargs=mm_processor_kwargs,
            media_io_kwargs=media_io_kwargs,
        )
        items = cast(Iterable[Prompt], [prompts] if isinstance(prompts, str | Mapping) else prompts)
        build = functools.partial(_pooling.embedding, shared=shared)
        return self._answer(items, pooling_params, build, _pooling.embedding_reader, use_tqdm, lora_request)

    def score(
        self,
        queries: Content | Iterable[Content],
        documents: Content | Iterable[Content],
        /,
        *,
        pooling_params: _PoolingParams = None,
        use_tqdm: bool = True,
        lora_request: _Adapters = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        media_io_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ScoringRequestOutput]:
        """Scores each document against the one query, or against its own. An embedding model gives the cosine.

        Each is a text, `{"content": parts}` with the parts that `chat` takes, or a dict of `"text"` and `"image"`,
        `"file"` or `"video"`.
        """
        shared = _pooling.shared_fields(
            tokenization_kwargs,
            truncate_prompt_tokens=truncate_prompt_tokens,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            mm_processor_kwargs=mm_processor_kwargs,
            media_io_kwargs=media_io_kwargs,
        )
        pairs = _pooling.pairs(queries, documents)
        build = functools.partial(_pooling.scoring, shared=shared)
        return self._answer(pairs, pooling_params, build, _pooling.score_reader, use_tqdm, lora_request)

    def _answer(
        self,
        items: Iterable[_Item],
        params: _OwnParams | Sequence[_OwnParams] | None,
        build: Callable[[_Item, _OwnParams | None], Request],
        reader: Reader[_Output],
        use_tqdm: bool,
        adapters: _Adapters,
    ) -> list[_Output]:
        total = len(items) if isinstance(items, Sized) else None
        pools = isinstance(params, Sequence) and any(isinstance(own, PoolingParams) for own in params)
        with_params = _with_own(items, total, params, "pooling_params" if pools else "sampling_params")
        with_both = _with_own(with_params, total, adapters, "lora_request")

        def requests() -> Iterator[tuple[int, Request]]:
            for index, ((item, own_params), adapter) in enumerate(with_both):
                with _errors_with_index(index, total):
                    request = build(item, own_params)
                    request.adapter = describe(adapter)
                yield index, request

        results: dict[int, _Output] = {}
        try:
            with (
                progress_bar(total, use_tqdm) as bar,
                contextlib.closing(self._runner.run(requests(), reader)) as outcomes,
            ):
                for index, outcome in outcomes:
                    if isinstance(outcome, Exception):
                        with _errors_with_index(index, total):
                            raise outcome
                    results[index] = outcome
                    bar.update()
        except BaseException as error:
            # Hours of finished answers must not be lost to one bad prompt, or to Ctrl-C.
            vars(error)["outputs"] = results
            raise
        return [results[index] for index in range(len(results))]
