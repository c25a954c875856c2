"""LoRA adapters against PEFT, and what is refused."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

import numpy as np
import pytest

from reference.cases import step_gaps
from reference.server import serve
from tests.support.adapters import (
    ADAPTERS,
    KINDS,
    WEIGHTS,
    adapted_cases,
    answer_with,
    check_against_peft,
    check_steps,
    copy_of_adapter,
    modules,
)
from tests.support.checkpoints import FAMILIES, TINY
from tests.support.families import MAX_GAP, VARIANTS, cases_of, cpu_paths
from tests.support.launch import failure, launch, run
from tests.support.weights import tensors_of

F32 = ["--dtype", "float32"]
BASES = sorted(folder.name for folder in ADAPTERS.iterdir() if folder.name in VARIANTS)
MIXED = ["idefics3", "qwen3_5", "gemma4"]
LAYER = "base_model.model.model.text_model.layers.0"


def checkpoint_of(base):
    return FAMILIES / base / "checkpoint"


def mixed_requests(base, kinds=KINDS):
    """Each adapter's cases, and the same conversations for the base itself."""
    requests = [(kind, case) for kind in kinds for case in adapted_cases(base, kind)]
    names = {case["name"] for _, case in requests}
    return requests + [(None, case) for case in cases_of(base) if case["name"] in names]


def answer_together(server, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: answer_with(server, *request), requests))


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("base", BASES)
def test_an_adapter_on_every_layer_answers_as_in_peft_beside_its_base(base, ranks):
    with serve(checkpoint_of(base), *F32, "--device", "cpu", "-tp", ranks, *modules(base)) as server:
        requests = mixed_requests(base, ["everything"])
        for (_, case), steps in zip(requests, answer_together(server, requests), strict=True):
            check_steps(case, steps)


@pytest.mark.parametrize("path", cpu_paths())
def test_each_instruction_set_answers_as_peft(path):
    with serve(TINY, *F32, *modules("idefics3"), env={"TAPETUM_CPU": path}) as server:
        for kind in KINDS:
            check_against_peft(server, "idefics3", kind)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("base", MIXED)
def test_a_mixed_batch_with_warm_caches_has_the_bits_of_each_request_alone(base, dtype):
    requests = mixed_requests(base)
    flags = [checkpoint_of(base), "--dtype", dtype]
    with serve(*flags, *modules(base), "--no-enable-prefix-caching", "--threads", 1) as server:
        alone = [answer_with(server, *request) for request in requests]
    with serve(*flags, *modules(base), "--max-num-batched-tokens", 37) as server:
        assert answer_together(server, requests) == alone
        assert answer_together(server, requests) == alone
        assert [answer_with(server, *request) for request in requests] == alone
        assert float(re.search(r"prefix_cache_hits_total\S* (\d+)", server.http.get("/metrics").text)[1]) > 0
    with serve(*flags) as server:
        assert [answer_with(server, *request) for request in requests[-2:]] == alone[-2:]
    for (_, case), steps in zip(requests, alone, strict=True):
        if dtype == "float32":
            check_steps(case, steps)
        else:
            # The adapters move these log-probabilities by 0.2 or more.
            assert step_gaps(case["steps"], steps)[0] < 0.1


def test_an_adapter_that_leaves_pictures_alone_shares_their_features():
    case = adapted_cases("idefics3")[-1]
    with launch("serve", TINY, *modules("idefics3"), "--log-level", "debug") as server:
        passes = []
        for model in [None, "decoder", "pictures", "everything"]:
            answer_with(server, model, case)
            passes.append(server.log.count("encoding"))
    assert passes == [passes[0] * times for times in (1, 1, 2, 3)] and passes[0] > 0


def test_an_adapters_tower_is_left_out_with_the_models():
    # The last adapter changes only pictures, and so would be refused.
    with serve(TINY, *F32, "--language-model-only", *modules("idefics3")[:-1]) as server:
        text = adapted_cases("idefics3")[0]
        check_steps(text, answer_with(server, "everything", text))


def test_an_adapters_own_chat_template_is_not_dropped_in_silence(tmp_path):
    template = copy_of_adapter(tmp_path) / "chat_template.jinja"
    template.write_text("{% for turn in messages %}{{ turn.content }}{% endfor %}\n")
    for flags, warns in [([], True), (["--chat-template", template], False)]:
        with launch("serve", TINY, "--lora-modules", f"mine={tmp_path}", *flags) as server:
            assert ("chat_template.jinja of its own" in server.log) == warns


def test_a_quantized_base_answers_as_peft_on_its_dequantized_twin(tmp_path):
    base = "qwen2_vl-compressed-w4a16-g32"
    checkpoint = shutil.copytree(checkpoint_of("qwen2_vl"), tmp_path / "model")
    shutil.copytree(FAMILIES.parent / "quantized" / base / "checkpoint", checkpoint, dirs_exist_ok=True)
    for ranks in [1, 2]:
        with serve(checkpoint, *F32, "--device", "cpu", "-tp", ranks, *modules(base)) as server:
            check_against_peft(server, base)


def test_a_base_that_is_quantized_at_load_keeps_the_adapters_effect():
    with serve(TINY, "--quantization", "int8", *modules("idefics3")) as server:
        for case in adapted_cases("idefics3"):
            assert step_gaps(case["steps"], answer_with(server, "everything", case))[0] < 0.1


@pytest.mark.parametrize(("base", "cards"), [("gemma4", 1), ("idefics3", 2)])
def test_the_cuda_kernels_answer_a_mixed_batch_as_peft(card, base, cards):
    requests = mixed_requests(base)
    flags = [*F32, "--device", "cuda", "-tp", cards, *modules(base)]
    with serve(checkpoint_of(base), *flags, env=card | {"SHIM_CARDS": str(cards)}) as server:
        for (_, case), steps in zip(requests, answer_together(server, requests), strict=True):
            check_steps(case, steps)
        # The base's steps are graphs again, which must not have kept anything of an adapter.
        _, case = requests[-1]
        check_steps(case, answer_with(server, None, case))


# These are the names of the modules before version 4.52 of `transformers`.
OLD_LAYOUTS = {
    "qwen2_vl": {r"^model\.visual\.": "visual.", r"^model\.language_model\.": "model."},
    "llava": {
        r"^model\.language_model\.": "language_model.model.",
        r"^model\.vision_tower\.": "vision_tower.vision_model.",
        r"^model\.": "",
    },
}


@pytest.mark.parametrize("base", OLD_LAYOUTS)
def test_either_layout_of_modules_fits_either_layout_of_checkpoint(base, tmp_path):
    copy_of_adapter(tmp_path, base)
    with tensors_of(tmp_path, WEIGHTS) as tensors:
        for name in list(tensors):
            module = name.removeprefix("base_model.model.")
            for pattern, replacement in OLD_LAYOUTS[base].items():
                module = re.sub(pattern, replacement, module)
            assert f"base_model.model.{module}" != name
            tensors[f"base_model.model.{module}"] = tensors.pop(name)
    with serve(checkpoint_of(base), *F32, "--lora-modules", f"everything={tmp_path}") as server:
        check_against_peft(server, base)
    if base == "qwen2_vl":  # Its resaved copy has the same weights.
        with serve(checkpoint_of("qwen2_vl_resaved"), *F32, *modules(base), f"old={tmp_path}") as server:
            check_against_peft(server, base)
            check_against_peft(server, base, model="old")


def as_f32(values):
    return "F32", list(values.shape), values.astype("<f4").tobytes()


def widened(dtype, shape, values):
    if dtype == "BF16":
        return (np.frombuffer(values, "<u2").astype(np.uint32) << 16).view(np.float32).reshape(shape)
    return np.frombuffer(values, {"F16": "<f2", "F32": "<f4"}[dtype]).reshape(shape)


@pytest.mark.parametrize(
    "variant", ["phi3_v", "internvl2_internlm2", "internvl2_phi3", "nvlm_d", "minicpm_v", "pixtral_mistral"]
)
def test_a_family_that_peft_cannot_run_here_answers_as_with_merged_weights(variant, tmp_path):
    """These have fused, grouped and permuted projections. The merged weight is W + alpha / r * B A."""
    merged = shutil.copytree(checkpoint_of(variant), tmp_path / "merged")
    adapter = copy_of_adapter(tmp_path / "adapter")
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 1}))
    random = np.random.default_rng(0)
    with tensors_of(adapter, WEIGHTS) as pairs:
        pairs.clear()
        for file in merged.glob("*.safetensors"):
            with tensors_of(merged, file.name) as tensors:
                for name, (dtype, shape, values) in tensors.items():
                    if len(shape) != 2 or not re.search(r"(layers\.\d+|mlp1|projection|adapter)\..*weight$", name):
                        continue
                    down = random.normal(0, shape[1] ** -0.5, (2, shape[1])).astype(np.float32)
                    up = random.normal(0, 0.3, (shape[0], 2)).astype(np.float32)
                    weight = widened(dtype, shape, values)
                    down *= weight.any(axis=0)  # NVLM's padding heads must stay empty.
                    tensors[name] = as_f32(weight + up @ down / 2)
                    module = f"base_model.model.{name.removesuffix('.weight')}"
                    pairs |= {f"{module}.lora_A.weight": as_f32(down), f"{module}.lora_B.weight": as_f32(up)}
    case = cases_of(variant)[1]
    with serve(merged, *F32) as server:
        expected = answer_with(server, None, case)
    assert step_gaps(case["steps"], expected)[0] > 0.01
    with serve(checkpoint_of(variant), *F32, "-tp", 2, "--device", "cpu", "--lora-modules", f"a={adapter}") as server:
        assert mean(step_gaps(expected, answer_with(server, "a", case))) < MAX_GAP


def refusal(adapter, *flags, base=TINY):
    message = failure(run("serve", base, "--lora-modules", f"mine={adapter}", "--port", 0, *flags))
    assert str(adapter) in message
    return message.replace(str(adapter), "")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("bias", "all"),
        ("lora_bias", True),
        ("peft_type", "IA3"),
        ("init_lora_weights", "pissa_niter_4"),
        ("trainable_token_indices", [3]),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("layer_replication", [[0, 2]]),
        ("alora_invocation_tokens", [5]),
        ("rank_pattern", {"(": 1}),
        ("rank_pattern", {}),
        ("lora_alpha", "many"),
    ],
)
def test_a_setting_that_is_not_implemented_or_is_wrong_is_refused_by_name(key, value, tmp_path):
    assert key in refusal(copy_of_adapter(tmp_path, **{key: value}))


def zeros(*shape):
    return as_f32(np.zeros(shape))


@pytest.mark.parametrize(
    ("added", "cause"),
    [
        ({f"{LAYER}.mlp.up_proj.lora_magnitude_vector": zeros(4)}, "DoRA"),
        ({f"{LAYER}.mlp.up_proj.base_layer.bias": zeros(4)}, "biases"),
        ({f"{LAYER}.input_layernorm.weight": zeros(4)}, "modules_to_save"),
        ({"base_model.model.model.text_model.embed_tokens.lora_embedding_A": zeros(2, 4)}, "embedding"),
        (
            {f"{LAYER}0.mlp.up_proj.lora_A.weight": zeros(2, 4), f"{LAYER}0.mlp.up_proj.lora_B.weight": zeros(4, 2)},
            "no such",
        ),
        ({f"{LAYER}.mlp.up_proj.lora_B.weight": zeros(5, 2)}, "another base"),
        ({f"{LAYER}.mlp.up_proj.lora_A.weight": zeros(0, 5)}, "no matrix"),
        ({"base_model.model.lm_head.weight": zeros(5, 2)}, "resized"),
    ],
)
def test_a_tensor_that_would_not_be_applied_is_refused_by_name(added, cause, tmp_path):
    with tensors_of(copy_of_adapter(tmp_path), WEIGHTS) as tensors:
        tensors |= added
    message = refusal(tmp_path)
    assert next(iter(added)) in message and cause in message


def test_damaged_files_are_refused(tmp_path):
    up = f"{LAYER}.mlp.up_proj.lora_B.weight"
    with tensors_of(copy_of_adapter(tmp_path), WEIGHTS) as tensors:
        tensors[up] = as_f32(np.full(tensors[up][1], np.nan))
    assert f"{up} holds a value that is not finite" in refusal(tmp_path)
    with tensors_of(tmp_path, WEIGHTS) as tensors:
        del tensors[up]
    assert f"no tensor {up}" in refusal(tmp_path)
    with tensors_of(tmp_path, WEIGHTS) as tensors:
        tensors.clear()
    assert "changes none" in refusal(tmp_path)
    (tmp_path / WEIGHTS).write_bytes(b"version 1\noid sha256:0123\n")
    assert "damaged" in refusal(tmp_path)
    (tmp_path / WEIGHTS).unlink()
    assert f"has no {WEIGHTS}" in refusal(tmp_path)
    (tmp_path / "adapter_config.json").unlink()
    assert "has no adapter_config.json" in refusal(tmp_path)


def test_an_adapter_on_experts_is_refused(tmp_path):
    module = "base_model.model.model.language_model.layers.0.mlp.shared_expert.up_proj"
    with tensors_of(copy_of_adapter(tmp_path, "qwen3_5_moe"), WEIGHTS) as tensors:
        tensors |= {f"{module}.lora_A.weight": zeros(2, 4), f"{module}.lora_B.weight": zeros(4, 2)}
    message = refusal(tmp_path, base=checkpoint_of("qwen3_5_moe"))
    assert module in message and "LoRA on experts" in message


def test_the_head_that_peft_saves_with_an_adapter_must_be_the_bases(tmp_path):
    head = "base_model.model.lm_head.base_layer.weight"
    with tensors_of(copy_of_adapter(tmp_path, kind="decoder"), WEIGHTS) as tensors:
        values = widened(*tensors[head]).copy()
        values[7, 3] += 0.1
        tensors[head] = as_f32(values)
    assert f"{head} is not the base's" in refusal(tmp_path)


def test_adapters_count_in_the_memory_plan_and_obey_the_limit_on_rank():
    with launch("serve", TINY, *modules("idefics3"), "--max-lora-rank", 17) as server:
        assert re.search(r"weights \d+ MiB, adapters 1 MiB, workspace", server.log)
    assert "rank 17, which is above --max-lora-rank" in refusal(ADAPTERS / "idefics3/decoder", "--max-lora-rank", 16)
