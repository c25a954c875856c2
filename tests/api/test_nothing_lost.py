"""Everything that a request sends reaches the model, or the request is refused by name."""

import json

import pytest

from reference.pictures import data_url, picture
from tests.support.checkpoints import FAMILIES, TINY, copy_of_tiny
from tests.support.launch import (
    CHAT,
    HELLO,
    PICTURE_PART,
    PICTURE_URL,
    QUESTION,
    answer_ids,
    events,
    launch,
    ok,
    recorded,
)

CASE = recorded("one picture")
BASE64 = PICTURE_URL.split(",")[1]


def say(role, *parts, **fields):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content} | fields


def chat(server, messages=HELLO, **fields):
    return server.http.post(CHAT, json={"messages": messages, "max_tokens": 1, "return_token_ids": True} | fields)


def refusal(reply):
    assert reply.status_code in (400, 422), reply.text
    return reply.text


def generate(server, inputs, **parameters):
    body = {"inputs": inputs, "parameters": {"max_new_tokens": len(CASE["steps"]), "decoder_input_details": True}}
    body["parameters"] |= parameters
    return server.http.post("/generate", json=body)


# TGI's prompts


@pytest.mark.parametrize(
    "form", ["![]({url}){question}", " ![]({url}){question}\n\n", "<|im_start|>![]({url}){question}"]
)
def test_a_picture_with_no_turn_markers_is_a_users_turn(tiny, form):
    reply = generate(tiny, form.format(url=PICTURE_URL, question=QUESTION))
    details = ok(reply)["details"]
    assert [token["id"] for token in details["prefill"]] == CASE["prompt_token_ids"]
    assert [token["id"] for token in details["tokens"]] == answer_ids(CASE)
    assert reply.headers["x-chat-template"] == "applied"


def test_a_stream_says_so_too(tiny):
    body = {"inputs": f"![]({PICTURE_URL}){QUESTION}", "parameters": {"max_new_tokens": 1}}
    assert tiny.http.post("/generate_stream", json=body).headers["x-chat-template"] == "applied"


@pytest.mark.parametrize(
    ("form", "raw"),
    [
        ("![]({url})Why?", True),
        ("User:![]({url})Why?", False),
        ("![]({url})Why?<end_of_utterance>", False),
        ("Why?", False),
    ],
)
def test_other_prompts_run_as_written(tiny, form, raw):
    inputs = form.format(url=PICTURE_URL)
    reply = generate(tiny, inputs, raw=raw)
    written = ok(tiny.http.post("/tokenize", json={"prompt": inputs}))["tokens"]
    assert [token["id"] for token in ok(reply)["details"]["prefill"]] == written
    assert "x-chat-template" not in reply.headers


@pytest.mark.parametrize("family", ["qwen2_vl", "llava", "gemma3", "pixtral", "phi3_v", "internvl2"])
def test_each_familys_turn_markers_are_known(family):
    [folder] = sorted(FAMILIES.glob(f"{family}*"))[:1]
    with launch("serve", folder / "checkpoint") as server:
        plain = generate(server, f"![]({PICTURE_URL}){QUESTION}", max_new_tokens=1)
        as_chat = ok(chat(server, [say("user", PICTURE_PART, QUESTION)]))["prompt_token_ids"]
        assert [token["id"] for token in ok(plain)["details"]["prefill"]] == as_chat
        formatted = server.templated([say("user", "HERE")]).replace("HERE", f"![]({PICTURE_URL}){QUESTION}")
        assert "x-chat-template" not in generate(server, formatted, max_new_tokens=1).headers


def test_tgis_chat_takes_no_sampling_defaults_from_the_checkpoint(tmp_path):
    folder = copy_of_tiny(tmp_path)
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"top_k": 1, "max_new_tokens": 2}))

    def answers(*flags):
        with launch(*flags, "--max-model-len=64") as server:
            reply = ok(chat(server, max_tokens=None, n=4, seed=1, ignore_eos=True))
        return {tuple(choice["token_ids"]) for choice in reply["choices"]}

    assert [len(answer) for answer in answers("serve", folder)] == [2]
    assert len(answers("--model-id", folder)) == 4
    assert len(answers("--model-id", folder, "--generation-config", "auto")) == 1


# Pictures


@pytest.mark.parametrize(
    "beside",
    [
        {"images": [BASE64]},
        {"images": BASE64},
        {"images": [PICTURE_URL]},
        {"images": [{"data": BASE64}]},
        {"images": [PICTURE_PART]},
        {"string_images": [BASE64]},
    ],
)
def test_a_picture_beside_a_messages_content_is_read(tiny, beside):
    reply = ok(chat(tiny, [{"role": "user", "content": QUESTION} | beside]))
    assert reply["prompt_token_ids"] == CASE["prompt_token_ids"]


@pytest.mark.parametrize("name", ["image", "image_url", "image_data", "files", "experimental_attachments", "images"])
def test_a_picture_where_none_is_read_is_refused(tiny, name):
    stray = {name: [BASE64]}
    replies = [
        chat(tiny, **stray),
        chat(tiny, [say("user", {"type": "text", "text": "Hi"} | stray)]),
        tiny.http.post("/v1/responses", json={"input": "Hi"} | stray),
        tiny.http.post("/v1/completions", json={"prompt": "Hi"} | stray),
        tiny.http.post("/tokenize", json={"inputs": "Hi"} | stray),
        tiny.http.post("/generate", json={"inputs": "Hi"} | stray),
        generate(tiny, "Hi", **stray),
    ]
    if name != "images":
        replies.append(chat(tiny, [say("user", "Hi", **stray)]))
    assert all(f"{name}` is not read" in refusal(reply) for reply in replies)
    ok(chat(tiny, [say("user", "Hi", **{name: []})], **{name: None}))


def test_a_picture_is_refused_under_any_name_that_is_not_read(tiny):
    stray = {"screenshot": {"source": [PICTURE_URL]}}
    replies = [
        chat(tiny, **stray),
        chat(tiny, [say("user", "Hi", **stray)]),
        chat(tiny, [say("user", {"type": "text", "text": "Hi"} | stray)]),
        generate(tiny, "Hi", **stray),
    ]
    assert all("screenshot` is not read" in refusal(reply) for reply in replies)
    ok(chat(tiny, metadata=stray))


@pytest.mark.parametrize(
    ("path", "body", "unread"),
    [
        *((CHAT, {"messages": HELLO}, name) for name in ["system", "system_prompt", "instructions", "prompt", "input"]),
        ("/v1/completions", {"prompt": "Hi"}, "messages"),
        ("/v1/responses", {"input": "Hi"}, "messages"),
        ("/generate", {"inputs": "Hi", "parameters": {"max_new_tokens": 1}}, "system"),
    ],
)
def test_text_where_none_is_read_is_refused(tiny, path, body, unread):
    assert f"`{unread}` is not read" in refusal(tiny.http.post(path, json=body | {unread: "Answer in French."}))
    ok(tiny.http.post(path, json=body | {unread: "", "max_tokens": 1}))


def test_other_strays_are_refused(tiny):
    assert "multi_modal_data" in refusal(chat(tiny, multi_modal_data={"image": [PICTURE_URL]}))
    assert "content[0].text" in refusal(chat(tiny, [say("user", PICTURE_PART | {"text": QUESTION})]))
    body = {"prompt": "Hi", "multi_modal_data": {"audio": [PICTURE_URL]}}
    assert "multi_modal_data" in refusal(tiny.http.post("/v1/completions", json=body))


def test_truncation_cuts_text_and_never_a_picture(tiny):
    messages = [say("user", "Some words first.", PICTURE_PART, QUESTION)]
    whole = ok(chat(tiny, messages))["prompt_token_ids"]
    for side, kept in [(None, whole[3:]), ("left", whole[3:]), ("right", whole[:-3])]:
        assert (
            ok(chat(tiny, messages, truncate_prompt_tokens=len(kept), truncation_side=side))["prompt_token_ids"] == kept
        )
        for length in [2, len(whole) // 2]:
            reply = chat(tiny, messages, truncate_prompt_tokens=length, truncation_side=side)
            assert "picture 1 would be cut" in refusal(reply)
    assert "picture 1 would be cut" in refusal(generate(tiny, f"![]({PICTURE_URL}){QUESTION}", truncate=5))


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3"])
def test_max_pixels_on_a_part_applies_to_that_picture_alone(family):
    part = {"type": "image_url", "image_url": {"url": data_url(picture(1, 96, 64))}}
    inside = {"type": "image_url", "image_url": part["image_url"] | {"max_pixels": 300}}

    def costs(*parts, **fields):
        reply = ok(server.http.post("/ui/preview", json={"messages": [say("user", *parts)]} | fields))
        return [picture["tokens"] for picture in reply["pictures"]]

    with launch("serve", FAMILIES / family / "checkpoint") as server:
        small, whole, also_small = costs(part | {"max_pixels": 300}, part, inside)
        assert small == also_small < whole == costs(part)[0]
        if family == "qwen2_vl":
            assert [small] == costs(part, mm_processor_kwargs={"max_pixels": 300})
            assert costs(part | {"min_pixels": 40_000}) == costs(part, mm_processor_kwargs={"min_pixels": 40_000})
        assert "resized_height" in refusal(chat(server, [say("user", part | {"resized_height": 28})]))


# Templates

SHOW = "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}"
ALTERNATES = "{% if not loop.first and m.role == loop.previtem.role %}{{ raise_exception('alternate') }}{% endif %}"
TEMPLATES = {
    "first system only": "{% if m.role != 'system' or loop.first %}[{{ m.role }}]" + SHOW + "{% endif %}",
    "no system": "{% if m.role != 'system' %}[{{ m.role }}]" + SHOW + "{% endif %}",
    "alternating": ALTERNATES + "[{{ m.role }}]" + SHOW,
    "first part only": "[{{ m.role }}]{% if m.role == 'user' %}"
    + SHOW
    + "{% else %}{{ m.content[0].text }}{% endif %}",
    "users only": "{% if m.role == 'user' %}" + SHOW + "{% endif %}",
}
TWO_SYSTEMS = [say("system", "A"), say("system", "B"), say("user", "C")]
LATE_SYSTEM = [say("system", "A"), say("user", "B"), say("assistant", "C"), say("system", "D"), say("user", "E")]


@pytest.fixture(scope="module")
def templated():
    with launch("serve", TINY, "--trust-request-chat-template") as server:

        def render(name, messages, **fields):
            source = "{% for m in messages %}" + TEMPLATES[name] + "{% endfor %}"
            reply = server.http.post("/chat_tokenize", json={"messages": messages, "chat_template": source} | fields)
            return reply.json().get("templated_text") or f"refused: {reply.json()['error']}"

        yield render


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("first system only", TWO_SYSTEMS, "[system]A\n\nB[user]C"),
        ("first system only", LATE_SYSTEM, "[system]A\n\nD[user]B[assistant]C[user]E"),
        ("first system only", [say("user", "A"), say("user", "B")], "[user]A[user]B"),
        ("no system", TWO_SYSTEMS, "[user]A\n\nB\n\nC"),
        ("alternating", LATE_SYSTEM, "[system]A[user]B[assistant]C[system]D[user]E"),
        ("alternating", [say("user", "A"), say("user", PICTURE_PART, "B")], "[user]A<image>B"),
        ("first part only", [say("system", "A", "B"), say("user", "C")], "[system]A\nB[user]C"),
        ("first part only", [say("system", "A", PICTURE_PART), say("user", "B")], "[user]A<image>B"),
    ],
)
def test_what_a_template_cannot_take_is_merged(templated, name, messages, expected):
    assert templated(name, messages) == expected


def test_a_merged_message_can_be_continued(templated):
    messages = [say("user", "A"), say("assistant", "B"), say("assistant", "C")]
    assert templated("alternating", messages, continue_final_message=True) == "[user]A[assistant]B\n\nC"


def test_what_no_merge_can_show_is_refused(templated):
    assert "leaves out the text of" in templated("users only", [say("user", "A"), say("assistant", "B")])
    with_picture = [say("user", "A"), say("assistant", "B", PICTURE_PART), say("user", "C")]
    assert "only 0 of the 1 picture" in templated("first part only", with_picture)
    assert "`documents`" in templated("alternating", HELLO, documents=[{"text": "A"}])


def test_a_refusal_is_an_assistants_text(templated):
    messages = [say("user", "A"), {"role": "assistant", "content": None, "refusal": "B"}]
    assert templated("alternating", messages) == "[user]A[assistant]B"


# Fields


@pytest.mark.parametrize(
    ("name", "value", "neutral"),
    [
        ("logprob_token_ids", [1, 2], []),
        ("media_io_kwargs", {"image": {"image_mode": "L"}}, {"video": {"num_frames": 4}}),
        ("vllm_xargs", {"ngram_size": 30}, {}),
        ("verbosity", "low", "medium"),
        ("tool_prompt", "Call one.", ""),
        ("negative_prompt", "cats", ""),
        ("mirostat", 2, 0),
        ("num_beams", 4, 1),
        ("num_predict", 10, -1),
        ("truncate", 100, None),
        ("function_call", "auto", "none"),
        ("truncation_side", "middle", "left"),
    ],
)
def test_a_field_that_is_not_implemented_is_refused_unless_it_asks_for_nothing(tiny, name, value, neutral):
    for path, body in [(CHAT, {"messages": HELLO}), ("/v1/responses", {"input": "Hi"})]:
        assert name in refusal(tiny.http.post(path, json=body | {name: value}))
        ok(tiny.http.post(path, json=body | {name: neutral, "max_tokens": 1}))


@pytest.mark.parametrize(
    ("name", "value"),
    [("response_format", {"type": "json_object"}), ("guided_regex", "a"), ("logit_bias", {"5": 9}), ("num_beams", 2)],
)
def test_another_servers_field_among_tgis_parameters_is_refused(tiny, name, value):
    assert f"`parameters.{name}` is not implemented" in refusal(generate(tiny, "Hi", **{name: value}))


def test_tgis_names_for_the_length_and_the_stop_texts_work_in_chat(tiny):
    body = {"messages": HELLO, "guided_choice": ["abcdefghijkl"]}
    assert ok(tiny.http.post(CHAT, json=body | {"max_new_tokens": 1}))["usage"]["completion_tokens"] == 1
    [choice] = ok(tiny.http.post(CHAT, json=body | {"stop_sequences": ["d"]}))["choices"]
    assert choice["message"]["content"] == "abc"


def test_a_reasoning_item_is_refused_if_it_is_only_encrypted(tiny):
    def respond(**fields):
        items = [{"type": "reasoning", "id": "rs_1", "summary": []} | fields, *HELLO]
        return tiny.http.post("/v1/responses", json={"input": items, "max_output_tokens": 1})

    ok(respond())
    ok(respond(summary=[{"type": "summary_text", "text": "Hm."}], encrypted_content="gAAA"))
    assert "`input[0].encrypted_content`" in refusal(respond(encrypted_content="gAAA"))


def test_responses_include_log_probabilities(tiny):
    content = [{"type": "input_image", "image_url": PICTURE_URL}, {"type": "input_text", "text": QUESTION}]
    body = {"input": [{"role": "user", "content": content}], "temperature": 0, "max_output_tokens": len(CASE["steps"])}
    assert "include[0]" in refusal(tiny.http.post("/v1/responses", json=body | {"include": ["everything"]}))
    body |= {"include": ["message.output_text.logprobs", "reasoning.encrypted_content"], "top_logprobs": 2}
    scores = ok(tiny.http.post("/v1/responses", json=body))["output"][0]["content"][0]["logprobs"]
    expected = [step["top"][str(step["token"])] for step in CASE["steps"]]
    assert [score["logprob"] for score in scores] == pytest.approx(expected, abs=1e-3)
    assert all(len(score["top_logprobs"]) == 2 for score in scores)
    streamed = events(tiny.http.post("/v1/responses", json=body | {"stream": True}))
    assert [event["logprobs"] for event in streamed if event["type"] == "response.output_text.done"] == [scores]


def test_responses_truncate_only_if_asked():
    with launch("serve", TINY, "--max-model-len=32") as server:
        body = {"input": "word " * 100}
        refusal(server.http.post("/v1/responses", json=body | {"truncation": "disabled"}))
        assert ok(server.http.post("/v1/responses", json=body | {"truncation": "auto"}))["usage"]["input_tokens"] == 31


def test_the_prompts_text_is_returned_if_asked(tiny):
    templated = ok(tiny.http.post("/chat_tokenize", json={"messages": HELLO}))["templated_text"]
    assert ok(chat(tiny, return_prompt_text=True))["prompt_text"] == templated


# Special tokens


def test_special_tokens_stay_in_an_answer_unless_they_frame_the_prompt(tmp_path):
    """This checkpoint is given the markup of a document model, in place of one of its tiles' names."""
    folder = copy_of_tiny(tmp_path)
    for file in folder.glob("*.json"):
        file.write_text(file.read_text().replace("<row_6_col_6>", "<doctag>"))
    with launch("serve", folder) as server:

        def text_of(name, **fields):
            [token] = ok(server.http.post("/tokenize", json={"prompt": name, "add_special_tokens": False}))["tokens"]
            reply = chat(server, allowed_token_ids=[token], ignore_eos=True, **fields)
            return ok(reply)["choices"][0]["message"]["content"]

        assert text_of("<doctag>") == "<doctag>"
        assert text_of("<doctag>", skip_special_tokens=True) == ""
        for name in ["<|im_start|>", "<end_of_utterance>", "<global-img>", "<row_1_col_1>"]:
            assert text_of(name) == ""
            assert text_of(name, skip_special_tokens=False) == name
