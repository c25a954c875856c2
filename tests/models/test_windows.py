"""Layers with a sliding window give up the pages that they no longer see, and every answer stays as it was."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import FAMILIES
from tests.support.launch import launch, ok


@pytest.mark.parametrize("variant", ["gemma4_text", "gemma3", "mistral"])
def test_caching_forks_and_preemption_past_the_window_leave_the_log_probabilities_as_they_are(variant):
    shared = [20 + index * index % 97 for index in range(150)]
    kinds = [{}, {"n": 3, "temperature": 1}, {"use_beam_search": True, "n": 2}, {"allowed_token_ids": [70, 71, 72]}]
    common = {"temperature": 0, "seed": 1, "max_tokens": 40, "ignore_eos": True, "logprobs": 1}
    bodies = [common | kind | {"prompt": shared[:length]} for kind in kinds for length in [150, 64, 101]]

    def answers(clients, *flags):
        checkpoint = FAMILIES / variant / "checkpoint"
        with launch("serve", checkpoint, "--max-model-len=256", *flags) as server, ThreadPoolExecutor(clients) as pool:
            replies = pool.map(lambda body: ok(server.http.post("/v1/completions", json=body)), bodies)
            return [reply["choices"] for reply in replies]

    plain = answers(1, "--no-enable-prefix-caching", "--no-speculation")
    assert answers(len(bodies), "--max-batch-total-tokens=448", "--max-num-batched-tokens=37") == plain
