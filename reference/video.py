"""Record what `transformers` makes of clips, on the families' tiny checkpoints: `python -m reference.video [name ...]`.

Each file of tests/fixtures/video has:

    variant         the tiny checkpoint, in tests/fixtures/families
    overrides       for each of its files, a JSON merge patch that gives it video settings
    cases           conversations with their answers, as `reference.cases` describes them
    prompts         [width, height, frames, rate, options, CRC-32 of the tokens' ids] for a raw prompt of one clip
    real_overrides  patches on top of the first, which put a published checkpoint's settings in place
    counts          [width, height, frames, rate, options, tokens] at those settings
"""

import argparse
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from transformers import GenerationConfig

from reference import oracle
from reference.cases import Json, clip, image, map_pictures, step_gaps
from reference.families.gemma4 import GEMMA_4_E2B
from reference.families.idefics3 import SMOLVLM_256M
from reference.families.kit.answers import DECIMALS, LEAST_LEAD, LEAST_PICTURE_EFFECT, STEPS
from reference.families.kit.checkpoint import load_model
from reference.families.kit.conversations import turn
from reference.families.kit.counts import apply_overrides
from reference.families.kit.files import FIXTURES, compact, read_json
from reference.families.kit.qwen2_vision import qwen2_vl_overrides
from reference.families.qwen3_vl import QWEN3_VL_4B

QWEN_CLIP = "<|vision_start|><|video_pad|><|vision_end|>"
SAMPLED = {"do_sample_frames": True}
RATES = ["10", "24", "25", "30000/1001", "60", "5/2"]
SIZES = [(1280, 720), (720, 1280), (640, 480), (480, 320), (1920, 1080), (176, 144), (854, 480), (64, 16)]
# Under these, a raw prompt's clip is sampled. Most leave it to the checkpoint.
SAMPLINGS: list[Json] = [{}, {}, {}, {"fps": 0.5}, {"fps": 3}]


@dataclass
class Family:
    variant: str
    placeholder: str
    overrides: dict[str, Json]
    real_overrides: dict[str, Json]
    # SmolVLM2's processor loses the pictures of a prompt that also has a clip.
    mixes_media: bool = True


def template_with_clips(variant: str, text_part: str, with_clips: str) -> dict[str, Json]:
    template = read_json(FIXTURES / variant / "checkpoint/chat_template.json")["chat_template"]
    return {"chat_template.json": {"chat_template": template.replace(text_part, with_clips)}}


def qwen(variant: str, overrides: dict[str, Json], real_overrides: dict[str, Json]) -> Family:
    text_part = "{% else %}{{ part.text }}"
    template = template_with_clips(variant, text_part, "{% elif part.type == 'video' %}" + QWEN_CLIP + text_part)
    return Family(variant, QWEN_CLIP, template | overrides, real_overrides)


def qwen2(variant: str, **vision: int) -> Family:
    """Its clips have the settings of its pictures, as in the published files."""
    return qwen(variant, {}, qwen2_vl_overrides(**vision))


def qwen3(variant: str, **settings: Any) -> Family:
    file = "video_preprocessor_config.json"
    tiny = {"video_processor_type": "Qwen3VLVideoProcessor", "patch_size": 4, "max_frames": 12, **settings}
    tiny["size"] = {"shortest_edge": 700, "longest_edge": 9000}
    real = {"patch_size": 16, "max_frames": None, "size": {"shortest_edge": 4096, "longest_edge": 25165824}}
    return qwen(variant, {file: tiny}, QWEN3_VL_4B | {file: real})


def gemma4(variant: str) -> Family:
    template = template_with_clips(variant, "else part.text", "else '<|video|>' if part.type == 'video' else part.text")
    tiny = {"processor_config.json": {"video_processor": {"patch_size": 4, "num_frames": 3}}}
    real = GEMMA_4_E2B["processor_config.json"] | {"video_processor": {"patch_size": 16, "num_frames": 32}}
    real_overrides = GEMMA_4_E2B | {"processor_config.json": real}
    return Family(variant, "<|video|>", template | tiny, real_overrides)


def smolvlm2() -> Family:
    """Its template knows no video, like the published one."""
    processor = {"processor_class": "SmolVLMProcessor"}
    sampling = {"fps": 0.75, "max_frames": 3, "video_size": {"longest_edge": 24}}
    overrides: dict[str, Json] = {
        "config.json": {
            "model_type": "smolvlm",
            "architectures": ["SmolVLMForConditionalGeneration"],
            "vision_config": {"model_type": "smolvlm_vision"},
        },
        "preprocessor_config.json": processor
        | {"image_processor_type": "SmolVLMImageProcessor", "video_sampling": sampling},
        "processor_config.json": processor,
    }
    real = SMOLVLM_256M["preprocessor_config.json"] | {"video_sampling": {"fps": 1, "max_frames": 64}}
    real_overrides = SMOLVLM_256M | {"preprocessor_config.json": real}
    return Family("idefics3", "<video>", overrides, real_overrides, mixes_media=False)


FAMILIES = {
    "smolvlm2": smolvlm2(),
    "qwen2_vl": qwen2("qwen2_vl"),
    "qwen2_5_vl": qwen2("qwen2_5_vl", window_size=112),
    "qwen3_vl": qwen3("qwen3_vl"),
    "qwen3_vl_moe": qwen3("qwen3_vl_moe", cap_pixels_per_frame=True, max_video_tokens=14),
    "qwen3_5": qwen3("qwen3_5", fps=1.5),
    "qwen3_5_moe": qwen3("qwen3_5_moe"),
    "gemma4": gemma4("gemma4"),
    "gemma4_moe": gemma4("gemma4_moe"),
}


def load_processor(checkpoint: Path) -> tuple[Any, Json]:
    """Also gives the checkpoint's own sampling, as options. Where it names none, that is 2 frames a second."""
    processor = oracle.load_processor(checkpoint)
    video = processor.video_processor
    if video.fps is None and video.num_frames is not None:
        frames = video.num_frames
        video.num_frames = None  # Otherwise it would ignore a request's `fps`.
        return processor, SAMPLED | {"num_frames": frames}
    return processor, SAMPLED | {"fps": video.fps or 2}


def conversations(family: Family, sampled: Json) -> Iterator[tuple[str, list[Json], Json]]:
    """Gives each case's name, messages and options."""
    yield "one clip", [turn("user", clip(1, 50, 34, 61), "What happens?")], sampled
    yield "a long, small clip", [turn("user", "Watch this.", clip(2, 19, 7, 163), "And then?")], sampled
    yield "a rate of its own", [turn("user", clip(3, 21, 45, 40), "What moves?")], SAMPLED | {"fps": 3}
    yield "five given frames", [turn("user", clip(4, 41, 30, 5), "Count them.")], {"do_sample_frames": False}
    two_clips = [
        turn("user", clip(5, 30, 30, 49), "What is this?"),
        turn("assistant", "Boxes that jump."),
        turn("user", "And this?", clip(6, 44, 20, 75)),
    ]
    yield "two clips", two_clips, sampled
    if family.mixes_media:
        parts: list[str | Json] = [
            image(7, 45, 60),
            clip(8, 26, 18, 90),
            "Compare them with",
            image(9, 64, 30),
            "this.",
        ]
        yield "a clip between pictures", [turn("user", *parts)], sampled


def record_cases(family: Family, checkpoint: Path) -> Iterator[Json]:
    processor, sampled = load_processor(checkpoint)
    model = load_model(checkpoint)
    model.generation_config = GenerationConfig()
    for name, messages, options in conversations(family, sampled):
        with mock.patch.object(oracle, "DECIMALS", DECIMALS):
            case = oracle.record(processor, model, name, messages, STEPS, options)
        # The case ends before its first near-tie, which rounding could decide either way.
        steps = []
        for step in case["steps"]:
            best, second, *_ = step["top"].values()
            if best - second < LEAST_LEAD:
                break
            steps.append(step)
        others = map_pictures(messages, lambda part: part | {"seed": part["seed"] + 100}, "video")
        [effect] = step_gaps(steps[:1], oracle.greedy(model, oracle.prepare(processor, others, options), 1))
        if effect < LEAST_PICTURE_EFFECT:
            raise ValueError(f"other frames move the answer to {name!r} by only {effect:.4f}")
        yield case | {"steps": steps}


def clip_prompts(family: Family, checkpoint: Path, count: int, longest: int) -> Iterator[tuple[list[Any], list[int]]]:
    """Gives `count` clips of up to `longest` frames, and the tokens of each. No pixel is computed."""
    processor, sampled = load_processor(checkpoint)
    random = np.random.RandomState(0)
    while count:
        width, height = SIZES[random.randint(len(SIZES))]
        frames = 2 + int(longest ** random.uniform(0.3, 1))
        rate = RATES[random.randint(len(RATES))]
        options = SAMPLINGS[random.randint(len(SAMPLINGS))]
        try:
            inputs = processor(
                text=[family.placeholder],
                videos=[torch.empty(frames, 3, height, width, dtype=torch.uint8, device="meta")],
                video_metadata=[oracle.video_metadata(frames, float(Fraction(rate)))],
                add_special_tokens=False,
                return_tensors="pt",
                **(SAMPLED | options if options else sampled),
            )
        except ValueError as error:
            # The processors refuse to take more frames than there are, and Qwen3-VL's to take one alone.
            if "frames" not in str(error) and "temporal_factor" not in str(error):
                raise
            continue
        count -= 1
        yield [width, height, frames, rate, options], oracle.prompt_token_ids(inputs)


def record(name: str, family: Family) -> None:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(shutil.copytree(FIXTURES / family.variant / "checkpoint", Path(folder) / "checkpoint"))
        apply_overrides(checkpoint, family.overrides)
        cases = list(record_cases(family, checkpoint))
        prompts = clip_prompts(family, checkpoint, 12, 400)
        checksums = [[*row, zlib.crc32(compact(tokens).encode())] for row, tokens in prompts]
        apply_overrides(checkpoint, family.real_overrides)
        counts = [[*row, len(tokens)] for row, tokens in clip_prompts(family, checkpoint, 20, 5000)]
    fields = {
        "variant": compact(family.variant),
        "overrides": compact(family.overrides),
        "cases": "[\n" + ",\n".join(map(compact, cases)) + "\n]",
        "prompts": compact(checksums),
        "real_overrides": compact(family.real_overrides),
        "counts": compact(counts),
    }
    file = FIXTURES.parent / "video" / f"{name}.json"
    file.parent.mkdir(exist_ok=True)
    file.write_text("{" + ",\n".join(f'"{key}":{value}' for key, value in fields.items()) + "}\n", encoding="utf-8")
    print(f"{name}: prompts of {[len(case['prompt_token_ids']) for case in cases]} tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(FAMILIES))
    for name in parser.parse_args().names or FAMILIES:
        record(name, FAMILIES[name])


if __name__ == "__main__":
    main()
