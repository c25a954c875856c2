"""Every family that has a form for video, against what `reference.video` recorded from `transformers`."""

import base64
import json
import re
import subprocess
import zlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

import pytest

from reference.cases import ask_case, step_gaps, tokens_of
from reference.server import BINARY, ROOT, serve
from tests.support.blank_clips import blank_clip
from tests.support.checkpoints import merge_patch, patched
from tests.support.families import MAX_GAP
from tests.support.launch import ok

RECORDED = {file.stem: json.loads(file.read_text()) for file in sorted((ROOT / "tests/fixtures/video").iterdir())}


@pytest.fixture(scope="module", params=RECORDED)
def family(request, tmp_path_factory):
    """What was recorded, the checkpoint, and its server."""
    recorded = RECORDED[request.param]
    folder = patched(recorded["variant"], tmp_path_factory.mktemp("video") / "model", recorded["overrides"])
    with serve(folder, "--dtype", "float32", "--no-enable-prefix-caching") as server:
        yield recorded, folder, server


def test_prompt_tokens_and_log_probabilities_are_those_of_transformers(family):
    recorded, _, server = family
    for case in recorded["cases"]:
        actual = ask_case(server.http, case)
        assert actual.prompt_token_ids == case["prompt_token_ids"], case["name"]
        assert tokens_of(actual.steps) == tokens_of(case["steps"]), case["name"]
        assert mean(step_gaps(case["steps"], actual.steps)) < MAX_GAP, case["name"]


def test_same_bits_alone_batched_chunked_and_cached(family):
    recorded, folder, plain = family
    cases = recorded["cases"][3:5]
    alone = [ask_case(plain.http, case) for case in cases]
    with serve(folder, "--dtype", "float32", "--max-num-batched-tokens", "37") as server, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda case: ask_case(server.http, case), cases)) == alone
        assert ask_case(server.http, cases[0]) == alone[0]


def test_files_at_other_rates_get_the_processor_s_text_and_timestamps(family):
    recorded, _, server = family
    for *header, options, checksum in recorded["prompts"]:
        url = "data:video/mp4;base64," + base64.b64encode(blank_clip(*header)).decode()
        request = {"prompt": f"![]({url})", "add_special_tokens": False, "mm_processor_kwargs": options}
        tokens = ok(server.http.post("/tokenize", json=request))["tokens"]
        assert zlib.crc32(json.dumps(tokens, separators=(",", ":")).encode()) == checksum, (header, options)


@pytest.mark.parametrize("name", RECORDED)
def test_counts_at_the_real_settings_are_those_of_the_processor(name, tmp_path):
    recorded = RECORDED[name]
    overrides = merge_patch(recorded["overrides"], recorded["real_overrides"])
    folder = patched(recorded["variant"], tmp_path / "model", overrides)
    by_options = defaultdict(dict)
    for index, (*header, options, tokens) in enumerate(recorded["counts"]):
        (tmp_path / f"{index}.mp4").write_bytes(blank_clip(*header))
        by_options[json.dumps(options)][f"{index}.mp4"] = tokens
    for options, expected in by_options.items():
        command = [BINARY, "count", folder, "--mm-processor-kwargs", options, *expected]
        lines = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
        counted = {file: int(tokens) for file, tokens in re.findall(r"(\d+\.mp4): .* (\d+) tokens", lines)}
        assert counted == expected, options
