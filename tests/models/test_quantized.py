"""Quantized checkpoints against their dequantized twins, which reference/quantized builds, and quantizing at load."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

import numpy as np
import pytest
from PIL import Image

from bench.client import measure_gap
from reference.cases import step_gaps, text
from reference.pictures import data_url
from reference.server import ROOT, serve
from reference.smolvlm_cases import FIXTURE
from tests.support.checkpoints import FAMILIES, SMOLVLM, TINY, merge_patch, patched
from tests.support.families import MAX_GAP, answer, cases_of, cpu_paths, gap
from tests.support.families import VARIANTS as ORDINARY
from tests.support.launch import failure, launch, ok, run
from tests.support.weights import tensors_of

QUANTIZED = ROOT / "tests/fixtures/quantized"
VARIANTS = sorted(folder.name for folder in QUANTIZED.iterdir())
GPTQ = "qwen2_vl-gptq-4bit-g128"
AWQ = "qwen2_vl-awq-g32"
FP8 = "qwen2_vl-fp8-block"
COMPRESSED = "qwen2_vl-compressed-w4a16-g32"
# The twins themselves, run in bf16, are up to 0.02 away.
MAX_ROUNDED_GAP = 0.05
# From the unquantized model, at the first token: about twice the most that rounding with one scale a row gives.
MAX_LOAD_GAPS = {"int8": 0.1, "fp8": 0.5, "int4": 1.4}


def assemble(variant, folder, patch=None):
    """The variant's files over those of its family. `patch` changes the quantization settings wherever they are."""
    checkpoint = shutil.copytree(FAMILIES / variant.partition("-")[0] / "checkpoint", folder / "model")
    shutil.copytree(QUANTIZED / variant / "checkpoint", checkpoint, dirs_exist_ok=True)
    if patch:
        for name, change in {"config.json": {"quantization_config": patch}, "quantize_config.json": patch}.items():
            if (file := checkpoint / name).exists():
                file.write_text(json.dumps(merge_patch(json.loads(file.read_text()), change)))
    return checkpoint


def twin_cases(variant):
    return json.loads((QUANTIZED / variant / "cases.json").read_text())["cases"]


def refusal(checkpoint, *flags):
    """Without the checkpoint's path, in which pytest puts the test's parameters."""
    return failure(run("serve", checkpoint, "--port", 0, *flags)).replace(str(checkpoint), "").lower()


def sizes(server):
    """The bytes of the quantized layers, and of the same layers in 16 bits."""
    [counts] = re.findall(r"quantized layers take (\d+) bytes, against (\d+) in 16 bits", server.log)
    return tuple(map(int, counts))


@pytest.mark.parametrize("path", cpu_paths())
@pytest.mark.parametrize("variant", VARIANTS)
def test_log_probabilities_are_those_of_the_dequantized_twin(variant, path, tmp_path):
    with serve(assemble(variant, tmp_path), "--dtype", "float32", env={"TAPETUM_CPU": path}) as server:
        for case in twin_cases(variant):
            actual = answer(server, case)
            assert actual.prompt_token_ids == case["prompt_token_ids"], case["name"]
            assert [step["token"] for step in actual.steps] == [step["token"] for step in case["steps"]], case["name"]
            assert mean(step_gaps(case["steps"], actual.steps)) < MAX_GAP, case["name"]


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_cuda_kernels_give_them_too(variant, tmp_path, card):
    with serve(assemble(variant, tmp_path), "--dtype", "float32", "--device", "cuda", env=card) as server:
        assert all(gap(server, case) < MAX_GAP for case in twin_cases(variant))


@pytest.mark.parametrize("variant", VARIANTS)
def test_three_ranks_give_them_too(variant, tmp_path):
    flags = ["--dtype", "float32", "--device", "cpu", "--tensor-parallel-size", "3"]
    with serve(assemble(variant, tmp_path), *flags) as server:
        assert all(gap(server, case) < MAX_GAP for case in twin_cases(variant))


@pytest.mark.parametrize("variant", VARIANTS)
def test_default_dtype_is_close_and_the_same_bits_alone_batched_chunked_and_cached(variant, tmp_path):
    checkpoint = assemble(variant, tmp_path)
    cases = twin_cases(variant)
    with serve(checkpoint, "--no-enable-prefix-caching", "--threads", "1") as server:
        alone = [answer(server, case) for case in cases]
    for case, actual in zip(cases, alone, strict=True):
        assert mean(step_gaps(case["steps"], actual.steps)) < MAX_ROUNDED_GAP, case["name"]
    with serve(checkpoint, "--max-num-batched-tokens", "37") as server, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda case: answer(server, case), 4 * cases)) == 4 * alone
        assert [answer(server, case) for case in cases] == alone


def test_gptq_settings_in_config_json_are_enough(tmp_path):
    variant = "idefics3-gptq-v2-8bit-g16-head"
    checkpoint = assemble(variant, tmp_path)
    (checkpoint / "quantize_config.json").unlink()
    with serve(checkpoint, "--dtype", "float32") as server:
        assert gap(server, twin_cases(variant)[0]) < MAX_GAP


@pytest.mark.parametrize("stem", ["gptq_model-4bit-128g", "mine"])
def test_gptq_s_own_file_name_comes_before_a_leftover_torch_index(stem, tmp_path):
    checkpoint = assemble(GPTQ, tmp_path, {"model_file_base_name": "mine"})
    (checkpoint / "model.safetensors").rename(checkpoint / f"{stem}.safetensors")
    index = {"weight_map": {"lm_head.weight": "pytorch_model-00001-of-00002.bin"}}
    (checkpoint / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    with serve(checkpoint, "--dtype", "float32") as server:
        assert gap(server, twin_cases(GPTQ)[0]) < MAX_GAP


def test_gptq_s_zero_biases_are_taken_on_cross_attention_the_resampler_and_the_head(tmp_path):
    settings = {"quantization_config": {"quant_method": "gptq", "bits": 8, "group_size": -1}}
    checkpoint = patched("idefics", tmp_path / "model", {"config.json": settings})
    with tensors_of(checkpoint) as tensors:
        for name in list(filter(re.compile(r"(.*(cross_attn|resampler).*[kv]_proj|lm_head)\.weight").match, tensors)):
            _, (outputs, inputs), values = tensors.pop(name)
            weights = (np.frombuffer(values, np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(outputs, -1)
            scales = np.abs(weights).max(axis=1) / 127
            words = -(-outputs // 4)
            codes = (np.rint(weights / scales[:, None]) + 128).astype(np.uint8).view(np.uint32)
            layer = name.removesuffix("weight")
            tensors[layer + "qweight"] = ("I32", [inputs // 4, outputs], codes.T.tobytes())
            tensors[layer + "qzeros"] = ("I32", [1, words], b"\x7f" * 4 * words)
            tensors[layer + "scales"] = ("F32", [1, outputs], scales.tobytes())
            tensors[layer + "bias"] = ("F32", [outputs], bytes(4 * outputs))
    with serve(checkpoint, "--dtype", "float32") as server:
        gaps = [step_gaps(case["steps"], answer(server, case).steps)[0] for case in cases_of("idefics")]
    assert mean(gaps) < MAX_LOAD_GAPS["int8"]


@pytest.mark.parametrize(
    ("part", "dtype", "shape", "word"),
    [("qzeros", "I32", [3, 1], "zeros"), ("g_idx", "I32", [1, 48], "g_idx"), ("scales", "I16", [1, 24], "scales")],
)
def test_a_layer_s_other_tensors_are_checked_before_memory_is_planned(part, dtype, shape, word, tmp_path):
    checkpoint = assemble(GPTQ, tmp_path)
    layer = "model.layers.1.self_attn.k_proj"
    with tensors_of(checkpoint) as tensors:
        tensors[f"{layer}.{part}"] = (dtype, shape, tensors[f"{layer}.{part}"][2])
    line = refusal(checkpoint, "--max-batch-total-tokens", 2_000_000_000)
    assert layer in line and word in line


@pytest.mark.parametrize(
    ("variant", "part", "word"),
    [
        ("idefics3-gptq-4bit-g32-act-order", "g_idx", "act-order"),
        ("idefics3-compressed-w4a16-g16-act-order", "weight_g_idx", "act-order"),
        ("idefics3-compressed-w4a16-g16-act-order", "weight_zero_point", "weight_zero_point"),
    ],
)
def test_a_layer_that_lacks_the_order_or_the_zeros_of_its_scheme_is_refused(variant, part, word, tmp_path):
    checkpoint = assemble(variant, tmp_path)
    layer = "model.text_model.layers.1.mlp.down_proj"
    with tensors_of(checkpoint) as tensors:
        del tensors[f"{layer}.{part}"]
    line = refusal(checkpoint)
    assert layer in line and word in line


def group_of(format, **weights):
    return {"format": format, "config_groups": {"group_0": {"format": format, "weights": weights}}}


UNSUPPORTED = [
    ("bitsandbytes", AWQ, {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
    ("hqq", AWQ, {"quant_method": "hqq"}),
    ("mxfp4", FP8, {"quant_method": "mxfp4"}),
    ("modelopt", FP8, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    ("marlin", GPTQ, {"checkpoint_format": "marlin"}),
    ("marlin", GPTQ, {"is_marlin_format": True}),
    ("bitblas", GPTQ, {"checkpoint_format": "bitblas"}),
    ("2.bit", GPTQ, {"bits": 2}),
    ("3.bit", GPTQ, {"bits": 3}),
    ("int16", GPTQ, {"pack_dtype": "int16"}),
    ("adapter", GPTQ, {"adapter": {"name": "lora", "path": "eora", "rank": 8}}),
    ("gemv", AWQ, {"version": "GEMV"}),
    ("gemv_fast", AWQ, {"version": "gemv_fast"}),
    ("marlin", AWQ, {"version": "marlin", "zero_point": False}),
    ("llm-awq", AWQ, {"backend": "llm-awq"}),
    ("zero_point", AWQ, {"zero_point": False}),
    ("nvfp4", COMPRESSED, group_of("nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16)),
    ("marlin-24", COMPRESSED, group_of("marlin-24")),
    ("3.bit", COMPRESSED, group_of("pack-quantized", num_bits=3)),
    ("sparse-24-bitmask", COMPRESSED, {"sparsity_config": {"format": "sparse-24-bitmask"}}),
    ("transform", COMPRESSED, {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}),
]


@pytest.mark.parametrize(("name", "variant", "patch"), UNSUPPORTED)
def test_an_unsupported_scheme_is_refused_by_name(name, variant, patch, tmp_path):
    assert re.search(name, refusal(assemble(variant, tmp_path, patch)))


@pytest.mark.parametrize(("variant", "patch"), [(GPTQ, {"bits": 8}), (AWQ, {"group_size": 16})])
def test_settings_that_do_not_fit_the_tensors_are_refused_with_the_layer(variant, patch, tmp_path):
    assert "layers.0." in refusal(assemble(variant, tmp_path, patch))


@pytest.mark.parametrize(
    ("method", "variant"),
    [
        ("gptq", GPTQ),
        ("marlin", GPTQ),
        ("gptq_marlin", GPTQ),
        ("awq", AWQ),
        ("awq_marlin", AWQ),
        ("fp8", FP8),
        ("compressed-tensors", COMPRESSED),
    ],
)
def test_the_flag_may_name_the_method_of_the_checkpoint(method, variant, tmp_path):
    with serve(assemble(variant, tmp_path), "--quantization", method, "--dtype", "float32") as server:
        assert gap(server, twin_cases(variant)[0]) < MAX_GAP


@pytest.mark.parametrize(
    ("method", "variant", "actual"),
    [
        ("gptq", AWQ, "awq"),
        ("marlin", AWQ, "awq"),
        ("gptq_marlin", COMPRESSED, "compressed-tensors"),
        ("awq", GPTQ, "gptq"),
        ("compressed-tensors", GPTQ, "gptq"),
        ("int4", FP8, "fp8"),
    ],
)
def test_a_flag_for_another_method_is_refused_with_both_names(method, variant, actual, tmp_path):
    line = refusal(assemble(variant, tmp_path), "--quantization", method)
    assert method in line and actual in line


@pytest.mark.parametrize("method", ["gptq", "marlin", "gptq_marlin", "awq", "compressed-tensors", "bitsandbytes"])
def test_a_method_that_cannot_be_applied_at_load_is_refused_for_an_ordinary_checkpoint(method):
    assert method in refusal(TINY, "--quantization", method)


@pytest.mark.parametrize("variant", ORDINARY)
def test_quantizing_at_load_is_repeatable_and_loses_more_with_fewer_bits(variant, tmp_path):
    checkpoint = FAMILIES / variant / "checkpoint"
    cases = cases_of(variant)
    # Where rounding changes a token's experts, the answer jumps whatever the precision. Such a model takes them all.
    every_expert = FAMILIES / variant / "every_expert.json"
    if every_expert.exists():
        experts = json.loads((checkpoint / "config.json").read_text())["text_config"]["num_experts"]
        patch = {"config.json": {"text_config": {"num_experts_per_tok": experts}}}
        checkpoint = patched(variant, tmp_path / "checkpoint", patch)
        cases = json.loads(every_expert.read_text())["cases"]
    gaps = {}
    for method in MAX_LOAD_GAPS:
        with serve(checkpoint, "--quantization", method, "--threads", "1") as server:
            alone = [answer(server, case) for case in cases]
        with serve(checkpoint, "--quantization", method) as server, ThreadPoolExecutor(8) as pool:
            assert list(pool.map(lambda case: answer(server, case), cases)) == alone, method
        pairs = zip(cases, alone, strict=True)
        gaps[method] = mean(step_gaps(case["steps"], actual.steps)[0] for case, actual in pairs)
    assert gaps["int8"] < min(gaps["fp8"], gaps["int4"]), gaps
    assert all(gaps[method] < most for method, most in MAX_LOAD_GAPS.items()), gaps


def test_smolvlm_in_8_bits_reads_the_sign_in_about_half_the_memory(smol_folder):
    sign = {"type": "image_url", "image_url": {"url": data_url(Image.open(ROOT / "examples/sample.png"))}}
    messages = [{"role": "user", "content": [sign, text("What does the sign say?")]}]
    with launch("serve", smol_folder, "--quantization", "int8") as server:
        reply = ok(server.chat(messages, max_tokens=12, temperature=0))
        quantized, plain = sizes(server)
    assert "bakery" in reply["choices"][0]["message"]["content"].lower()
    assert 0.5 <= quantized / plain < 0.6


def test_smolvlm_in_8_bits_is_within_three_times_the_gap_of_transformers_in_bf16():
    with serve(SMOLVLM, "--quantization", "int8") as server:
        worst = measure_gap(server.http, json.loads(FIXTURE.read_text())["models"][SMOLVLM])
    assert worst["gap"] <= 3 * worst["bf16_gap"], worst
