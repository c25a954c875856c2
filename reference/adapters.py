"""Write LoRA adapters for the tiny checkpoints with PEFT, and record its answers: `python -m reference.adapters`.

Each adapter's folder has PEFT's own two files and a cases.json (see `reference.cases`).
"""

import argparse
import math
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoProcessor, AutoTokenizer, GenerationConfig
from transformers.utils.logging import disable_progress_bar

from reference import oracle
from reference.cases import Json, step_gaps
from reference.families import chameleon, idefics, lfm2_vl
from reference.families.kit.answers import LEAST_LEAD, STEPS, Prepare
from reference.families.kit.checkpoint import load_model, save_weights
from reference.families.kit.files import FIXTURES, compact, read_json, write_files
from reference.quantized.compressed import Compressed

ADAPTERS = FIXTURES.parent / "adapters"
QUANTIZED = FIXTURES.parent / "quantized"
QUANTIZED_BASE = "qwen2_vl-compressed-w4a16-g32"
QUANTIZED_SCHEME = Compressed("pack-quantized", {"num_bits": 4, "type": "int", "group_size": 32})
FAMILIES = [
    *["chameleon", "deepseek_vl", "gemma3", "gemma4", "gemma4_moe", "glm_ocr", "idefics", "idefics2", "idefics3"],
    *["internvl", "lfm2_vl", "lighton_ocr", "llama", "llava", "llava_next", "minicpm4_6", "mistral3", "paddleocr_vl"],
    *["pixtral", "qwen2_5_vl", "qwen2_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen4"],
]
# These have further adapters, which share batches in the tests. One is plain, one recurrent, and one skips rows.
MIXED = ["idefics3", "qwen3_5", "gemma4"]
# This one is the base of the embedding model and the reranker.
POOLED = "qwen3_vl"
# `load_model` reads only the resaved copies of these, which have the same weights.
READ_RESAVED = ["glm_ocr", "lighton_ocr"]
CASES = ["text alone", "two pictures between text"]
# Those pictures have a side of 20 patches, whose positions in Idefics2 depend on how a build of torch rounds.
OTHER_CASES = {"idefics2": ["text alone", "two adjacent pictures"]}
# An adapter must move the first step's log-probabilities by this much, 100 times the gap that the tests allow.
LEAST_EFFECT = 0.01
SEEDS = 20

PICTURE_SIDE = r"vis|connector|projector"
# tapetum refuses adapters on these, and PEFT on a depthwise convolution.
LEFT_OUT = r"shared_expert\.|vqmodel|conv1d$|conv\.conv$"


def targets(model: Any, wanted: Callable[[str], Any]) -> list[str]:
    """The linear layers and patch embeddings whose names are `wanted`."""
    kinds = (torch.nn.Linear, torch.nn.Conv2d, torch.nn.Conv3d)
    names = [name for name, module in model.named_modules() if type(module) in kinds]
    return [name for name in names if wanted(name) and not re.search(LEFT_OUT, name)]


def everything(model: Any) -> LoraConfig:
    """Every layer but the head, with rsLoRA and both kinds of pattern."""
    return LoraConfig(
        target_modules=targets(model, lambda name: name != "lm_head"),
        r=2,
        lora_alpha=3,
        use_rslora=True,
        rank_pattern={"k_proj": 1, r"layers\.1\..*[qv]_proj": 3},
        alpha_pattern={"down_proj": 1.5, r"0\.self_attn\.o_proj": 5},
    )


def decoder(model: Any) -> LoraConfig:
    """Some of a fused layer's parts and the head, with a rank that is more than a vector."""

    def is_wanted(name: str) -> bool:
        return bool(re.search(r"([qv]_proj|in_proj_z|up_proj|lm_head)$", name)) and not re.search(PICTURE_SIDE, name)

    return LoraConfig(target_modules=targets(model, is_wanted), r=2, lora_alpha=4, rank_pattern={"v_proj": 17})


def pictures(model: Any) -> LoraConfig:
    return LoraConfig(target_modules=targets(model, partial(re.search, PICTURE_SIDE)), r=1, lora_alpha=1)


def randomize(model: Any, seed: int) -> None:
    """PEFT starts `lora_B` at zero. These values are exact in bf16, and make a term a fraction of its layer's sums."""
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            random = np.random.RandomState([seed, zlib.crc32(name.encode())])
            spread = (0.3 if "lora_B" in name else 1.5) / math.sqrt(parameter[0].numel())
            values = torch.from_numpy(random.uniform(-spread, spread, parameter.shape))
            parameter.data.copy_(values.bfloat16())


def prepare_with_pillow(processor: Any, messages: list[Json]) -> oracle.Inputs:
    with lfm2_vl.resizing_with(lfm2_vl.resize_with_pillow):
        return oracle.prepare(processor, messages)


def preparer(checkpoint: Path, family: str) -> Prepare:
    if family == "llama":
        tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        options = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
        return lambda messages: dict(tokenizer.apply_chat_template(messages, **options))
    if family == "lfm2_vl":
        return partial(prepare_with_pillow, AutoProcessor.from_pretrained(checkpoint))
    if family == "chameleon":
        return partial(chameleon.prepare, oracle.load_processor(checkpoint))
    prepare = idefics.prepare if family == "idefics" else oracle.prepare
    return partial(prepare, oracle.load_processor(checkpoint))


def save(checkpoint: Path, configure: Callable[[Any], LoraConfig], seed: int, folder: Path) -> None:
    base = load_model(checkpoint)
    model = get_peft_model(base, configure(base))
    randomize(model, seed)
    shutil.rmtree(folder, ignore_errors=True)
    # The larger adapters are saved in bf16, as some trainers do, and the others in PEFT's usual f32.
    (model.bfloat16() if configure is everything else model).save_pretrained(folder)
    (folder / "README.md").unlink()
    config = read_json(folder / "adapter_config.json")
    config |= {"base_model_name_or_path": "tiny/base", "target_modules": sorted(config["target_modules"])}
    (folder / "adapter_config.json").write_text(compact(config) + "\n")


def answers(checkpoint: Path, folder: Path, prepare: Prepare, base_cases: list[Json]) -> list[Json]:
    """What PEFT answers once it has read the adapter back."""
    model = PeftModel.from_pretrained(load_model(checkpoint), folder).eval().get_base_model()
    model.generation_config = GenerationConfig()
    steps = [oracle.greedy(model, prepare(case["messages"]), STEPS) for case in base_cases]
    return [{"name": case["name"], "steps": own} for case, own in zip(base_cases, steps, strict=True)]


def has_near_tie(cases: list[Json]) -> bool:
    tops = [list(step["top"].values()) for case in cases for step in case["steps"]]
    return any(best - second < LEAST_LEAD for best, second, *_ in tops)


def build(name: str, checkpoint: Path, recorded: Path, configure: Callable[[Any], LoraConfig]) -> None:
    """`recorded` has the base's own cases, whose messages the adapter's do not repeat."""
    folder = ADAPTERS / name / configure.__name__
    base_cases = [case for case in read_json(recorded)["cases"] if case["name"] in OTHER_CASES.get(name, CASES)]
    prepare = preparer(checkpoint, name)
    for seed in range(SEEDS):
        save(checkpoint, configure, seed, folder)
        cases = answers(checkpoint, folder, prepare, base_cases)
        if not has_near_tie(cases):
            break
    else:
        raise ValueError(f"every seed gives {folder} a near-tie")
    [effect] = step_gaps(base_cases[-1]["steps"][:1], cases[-1]["steps"][:1])
    if effect < LEAST_EFFECT:
        raise ValueError(f"{folder} moves the answer by only {effect:.4f}")
    lines = ",\n".join(compact(case) for case in cases)
    (folder / "cases.json").write_text(f'{{"cases":[\n{lines}\n]}}\n', encoding="utf-8")
    print(f"{name}/{folder.name}: moves the answer by {effect:.2f}")


def build_on_quantized(name: str) -> None:
    """PEFT runs on the dequantized twin of a quantized fixture."""
    stored = load_file(QUANTIZED / name / "checkpoint/model.safetensors")
    for key in [key for key in stored if key.endswith(".weight_packed")]:
        layer = key.removesuffix("weight_packed")
        parts = [part for part in stored if part.startswith(f"{layer}weight_")]
        packed = {part.removeprefix(layer): stored.pop(part) for part in parts}
        stored[f"{layer}weight"] = QUANTIZED_SCHEME.unpack(packed, *packed["weight_shape"].tolist())
    config = read_json(QUANTIZED / name / "checkpoint/config.json")
    del config["quantization_config"]
    with tempfile.TemporaryDirectory() as scratch:
        twin = shutil.copytree(FIXTURES / name.partition("-")[0] / "checkpoint", Path(scratch, "twin"))
        write_files(twin, {"config.json": config})
        save_weights(twin / "model.safetensors", stored, "float32")
        build(name, twin, QUANTIZED / name / "cases.json", everything)


def main() -> None:
    disable_progress_bar()
    known = [*FAMILIES, QUANTIZED_BASE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(known))
    for name in parser.parse_args().names or known:
        if name == QUANTIZED_BASE:
            build_on_quantized(name)
            continue
        checkpoint = FIXTURES / (f"{name}_resaved" if name in READ_RESAVED else name) / "checkpoint"
        kinds = [everything]
        if name in [*MIXED, POOLED]:
            kinds.append(decoder)
        if name in MIXED:
            kinds.append(pictures)
        for configure in kinds:
            build(name, checkpoint, FIXTURES / name / "cases.json", configure)


if __name__ == "__main__":
    main()
