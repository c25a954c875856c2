"""Every family against `transformers`, on the tiny checkpoints that reference/families builds."""

import json
import re
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

import numpy as np
import pytest

from reference.cases import image, request_messages, step_gaps, text
from reference.server import BINARY, integer_set, serve
from tests.support.checkpoints import FAMILIES, patched
from tests.support.families import MAX_GAP, VARIANTS, answer, cases_of, cpu_paths, gap
from tests.support.launch import launch
from tests.support.pictures import png_header
from tests.support.weights import tensors_of


@pytest.mark.parametrize("path", cpu_paths())
@pytest.mark.parametrize("variant", VARIANTS)
def test_prompt_tokens_and_log_probabilities_are_those_of_transformers(variant, path):
    with serve(FAMILIES / variant / "checkpoint", "--dtype", "float32", env={"TAPETUM_CPU": path}) as server:
        for case in cases_of(variant):
            actual = answer(server, case)
            assert actual.prompt_token_ids == case["prompt_token_ids"], case["name"]
            assert [step["token"] for step in actual.steps] == [step["token"] for step in case["steps"]], case["name"]
            assert mean(step_gaps(case["steps"], actual.steps)) < MAX_GAP, case["name"]


@pytest.mark.parametrize("dtype", ["auto", "bfloat16", "float16", "float32"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_same_bits_alone_batched_chunked_and_cached(variant, dtype, monkeypatch):
    if dtype == "auto":  # With BF16 it would be the same as bfloat16.
        monkeypatch.setenv("TAPETUM_CPU", integer_set() or "")
    checkpoint = FAMILIES / variant / "checkpoint"
    cases = cases_of(variant)
    with serve(checkpoint, "--dtype", dtype, "--no-enable-prefix-caching", "--threads", "1") as server:
        alone = [answer(server, case) for case in cases]
    with serve(checkpoint, "--dtype", dtype, "--max-num-batched-tokens", "37") as server, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda case: answer(server, case), cases)) == alone
        assert [answer(server, case) for case in cases] == alone


@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if (FAMILIES / variant / "counts.json").exists()])
def test_counts_at_the_real_settings_are_those_of_the_processor(variant, tmp_path):
    counts = json.loads((FAMILIES / variant / "counts.json").read_text())
    folder = patched(variant, tmp_path / "model", counts["overrides"])
    for weights in folder.glob("*.safetensors"):
        weights.unlink()
    for width, height, _ in counts["sizes"]:
        (tmp_path / f"{width}x{height}").write_bytes(png_header(width, height))
    names = [f"{width}x{height}" for width, height, _ in counts["sizes"]]
    lines = subprocess.run(
        [BINARY, "count", folder, *names], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    counted = [int(line.split(", ")[-1].split()[0]) for line in lines.splitlines()[:-1]]
    assert len(counts["sizes"]) >= 500
    assert list(zip(names, counted, strict=True)) == [(f"{w}x{h}", tokens) for w, h, tokens in counts["sizes"]]


def square_final_norm(folder):
    """Applying the norm twice multiplies by its weights twice. That part of the fault can be put in the file."""
    with tensors_of(folder) as tensors:
        dtype, shape, values = tensors["model.norm.weight"]
        assert dtype == "BF16"
        weights = (np.frombuffer(values, np.uint16).astype(np.uint32) << 16).view(np.float32)
        squares = ((weights * weights).view(np.uint32) >> 16).astype(np.uint16)
        tensors["model.norm.weight"] = (dtype, shape, squares.tobytes())


@pytest.mark.parametrize("fault", ["doubled final norm", "one-axis positions", "bilinear resize"])
def test_known_faults_of_other_servers_would_be_caught(fault, tmp_path):
    sections = json.loads((FAMILIES / "qwen2_vl/checkpoint/config.json").read_text())["rope_scaling"]["mrope_section"]
    overrides = {
        "one-axis positions": {"config.json": {"rope_scaling": {"mrope_section": [sum(sections), 0, 0]}}},
        "bilinear resize": {"preprocessor_config.json": {"resample": 2}},
    }
    folder = patched("qwen2_vl", tmp_path / "model", overrides.get(fault, {}))
    if fault == "doubled final norm":
        square_final_norm(folder)
    with serve(folder, "--dtype", "float32") as server:
        assert gap(server, next(case for case in cases_of("qwen2_vl") if case["name"] == "second turn")) > 100 * MAX_GAP


def test_tensors_at_odd_offsets_give_the_same_answer(tmp_path):
    weights = patched("llama", tmp_path / "model", {}) / "model.safetensors"
    data = weights.read_bytes()
    [length] = struct.unpack_from("<Q", data)
    assert length % 2 == 0
    weights.write_bytes(struct.pack("<Q", length + 1) + data[8 : 8 + length] + b" " + data[8 + length :])
    with serve(weights.parent, "--dtype", "float32") as server:
        assert gap(server, cases_of("llama")[0]) < MAX_GAP


def force(server, token, **fields):
    request = {"messages": [{"role": "user", "content": "Hi"}], "allowed_token_ids": [token], "max_tokens": 2}
    return server.http.post("/v1/chat/completions", json=request | fields)


def test_box_tokens_stay_in_a_grounding_answer():
    with serve(FAMILIES / "qwen2_vl/checkpoint") as server:
        box, other = server.http.post("/tokenize", json={"prompt": "<|box_start|><|vision_end|>"}).json()["tokens"]
        assert force(server, box).json()["choices"][0]["message"]["content"] == "<|box_start|>" * 2
        assert force(server, other).json()["choices"][0]["message"]["content"] == ""
        assert force(server, box, skip_special_tokens=True).json()["choices"][0]["message"]["content"] == ""


def test_chameleon_never_generates_a_picture_token():
    vocabulary = json.loads((FAMILIES / "chameleon/checkpoint/config.json").read_text())["vocabulary_map"]
    codes = {token for name, token in vocabulary.items() if name.startswith("IMGIMG")}
    request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 200, "ignore_eos": True, "seed": 1}
    request |= {"logit_bias": dict.fromkeys(codes, 100), "return_token_ids": True}
    with serve(FAMILIES / "chameleon/checkpoint") as server:
        tokens = server.http.post("/v1/chat/completions", json=request).json()["choices"][0]["token_ids"]
    assert codes and len(tokens) == 200 and not codes & set(tokens)


def test_qwen3_vl_s_mergers_share_their_workspace(tmp_path):
    folder = patched(
        "qwen3_vl", tmp_path / "model", {"config.json": {"text_config": {"max_position_embeddings": 16384}}}
    )

    def workspace(context):
        with launch("serve", folder, "--max-model-len", context) as server:
            return int(re.search(r"workspace (\d+) MiB", server.log)[1]) << 20

    # Floats for a token. Each of its four patches has two rows of the tower's width, its pixels, and its angles.
    tower = 4 * (2 * 24 + 96 + 12)
    merger = 2 * 4 * 24 + 40
    assert (workspace(16384) - workspace(2)) / 16384 / 4 < tower + 1.5 * merger


def test_a_picture_sent_to_a_text_model_is_a_clear_400():
    messages = request_messages([{"role": "user", "content": [image(1, 8, 8), text("What is it?")]}])
    with serve(FAMILIES / "llama/checkpoint") as server:
        reply = server.http.post("/v1/chat/completions", json={"messages": messages})
    assert reply.status_code == 400 and "reads only text" in reply.text


def tool_conversation():
    calls = [{"id": f"call{n}", "type": "function", "function": {"name": "look", "arguments": "{}"}} for n in (1, 2)]
    return {
        "tools": [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}],
        "messages": [
            {"role": "user", "content": "Look twice."},
            {"role": "assistant", "content": None, "tool_calls": calls},
            {"role": "tool", "tool_call_id": "call1", "content": "first"},
            {"role": "tool", "tool_call_id": "call2", "content": "second"},
            {"role": "user", "content": "Well?"},
        ],
    }


def test_tool_results_join_one_user_turn_where_roles_must_alternate():
    with serve(FAMILIES / "gemma3/checkpoint") as server:
        prompt = server.http.post("/chat_tokenize", json=tool_conversation()).json()["templated_text"]
    _, _, last_turn = prompt.split("<start_of_turn>user")
    assert all(word in last_turn for word in ["first", "second", "Well?"])


def test_qwen2_vl_may_choose_its_own_tools():
    with serve(FAMILIES / "qwen2_vl/checkpoint") as server:
        assert "<tool_call>" in server.http.post("/chat_tokenize", json=tool_conversation()).json()["templated_text"]
        assert server.http.post("/v1/chat/completions", json=tool_conversation() | {"max_tokens": 2}).status_code == 200
