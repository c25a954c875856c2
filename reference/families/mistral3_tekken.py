"""Mistral Small 3.2, which has the weights of `transformers`, and only tekken.json in place of a processor's files.

Prompt tokens and pixels come from `mistral-common`, and logits from `transformers`.
"""

from functools import partial

from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from reference.cases import Json
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish
from reference.families.kit.counts import record_counts
from reference.families.kit.llava_layout import PUBLISHED_NAMES
from reference.families.kit.settings import DECODER, TOWER
from reference.families.kit.tekken import later_tekken_file
from reference.families.mistral3 import REAL_TOWER, SIDE, conversations, model_config
from reference.families.pixtral_mistral import VOCAB_SIZE, load_counter, prepare

IMAGE: Json = {"image_patch_size": TOWER["patch_size"], "max_image_size": SIDE, "spatial_merge_size": 2}
REAL_TEKKEN: Json = {"image": {"image_patch_size": 14, "max_image_size": 1540}}


def files() -> dict[str, Json]:
    config = model_config(DECODER | {"model_type": "mistral", "vocab_size": VOCAB_SIZE})
    return {
        "config.json": config | {"tie_word_embeddings": False},
        "tekken.json": later_tekken_file("v11", VOCAB_SIZE, IMAGE),
    }


def build() -> None:
    checkpoint = publish("mistral3_tekken", files(), renames=PUBLISHED_NAMES)
    tokenizer = MistralTokenizer.from_file(checkpoint / "tekken.json")
    record_cases(checkpoint, conversations(), partial(prepare, tokenizer))
    record_counts(checkpoint, {"config.json": REAL_TOWER, "tekken.json": REAL_TEKKEN}, load_counter)
