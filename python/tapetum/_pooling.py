"""Turns the arguments of `LLM.embed` and `LLM.score` into requests, and their results into vLLM's output classes."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from tapetum import _native
from tapetum._pictures import Attachment
from tapetum._requests import Fields, Prompt, Request, raw_request, with_attachments
from tapetum.outputs import EmbeddingOutput, EmbeddingRequestOutput, ScoringOutput, ScoringRequestOutput
from tapetum.pooling_params import PoolingParams

Content: TypeAlias = str | Mapping[str, Any]
"""A text, `{"content": parts}`, or a dict of `"text"` and `"image"`, `"file"` or `"video"`."""

_CONTENT_KEYS = ("content", "text", "image", "image_url", "image_pil", "file", "video", "video_url")
_TOKENIZATION_KEYS = (
    "add_special_tokens",
    "max_tokens_per_doc",
    "max_tokens_per_query",
    "truncate_prompt_tokens",
    "truncation_side",
)


def shared_fields(tokenization_kwargs: Mapping[str, Any] | None, **others: Any) -> Fields:
    """Gives the fields that are set for all of a call's prompts."""
    fields = dict(tokenization_kwargs or {})
    # These two are how a tokenizer of `transformers` is told to cut.
    if fields.pop("truncation", False):
        fields["truncate_prompt_tokens"] = fields.pop("max_length", -1)
    for key in fields:
        if key not in _TOKENIZATION_KEYS:
            known = ", ".join(_TOKENIZATION_KEYS)
            raise ValueError(f"`{key}` in `tokenization_kwargs` is not implemented; there are: {known}")
    return fields | {key: value for key, value in others.items() if value is not None}


def _fields(params: PoolingParams | None, shared: Fields) -> Fields:
    if params is None:
        return dict(shared)
    if not isinstance(params, PoolingParams):
        raise TypeError(f"`pooling_params` holds a {type(params).__name__}, but must be PoolingParams")
    return dataclasses.asdict(params) | shared


def _content(content: Any, attachments: list[Attachment]) -> Any:
    """Moves Python's own objects to `attachments`. What is malformed is left as it is, for the engine to name."""
    if not isinstance(content, Mapping):
        return content
    if isinstance(content.get("content"), list | tuple):
        return {**content, "content": [with_attachments(part, attachments) for part in content["content"]]}
    if "image_pil" in content and "text" in content:
        content = {"image" if key == "image_pil" else key: value for key, value in content.items()}
    return with_attachments(content, attachments)


def embedding(prompt: Prompt, params: PoolingParams | None, shared: Fields) -> Request:
    fields = _fields(params, shared)
    if isinstance(prompt, Mapping) and any(key in prompt for key in _CONTENT_KEYS):
        attachments: list[Attachment] = []
        fields["input"] = _content(prompt, attachments)
        return Request(fields=fields, prompt=None, pictures=attachments, pools=True)
    return dataclasses.replace(raw_request(prompt, fields), pools=True)


def scoring(pair: tuple[Content, Content], params: PoolingParams | None, shared: Fields) -> Request:
    query, document = pair
    attachments: list[Attachment] = []
    sides = {"query": _content(query, attachments), "document": _content(document, attachments)}
    return Request(fields=_fields(params, shared) | sides, prompt=None, pictures=attachments, pools=True)


def pairs(
    queries: Content | Iterable[Content], documents: Content | Iterable[Content]
) -> Iterable[tuple[Content, Content]]:
    """There is one query for all the documents, or one for each. An iterator of documents is read as it is needed."""
    all_queries: list[Content] = [queries] if isinstance(queries, str | Mapping) else list(queries)
    all_documents: Iterable[Content] = [documents] if isinstance(documents, str | Mapping) else documents
    if len(all_queries) == 1:
        lazy: Iterator[tuple[Content, Content]] = ((all_queries[0], document) for document in all_documents)
        return list(lazy) if isinstance(all_documents, Sequence) else lazy
    listed = list(all_documents)
    if len(all_queries) != len(listed):
        counts = f"there are {len(all_queries)} queries for {len(listed)} document(s)"
        raise ValueError(f"{counts}; give one, or one for each")
    return list(zip(all_queries, listed, strict=True))


def _result(update: _native.Update) -> _native.Pooled:
    update.check()
    if update.pooled is None:
        raise RuntimeError("the engine has been shut down")
    return update.pooled


def _common_fields(request_id: str, pooled: _native.Pooled) -> Fields:
    return {
        "request_id": request_id,
        "prompt_token_ids": pooled.token_ids,
        "num_cached_tokens": pooled.cached_tokens,
        "images_shrunk_to_tokens": pooled.images_shrunk_to_tokens,
        "videos_cut_to_frames": pooled.videos_cut_to_frames,
    }


def embedding_reader(request_id: str) -> Callable[[_native.Update], EmbeddingRequestOutput]:
    def read(update: _native.Update) -> EmbeddingRequestOutput:
        pooled = _result(update)
        return EmbeddingRequestOutput(outputs=EmbeddingOutput(pooled.values), **_common_fields(request_id, pooled))

    return read


def score_reader(request_id: str) -> Callable[[_native.Update], ScoringRequestOutput]:
    def read(update: _native.Update) -> ScoringRequestOutput:
        pooled = _result(update)
        [score] = pooled.values
        return ScoringRequestOutput(outputs=ScoringOutput(score), **_common_fields(request_id, pooled))

    return read
