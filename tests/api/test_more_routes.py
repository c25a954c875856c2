"""`GET /v1/models/NAME` and SageMaker's `/invocations`."""

import openai
import pytest

from tests.support.checkpoints import TINY
from tests.support.launch import CHAT, HELLO, events, launch, ok
from tests.support.openai_api import client


def test_a_model_is_found_by_a_name_with_slashes():
    names = ["org/model v1", "/opt/ml/model"]
    with launch("serve", TINY, "--served-model-name", *names, "--api-key", "key") as server:
        models = client(server, "key").models
        assert [models.retrieve(name) for name in names] == models.list().data
        headers = {"Authorization": "Bearer key"}
        for name in names:
            assert ok(server.http.get(f"/v1/models/{name}", headers=headers))["id"] == name
        assert server.http.get("/v1/models/org/model v1").status_code == 401
        with pytest.raises(openai.NotFoundError, match="org/model v1"):
            models.retrieve("org")


def test_invocations_answers_as_the_route_that_its_body_is_for(tiny):
    generate = {"inputs": "Hello", "parameters": {"max_new_tokens": 3}}
    assert ok(tiny.http.post("/invocations", json=generate)) == ok(tiny.http.post("/", json=generate))
    streamed = generate | {"stream": True}
    assert events(tiny.http.post("/invocations", json=streamed)) == events(tiny.http.post("/", json=streamed))
    for route, body in [(CHAT, {"messages": HELLO}), ("/v1/completions", {"prompt": "Hello"})]:
        body |= {"max_tokens": 3, "temperature": 0}
        replies = [ok(tiny.http.post(path, json=body)) for path in ["/invocations", route]]
        assert replies[0]["choices"] == replies[1]["choices"]


def test_invocations_has_the_errors_of_that_route(tiny):
    for route, body in [("/", {"inputs": ""}), (CHAT, {"messages": []})]:
        got, wanted = (tiny.http.post(path, json=body) for path in ["/invocations", route])
        assert (got.status_code, got.json()) == (wanted.status_code, wanted.json())
    assert "`inputs`, `messages` or `prompt`" in tiny.http.post("/invocations", json={}).text
