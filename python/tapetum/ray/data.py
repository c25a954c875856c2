"""A Ray Data stage that asks a model about each row."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import pyarrow as pa
from ray.data import ActorPoolStrategy, Dataset
from ray.data.block import BlockAccessor

from tapetum import _requests
from tapetum._requests import Conversation, Request
from tapetum._runner import Outcome, Runner, answer_reader
from tapetum.ray._resources import engine_keywords
from tapetum.sampling_params import SamplingParams

__all__ = ["chat"]

_Row: TypeAlias = dict[str, Any]
_COLUMNS = pa.schema(
    {
        "generated_text": pa.string(),
        "finish_reason": pa.string(),
        "num_input_tokens": pa.int64(),
        "num_generated_tokens": pa.int64(),
        "images_shrunk_to_tokens": pa.int64(),
        "error": pa.string(),
    }
)
# The next batch fills the engine while the last answers of one are running.
_BATCHES_AT_ONCE = 2


def _added_columns(outcome: Outcome) -> _Row:
    if isinstance(outcome, Exception):
        return {"error": str(outcome)}
    answer = outcome.outputs[0]
    return {
        "generated_text": answer.text,
        "finish_reason": answer.finish_reason,
        "num_input_tokens": len(outcome.prompt_token_ids),
        "num_generated_tokens": len(answer.token_ids),
        "images_shrunk_to_tokens": outcome.images_shrunk_to_tokens,
    }


def _with_columns(batch: pa.Table, added: list[_Row]) -> pa.Table:
    """`added` has an entry for each row. Its columns replace any of the same names."""
    batch = batch.drop_columns([name for name in _COLUMNS.names if name in batch.column_names])
    for column in _COLUMNS:
        values = [row.get(column.name) for row in added]
        batch = batch.append_column(column, pa.array(values, column.type))
    return batch


class _Chat:
    """The actor of a stage. It has one engine."""

    def __init__(
        self, keywords: dict[str, Any], messages: Callable[[_Row], Conversation], params: SamplingParams | None
    ) -> None:
        self._runner = Runner(keywords)
        self._messages = messages
        self._params = params

    def __call__(self, batch: pa.Table) -> pa.Table:
        added: list[_Row] = [{} for _ in range(batch.num_rows)]

        def requests() -> Iterator[tuple[int, Request]]:
            # Arrow's own rows would give a tensor as a flat list.
            rows: Iterator[_Row] = BlockAccessor.for_block(batch).iter_rows(public_row_format=True)
            for index, row in enumerate(rows):
                conversation = self._messages(row)
                try:
                    request = _requests.chat(conversation, self._params, {})
                except (OSError, TypeError, ValueError) as error:
                    added[index] = {"error": str(error)}
                else:
                    yield index, request

        with contextlib.closing(self._runner.run(requests(), answer_reader)) as outcomes:
            for index, outcome in outcomes:
                added[index] = _added_columns(outcome)
        return _with_columns(batch, added)


def chat(
    dataset: Dataset,
    messages: Callable[[dict[str, Any]], Conversation],
    sampling_params: SamplingParams | None = None,
    *,
    model: str | os.PathLike[str],
    num_gpus: float,
    num_cpus: int = 1,
    num_replicas: int = 1,
    batch_size: int = 128,
    **flags: Any,
) -> Dataset:
    """Answers `messages(row)`, a conversation as `LLM.chat` takes it, for each row.

    Rows keep their columns, and gain `generated_text`, `finish_reason`, `num_input_tokens`, `num_generated_tokens`
    and `images_shrunk_to_tokens`, or else `error`. Each of `num_replicas` actors has one engine, `num_gpus` and
    `num_cpus`. `flags` are `LLM`'s.
    """
    if sampling_params is not None and sampling_params.n != 1:
        raise ValueError(f"`n` is {sampling_params.n}, but a row has one answer; repeat the row for more")
    actors = ActorPoolStrategy(
        size=num_replicas, max_concurrent_calls_per_actor=_BATCHES_AT_ONCE, enable_true_multi_threading=True
    )
    return dataset.map_batches(
        _Chat,
        fn_constructor_args=[engine_keywords(model, num_gpus, num_cpus, flags), messages, sampling_params],
        compute=actors,
        batch_size=batch_size,
        batch_format="pyarrow",
        num_gpus=num_gpus,
        num_cpus=num_cpus,
    )
