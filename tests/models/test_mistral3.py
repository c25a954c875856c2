"""What is particular to Mistral 3: its later prompt formats, its fp8 checkpoints, and its two layouts of files."""

import json
import re
import shutil
from statistics import mean

import numpy as np
import pytest

from reference.cases import request_messages, step_gaps
from reference.server import serve
from reference.tekken_versions import FIXTURE, REQUESTS, VERSIONS
from tests.support.checkpoints import FAMILIES, patched
from tests.support.families import MAX_GAP, answer, cases_of, gap
from tests.support.launch import failure, ok, recorded, run
from tests.support.weights import tensors_of

TWO_PICTURES = "two pictures between text"


@pytest.mark.parametrize("version", VERSIONS)
def test_each_version_s_prompts_are_those_of_mistral_common(version, tmp_path):
    expected = json.loads(FIXTURE.read_text())[version]
    with serve(
        patched("mistral3_tekken", tmp_path / "model", {"tekken.json": {"config": {"version": version}}})
    ) as server:
        for name, request in REQUESTS.items():
            body = request | {"messages": request_messages(request["messages"])}
            assert ok(server.http.post("/tokenize", json=body))["tokens"] == expected[name], name


def test_the_flag_that_mends_the_pattern_for_words_counts_in_files_from_before_transformers_5(tmp_path):
    def tokens(name, overrides):
        with serve(patched("mistral3", tmp_path / name, overrides)) as server:
            return ok(server.http.post("/tokenize", json={"prompt": "The picture is in the box."}))["tokens"]

    steps = json.loads((FAMILIES / "mistral3/checkpoint/tokenizer.json").read_bytes())["pre_tokenizer"]
    steps["pretokenizers"][0]["pattern"] = {"Regex": "."}
    wrong = {"tokenizer.json": {"pre_tokenizer": steps}}
    flagged = wrong | {"tokenizer_config.json": {"fix_mistral_regex": True}}
    newer = flagged | {"config.json": {"transformers_version": "5.0.0"}}
    assert tokens("right", {}) == tokens("flagged", flagged) != tokens("wrong", wrong) == tokens("newer", newer)


# The values of e4m3's codes from 0 up, without its NaN: four bits of exponent with a bias of 7, and three of fraction.
EXPONENTS, FRACTIONS = np.divmod(np.arange(127), 8)
E4M3 = np.where(EXPONENTS == 0, FRACTIONS / 8 * 2.0**-6, (1 + FRACTIONS / 8) * 2.0 ** (EXPONENTS - 7))


def bf16_bytes(values):
    return (np.asarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16).tobytes()


def to_fp8(values):
    """Gives the codes, their scale, and the bf16 weights that they stand for. A power of two keeps those exact."""
    weights = (np.frombuffer(values, np.uint16).astype(np.uint32) << 16).view(np.float32)
    scale = 2.0 ** np.ceil(np.log2(np.abs(weights).max() / E4M3[-1]))
    codes = np.searchsorted(E4M3, np.abs(weights) / scale)
    signed = (codes + 128 * (weights < 0)).astype(np.uint8)
    return signed.tobytes(), scale, bf16_bytes(np.sign(weights) * E4M3[codes] * scale)


HF_FP8 = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}}
MISTRAL_FP8 = {"quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}}


@pytest.mark.parametrize(
    ("variant", "file", "settings", "scale_names"),
    [
        ("mistral3", "model.safetensors", {"config.json": HF_FP8}, ["weight_scale_inv", "activation_scale"]),
        ("mistral3_params", "consolidated.safetensors", {"params.json": MISTRAL_FP8}, ["qscale_weight", "qscale_act"]),
    ],
    ids=["transformers", "mistral"],
)
def test_an_fp8_checkpoint_answers_as_its_dequantized_twin(variant, file, settings, scale_names, tmp_path):
    quantized = patched(variant, tmp_path / "fp8", settings)
    twin = patched(variant, tmp_path / "twin", {})
    decoder_layer = re.compile(r"(language_model\.model\.)?layers\..*(_proj|\.w.)\.weight")
    with tensors_of(quantized, file) as tensors, tensors_of(twin, file) as twin_tensors:
        layers = list(filter(decoder_layer.fullmatch, tensors))
        for name in layers:
            _, shape, values = tensors[name]
            codes, scale, rounded = to_fp8(values)
            tensors[name] = ("F8_E4M3", shape, codes)
            for scale_name, value in zip(scale_names, [scale, 3.0], strict=True):
                tensors[name.removesuffix("weight") + scale_name] = ("BF16", [], bf16_bytes([value]))
            twin_tensors[name] = ("BF16", shape, rounded)
    assert len(layers) == 14
    with serve(quantized, "--dtype", "float32") as server, serve(twin, "--dtype", "float32") as twin_server:
        for case in cases_of(variant)[:3]:
            assert mean(step_gaps(answer(twin_server, case).steps, answer(server, case).steps)) < MAX_GAP


def test_a_folder_with_both_layouts_is_read_in_the_one_whose_weights_it_has(tmp_path):
    folder = patched("mistral3_params", tmp_path / "model", {})
    other = FAMILIES / "mistral3_tekken/checkpoint"
    shutil.copy(other / "config.json", folder)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}))
    with serve(folder, "--dtype", "float32") as server:
        assert gap(server, recorded(TWO_PICTURES, "mistral3_params")) < MAX_GAP
    index.unlink()
    shutil.copy(other / "model.safetensors", folder)
    with serve(folder, "--dtype", "float32") as server:
        assert gap(server, recorded(TWO_PICTURES, "mistral3_tekken")) < MAX_GAP


@pytest.mark.parametrize("variant", ["mistral3", "mistral3_tekken", "lighton_ocr"])
def test_a_picture_of_one_pixel_has_one_token_and_is_answered(variant):
    case = recorded("odd size 97x13", variant)
    case["messages"][0]["content"][0] |= {"width": 1, "height": 1}
    config = json.loads((FAMILIES / variant / "checkpoint/config.json").read_text())
    with serve(FAMILIES / variant / "checkpoint") as server:
        actual = answer(server, case)
    assert actual.prompt_token_ids.count(config.get("image_token_index") or config["image_token_id"]) == 1
    assert all(-100 < value < 0 for value in actual.steps[0]["top"].values())


@pytest.mark.parametrize(
    ("variant", "file", "patch", "name"),
    [
        ("mistral3", "config.json", {"vision_feature_layer": [-1, -2]}, "vision_feature_layer"),
        ("mistral3", "config.json", {"text_config": {"model_type": "mistral4"}}, "mistral4"),
        ("mistral3", "processor_config.json", {"spatial_merge_size": 1}, "spatial_merge_size"),
        ("mistral3_tekken", "tekken.json", {"config": {"version": "v15"}}, "v15"),
        ("mistral3_params", "params.json", {"moe": {"num_experts": 4}}, "moe"),
        ("mistral3_params", "params.json", {"quantization": {"qformat_weight": "nvfp4"}}, "qformat_weight"),
        ("mistral3_params", "params.json", {"yarn": {"original_max_position_embeddings": 64}}, "llama_4_scaling"),
        ("mistral3_params", "params.json", {"vision_encoder": {"mm_projector_id": "pool"}}, "mm_projector_id"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(variant, file, patch, name, tmp_path):
    folder = patched(variant, tmp_path / "model", {file: patch})
    assert name in failure(run("run", folder, "Hi")).replace(str(folder), "")
