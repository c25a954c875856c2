"""Turns vLLM's prompts, conversations and parameters into the requests that the native engine takes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from tapetum._pictures import Attachment, byte_count, to_attachment
from tapetum._videos import has_metadata, split_videos, to_video
from tapetum.sampling_params import SamplingParams

Fields: TypeAlias = dict[str, Any]
Prompt: TypeAlias = str | Mapping[str, Any]
Conversation: TypeAlias = Sequence[Mapping[str, Any]]

_PROMPT_KEYS = (
    "prompt",
    "prompt_token_ids",
    "multi_modal_data",
    "mm_processor_kwargs",
    "media_io_kwargs",
    "cache_salt",
)
# In a part, these may hold one of Python's own objects, such as a PIL image or a path.
_SOURCE_KEYS = ("image", "video", "file", "url", "path")


@dataclasses.dataclass
class Request:
    fields: Fields
    """The parameters and the messages, under the names of the HTTP API. The engine checks them as the server does."""
    prompt: str | list[int] | None
    """A raw prompt's text or token ids. It is `None` for a conversation."""
    pictures: list[Attachment]
    """Those of a raw prompt, in order. A message refers to the one with the index N by the URL `attachment:N`."""
    videos: list[Attachment] = dataclasses.field(default_factory=list)
    """Those of a raw prompt, in order."""
    pools: bool = False
    """Whether it asks for an embedding or, if its fields have a `query` and a `document`, for a score."""
    adapter: tuple[str, str, str, str | None] | None = None
    """The name, id, source and version of its LoRA adapter."""

    def picture_bytes(self) -> int:
        return sum(map(byte_count, self.pictures + self.videos))


def _sampling_fields(params: SamplingParams | None) -> Fields:
    """With no `params`, the sampling fields stay unset, and so come from generation_config.json."""
    if params is None:
        return {"max_tokens": SamplingParams.max_tokens}
    if not isinstance(params, SamplingParams):
        raise TypeError(f"`sampling_params` holds a {type(params).__name__}, but must be SamplingParams")
    fields = dataclasses.asdict(params)
    del fields["output_kind"]
    if params.prediction is not None:
        fields["prediction"] = {"type": "content", "content": params.prediction}
    guided = fields.pop("guided_decoding") or {}
    if guided.pop("json_object", None):
        fields["response_format"] = {"type": "json_object"}
    for kind, value in guided.items():
        fields[f"guided_{kind}"] = value
    return fields


def _as_list(items: Any) -> list[Any]:
    """Takes none, one or several."""
    if items is None:
        return []
    return list(items) if isinstance(items, list | tuple) else [items]


def _prompt_entries(prompt: Prompt) -> Fields:
    """Gives the entries of a raw prompt that are set."""
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if not isinstance(prompt, Mapping):
        raise TypeError(f"a prompt is a {type(prompt).__name__}, but must be a string or a dict")
    entries = {key: value for key, value in prompt.items() if value is not None}
    for key in entries:
        if key not in _PROMPT_KEYS:
            raise ValueError(f"`{key}` in a prompt is not implemented; there are: {', '.join(_PROMPT_KEYS)}")
    return entries


def _check_media(media: Any) -> None:
    if not isinstance(media, Mapping) or any(_as_list(media[kind]) for kind in media if kind not in ("image", "video")):
        raise ValueError('`multi_modal_data` must be a dict of "image", which takes documents too, and "video"')


def _token_ids(tokens: Any) -> list[Any]:
    """Takes a list, an array or a tensor. The engine checks the items."""
    if hasattr(tokens, "tolist"):
        tokens = tokens.tolist()
    if not isinstance(tokens, list | tuple):
        raise ValueError(f"`prompt_token_ids` is a {type(tokens).__name__}, but must be a list of token ids")
    return list(tokens)


def raw_request(prompt: Prompt, fields: Fields) -> Request:
    entries = _prompt_entries(prompt)
    media = entries.pop("multi_modal_data", {})
    _check_media(media)
    text = entries.pop("prompt", None)
    tokens = entries.pop("prompt_token_ids", None)
    if tokens is None and not isinstance(text, str):
        raise ValueError("a prompt must have a string as `prompt`, or `prompt_token_ids`")
    return Request(
        fields=fields | entries,
        prompt=text if tokens is None else _token_ids(tokens),
        pictures=[to_attachment(picture) for picture in _as_list(media.get("image"))],
        videos=[to_video(video) for video in split_videos(media.get("video"))],
    )


def completion(prompt: Prompt, params: SamplingParams | None) -> Request:
    return raw_request(prompt, _sampling_fields(params))


def _attach(attachment: Attachment, attachments: list[Attachment]) -> str:
    """Gives the URL that stands for it in a message."""
    attachments.append(attachment)
    return f"attachment:{len(attachments) - 1}"


def _picture_part(picture: Any, attachments: list[Attachment]) -> Fields:
    return {"type": "image_url", "image_url": {"url": _attach(to_attachment(picture), attachments)}}


def _video_source(video: Any, attachments: list[Attachment]) -> str | list[str]:
    """A list of frames stays a list, since its part may say at what rate they come."""
    if isinstance(video, list | tuple) and not has_metadata(video):
        return [_attach(to_attachment(frame), attachments) for frame in video]
    return _attach(to_video(video), attachments)


def with_attachments(part: Any, attachments: list[Attachment]) -> Any:
    """Moves the objects in a part to `attachments`. The engine itself reads a string, as the server does."""
    if not isinstance(part, Mapping):
        return part
    if "image_pil" in part:
        return _picture_part(part["image_pil"], attachments)
    part = dict(part)
    for key in _SOURCE_KEYS:
        source = part.get(key)
        if isinstance(source, str | Mapping | None):
            continue
        if key == "video":
            part[key] = _video_source(source, attachments)
        else:
            part[key] = _attach(to_attachment(source), attachments)
    return part


def _message(message: Any, attachments: list[Attachment]) -> Any:
    """Moves a message's media to `attachments`. What is malformed is left as it is, for the engine to name."""
    if not isinstance(message, Mapping):
        return message
    message = dict(message)
    parts = []
    for image in _as_list(message.pop("images", None)):
        picture = image.get("data") if isinstance(image, Mapping) else image
        parts.append(_picture_part(picture, attachments))
    for video in split_videos(message.pop("videos", None)):
        parts.append({"type": "video", "video": _attach(to_video(video), attachments)})
    content = message.get("content")
    if not parts and not isinstance(content, list | tuple):
        return message
    parts += [with_attachments(part, attachments) for part in _as_list(content)]
    return message | {"content": parts}


def chat(conversation: Conversation, params: SamplingParams | None, template_fields: Fields) -> Request:
    fields = _sampling_fields(params) | template_fields
    # The template is shown the tools, and a call comes back as the model wrote it.
    fields["tool_choice"] = "none"
    attachments: list[Attachment] = []
    fields["messages"] = [_message(message, attachments) for message in _as_list(conversation)]
    return Request(fields=fields, prompt=None, pictures=attachments)
