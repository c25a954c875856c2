"""Anthropic's and Ollama's routes are within the limits of the others, and refuse in their own shapes."""

import anthropic
import pytest

from tests.support.checkpoints import TINY
from tests.support.clients import MESSAGES, anthropic_client, lines
from tests.support.launch import HELLO, launch
from tests.support.probes import PATIENT_FETCHES, held_request

CHAT = "/api/chat"
BODY = {"messages": HELLO, "max_tokens": 1, "options": {"num_predict": 1}}


def test_the_key():
    with launch("serve", TINY, "--api-key", "sk-right") as server:
        fields = {"model": str(TINY), "messages": HELLO, "max_tokens": 1}
        assert anthropic_client(server.url, "sk-right").messages.create(**fields).usage.output_tokens == 1
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            anthropic_client(server.url, "sk-wrong").messages.create(**fields)
        refused = server.http.post(CHAT, json=BODY)
        assert refused.status_code == 401 and "key" in refused.json()["error"]
        assert server.http.head("/").status_code == 200


def test_overload():
    with launch("serve", TINY, "--max-concurrent-requests", 1, *PATIENT_FETCHES) as server, held_request(server):
        for route in (MESSAGES, f"{MESSAGES}/count_tokens"):
            refused = server.http.post(route, json=BODY)
            assert (refused.status_code, refused.json()["error"]["type"]) == (529, "overloaded_error")
        for route in (CHAT, "/api/generate", "/api/show", "/api/embed"):
            refused = server.http.post(route, json=BODY)
            assert refused.status_code == 503 and "overloaded" in refused.json()["error"]


def test_bodies_and_whole_replies_are_limited():
    """Replies may take 100 kB. The format keeps the answer from ending."""
    endless = {"type": "array", "items": {"enum": [1]}, "minItems": 2000}
    large = {
        "messages": HELLO,
        "format": endless,
        "logprobs": True,
        "top_logprobs": 20,
        "options": {"num_predict": 200},
    }
    with launch("serve", TINY, "--max-body-bytes", "100k", "--max-waiting-bytes", "400k") as server:
        refused = server.http.post(CHAT, json=large | {"stream": False})
        assert refused.status_code == 400 and "--max-waiting-bytes" in refused.json()["error"]
        assert lines(server.http.post(CHAT, json=large))[-1]["eval_count"] == 200
        refused = server.http.post(MESSAGES, json=BODY | {"system": "a" * 200_000})
        assert (refused.status_code, refused.json()["error"]["type"]) == (413, "request_too_large")
