"""The CUDA backend without a card: NVIDIA's compiler for the kernels, and the host shim for running them."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

import numpy as np
import pytest

from reference.cases import request_messages, step_gaps
from reference.server import BINARY, serve
from tests.support.checkpoints import FAMILIES, QWEN, TINY
from tests.support.families import MAX_GAP, answer, cases_of, gap
from tests.support.launch import HELLO, LIMIT_SECONDS, failure, launch, ok, run

# Its scratch buffers are so small that the self-test's larger cases go in parts.
SMALL_CARD = {"SHIM_MEMORY_MIB": "80"}
TENSOR_CORE_KERNELS = r"attend_(flash|decode)|join_shares|multiply_\d+_rows"


def test_every_kernel_compiles_for_each_generation_without_spills():
    builds = [(sm, dtype) for sm in (75, 80, 90) for dtype in ("float32", "float16", "bfloat16")]
    builds.remove((75, "bfloat16"))
    compiler = Path(BINARY).parent / "examples/compile"

    def report(build):
        # NVRTC and its built-ins are found through this environment's Python, with no other variable.
        command = [compiler, *map(str, build)]
        result = subprocess.run(command, env={"PATH": str(Path(sys.executable).parent)}, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    sources = "".join(file.read_text() for file in Path("crates/tapetum-kernels/src/cuda/kernels").iterdir())
    kernels = set(re.findall(r"^KERNEL\([^)]+\) (\w+)", sources, re.MULTILINE))
    with ThreadPoolExecutor(2) as pool:
        for (sm, dtype), log in zip(builds, pool.map(report, builds), strict=True):
            usage = re.findall(r"properties for (\w+)\s+.*?(\d+) bytes stack frame, (\d+) bytes spill stores", log)
            absent = set()
            if dtype == "float32":
                absent = {name for name in kernels if re.match(TENSOR_CORE_KERNELS, name)}
            assert {name for name, _, _ in usage} == kernels - absent
            assert [entry for entry in usage if entry[1:] != ("0", "0")] == [], (sm, dtype)


def test_every_operation_matches_the_reference_at_awkward_sizes(card):
    result = run("doctor", env=card | SMALL_CARD, seconds=3 * LIMIT_SECONDS)
    assert result.returncode == 0, result
    assert all(f"{library}: 13.0" in result.stdout for library in ["NVRTC", "cuBLASLt"])
    assert len(re.findall(r"self-test on cuda:0 \(Host shim, sm_90", result.stdout)) == 3
    assert result.stdout.count("paged attention: ok") == 3


@pytest.mark.parametrize(
    "variant",
    [
        *["qwen2_vl", "idefics3", "gemma3", "idefics", "chameleon", "xcomposer2", "qwen_vl"],
        *["qwen3_5", "qwen3_5_moe", "qwen4", "lfm2", "gemma4", "gemma4_moe"],
    ],
)
def test_a_family_matches_transformers_in_float32(card, variant):
    with serve(FAMILIES / variant / "checkpoint", "--dtype", "float32", "--device", "cuda", env=card) as server:
        for case in cases_of(variant)[: None if variant in ["qwen2_vl", "idefics3"] else 3]:
            actual = answer(server, case)
            assert [step["token"] for step in actual.steps] == [step["token"] for step in case["steps"]], case["name"]
            assert mean(step_gaps(case["steps"], actual.steps)) < MAX_GAP, case["name"]


# The last two are deeper, and their limits are twice the worst gap of `transformers` in bf16 on the same steps.
BFLOAT16_LIMITS = {"qwen2_vl": 0.05, "idefics3": 0.05, "qwen3_5": 2 * 0.06, "gemma4": 2 * 0.054}


@pytest.mark.parametrize(("dtype", "share"), [("bfloat16", 1), ("float16", 1 / 8)])
@pytest.mark.parametrize("variant", BFLOAT16_LIMITS)
def test_a_batch_on_the_tensor_cores_is_within_rounding(card, variant, dtype, share):
    limit = share * BFLOAT16_LIMITS[variant]
    flags = ["--dtype", dtype, "--device", "cuda", "--max-num-batched-tokens", "37"]
    with serve(FAMILIES / variant / "checkpoint", *flags, env=card) as server, ThreadPoolExecutor(4) as pool:
        first_steps = [case | {"steps": case["steps"][:3]} for case in cases_of(variant)[:4]]
        assert max(pool.map(lambda case: gap(server, case), first_steps)) < limit


@pytest.mark.parametrize("variant", ["qwen3_5_moe", "gemma4_moe", "qwen4"])
def test_experts_windows_and_states_leave_a_decode_step_one_graph(card, shim_events, variant):
    """Nothing comes down but the tokens."""
    variables = card | shim_events.variables
    with launch("serve", FAMILIES / variant / "checkpoint", "--dtype", "float32", env=variables) as server:
        shim_events.forget()
        ok(server.chat(max_tokens=40, ignore_eos=True))
    kinds = [kind for kind, _ in shim_events.all() if kind in ["replay", "download"]]
    assert kinds == ["download", *["replay", "download"] * 39]


@pytest.mark.parametrize("cards", [2, 4])
def test_several_cards_match_transformers(card, cards):
    flags = ["--dtype", "float32", "--device", "cuda", "--num-shard", str(cards)]
    with serve(TINY, *flags, env=card | {"SHIM_CARDS": "4"}) as server:
        assert all(gap(server, case) < MAX_GAP for case in cases_of("idefics3")[:3])


# The self-test makes one all-reduce and each step four, so after the 81st a step has nothing for the second card.
@pytest.mark.parametrize(
    ("fault", "call"),
    [
        ({"SHIM_LAST_CARD_FAILS_AFTER": 3000}, "cuLaunchKernel"),
        ({"SHIM_REDUCE_FAULTS": 81}, "cu(Stream|Event)Query|cuLaunchKernel"),
        ({"SHIM_REDUCE_FAILS": 81}, "ncclAllReduce"),
        ({"SHIM_REDUCE_FAILS_LATER": 81}, "NCCL"),
    ],
)
def test_a_card_that_fails_is_named_ends_the_server_and_hangs_nobody(card, fault, call):
    with launch("serve", QWEN, "--dtype", "float32", "-tp", 2, env=card | {"SHIM_CARDS": 2} | fault) as server:
        assert server.chat(max_tokens=400, ignore_eos=True).status_code == 503
        assert server.process.wait(LIMIT_SECONDS) == 1
        assert re.search(f"cuda:1 has failed: ({call}) failed", server.log), server.log


def test_several_cards_add_their_16_bit_parts(card):
    with serve(FAMILIES / "gemma3/checkpoint", "--dtype=bfloat16", "-tp=2", env=card | {"SHIM_CARDS": "2"}) as server:
        case = cases_of("gemma3")[0]
        assert gap(server, case | {"steps": case["steps"][:3]}) < 0.05


def test_a_capture_that_fails_turns_graphs_off(card, shim_events):
    variables = card | shim_events.variables | {"SHIM_CAPTURE_FAILS": 1}
    with launch("serve", QWEN, "--dtype", "float32", env=variables) as server:
        assert gap(server, cases_of("qwen2_vl")[0]) < MAX_GAP
        assert server.log.count("without graphs") == 1
    assert len(shim_events["capture"]) == 1 and not shim_events["replay"]


@pytest.mark.parametrize("way", [1, 2])
def test_products_that_cublas_has_no_algorithm_for_are_still_right(card, way):
    with launch("serve", QWEN, "--dtype", "float32", env=card | {"SHIM_NO_ALGORITHMS": way}) as server:
        assert gap(server, cases_of("qwen2_vl")[0]) < MAX_GAP
        assert server.log.count("so a slower kernel does") == 1


def test_a_model_whose_activations_overflow_float16_is_right_on_a_t4(card, tmp_path):
    """Gemma 3 normalises what its MLP gives, so a larger `up_proj` changes only the sizes on the way there."""
    checkpoint = shutil.copytree(FAMILIES / "gemma3/checkpoint", tmp_path / "checkpoint")
    file = np.memmap(checkpoint / "model.safetensors", np.uint8)
    data_start = 8 + int(file[:8].view("<u8")[0])
    for name, tensor in json.loads(file[8:data_start].tobytes()).items():
        if name.endswith("up_proj.weight"):
            bfloat16 = file[data_start:][slice(*tensor["data_offsets"])].view("<u2")
            bfloat16 += 16 << 7  # This multiplies by 2**16, which is just past the largest float16.
    file.flush()
    with launch("serve", checkpoint, env=card | {"SHIM_CAPABILITY": "75"}) as server:
        assert "sm_75, 1024 MiB), float16" in server.log
        for case in cases_of("gemma3")[:2]:
            assert gap(server, case) < 0.05 / 8


def test_features_that_find_no_room_on_the_card_wait_on_the_host(card, shim_events):
    variables = card | shim_events.variables | {"SHIM_MEMORY_MIB": 256}
    flags = ["--dtype=float32", "--max-batch-total-tokens"]
    advice = failure(run("serve", QWEN, *flags, 10**8, env=variables))
    most_tokens = re.search(r"--max-batch-total-tokens (\d+) or less", advice)[1]
    with launch("serve", QWEN, *flags, most_tokens, env=variables) as server:
        shim_events.forget()
        assert all(gap(server, case) < MAX_GAP for case in cases_of("qwen2_vl"))
    assert max(shim_events["download"]) > 1000


def test_the_cache_gets_only_what_the_load_has_really_left(card):
    variables = card | {"SHIM_MEMORY_MIB": 256, "SHIM_ALLOCATION_UNIT": 1 << 20}
    flags = ["--dtype=float32", "--gpu-memory-utilization=1", "--max-num-seqs=1000"]
    with launch("serve", QWEN, *flags, env=variables) as server:
        assert gap(server, cases_of("qwen2_vl")[0]) < MAX_GAP


SAMPLINGS = [
    {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.9},
    {"temperature": 2, "top_k": 70, "presence_penalty": 2},
    {"temperature": 1, "top_k": 0, "top_p": 1},
    {"temperature": 0, "presence_penalty": -2, "logit_bias": {"7": 3}},
    {"temperature": 1, "top_k": 5, "n": 3},
    {"temperature": 0.7, "top_k": 4, "typical_p": 0.2},
    {"temperature": 1.2, "min_p": 0.05, "min_tokens": 5, "bad_words": ["a"]},
    {"temperature": 1, "top_p": 0.8, "guided_regex": "[a-z ]{200}"},
]


def test_tokens_picked_on_the_card_are_those_picked_from_whole_logits(card):
    def answers(server):
        common = {"max_tokens": 40, "ignore_eos": True, "seed": 1, "return_token_ids": True}
        replies = [ok(server.chat(HELLO, **common | sampling)) for sampling in SAMPLINGS]
        return [[choice["token_ids"] for choice in reply["choices"]] for reply in replies]

    with launch("serve", QWEN, "--dtype", "float32") as cpu, launch("serve", QWEN, "--dtype=float32", env=card) as gpu:
        assert answers(gpu) == answers(cpu)


@pytest.mark.parametrize("variant", ["qwen2_vl", "idefics", "qwen3_5"])
def test_streams_that_come_go_fork_and_are_preempted_give_the_cpus_tokens(card, variant):
    kinds = [{}, {"n": 3, "temperature": 1}, {"use_beam_search": True, "n": 2}, {"guided_regex": "[a-z ]{30}"}]
    messages = [request_messages(case["messages"]) for case in cases_of(variant)[:2]]
    common = {"temperature": 0, "seed": 1, "return_token_ids": True}
    bodies = [common | kinds[i % 4] | {"messages": messages[i // 4], "max_tokens": 40 - 3 * i} for i in range(8)]

    def answers(**variables):
        flags = ["--dtype=float32", "--max-model-len=256", "--max-batch-total-tokens=384", "--speculation"]
        checkpoint = FAMILIES / variant / "checkpoint"
        with launch("serve", checkpoint, *flags, env=variables) as server, ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(lambda body: ok(server.chat(**body)), bodies))
        return [[choice["token_ids"] for choice in reply["choices"]] for reply in replies]

    assert answers(**card) == answers()
