"""The `AsyncLLM` class, which streams answers to asyncio tasks."""

import asyncio
import contextlib
import functools
import os
import threading
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tapetum import _native, _requests
from tapetum._dispatcher import Inbox, open_inbox
from tapetum._output_builder import OutputBuilder
from tapetum._requests import Conversation, Prompt, Request
from tapetum._runner import Runner
from tapetum.engine.arg_utils import AsyncEngineArgs
from tapetum.lora.request import LoRARequest, describe
from tapetum.outputs import RequestOutput
from tapetum.sampling_params import RequestOutputKind, SamplingParams


class _Cancellation:
    """Cancels one request from any thread, also one whose pictures are still being converted."""

    def __init__(self) -> None:
        self._submission: _native.Submission | None = None
        self._is_cancelled = False

    def attach(self, submission: _native.Submission) -> None:
        self._submission = submission
        if self._is_cancelled:
            submission.cancel()

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._submission is not None:
            self._submission.cancel()


def _output_kind(params: SamplingParams | None) -> RequestOutputKind:
    kind = getattr(params, "output_kind", RequestOutputKind.CUMULATIVE)
    if not isinstance(kind, RequestOutputKind):
        raise TypeError(f"`output_kind` is a {type(kind).__name__}, but must be a RequestOutputKind")
    return kind


def _next_output(builder: OutputBuilder, kind: RequestOutputKind) -> RequestOutput:
    return builder.take_delta() if kind is RequestOutputKind.DELTA else builder.whole()


class AsyncLLM:
    """A model, loaded in this process until `shutdown` or until the object is dropped. Any event loop may use it.

    A request starts when its stream is first read. Its work is cancelled when the task that waits for it is cancelled,
    or when the stream is closed. Errors are those of `LLM`, and each ends only its own stream.
    """

    def __init__(self, model: str | os.PathLike[str], tokenizer: str | None = None, **flags: Any) -> None:
        """Takes the arguments of `LLM`, and blocks while the model loads."""
        self._runner = Runner({"model": model, "tokenizer": tokenizer, **flags})
        self._running: dict[str, _Cancellation] = {}
        # It is reentrant, since a signal handler may call `shutdown`.
        self._running_lock = threading.RLock()

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> "AsyncLLM":
        return cls(**vars(engine_args))

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Streams the answers to one raw prompt, as `LLM.generate` takes it."""
        build = functools.partial(_requests.completion, prompt, sampling_params)
        return self._stream(build, lora_request, _output_kind(sampling_params), request_id)

    def chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        media_io_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Streams the answers to one conversation, as `LLM.chat` takes it."""
        if isinstance(messages, str | Mapping):
            raise TypeError("`messages` must be a list of messages")
        fields = {
            "chat_template": chat_template,
            "chat_template_kwargs": chat_template_kwargs,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "mm_processor_kwargs": mm_processor_kwargs,
            "media_io_kwargs": media_io_kwargs,
        }
        build = functools.partial(_requests.chat, messages, sampling_params, fields)
        return self._stream(build, lora_request, _output_kind(sampling_params), request_id)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Stops one request or several. Each stream then ends with an output whose `finish_reason` is `abort`.

        An id that is not running is ignored.
        """
        request_ids = [request_id] if isinstance(request_id, str) else list(request_id)
        self._cancel(request_ids)

    def shutdown(self) -> None:
        """Aborts every request, and frees the model. It blocks until the engine's present step is over."""
        self._cancel(list(self._running))
        self._runner.shutdown()

    def _cancel(self, request_ids: list[str]) -> None:
        with self._running_lock:
            for request_id in request_ids:
                if cancellation := self._running.pop(request_id, None):
                    cancellation.cancel()

    @contextlib.contextmanager
    def _register(self, request_id: str) -> Iterator[_Cancellation]:
        """Holds the id for one request, and cancels that request at the end."""
        if not isinstance(request_id, str):
            raise TypeError(f"`request_id` is a {type(request_id).__name__}, but must be a string")
        cancellation = _Cancellation()
        if self._running.setdefault(request_id, cancellation) is not cancellation:
            raise ValueError(f"a request with the id {request_id!r} is running already; give each an id of its own")
        try:
            yield cancellation
        finally:
            cancellation.cancel()
            with self._running_lock:
                # After an abort, another request may have taken the id.
                if self._running.get(request_id) is cancellation:
                    self._running.pop(request_id, None)

    async def _submit(
        self, build: Callable[[], Request], adapter: LoRARequest | None, inbox: Inbox, cancellation: _Cancellation
    ) -> None:
        """Reads and converts the pictures on the loop's pool of threads."""
        # The seed is drawn here, so that the draws do not depend on the order of those threads.
        seed = self._runner.next_seed()

        def build_and_submit() -> None:
            request = build()
            request.adapter = describe(adapter)
            if request.fields.get("seed") is None:
                request.fields["seed"] = seed
            cancellation.attach(self._runner.submit(request, inbox.queue, inbox.key, streams=True))

        await asyncio.to_thread(build_and_submit)

    async def _stream(
        self, build: Callable[[], Request], adapter: LoRARequest | None, kind: RequestOutputKind, request_id: str
    ) -> AsyncGenerator[RequestOutput, None]:
        builder = OutputBuilder(request_id)
        with self._register(request_id) as cancellation, open_inbox() as inbox:
            await self._submit(build, adapter, inbox, cancellation)
            while True:
                # A reader that has fallen behind gets several tokens in one output.
                for update in await inbox.take():
                    builder.add(update)
                if builder.is_finished:
                    break
                if kind is not RequestOutputKind.FINAL_ONLY:
                    yield _next_output(builder, kind)
        # The id is free by now, since a reader need not come back after the last output.
        yield _next_output(builder, kind)
