"""LightOnOCR: Mistral 3's tower and merger on Qwen3, with no tokens between a picture's rows."""

from collections.abc import Callable
from pathlib import Path

from PIL import Image

from reference.cases import Json
from reference.families import mistral3
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish, resave
from reference.families.kit.conversations import for_resaved, with_pictures
from reference.families.kit.counts import placeholder_counter, record_counts
from reference.families.kit.files import read_json, write_files
from reference.families.kit.qwen import PICTURE, qwen_vocabulary, template, text_files, text_ids
from reference.families.kit.settings import DECODER, without

REAL_PATCH = 14
TOKENS = {"image_token": "<|image_pad|>", "image_break_token": "<|vision_pad|>", "image_end_token": "<|vision_end|>"}
PROCESSOR: Json = {"processor_class": "LightOnOcrProcessor"}
# What the published config.json says, so that other servers take it for Mistral 3.
PUBLISHED_TYPE: Json = {"architectures": ["LightOnOCRForConditionalGeneration"], "model_type": "mistral3"}


def files() -> dict[str, Json]:
    vocabulary = qwen_vocabulary()
    decoder = DECODER | text_ids(vocabulary) | {"model_type": "qwen3", "tie_word_embeddings": True}
    borrowed = mistral3.files()
    chat_template = template(default_system=False, parts=True).replace(PICTURE, TOKENS["image_token"])
    files = {
        "config.json": {
            **without(mistral3.model_config(decoder), "image_token_index"),
            "architectures": ["LightOnOcrForConditionalGeneration"],
            "model_type": "lighton_ocr",
            "image_token_id": vocabulary[TOKENS["image_token"]],
        },
        "preprocessor_config.json": borrowed["preprocessor_config.json"] | PROCESSOR,
        "processor_config.json": borrowed["processor_config.json"] | PROCESSOR | TOKENS,
        "chat_template.json": {"chat_template": chat_template},
        **text_files(vocabulary, chat_template),
    }
    files["tokenizer_config.json"] |= TOKENS
    return files


def load_counter(checkpoint: Path) -> Callable[[Image.Image], int]:
    count_tokens = placeholder_counter(TOKENS["image_token"])(checkpoint)

    def count(picture: Image.Image) -> int:
        # A side of one patch gets no token, and the model fails. tapetum treats it as a side of two.
        sides = (max(picture.width, REAL_PATCH + 1), max(picture.height, REAL_PATCH + 1))
        if tokens := count_tokens(Image.new("RGB", sides)):
            return tokens
        raise ValueError("a side shrinks to one patch")

    return count


def build() -> None:
    checkpoint = publish("lighton_ocr", files())
    # The last two have an odd number of patches along one side, and along both.
    conversations = with_pictures([(150, 66), (24, 10), (27, 19)])
    record_cases(checkpoint, without(conversations, "odd size 1x1"))
    record_counts(checkpoint, mistral3.MINISTRAL_3, load_counter)
    record_cases(resave(checkpoint, "bfloat16"), for_resaved())
    write_files(checkpoint, {"config.json": read_json(checkpoint / "config.json") | PUBLISHED_TYPE})
