"""Ollama's routes, through its own client. A request must get the answer that its twin in OpenAI's chat gets."""

import json
from collections import Counter

import ollama
import pytest

from reference.cases import text, tokens_of
from tests.support.adapters import adapted_cases, modules
from tests.support.checkpoints import QWEN, TINY
from tests.support.clients import answer_text, anthropic_client, bare, lines, ollama_client
from tests.support.launch import HELLO, PICTURE_PART, PICTURE_URL, QUESTION, launch, ok, recorded
from tests.support.openai_api import OTHER_URL, chat, complete, user

CHAT, GENERATE = "/api/chat", "/api/generate"
PICTURE = bare(PICTURE_URL)
OTHER_PART = {"type": "image_url", "image_url": {"url": OTHER_URL}}
GREEDY = {"temperature": 0, "num_predict": 12}


def turn(role, content, **fields):
    return {"role": role, "content": content} | fields


def answer(server, messages=HELLO, **options):
    return ollama_client(server.url).chat("tiny", messages, options=GREEDY | options).message.content


def generate(server, prompt="Hello", **fields):
    return ollama_client(server.url).generate("tiny", prompt, **{"options": GREEDY} | fields)


def test_a_picture_gets_the_answer_of_transformers(tiny):
    case = recorded("one picture")
    expected = answer_text(tiny, case)
    options = {"temperature": 0, "num_predict": len(case["steps"])}
    client = ollama_client(tiny.url)
    messages = [turn("user", QUESTION, images=[PICTURE])]

    whole = client.chat("tiny:latest", messages, options=options, logprobs=True, top_logprobs=2)
    parts = list(client.chat("tiny", messages, options=options, logprobs=True, top_logprobs=2, stream=True))
    generated = list(generate(tiny, QUESTION, images=[PICTURE], options=options, stream=True))
    assert whole.message.content == "".join(part.message.content for part in parts) == expected
    assert "".join(part.response for part in generated) == expected
    assert whole.logprobs == [position for part in parts[:-1] for position in part.logprobs]
    assert [len(position.top_logprobs) for position in whole.logprobs] == [2] * len(case["steps"])
    assert not any(part.done for part in parts[:-1] + generated[:-1])
    for last in (whole, parts[-1], generated[-1]):
        assert (last.done, last.done_reason) == (True, "length")
        assert (last.prompt_eval_count, last.eval_count) == (len(case["prompt_token_ids"]), len(case["steps"]))
        assert last.total_duration == last.load_duration + last.prompt_eval_duration + last.eval_duration
    assert whole.model == "tiny:latest"


@pytest.mark.parametrize(
    ("messages", "twin"),
    [
        ([turn("System", "Be brief."), *HELLO], {"messages": [turn("system", "Be brief."), *HELLO]}),
        ([turn("user", "", images=[PICTURE])], {"messages": user([PICTURE_PART])}),
        (
            [turn("user", "Is [img] like it? [img]", images=[PICTURE])],
            {"messages": user([text("Is "), PICTURE_PART, text(" like it? [img]")])},
        ),
        (
            [turn("user", "Is [img] like it?", images=[PICTURE, bare(OTHER_URL)])],
            {"messages": user([OTHER_PART, text("Is "), PICTURE_PART, text(" like it?")])},
        ),
        (
            [*HELLO, turn("assistant", "It is")],
            {"messages": [*HELLO, turn("assistant", "It is")], "continue_final_message": True},
        ),
        ([*HELLO, turn("assistant", "")], {"messages": HELLO}),
    ],
    ids=["system", "no text", "a mark too many", "a mark too few", "prefill", "blank prefill"],
)
def test_a_prompt_is_that_of_its_twin_in_chat(tiny, messages, twin):
    assert answer(tiny, messages) == chat(tiny, max_tokens=12, **twin).choices[0].message.content


def test_a_raw_prompt_runs_as_written(tiny):
    expected = complete(tiny, "See <image>.", max_tokens=12, multi_modal_data={"image": [PICTURE_URL]})
    reply = generate(tiny, "See [img-0].", images=[PICTURE], raw=True)
    assert (reply.response, reply.context) == (expected.choices[0].text, None)


def test_a_context_goes_on_with_its_conversation(tiny):
    *parts, last = generate(tiny, "Héllo 🐈", system="Be brief.", stream=True)
    first = "".join(part.response for part in parts)
    messages = [turn("system", "Be brief."), *user("Héllo 🐈"), turn("assistant", first), *user("More.")]
    for system in ("Be brief.", None):
        assert generate(tiny, "More.", system=system, context=last.context).response == answer(tiny, messages)


def test_options_are_those_of_chat(tiny):
    sampling = {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.95, "seed": 7}
    inert = {"num_ctx": 4096, "num_gpu": 0, "num_thread": 3, "mirostat": 0, "mirostat_eta": 0.1, "tfs_z": 1}
    sampled = answer(tiny, **sampling, **inert)
    assert sampled == chat(tiny, HELLO, max_tokens=12, **sampling).choices[0].message.content
    assert len({answer(tiny, temperature=2, seed=-1) for _ in range(4)}) > 1
    stop = next(letter for letter in sampled if letter.isascii() and letter.isalpha())
    assert answer(tiny, **sampling, stop=[stop]) == sampled.partition(stop)[0]


@pytest.mark.parametrize("window", [0, 20, None, -1])
def test_penalties_count_the_latest_tokens(tiny, window):
    """Each token must be the best of the model's own scores, once llama.cpp's rule has been applied to them."""
    prompt = "The cat and the dog. " * 12
    options = {"temperature": 0, "num_predict": 80, "frequency_penalty": 0.3, "repeat_last_n": window}
    body = {"prompt": prompt, "raw": True, "stream": False, "options": options, "logprobs": True, "top_logprobs": 20}
    positions = ok(tiny.http.post(GENERATE, json=body))["logprobs"]
    echoed = complete(tiny, prompt, max_tokens=0, echo=True, logprobs=0).choices[0].logprobs.tokens
    tokens = [token.encode() for token in echoed]
    length = {None: 64, -1: 10_000}.get(window, window)
    for position in positions:
        counts = Counter(tokens[max(0, len(tokens) - length) :])
        candidates = [position, *position["top_logprobs"]]
        scores = [entry["logprob"] - 0.3 * counts[bytes(entry["bytes"])] for entry in candidates]
        assert scores[0] > max(scores) - 1e-4
        tokens.append(bytes(position["bytes"]))
    is_greedy = all(position["bytes"] == position["top_logprobs"][0]["bytes"] for position in positions)
    assert is_greedy == (window == 0)


def test_formats(tiny):
    schema = {"type": "object", "properties": {"word": {"enum": ["cat"]}}, "required": ["word"]}
    options = {"temperature": 0, "num_predict": -1}
    assert json.loads(generate(tiny, format=schema, options=options).response) == {"word": "cat"}
    assert generate(tiny, format="json").response.lstrip().startswith("{")
    assert generate(tiny, format="").response == generate(tiny).response


def test_curl_s_body_is_read_but_another_origin_s_form_is_not(tiny):
    body = json.dumps({"model": "tiny", "prompt": "Hello", "options": GREEDY})
    form = {"content-type": "application/x-www-form-urlencoded"}
    assert lines(tiny.http.post(GENERATE, content=body, headers=form))[-1]["done"]
    for origin in ("https://app.example", "null"):
        response = tiny.http.post(GENERATE, content=body, headers={"content-type": "text/plain", "origin": origin})
        assert response.status_code == 403 and "--allowed-origins" in response.json()["error"]


def test_an_empty_request_only_loads_the_model(tiny):
    client = ollama_client(tiny.url)
    assert (client.chat("tiny").done_reason, client.generate("tiny").done_reason) == ("load", "load")
    assert {client.generate("tiny", keep_alive=zero).done_reason for zero in (0, "0s")} == {"unload"}
    assert [part.status for part in client.pull("tiny", stream=True)] == ["success"]


def test_what_an_app_asks_first(tiny):
    client = ollama_client(tiny.url)
    assert [tiny.http.head(path).status_code for path in ("/", "/api/tags", "/api/version")] == [200] * 3
    assert ok(tiny.http.get("/api/version"))["tapetum"] == ok(tiny.http.get("/version"))["version"]
    [listed] = client.list().models
    [running] = client.ps().models
    assert (listed.model, listed.details.family, len(listed.digest)) == ("tiny", "idefics3", 64)
    assert (running.model, running.context_length, running.size_vram) == ("tiny", 2048, 0)
    shown = client.show("tiny:latest")
    assert shown.capabilities == ["completion", "vision", "tools"]
    assert (shown.modelinfo["idefics3.context_length"], shown.modelinfo["idefics3.embedding_length"]) == (2048, 40)
    for ask in (client.show, client.chat, client.pull):
        with pytest.raises(ollama.ResponseError, match="not found.*tiny") as error:
            ask("tiny:7b")
        assert error.value.status_code == 404


def test_models_are_listed_and_shown_without_being_loaded(tmp_path):
    models = [
        {"name": "one", "parameters": {"model": str(TINY)}},
        {"name": "two:latest", "parameters": {"model": str(QWEN)}},
    ]
    (tmp_path / "models.yaml").write_text(json.dumps(models))
    with launch("--models-path", tmp_path) as server:
        client = ollama_client(server.url)
        assert [model.model for model in client.list().models] == ["one", "two:latest"]
        assert [client.show(name).details.family for name in ("one", "two:latest")] == ["idefics3", "qwen2_vl"]
        assert client.generate("one", keep_alive=0).done_reason == "unload"
        assert client.chat("one", keep_alive=0).done_reason == "unload"
        assert client.ps().models == []
        client.generate("one:latest")
        assert [model.model for model in client.ps().models] == ["one"]


def test_an_adapter_is_a_model_here_and_in_messages():
    case = adapted_cases("idefics3", "decoder")[0]
    messages = user(case["messages"][0]["content"][0]["text"])
    length = len(case["steps"])
    with launch("serve", TINY, "--dtype", "float32", "--served-model-name", "tiny", *modules("idefics3")) as server:
        expected = ok(server.http.post("/detokenize", json={"tokens": tokens_of(case["steps"])}))["prompt"]
        client = ollama_client(server.url)
        assert [model.model for model in client.list().models] == ["tiny", "decoder", "everything", "pictures"]
        assert "vision" in client.show("decoder").capabilities
        assert (
            client.chat("decoder:latest", messages, options=GREEDY | {"num_predict": length}).message.content
            == expected
        )
        fields = {"model": "decoder", "messages": messages, "max_tokens": length, "extra_body": {"temperature": 0}}
        assert anthropic_client(server.url).messages.create(**fields).content[0].text == expected


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        (CHAT, {"messages": [turn("robot", "a")]}, "`messages[0].role`"),
        (CHAT, {"messages": [turn("user", "a", images=["AAAA"])]}, "picture 1"),
        (CHAT, {"messages": HELLO, "images": [PICTURE]}, "`images`"),
        (CHAT, {"messages": HELLO, "options": {"mirostat": 2}}, "`options.mirostat`"),
        (CHAT, {"messages": HELLO, "options": {"tfs_z": 0.5}}, "`options.tfs_z`"),
        (CHAT, {"messages": HELLO, "options": {"temperature": "hot"}}, "`options.temperature`"),
        (CHAT, {"messages": HELLO, "options": {"num_predict": 0}}, "`options.num_predict`"),
        (CHAT, {"messages": HELLO, "format": "yaml"}, "`format`"),
        (CHAT, {"messages": HELLO, "think": "deeply"}, "`think`"),
        (CHAT, {"messages": user("long " * 3000), "truncate": True}, "the context holds 2048"),
        (GENERATE, {"prompt": "a", "suffix": "b"}, "`suffix`"),
        (GENERATE, {"prompt": "a", "template": "{{ .Prompt }}"}, "`template`"),
        (GENERATE, {"prompt": "a", "raw": True, "system": "b"}, "`system`"),
        (GENERATE, {"prompt": "a", "raw": True, "images": [PICTURE]}, "placeholder"),
        (GENERATE, {"prompt": "a", "context": [1, 2, 3]}, "`context`"),
        (GENERATE, {"messages": HELLO}, "`messages`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_explained_in_ollama_s_shape(tiny, route, fields, named):
    response = tiny.http.post(route, json=fields)
    assert response.status_code == 400
    assert response.json().keys() == {"error"} and named in response.json()["error"]


def test_a_pull_by_the_older_field_loads_only_that_model(tmp_path):
    models = [{"name": name, "parameters": {"model": str(TINY)}} for name in ("one", "two")]
    (tmp_path / "models.yaml").write_text(json.dumps(models))
    with launch("--models-path", tmp_path) as server:
        assert ok(server.http.post("/api/pull", json={"name": "two"})) == {"status": "success"}
        assert [model.model for model in ollama_client(server.url).ps().models] == ["two"]
