"""The OpenAPI document is true: real requests and replies are valid under it, and it lacks no field of a reply."""

import pytest
from jsonschema import Draft202012Validator

from tests.support.attachments import PAGES, asking, file_part, film, scan, video_part
from tests.support.clients import MESSAGES, image_block, lines
from tests.support.launch import HELLO, PICTURE_PART, PICTURE_URL, events, ok

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]}}
WITH_PICTURE = [{"role": "user", "content": [PICTURE_PART, {"type": "text", "text": "What?"}]}]
EXTRAS = {"return_token_ids": True, "return_details": True, "stream_options": {"include_usage": True}}
CALL_ITEMS = [
    {"role": "user", "content": [{"type": "input_image", "image_url": PICTURE_URL}]},
    {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "done"},
]
WITH_MEDIA = {
    "messages": asking(
        file_part(scan(*PAGES)), video_part(film(1)), {"type": "video", "video": [PICTURE_URL], "fps": 1}
    ),
    "media_io_kwargs": {
        "pdf": {"pages": "2"},
        "video": {"num_frames": -1},
        "image": {"rgba_background_color": [0] * 3},
    },
}
LOOP = {"allowed_token_ids": [70], "repetition_detection": {"max_pattern_size": 1, "min_count": 2}}
TGI_DETAILS = {"max_new_tokens": 2, "details": True, "top_n_tokens": 2}
CALL_BLOCKS = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [image_block(PICTURE_URL)]}]},
]
FORCED = {
    "tools": [{"name": "f", "input_schema": FUNCTION["parameters"]}],
    "tool_choice": {"type": "tool", "name": "f"},
}
OLLAMA = {"options": {"num_predict": 2}, "logprobs": True, "top_logprobs": 1, "think": "low", "stream": False}
IN_LINES = [
    ("/api/chat", {"messages": [{"role": "user", "content": "What?", "images": [PICTURE_URL]}]} | OLLAMA),
    ("/api/chat", {"messages": HELLO, "tools": [{"function": FUNCTION}], "tool_choice": "f", "stream": False}),
    ("/api/generate", {"prompt": "Hello", "format": "json"} | OLLAMA),
]
STREAMABLE = [
    (MESSAGES, {"messages": HELLO, "max_tokens": 2, "thinking": {"type": "disabled"}}),
    (MESSAGES, {"messages": CALL_BLOCKS, "max_tokens": 60} | FORCED),
    (CHAT, {"messages": WITH_PICTURE, "max_tokens": 2, "n": 2, "logprobs": True, "top_logprobs": 2} | EXTRAS),
    (CHAT, {"messages": HELLO, "max_tokens": 40, "tools": [{"function": FUNCTION}], "tool_choice": "required"}),
    (COMPLETIONS, {"prompt": ["a", "b"], "max_tokens": 2, "logprobs": 1, "echo": True, "stop": "c"} | EXTRAS),
    (RESPONSES, {"input": CALL_ITEMS, "max_output_tokens": 4, "top_logprobs": 1, "metadata": {"a": "b"}}),
    (RESPONSES, {"input": "Hello", "max_output_tokens": 40, "tools": [FUNCTION], "tool_choice": "required"}),
    ("/", {"inputs": "Hello", "parameters": TGI_DETAILS}),
    ("/invocations", {"inputs": "Hello", "parameters": TGI_DETAILS}),
    ("/invocations", {"messages": HELLO, "prediction": {"type": "content", "content": "Hi"}} | LOOP),
]
WHOLE = [
    (f"{MESSAGES}/count_tokens", {"messages": CALL_BLOCKS}),
    ("/api/generate", {}),
    ("/api/show", {"model": "tiny"}),
    ("/api/pull", {"model": "tiny"}),
    (CHAT, {"messages": HELLO, "max_tokens": 1, "prompt_logprobs": 1, "response_format": {"type": "json_object"}}),
    (CHAT, {"messages": HELLO, "max_tokens": 1, "mm_processor_kwargs": {"size": {"longest_edge": 64}}}),
    (COMPLETIONS, {"prompt": [5, 6], "max_tokens": 1, "prompt_logprobs": 1, "logit_bias": {"5": 1.5}}),
    ("/generate", {"inputs": "Hello", "parameters": TGI_DETAILS | {"best_of": 2, "do_sample": True}}),
    ("/generate", {"inputs": "Hello", "parameters": {"max_new_tokens": 1, "decoder_input_details": True}}),
    ("/tokenize", {"prompt": "Hello", "return_token_strs": True}),
    ("/tokenize", {"messages": HELLO}),
    ("/tokenize", {"inputs": "Hello"}),
    ("/detokenize", {"tokens": [5]}),
    ("/chat_tokenize", {"messages": HELLO}),
    ("/ui/preview", {"messages": WITH_PICTURE}),
    ("/ui/preview", WITH_MEDIA),
    ("/ui/markdown", {"text": "1. *One*"}),
]


@pytest.fixture(scope="module")
def document(tiny):
    return ok(tiny.http.get("/openapi.json"))


def validator(document, content, media_type="application/json"):
    return Draft202012Validator(content[media_type]["schema"] | {"components": document["components"]})


def request_validator(document, route):
    return validator(document, document["paths"][route]["post"]["requestBody"]["content"])


def closed(schema, definitions):
    """The same schema, but an object that lists properties may have no others."""
    if isinstance(schema, list):
        return [closed(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema and "properties" in schema:
        # A tagged union adds its tag to the properties of each type.
        target = definitions[schema["$ref"].rpartition("/")[2]]
        schema = target | {"properties": target["properties"] | schema["properties"]}
    copy = {key: closed(value, definitions) for key, value in schema.items()}
    for key in {"anyOf", "oneOf"} & copy.keys():
        if "properties" in schema:
            # A branch adds to the properties beside it, so only the whole is closed.
            copy[key] = schema[key]
    is_struct = schema.get("type") == "object" and "properties" in schema
    return copy | {"unevaluatedProperties": False} if is_struct else copy


def reply_validator(document, route, method="post", status="200", media_type="application/json"):
    content = document["paths"][route][method]["responses"][status]["content"]
    return validator(closed(document, document["components"]["schemas"]), content, media_type)


@pytest.mark.parametrize("route, body", STREAMABLE + IN_LINES + WHOLE)
def test_a_request_and_its_reply_are_described(tiny, document, route, body):
    request_validator(document, route).validate(body)
    reply_validator(document, route).validate(ok(tiny.http.post(route, json=body)))


@pytest.mark.parametrize("route, body", STREAMABLE)
def test_each_event_of_a_stream_is_described(tiny, document, route, body):
    described = reply_validator(document, route, media_type="text/event-stream")
    sent = [event for event in events(tiny.http.post(route, json=body | {"stream": True})) if event != "[DONE]"]
    assert sent
    for event in sent:
        described.validate(event)


@pytest.mark.parametrize("route, body", IN_LINES)
def test_each_line_of_a_stream_is_described(tiny, document, route, body):
    described = reply_validator(document, route, media_type="application/x-ndjson")
    for line in lines(tiny.http.post(route, json=body | {"stream": True})):
        described.validate(line)


@pytest.mark.parametrize("route", ["/v1/models", "/info", "/version", "/api/tags", "/api/ps", "/api/version"])
def test_the_get_routes_are_described(tiny, document, route):
    reply_validator(document, route, method="get").validate(ok(tiny.http.get(route)))


@pytest.mark.parametrize(
    "route, body",
    [
        (CHAT, {}),
        (CHAT, {"messages": []}),
        (CHAT, {"messages": [{"role": "robot", "content": "Hello"}]}),
        (CHAT, {"messages": HELLO, "temperature": 2.5}),
        (CHAT, {"messages": HELLO, "top_p": 0}),
        (CHAT, {"messages": HELLO, "mm_processor_kwargs": {"max_pixels": 0}}),
        (CHAT, {"messages": HELLO, "media_io_kwargs": {"pdf": {"dpi": 0}}}),
        (COMPLETIONS, {}),
        (COMPLETIONS, {"prompt": "a", "stop": 5}),
        (RESPONSES, {"input": "a", "include": ["everything"]}),
        ("/generate", {"inputs": "a", "parameters": {"top_k": 0}}),
        ("/detokenize", {"tokens": [-1]}),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "audio"}]}], "max_tokens": 1}),
        ("/api/chat", {"messages": HELLO, "options": {"top_p": 2}}),
    ],
)
def test_what_the_server_refuses_the_document_refuses(tiny, document, route, body):
    assert not request_validator(document, route).is_valid(body)
    response = tiny.http.post(route, json=body)
    assert response.status_code in (400, 422)
    reply_validator(document, route, status="default").validate(response.json())
