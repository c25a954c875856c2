"""The API of Text Generation Inference, through its own clients."""

import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import text_generation
from huggingface_hub import InferenceClient
from huggingface_hub.errors import OverloadedError, ValidationError
from PIL import Image

from reference.cases import request_messages
from reference.pictures import data_url, picture
from tests.support.checkpoints import FAMILIES, TINY
from tests.support.launch import (
    HELLO,
    LIMIT_SECONDS,
    PICTURE,
    PICTURE_URL,
    QUESTION,
    answer_ids,
    events,
    launch,
    ok,
    recorded,
)
from tests.support.probes import PATIENT_FETCHES, held_request

CASE = recorded("one picture")
PROMPT_TOKENS = len(CASE["prompt_token_ids"])
CONTEXT = 256
BASE64 = PICTURE_URL.split(",")[1]
SCHEMA = {"type": "object", "properties": {"cat": {"type": "boolean"}}, "required": ["cat"]}


def prompt(source=PICTURE_URL):
    return f"<|im_start|>User:![]({source}){QUESTION}<end_of_utterance>\nAssistant:"


@pytest.fixture(scope="module")
def tgi():
    flags = ["--max-total-tokens", CONTEXT, "--dtype", "float32", "--allowed-media-domains", "127.0.0.1"]
    flags += ["--image-fetch-timeout", LIMIT_SECONDS]
    with launch("--model-id", TINY, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def vllm():
    with launch("serve", TINY, "--max-model-len", CONTEXT, "--dtype", "float32") as server:
        yield server


@pytest.fixture
def hub_client(tgi):
    return InferenceClient(tgi.url)


@pytest.fixture
def client(tgi):
    return text_generation.Client(tgi.url, timeout=LIMIT_SECONDS)


def generate(server, inputs=None, path="/generate", **parameters):
    body = {"inputs": prompt() if inputs is None else inputs, "parameters": {"max_new_tokens": 6} | parameters}
    return server.http.post(path, json=body)


def ids(response):
    return [token["id"] for token in ok(response)["details"]["tokens"]]


def refusal(response):
    assert response.status_code == 422, response.text
    assert response.json().keys() == {"error", "error_type"}
    assert response.json()["error_type"] == "validation"
    assert response.json()["error"].startswith("Input validation error: ")
    return response.json()["error"]


def test_a_real_model_sees_the_picture(smol):
    question = f"<|im_start|>User:![]({data_url(Image.new('RGB', (64, 64), 'red'))})What color is this? One word."
    client = InferenceClient(smol.url)
    answer = client.text_generation(f"{question}<end_of_utterance>\nAssistant:", max_new_tokens=1000, stream=False)
    assert "red" in answer.lower()
    assert "User:" not in answer and "<end_of_utterance>" not in answer


def test_hub_client_gets_the_recorded_answer(hub_client):
    reply = hub_client.text_generation(prompt(), max_new_tokens=6, details=True, decoder_input_details=True)
    details = reply.details
    assert [token.id for token in details.prefill] == CASE["prompt_token_ids"]
    assert details.prefill[0].logprob is None
    assert [token.id for token in details.tokens] == answer_ids(CASE)
    expected = [step["top"][str(step["token"])] for step in CASE["steps"]]
    assert [token.logprob for token in details.tokens] == pytest.approx(expected, abs=1e-3)
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("length", 6, None)
    assert reply.generated_text == "".join(token.text for token in details.tokens if not token.special)


def test_hub_client_streams(hub_client):
    stream = list(hub_client.text_generation(prompt(), max_new_tokens=6, details=True, stream=True))
    assert [event.token.id for event in stream] == answer_ids(CASE)
    assert [event.index for event in stream] == [1, 2, 3, 4, 5, 6]
    assert all(event.generated_text is None and event.details is None for event in stream[:-1])
    assert stream[-1].generated_text == hub_client.text_generation(prompt(), max_new_tokens=6)
    details = stream[-1].details
    assert (details.finish_reason, details.generated_tokens, details.input_length) == ("length", 6, PROMPT_TOKENS)


def test_text_generation_client(client):
    reply = client.generate(prompt(), max_new_tokens=6, top_n_tokens=3)
    assert [token.id for token in reply.details.tokens] == answer_ids(CASE)
    assert reply.details.prefill == []
    expected = [[int(token) for token in sorted(s["top"], key=s["top"].get, reverse=True)[:3]] for s in CASE["steps"]]
    assert [[token.id for token in top] for top in reply.details.top_tokens] == expected
    stream = list(client.generate_stream(prompt(), max_new_tokens=6, top_n_tokens=3))
    assert [[token.id for token in event.top_tokens] for event in stream] == expected
    assert stream[-1].generated_text == reply.generated_text


def test_both_clients_chat(client, hub_client):
    messages = request_messages(CASE["messages"])
    whole = hub_client.chat_completion(messages, max_tokens=6, temperature=0)
    assert whole.usage.prompt_tokens == PROMPT_TOKENS
    stream = hub_client.chat_completion(messages, max_tokens=6, temperature=0, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == whole.choices[0].message.content
    typed = [text_generation.types.Message(role="user", content=f"![]({PICTURE_URL}){QUESTION}")]
    reply = client.chat(typed, max_tokens=6, temperature=0)
    assert reply.choices[0].message.content == whole.choices[0].message.content


def test_both_clients_raise_their_own_errors(client, hub_client):
    with pytest.raises(ValidationError, match="max_new_tokens"):
        hub_client.text_generation("x " * CONTEXT, max_new_tokens=1)
    with pytest.raises(text_generation.errors.ValidationError, match="max_new_tokens"):
        client.generate("x " * CONTEXT)
    with pytest.raises(text_generation.errors.ValidationError, match="max_new_tokens"):
        list(client.generate_stream("x " * CONTEXT))


def test_root_gives_a_list_of_one_under_either_launch(tgi, vllm):
    alone = ok(generate(tgi))
    assert alone.keys() == {"generated_text"}
    assert ok(generate(tgi, path="/")) == ok(generate(vllm, path="/")) == [alone]


def test_the_end_token_finishes(tgi):
    case = recorded("text alone")
    text = f"<|im_start|>User: {case['messages'][0]['content'][0]['text']}<end_of_utterance>\nAssistant:"
    details = ok(generate(tgi, text, details=True))["details"]
    assert details["finish_reason"] == "eos_token"
    assert [token["id"] for token in details["tokens"]] == answer_ids(case)[:2]
    assert (details["tokens"][-1]["text"], details["tokens"][-1]["special"]) == ("<end_of_utterance>", True)


def test_stop_text_is_kept(hub_client):
    grammar = {"type": "regex", "value": "one two three"}
    reply = hub_client.text_generation("Count", grammar=grammar, stop=["two"], details=True, max_new_tokens=20)
    assert (reply.generated_text, reply.details.finish_reason) == ("one two", "stop_sequence")


def test_return_full_text(tgi, hub_client):
    answer = ok(generate(tgi))["generated_text"]
    assert hub_client.text_generation(prompt(), max_new_tokens=6, return_full_text=True) == prompt() + answer
    assert hub_client.text_generation(prompt(), max_new_tokens=6, return_full_text=False) == answer


def test_a_request_without_parameters_samples(tgi):
    def answers(**body):
        return {ok(tgi.http.post("/generate", json={"inputs": prompt()} | body))["generated_text"] for _ in range(4)}

    assert len(answers()) > 1
    assert len(answers(parameters={})) == 1


@pytest.mark.parametrize(
    "sampling", [{"do_sample": True}, {"temperature": 1.5}, {"top_k": 50}, {"top_p": 0.9}, {"typical_p": 0.9}]
)
def test_sampling_follows_the_seed(tgi, sampling):
    first, again, other = (generate(tgi, details=True, seed=seed, **sampling) for seed in (1, 1, 2))
    assert ids(first) == ids(again) != ids(other)
    assert ok(first)["details"]["seed"] == 1


@pytest.mark.parametrize(
    "neutral",
    [
        {"top_p": 1},
        {"temperature": 0, "do_sample": True},
        {"temperature": 1.0, "watermark": False},
        dict.fromkeys(["temperature", "top_k", "top_p", "seed", "stop", "grammar", "truncate", "adapter_id"]),
    ],
)
def test_neutral_values_and_nulls_are_greedy(tgi, neutral):
    assert ids(generate(tgi, details=True, **neutral)) == answer_ids(CASE)


def test_best_of(client):
    details = client.generate(prompt(), max_new_tokens=4, do_sample=True, best_of=2).details
    [other] = details.best_of_sequences
    best, second = (sum(token.logprob for token in each.tokens) / len(each.tokens) for each in (details, other))
    assert best >= second


def test_truncate_keeps_the_end(tgi):
    prefill = ok(generate(tgi, truncate=len(CASE["prompt_token_ids"]) - 2, decoder_input_details=True))
    assert [token["id"] for token in prefill["details"]["prefill"]] == CASE["prompt_token_ids"][2:]
    assert generate(tgi, "x " * CONTEXT, truncate=20).headers["x-prompt-tokens"] == "20"


@pytest.mark.parametrize(
    ("kind", "value"), [("json", SCHEMA), ("json_object", SCHEMA), ("json_schema", {"schema": SCHEMA})]
)
def test_grammar(hub_client, kind, value):
    answer = hub_client.text_generation(prompt(), max_new_tokens=100, grammar={"type": kind, "value": value})
    assert json.loads(answer) in [{"cat": True}, {"cat": False}]


@pytest.mark.parametrize(
    "parameters",
    [
        {"temperature": -1},
        {"top_k": 0},
        {"top_p": 0},
        {"top_p": 1.5},
        {"typical_p": 0},
        {"repetition_penalty": 0},
        {"frequency_penalty": 3},
        {"max_new_tokens": 0},
        {"max_new_tokens": "many"},
        {"truncate": 0},
        {"truncate": CONTEXT + 1},
        {"top_n_tokens": 1000},
        {"best_of": 2},
        {"best_of": 2, "do_sample": True, "seed": 1},
        {"grammar": {"type": "yaml", "value": ""}},
        {"watermark": True},
        {"adapter_id": "some/adapter"},
    ],
    ids=str,
)
def test_a_bad_parameter_is_named(vllm, parameters):
    assert next(iter(parameters)) in refusal(generate(vllm, **parameters))


def test_bad_bodies(tgi):
    assert "inputs" in refusal(generate(tgi, ""))
    assert "inputs" in refusal(tgi.http.post("/generate", json={}))
    assert "JSON" in refusal(tgi.http.post("/generate", content=b"{"))


@pytest.mark.parametrize("parameters", [{"decoder_input_details": True}, {"best_of": 2, "do_sample": True}])
def test_errors_of_a_stream_are_events(tgi, parameters):
    [event] = events(generate(tgi, path="/generate_stream", **parameters))
    assert event["error_type"] == "validation" and next(iter(parameters)) in event["error"]


def test_only_a_prompt_that_does_not_fit_is_an_error(tgi):
    endless = {"type": "regex", "value": "[0-9]{900}"}
    for most in [1000, None]:
        details = ok(generate(tgi, max_new_tokens=most, details=True, grammar=endless))["details"]
        assert (details["finish_reason"], details["generated_tokens"]) == ("length", CONTEXT - PROMPT_TOKENS)
    rule = f"Input validation error: `inputs` tokens + `max_new_tokens` must be <= {CONTEXT}. Given: "
    assert refusal(generate(tgi, "x " * CONTEXT)).startswith(rule)


@pytest.mark.parametrize(("device", "expected"), [("cpu", "cpu"), ("cuda", "gpu+optimized")])
def test_the_compute_type_follows_the_device(card, device, expected):
    with launch("--model-id", TINY, "--device", device, "--dtype", "float32", env=card) as server:
        assert generate(server, "a").headers["x-compute-type"] == expected


def test_headers(tgi):
    headers = generate(tgi).headers
    assert (headers["x-prompt-tokens"], headers["x-generated-tokens"]) == (str(PROMPT_TOKENS), "6")
    assert headers["x-compute-characters"] == str(len(prompt()))
    total, *parts = (int(headers[f"x-{name}-time"]) for name in ["total", "validation", "queue", "inference"])
    assert float(headers["x-compute-time"]) * 1000 == pytest.approx(total, abs=1)
    assert sum(parts) <= total and int(headers["x-time-per-token"]) <= total
    stream = generate(tgi, "café", path="/generate_stream")
    assert stream.headers["content-type"].startswith("text/event-stream")
    assert stream.headers["x-compute-type"] == headers["x-compute-type"]
    assert (stream.headers["x-compute-characters"], stream.headers["x-accel-buffering"]) == ("4", "no")
    assert "[DONE]" not in events(stream)


def test_info_and_health(tgi):
    hub_client = InferenceClient(tgi.url, provider="hf-inference")
    info = hub_client.get_endpoint_info()
    names = """model_id model_sha model_pipeline_tag max_concurrent_requests max_best_of max_stop_sequences
        max_input_tokens max_total_tokens validation_workers max_client_batch_size router version sha docker_label"""
    assert info.keys() == set(names.split())
    assert (info["model_id"], info["max_concurrent_requests"]) == (str(TINY), 128)
    assert (info["max_total_tokens"], info["max_input_tokens"]) == (CONTEXT, CONTEXT - 1)
    assert hub_client.health_check()
    for path in ["/health", "/", "/ping"]:
        response = tgi.http.get(path)
        assert (response.status_code, response.text) == (200, "")


def test_overload():
    with launch("--model-id", TINY, "--max-concurrent-requests", 1, *PATIENT_FETCHES) as server, held_request(server):
        assert generate(server).status_code == 429
        with pytest.raises(OverloadedError):
            InferenceClient(server.url).text_generation("a")


@pytest.mark.parametrize("source", [BASE64, f"data:image/jpg;base64,{BASE64}"], ids=["bare", "image/jpg"])
def test_other_spellings_of_a_picture(tgi, source):
    assert ids(generate(tgi, prompt(source), details=True)) == answer_ids(CASE)


def test_a_picture_by_url(tgi, vllm):
    png = io.BytesIO()
    PICTURE.save(png, "PNG")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(png.getvalue())

    with HTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.handle_request, daemon=True).start()
        inputs = prompt(f"http://127.0.0.1:{host.server_port}/cat.png")
        assert "--allowed-media-domains" in refusal(generate(vllm, inputs))
        assert ids(generate(tgi, inputs, details=True)) == answer_ids(CASE)


def test_a_picture_costs_its_tokens_even_past_two_megabytes(tgi):
    large = data_url(picture(1, 1280, 960))
    assert len(large) > 2 << 20
    assert generate(tgi, prompt(large)).headers["x-prompt-tokens"] == str(PROMPT_TOKENS)


def test_base64_outside_the_brackets_is_text(tgi):
    tokens = ok(tgi.http.post("/tokenize", json={"inputs": PICTURE_URL[:100]}))
    assert "".join(token["text"] for token in tokens) == PICTURE_URL[:100]
    assert "![](data:image/png;base64," in refusal(generate(tgi, f"{PICTURE_URL} {QUESTION}"))


def test_a_broken_picture_is_named(tgi):
    assert "picture 1" in refusal(generate(tgi, prompt("data:image/png;base64,AAAA")))


def test_a_prompt_without_turn_markers_runs_and_warns_once():
    with launch("--model-id", TINY) as server:
        ok(generate(server))
        assert "Assistant:" not in server.log
        for _ in range(2):
            ok(generate(server, QUESTION))
        assert server.log.count("Assistant:") == 1


# By the start of a fixture's name, the first that matches. The braces stand for the picture's number.
PLACEHOLDERS = {
    "deepseek_vl": "<image_placeholder>",
    "gemma3": "<start_of_image>",
    "gemma4": "<|image|>",
    "glm_ocr": "<|begin_of_image|><|image|><|end_of_image|>",
    "internvl2": "<image>",
    "internvl3": "<image>",
    "internvl": "<IMG_CONTEXT>",
    "lighton_ocr": "<|image_pad|>",
    "minicpm4_6": "<|image_pad|>",
    "mistral3": "[IMG]",
    "paddleocr_vl": "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>",
    "minicpm_v": "(<image>./</image>)",
    "phi3_v": "<|image_{}|>",
    "pixtral": "[IMG]",
    "qwen_vl": "<img></img>",
    "qwen": "<|vision_start|><|image_pad|><|vision_end|>",
    "xcomposer2": "<ImageHere>",
}
WITH_PICTURES = sorted(path.parent.name for path in FAMILIES.glob("*/cases.json") if '"image"' in path.read_text())


@pytest.mark.parametrize("family", WITH_PICTURES)
def test_markdown_pictures_in_every_family(family):
    case = recorded("two pictures between text", family)
    messages = request_messages(case["messages"])
    placeholder = next((text for name, text in PLACEHOLDERS.items() if family.startswith(name)), "<image>")
    with launch("--model-id", FAMILIES / family / "checkpoint", "--dtype", "float32") as server:
        inputs = server.templated(messages)
        # A raw prompt gets the tokenizer's BOS token, so its author does not type one.
        *added, _ = ok(server.http.post("/tokenize", json={"inputs": "a"}))
        inputs = inputs.removeprefix("".join(token["text"] for token in added if token["start"] == token["stop"]))
        urls = [part["image_url"]["url"] for part in messages[-1]["content"] if part["type"] == "image_url"]
        for number, url in enumerate(urls, start=1):
            inputs = inputs.replace(placeholder.format(number), f"![]({url})", 1)
        tokens = ok(server.http.post("/tokenize", json={"inputs": inputs}))
        assert [token["id"] for token in tokens] == case["prompt_token_ids"]
        assert ids(generate(server, inputs, details=True, max_new_tokens=1)) == answer_ids(case)[:1]


@pytest.mark.parametrize("family", ["internvl2_phi3", "minicpm_v", "phi3_v", "qwen_vl", "xcomposer2"])
def test_offsets_follow_the_text_past_pictures_and_past_text_that_has_no_token(family):
    messages = request_messages(recorded("two pictures between text", family)["messages"])
    with launch("--model-id", FAMILIES / family / "checkpoint") as server:
        reply = ok(server.http.post("/chat_tokenize", json={"messages": messages}))
    text = reply["templated_text"].encode()
    last = reply["tokenize_response"][-1]
    assert last["start"] < last["stop"] and not text[last["stop"] :].strip()


def test_tokenize_tells_the_dialects_apart_by_key(tgi, vllm):
    text = "Why does a cat see?"
    for server in [tgi, vllm]:
        tokens = ok(server.http.post("/tokenize", json={"inputs": text}))
        assert [text[token["start"] : token["stop"]] for token in tokens] == [token["text"] for token in tokens]
        assert "".join(token["text"] for token in tokens) == text
        assert ok(server.http.post("/tokenize", json={"prompt": text}))["tokens"] == [token["id"] for token in tokens]
        assert "inputs" in refusal(server.http.post("/tokenize", json={"inputs": 5}))


def test_chat_tokenize(tgi):
    reply = ok(tgi.http.post("/chat_tokenize", json={"messages": request_messages(CASE["messages"])}))
    assert [token["id"] for token in reply["tokenize_response"]] == CASE["prompt_token_ids"]
    assert reply["templated_text"] == f"<|im_start|>User:<image>{QUESTION}<end_of_utterance>\nAssistant:"


def test_response_format_in_both_shapes_under_both_launches(tgi, vllm):
    standard = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    for server in [tgi, vllm]:
        reply = InferenceClient(server.url).chat_completion(HELLO, response_format=standard, max_tokens=100)
        assert json.loads(reply.choices[0].message.content).keys() == {"cat"}
        for shape in [standard, {"type": "json_object", "value": SCHEMA}]:
            [choice] = ok(server.chat(response_format=shape, max_tokens=100))["choices"]
            assert json.loads(choice["message"]["content"]).keys() == {"cat"}


def test_the_launch_decides_the_shape_of_errors(tgi, vllm):
    assert "top_p" in refusal(tgi.chat(top_p=7))
    response = vllm.chat(top_p=7)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "top_p")


def test_the_launch_decides_which_model_names_pass(tgi, vllm):
    assert [tgi.chat(model=name).status_code for name in ["tgi", "dummy", "other"]] == [200, 200, 200]
    assert [vllm.chat(model=name).status_code for name in ["tgi", "dummy", "other"]] == [200, 200, 404]


def test_the_launch_decides_whether_a_final_assistant_message_goes_on(tgi, vllm):
    messages = [*HELLO, {"role": "assistant", "content": "Good"}]
    assert tgi.templated(messages).endswith("Assistant: Good")
    assert vllm.templated(messages).endswith("Assistant: Good<end_of_utterance>\nAssistant:")


def test_the_launch_decides_the_length_of_a_completion(tgi, vllm):
    body = {"prompt": "Hello", "ignore_eos": True}
    assert ok(tgi.http.post("/v1/completions", json=body))["usage"]["total_tokens"] == CONTEXT
    assert ok(vllm.http.post("/v1/completions", json=body))["usage"]["completion_tokens"] == 16


def test_the_launch_decides_whether_markdown_in_chat_is_a_picture(tgi, vllm):
    markdown = f"![]({data_url(picture(1, 1, 1))})"
    messages = [{"role": "user", "content": markdown}]
    assert re.search("User: ?<image><end", tgi.templated(messages))
    assert markdown in vllm.templated(messages)


def test_both_launches_shorten_an_answer_and_add_the_presence_penalty(tgi, vllm):
    fields = {"max_tokens": 10 * CONTEXT, "ignore_eos": True, "temperature": 0, "presence_penalty": 1}
    first, second = (ok(server.chat(**fields)) for server in [tgi, vllm])
    assert first["choices"] == second["choices"]
    assert (first["choices"][0]["finish_reason"], first["usage"]["total_tokens"]) == ("length", CONTEXT)


def test_the_route_decides_whether_logprobs_are_raw(tgi):
    [token] = ok(generate(tgi, details=True, max_new_tokens=1, top_k=1))["details"]["tokens"]
    assert token["logprob"] == pytest.approx(0, abs=1e-5)
    [choice] = ok(tgi.chat(request_messages(CASE["messages"]), logprobs=True, top_k=1))["choices"]
    assert choice["logprobs"]["content"][0]["logprob"] == pytest.approx(max(CASE["steps"][0]["top"].values()), abs=1e-3)
