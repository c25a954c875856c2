"""Keys, CORS, logs, metrics, the OpenAPI document, and starting and stopping."""

import json
import re
import signal
import socket

import httpx
import pytest
from huggingface_hub import InferenceClient
from openai import AuthenticationError, OpenAI

from tests.support.checkpoints import TINY
from tests.support.launch import (
    HELLO,
    LIMIT_SECONDS,
    PICTURE_PART,
    PICTURE_URL,
    failure,
    launch,
    ok,
    run,
    unfinished_request,
    wait_for,
)
from tests.support.probes import connect

KEY = "sk-first-4f9a"
SECOND_KEY = "sk-second-77c1"
ORIGIN = "https://app.example"
OPEN = ["/health", "/ping", "/healthz", "/readyz", "/v1/health", "/metrics"]
GUARDED = [
    *(("GET", path) for path in ["/v1/models", "/models", "/info", "/version", "/openapi.json"]),
    *(("POST", path) for path in ["/v1/chat/completions", "/chat/completions", "/v1/completions", "/completions"]),
    *(("POST", path) for path in ["/v1/responses", "/tokenize", "/detokenize"]),
    *(("POST", path) for path in ["/", "/generate", "/generate_stream", "/chat_tokenize"]),
    *(("POST", path) for path in ["/v1/messages", "/v1/messages/count_tokens"]),
    *(("GET", f"/api/{name}") for name in ["tags", "ps", "version"]),
    *(("POST", f"/api/{name}") for name in ["chat", "generate", "embed", "embeddings", "show", "pull"]),
]
BODIES = {"GET": None, "POST": {}}
LONG = {"messages": HELLO, "max_tokens": 500, "ignore_eos": True}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def guarded():
    flags = ["--api-key", KEY, SECOND_KEY, "--allowed-origins", json.dumps([ORIGIN]), "--hf-token", "hf_hidden"]
    with launch("serve", TINY, *flags, "--json-output", "--log-level", "trace", "--enforce-eager") as server:
        yield server


@pytest.mark.parametrize(("method", "path"), GUARDED)
def test_the_key_guards_a_route(guarded, method, path):
    def status(headers):
        return guarded.http.request(method, path, json=BODIES[method], headers=headers).status_code

    assert status({}) == status(bearer(KEY[:-1])) == status({"Authorization": KEY}) == 401
    assert status(bearer(KEY)) == status(bearer(SECOND_KEY)) in (200, 400, 422)


@pytest.mark.parametrize("path", OPEN)
def test_health_and_metrics_need_no_key(guarded, path):
    assert guarded.http.get(path).status_code == 200


@pytest.mark.parametrize("header", ["x-api-key", "xi-api-key"])
def test_the_key_in_another_header(guarded, header):
    statuses = [guarded.http.get("/v1/models", headers={header: key} | bearer("-")).status_code for key in [KEY, "-"]]
    assert statuses == [200, 401]


def test_clients_send_the_key(guarded):
    assert OpenAI(base_url=f"{guarded.url}/v1", api_key=KEY).models.list().data[0].id == str(TINY)
    assert InferenceClient(guarded.url, token=KEY).text_generation("a", max_new_tokens=1, details=True).details.tokens
    with pytest.raises(AuthenticationError):
        OpenAI(base_url=f"{guarded.url}/v1", api_key="wrong").models.list()
    assert guarded.chat().json()["error"]["code"] == 401
    assert guarded.http.post("/generate", json={}).text == ""


@pytest.mark.parametrize(("flag", "variable"), [("--model", "VLLM_API_KEY"), ("--model-id", "API_KEY")])
def test_the_key_from_a_variable(flag, variable):
    with launch(flag, TINY, env={variable: KEY}) as server:
        assert [server.http.get("/v1/models", headers=bearer(key)).status_code for key in [KEY, "-"]] == [200, 401]


def test_localai_s_keys_from_a_variable(tmp_path):
    (tmp_path / "tiny.yaml").write_text(f"name: tiny\nparameters:\n  model: {TINY}\n")
    with launch("--models-path", tmp_path, env={"LOCALAI_API_KEY": f"other,{KEY}"}) as server:
        assert server.http.get("/v1/models", headers={"Authorization": KEY}).status_code == 200
        assert [server.http.get("/v1/models", headers=bearer(key)).status_code for key in [KEY, "-"]] == [200, 401]


@pytest.mark.parametrize("key", ["EMPTY", "-"])
def test_without_a_key_any_bearer_passes(tiny, key):
    assert tiny.http.get("/v1/models", headers=bearer(key)).status_code == 200


def test_cors(guarded):
    def preflight(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        headers["Access-Control-Request-Headers"] = "authorization,content-type"
        return guarded.http.options("/v1/chat/completions", headers=headers)

    allowed = preflight(ORIGIN)
    assert allowed.is_success and "authorization" in allowed.headers["access-control-allow-headers"]
    assert allowed.headers["access-control-allow-origin"] == ORIGIN
    assert preflight("https://other.example").status_code == 403
    refused = guarded.http.get("/v1/models", headers={"Origin": ORIGIN})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, ORIGIN)


def test_logs_are_json_and_hold_no_pictures_prompts_or_keys(guarded):
    data = PICTURE_URL.split(",")[1]
    requests = [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [PICTURE_PART]}], "max_tokens": 2}),
        ("/generate", {"inputs": f"![]({PICTURE_URL})private words", "parameters": {"max_new_tokens": 2}}),
        ("/generate", {"inputs": f"![]({PICTURE_URL[:200]})"}),
        ("/generate", {"inputs": PICTURE_URL}),
    ]
    for path, body in requests:
        for key in [KEY, "sk-wrong"]:
            guarded.http.post(path, json=body, headers=bearer(key))
    lines = [json.loads(line) for line in guarded.log.splitlines()]
    assert all(line.keys() >= {"timestamp", "level", "message"} for line in lines)
    assert any(line.get("generated") == 2 for line in lines)
    for secret in [KEY, SECOND_KEY, "sk-wrong", "hf_hidden", data[:24], data[100:124], "private words"]:
        assert secret not in guarded.log


def test_a_fatal_error_is_json_too(tmp_path):
    result = run("serve", tmp_path, "--json-output", "--port", 0)
    assert result.returncode == 1
    assert "config.json" in [json.loads(line) for line in result.stderr.splitlines()][-1]["message"]


@pytest.mark.parametrize(
    ("flags", "env", "lines"), [([], {}, 1), (["--disable-log-stats"], {}, 0), ([], {"RUST_LOG": "error"}, 0)]
)
def test_one_line_for_each_answer_unless_turned_off(flags, env, lines):
    with launch("serve", TINY, *flags, env=env) as server:
        ok(server.chat())
        server.process.terminate()
        server.process.wait(LIMIT_SECONDS)
        assert server.log.count("prompt_tokens") == lines


METRICS = {
    "gauge": """vllm:num_requests_waiting vllm:num_requests_running vllm:kv_cache_usage_perc vllm:gpu_cache_usage_perc
        vllm:cache_config_info tgi_queue_size tgi_batch_current_size tgi_batch_current_max_tokens""",
    "counter": """vllm:prompt_tokens_total vllm:generation_tokens_total vllm:request_success_total
        vllm:prefix_cache_queries_total vllm:prefix_cache_hits_total tgi_request_count tgi_request_success
        tgi_request_failure""",
    "histogram": """vllm:time_to_first_token_seconds vllm:inter_token_latency_seconds vllm:e2e_request_latency_seconds
        vllm:request_queue_time_seconds vllm:time_per_output_token_seconds vllm:request_prompt_tokens
        vllm:request_prefill_time_seconds vllm:request_decode_time_seconds vllm:request_inference_time_seconds
        vllm:request_time_per_output_token_seconds vllm:request_max_num_generation_tokens
        vllm:request_generation_tokens tgi_request_duration tgi_request_queue_duration tgi_request_inference_duration
        tgi_request_mean_time_per_token_duration tgi_request_input_length tgi_request_generated_tokens""",
}


def test_metrics():
    with launch("serve", TINY, "--served-model-name", "tiny") as server:
        at_start = server.http.get("/metrics").text
        messages = [{"role": "user", "content": [PICTURE_PART]}]
        usages = [ok(server.chat(messages, max_tokens=5, ignore_eos=True))["usage"] for _ in range(2)]
        assert server.chat(top_p=7).status_code == 400
        response = server.http.get("/metrics")
    assert response.headers["content-type"].startswith("text/plain")
    types = dict(re.findall(r"^# TYPE (\S+) (\S+)$", at_start, re.MULTILINE))
    assert types.items() >= {(name, kind) for kind, names in METRICS.items() for name in names.split()}
    samples = re.findall(r"^([\w:]+)(\{.*\})? (\S+)$", response.text, re.MULTILINE)
    assert {name + labels for name, labels, _ in samples} == set(re.findall(r"^([^#\s]\S*) ", at_start, re.MULTILINE))
    # Of a name's series, the one with the highest value is kept.
    samples.sort(key=lambda sample: float(sample[2]))
    values = {name: float(value) for name, _, value in samples}
    labels = {name: text for name, text, _ in samples}
    assert all('model_name="tiny"' in text and 'engine="0"' in text for n, text in labels.items() if "vllm:" in n)
    assert 'finished_reason="length"' in labels["vllm:request_success_total"]
    assert 'err="validation"' in labels["tgi_request_failure"]
    assert re.search(r'block_size="\d+".*num_gpu_blocks="\d+"', labels["vllm:cache_config_info"])
    assert (
        values["vllm:prompt_tokens_total"] == values["tgi_request_input_length_sum"] == 2 * usages[0]["prompt_tokens"]
    )
    assert values["vllm:generation_tokens_total"] == values["tgi_request_generated_tokens_sum"] == 10
    assert values["vllm:prefix_cache_hits_total"] == usages[1]["prompt_tokens_details"]["cached_tokens"] > 0
    assert values["vllm:time_to_first_token_seconds_count"] == values["tgi_request_success"] == 2
    assert values["vllm:inter_token_latency_seconds_count"] == 8
    assert (values["tgi_request_count"], values["tgi_request_failure"]) == (3, 1)
    assert values["vllm:request_max_num_generation_tokens_sum"] == 10
    prefill, decode, inference, per_token = (
        values[f"vllm:request_{name}_seconds_sum"]
        for name in ["prefill_time", "decode_time", "inference_time", "time_per_output_token"]
    )
    assert 0 < prefill < inference == pytest.approx(prefill + decode)
    assert inference < values["vllm:e2e_request_latency_seconds_sum"]
    assert per_token == pytest.approx(decode / 4, abs=1e-8)
    assert 0 <= values["vllm:kv_cache_usage_perc"] <= 1


def test_openapi_lists_every_route_and_only_real_ones(tiny):
    document = ok(tiny.http.get("/openapi.json"))
    assert document["openapi"].startswith("3.")
    listed = {(method.upper(), path) for path, methods in document["paths"].items() for method in methods}
    assert {*GUARDED, *(("GET", path) for path in OPEN)} - listed == set()
    for method, path in listed:
        reply = tiny.http.request(method, path.format(name="tiny"), json=BODIES[method])
        assert reply.status_code in (200, 400, 422), (method, path)


def refuses_connections(server):
    try:
        server.http.get("/health")
    except httpx.TransportError as error:
        return isinstance(error, httpx.ConnectError)
    return False


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_running_requests_finish(stop):
    with launch("serve", TINY) as server, unfinished_request(server, "/v1/chat/completions", LONG) as finish:
        server.process.send_signal(stop)
        wait_for(lambda: refuses_connections(server))
        assert json.loads(finish().split("\r\n\r\n")[1])["usage"]["completion_tokens"] == 500
        assert server.process.wait(LIMIT_SECONDS) == 0


def test_a_stream_is_drained():
    with launch("serve", TINY) as server:
        with server.http.stream("POST", "/v1/chat/completions", json=LONG | {"stream": True, "n": 4}) as response:
            server.process.terminate()
            text = response.read().decode()
        assert text.count('"finish_reason":"length"') == 4 and text.endswith("data: [DONE]\n\n")
        assert server.process.wait(LIMIT_SECONDS) == 0


def test_a_client_that_stops_reading_does_not_keep_the_server_from_stopping():
    """The answer is far longer than the sockets' buffers."""
    body = LONG | {"stream": True, "n": 32, "logprobs": True, "top_logprobs": 20}
    with launch("serve", TINY) as server, connect(server, body) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        server.process.terminate()
        assert server.process.wait(LIMIT_SECONDS) == 0
        assert "have not read" in server.log


def test_a_second_signal_stops_at_once():
    with launch("serve", TINY) as server, unfinished_request(server, "/v1/chat/completions", LONG):
        server.process.terminate()
        wait_for(lambda: refuses_connections(server))
        server.process.terminate()
        assert server.process.wait(LIMIT_SECONDS) == 1


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = failure(run("serve", TINY, "--port", port))
    assert f"127.0.0.1:{port}" in message and "--port" in message
