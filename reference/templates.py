"""Render a chat template with Jinja2 set up as `transformers` sets it up. Needs only `jinja2`."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment


def render(
    template: str,
    messages: list[dict[str, Any]],
    *,
    add_generation_prompt: bool = True,
    now: datetime | None = None,
    **variables: Any,
) -> str:
    """The prompt's text. A template that refuses the messages raises `jinja2.TemplateError`.

    `variables` are the special tokens (`bos_token` and so on), `tools`, and whatever else the template reads.
    `now` fixes the clock of `strftime_now`.
    """
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=(now or datetime.now()).strftime)
    # Templates can tell these two, which are always defined, from a variable that is not.
    variables = {"tools": None, "documents": None} | variables
    compiled = environment.from_string(template)
    return str(compiled.render(messages=messages, add_generation_prompt=add_generation_prompt, **variables))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja2's own filter, it keeps the order of keys and escapes no HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)


class _GenerationTag(Extension):  # type: ignore[misc]
    """`{% generation %}` marks the assistant's text for training. It prints its body, in a scope of its own."""

    tags = {"generation"}

    def parse(self, parser: Any) -> Any:
        opening = parser.stream.expect("name:generation")
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=opening.lineno)
