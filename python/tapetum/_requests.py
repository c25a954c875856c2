"""Turns vLLM's prompts, conversations and parameters into the requests that the native engine takes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from tapetum._pictures import Attachment, Pixels, to_attachment
from tapetum.sampling_params import SamplingParams

Fields: TypeAlias = dict[str, Any]
Prompt: TypeAlias = str | Mapping[str, Any]
Conversation: TypeAlias = Sequence[Mapping[str, Any]]

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs", "cache_salt")


@dataclasses.dataclass
class Request:
    fields: Fields
    """The parameters and the messages, under the names of the HTTP API. The engine checks them as the server does."""
    prompt: str | list[int] | None
    """A raw prompt's text or token ids. It is `None` for a conversation."""
    pictures: list[Attachment]
    """Those of a raw prompt, in order. A message refers to the one with the index N by the URL `attachment:N`."""

    def picture_bytes(self) -> int:
        contents = [picture.values if isinstance(picture, Pixels) else picture for picture in self.pictures]
        return sum(map(len, contents))


def _sampling_fields(params: SamplingParams | None) -> Fields:
    """With no `params`, the sampling fields stay unset, and so come from generation_config.json."""
    if params is None:
        return {"max_tokens": SamplingParams.max_tokens}
    if not isinstance(params, SamplingParams):
        raise TypeError(f"`sampling_params` holds a {type(params).__name__}, but must be SamplingParams")
    fields = dataclasses.asdict(params)
    del fields["output_kind"]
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


def _pictures_of(media: Any) -> list[Any]:
    if not isinstance(media, Mapping) or any(_as_list(media[kind]) for kind in media if kind != "image"):
        raise ValueError('`multi_modal_data` must be {"image": pictures}; video and audio are not read')
    return _as_list(media.get("image"))


def _token_ids(tokens: Any) -> list[Any]:
    """Takes a list, an array or a tensor. The engine checks the items."""
    if hasattr(tokens, "tolist"):
        tokens = tokens.tolist()
    if not isinstance(tokens, list | tuple):
        raise ValueError(f"`prompt_token_ids` is a {type(tokens).__name__}, but must be a list of token ids")
    return list(tokens)


def completion(prompt: Prompt, params: SamplingParams | None) -> Request:
    entries = _prompt_entries(prompt)
    pictures = _pictures_of(entries.pop("multi_modal_data", {}))
    text = entries.pop("prompt", None)
    tokens = entries.pop("prompt_token_ids", None)
    if tokens is None and not isinstance(text, str):
        raise ValueError("a prompt must have a string as `prompt`, or `prompt_token_ids`")
    return Request(
        fields=_sampling_fields(params) | entries,
        prompt=text if tokens is None else _token_ids(tokens),
        pictures=[to_attachment(picture) for picture in pictures],
    )


def _picture_part(picture: Any, attachments: list[Attachment]) -> Fields:
    """Adds the picture to `attachments`, and gives the part that stands for it in a message."""
    url = f"attachment:{len(attachments)}"
    attachments.append(to_attachment(picture))
    return {"type": "image_url", "image_url": {"url": url}}


def _message(message: Any, attachments: list[Attachment]) -> Any:
    """Moves a message's pictures to `attachments`. What is malformed is left as it is, for the engine to name."""
    if not isinstance(message, Mapping):
        return message
    message = dict(message)
    images = _as_list(message.pop("images", None))
    content = message.get("content")
    if not images and not isinstance(content, list | tuple):
        return message

    parts = []
    for image in images:
        picture = image.get("data") if isinstance(image, Mapping) else image
        parts.append(_picture_part(picture, attachments))
    for part in _as_list(content):
        if isinstance(part, Mapping) and "image_pil" in part:
            parts.append(_picture_part(part["image_pil"], attachments))
        else:
            parts.append(part)
    return message | {"content": parts}


def chat(conversation: Conversation, params: SamplingParams | None, template_fields: Fields) -> Request:
    fields = _sampling_fields(params) | template_fields
    # The template is shown the tools, and a call comes back as the model wrote it.
    fields["tool_choice"] = "none"
    attachments: list[Attachment] = []
    fields["messages"] = [_message(message, attachments) for message in _as_list(conversation)]
    return Request(fields=fields, prompt=None, pictures=attachments)
