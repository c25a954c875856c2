"""Who may call a server with default settings, and what one caller can learn of another."""

import contextlib
import json

import pytest

from tests.support.checkpoints import TINY
from tests.support.launch import CHAT, HELLO, PICTURE_PART, failure, launch, ok, run

BODY = {"messages": HELLO, "max_tokens": 1}
PUBLIC = "https://llm.example"


def status(server, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return server.http.post(CHAT, content=json.dumps(BODY), headers=named).status_code


@pytest.mark.parametrize("origin", ["https://other.example", "null", "http://127.0.0.1:1", "http://localhost"])
def test_a_page_of_another_origin_is_refused_before_any_work(tiny, origin):
    for method, path in [("POST", CHAT), ("GET", "/v1/models"), ("OPTIONS", CHAT), ("POST", "/generate")]:
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        reply = tiny.http.request(method, path, content="not even JSON", headers=headers)
        assert reply.status_code == 403 and "--allowed-origins" in reply.text
        assert "access-control-allow-origin" not in reply.headers


def test_the_servers_own_page_is_allowed_also_behind_a_proxy(tiny):
    assert status(tiny, origin=tiny.url) == 200
    assert status(tiny, origin=PUBLIC, sec_fetch_site="same-origin") == 200
    assert status(tiny, origin=PUBLIC, x_forwarded_host="llm.example, inner.example") == 200
    assert status(tiny, origin="http://llm.example", x_tapetum_playground="1") == 200
    assert status(tiny, origin=PUBLIC, x_forwarded_host="llm.example", sec_fetch_site="same-site") == 403


def test_origins_are_read_as_people_write_them():
    with launch("serve", TINY, "--allowed-origins", "https://App.example:443/", "chrome-extension://abc") as server:
        for origin in ["https://app.example", "chrome-extension://abc"]:
            reply = server.http.post(CHAT, json=BODY, headers={"Origin": origin})
            assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, origin)
        assert status(server, origin="http://app.example") == 403
    with launch("serve", TINY, "--allowed-origins", "*") as server:
        assert server.http.get("/health", headers={"Origin": PUBLIC}).headers["access-control-allow-origin"] == "*"
    for origin in ["app.example", "https://*.example", "https://app.example/chat"]:
        assert "is not an origin" in failure(run("serve", TINY, "--allowed-origins", origin))


def test_a_keyless_server_on_loopback_answers_only_to_local_names(tiny):
    for host in ["localhost", "LOCALHOST.:80", "app.localhost", "127.0.0.1:9", "[::1]:8000", "host.docker.internal"]:
        assert status(tiny, host=host) == 200, host
    for host in ["other.example", "localhost.example", "127.0.0.1.example", "notlocalhost"]:
        assert status(tiny, host=host) == 403, host
    # A page whose name has been pointed here is of the same origin, and may add any header.
    rebound = {"origin": "http://other.example", "sec_fetch_site": "same-origin", "x_forwarded_host": "localhost"}
    assert status(tiny, host="other.example", **rebound) == 403


def test_other_host_names_need_a_flag_or_a_key():
    with launch("serve", TINY, "--allowed-hosts", "LLM.example:443") as server:
        assert status(server, host="llm.example", origin=PUBLIC) == 200
        assert status(server, host="other.example") == 403
    with launch("serve", TINY, "--api-key", "key") as server:
        assert status(server, host="other.example", authorization="Bearer key") == 200


def test_each_key_has_caches_of_its_own():
    messages = [{"role": "user", "content": [{"type": "text", "text": "The code is 417. " * 8}, PICTURE_PART]}]

    def cached(key, salt=None):
        body = {"messages": messages, "max_tokens": 1, "cache_salt": salt}
        reply = server.http.post(CHAT, json=body, headers={"Authorization": f"Bearer {key}"})
        return ok(reply)["usage"]["prompt_tokens_details"]["cached_tokens"]

    with launch("serve", TINY, "--api-key", "first", "second") as server:
        assert cached("first") == 0 < cached("first")
        assert [cached("second", salt) for salt in [None, "0", "0 ", "first"]] == [0] * 4
        assert cached("second") > 0


def test_an_empty_key_does_not_open_the_server():
    assert "--api-key is empty" in failure(run("serve", TINY, "--api-key", ""))


@pytest.fixture
def localai(tmp_path):
    """The arguments of a LocalAI launch, from a folder of its own."""
    (tmp_path / "models").mkdir()
    (tmp_path / "configuration").mkdir()
    (tmp_path / "models/vision.yaml").write_text(f"name: vision\nparameters:\n  model: {TINY}\n")
    with contextlib.chdir(tmp_path):
        yield ["--models-path", "models"]


@pytest.mark.parametrize(
    ("variables", "files"),
    [
        ({"API_KEY": "other, secret,"}, {}),
        ({"API_KEY": "unread", "LOCALAI_API_KEY": "secret"}, {}),
        ({}, {".env": '\ufeffGALLERIES=[{"name": "a b"}]\r\n# API_KEY=unread\r\nexport API_KEY="secret"\r\n'}),
        ({}, {"localai.env": "LOCALAI_API_KEY=secret"}),
        ({"API_KEY": "secret"}, {".env": "API_KEY=unread"}),
        ({"API_KEY": "other"}, {"configuration/api_keys.json": '["secret"]'}),
        ({}, {"configuration/runtime_settings.json": '{"threads": 2, "api_keys": ["secret"]}'}),
        ({"LOCALAI_CONFIG_DIR": "."}, {"api_keys.json": '["secret"]'}),
    ],
)
def test_a_localai_deployment_keeps_its_keys(localai, tmp_path, variables, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with launch(*localai, env=variables) as server:
        assert status(server) == status(server, authorization="Bearer unread") == 401
        assert status(server, authorization="Bearer secret") == 200


def test_localais_key_is_read_beside_a_single_model():
    with launch("serve", TINY, env={"LOCALAI_API_KEY": "secret"}) as server:
        assert status(server) == 401


def test_localais_other_access_variables_are_obeyed(localai):
    variables = {"CORS_ALLOW_ORIGINS": f"https://a.example,{PUBLIC}", "LOCALAI_DISABLE_WEBUI": "true"}
    with launch(*localai, env=variables | {"DISABLE_METRICS_ENDPOINT": "1"}) as server:
        assert status(server, origin=PUBLIC) == 200
        assert [server.http.get(path).status_code for path in ["/ui", "/ui/app.js", "/metrics"]] == [404] * 3


@pytest.mark.parametrize("name", ["LOCALAI_AUTH", "GITHUB_CLIENT_ID", "LOCALAI_OIDC_CLIENT_ID"])
def test_accounts_stop_the_start(localai, name):
    assert name in failure(run(*localai, env={name: "true"}))


@pytest.mark.parametrize(
    ("name", "text"), [(".env", "API_KEY: 'hunter2"), ("configuration/api_keys.json", '"hunter2"')]
)
def test_a_file_of_keys_that_cannot_be_read_stops_the_start_and_shows_no_key(localai, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    line = failure(run(*localai))
    assert name in line and "hunter2" not in line
