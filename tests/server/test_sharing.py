"""A short request waits for a few steps, whatever else the server has been asked."""

import contextlib
import json
import socket

import pytest

from tests.support.checkpoints import TINY
from tests.support.launch import launch, ok, wait_for
from tests.support.probes import metric

STORIES = {"prompt": [f"Story {number}" for number in range(256)], "n": 8, "max_tokens": 100, "ignore_eos": True}


def sequences(server):
    return metric(server, "num_requests_running") + metric(server, "num_requests_waiting")


@pytest.mark.parametrize("flags", [[], ["--max-batch-total-tokens", 2048]], ids=["places", "cache"])
def test_many_prompts_in_one_request_leave_steps_for_others(flags):
    """The 204,800 tokens of the stories take at least 800 steps."""
    with launch("serve", TINY, *flags) as server, contextlib.ExitStack() as stack:
        client = stack.enter_context(socket.create_connection(("127.0.0.1", server.http.base_url.port)))
        body = json.dumps(STORIES)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        wait_for(lambda: sequences(server) > 200)
        before = metric(server, "iteration_tokens_total_count")
        ok(server.chat(max_tokens=4))
        # The steps go on while the request and the metrics are on their way.
        assert metric(server, "iteration_tokens_total_count") - before < 200
        assert sequences(server) > 200
