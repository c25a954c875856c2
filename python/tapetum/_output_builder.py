"""Gathers the engine's updates about one request into vLLM's output classes."""

import dataclasses
import time
from collections import defaultdict
from typing import TypeAlias

from tapetum import _native
from tapetum.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput

_Logprobs: TypeAlias = dict[int, Logprob]


def _by_token_id(position: "_native.Position") -> _Logprobs:
    return {token: Logprob(logprob=logprob, rank=rank, decoded_token=text) for token, logprob, rank, text in position}


@dataclasses.dataclass
class _Answer:
    text: str = ""
    reasoning: str = ""
    token_ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[_Logprobs] = dataclasses.field(default_factory=list)
    cumulative_logprob: float | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    def extend(self, part: _native.AnswerPart) -> None:
        self.text += part.text
        self.reasoning += part.reasoning
        self.token_ids += part.token_ids
        self.finish_reason = part.finish_reason
        self.stop_reason = part.stop_reason
        for token, position in zip(part.token_ids, part.logprobs, strict=False):
            logprobs = _by_token_id(position)
            self.logprobs.append(logprobs)
            self.cumulative_logprob = (self.cumulative_logprob or 0.0) + logprobs[token].logprob

    def forget_tokens(self) -> None:
        self.text = ""
        self.reasoning = ""
        self.token_ids.clear()
        self.logprobs.clear()


class OutputBuilder:
    """It is made when its request arrives. Outputs that it has given do not change with later updates."""

    def __init__(self, request_id: str) -> None:
        self._request_id = request_id
        self._metrics = RequestMetrics(arrival_time=time.time())
        self._prompt = ""
        self._prompt_token_ids: list[int] = []
        self._prompt_logprobs: list[_Logprobs | None] | None = None
        self._images_shrunk_to_tokens: int | None = None
        self._videos_cut_to_frames: int | None = None
        self._cached_tokens = 0
        self._reports_logprobs = False
        self._answer_count = 1
        self._answers: defaultdict[int, _Answer] = defaultdict(_Answer)
        # The indexes of the answers that have changed since the last delta.
        self._changed: set[int] = set()
        self.is_finished = False

    def add(self, update: _native.Update) -> None:
        """Raises the request's error, if it has failed."""
        update.check()
        if prompt := update.prompt:
            self._add_prompt(prompt)
        if prefill := update.prefill:
            self._add_prefill(prefill)
        for part in update.answers:
            self._answers[part.index].extend(part)
            self._changed.add(part.index)
        if update.is_last:
            self._finish(update.seconds)

    def whole(self) -> RequestOutput:
        """Gives every answer as far as it has come."""
        return self._output([self._completion(index) for index in range(self._answer_count)])

    def take_delta(self) -> RequestOutput:
        """Gives what has been added since the last call."""
        output = self._output([self._completion(index) for index in sorted(self._changed)])
        for index in self._changed:
            self._answers[index].forget_tokens()
        self._changed.clear()
        self._prompt_logprobs = None
        return output

    def _add_prompt(self, prompt: _native.Prompt) -> None:
        self._prompt = prompt.text
        self._prompt_token_ids = prompt.token_ids
        self._images_shrunk_to_tokens = prompt.images_shrunk_to_tokens
        self._videos_cut_to_frames = prompt.videos_cut_to_frames
        self._answer_count = prompt.answer_count
        self._reports_logprobs = prompt.reports_logprobs

    def _add_prefill(self, prefill: _native.Prefill) -> None:
        self._cached_tokens = prefill.cached_tokens
        self._metrics.time_in_queue = prefill.queued_seconds
        self._metrics.first_token_time = self._metrics.arrival_time + prefill.first_token_seconds
        positions = prefill.logprobs
        if positions is not None:
            self._prompt_logprobs = [None, *map(_by_token_id, positions)]

    def _finish(self, seconds: float) -> None:
        self.is_finished = True
        self._metrics.finished_time = self._metrics.arrival_time + seconds
        for index in range(self._answer_count):
            answer = self._answers[index]
            if answer.finish_reason is None:
                answer.finish_reason = "abort"
                self._changed.add(index)

    def _completion(self, index: int) -> CompletionOutput:
        answer = self._answers[index]
        return CompletionOutput(
            index=index,
            text=answer.text,
            reasoning=answer.reasoning,
            token_ids=list(answer.token_ids),
            cumulative_logprob=answer.cumulative_logprob,
            logprobs=list(answer.logprobs) if self._reports_logprobs else None,
            finish_reason=answer.finish_reason,
            stop_reason=answer.stop_reason,
        )

    def _output(self, completions: list[CompletionOutput]) -> RequestOutput:
        return RequestOutput(
            request_id=self._request_id,
            prompt=self._prompt,
            prompt_token_ids=self._prompt_token_ids,
            prompt_logprobs=self._prompt_logprobs,
            outputs=completions,
            finished=self.is_finished,
            metrics=dataclasses.replace(self._metrics),
            num_cached_tokens=self._cached_tokens,
            images_shrunk_to_tokens=self._images_shrunk_to_tokens,
            videos_cut_to_frames=self._videos_cut_to_frames,
        )
