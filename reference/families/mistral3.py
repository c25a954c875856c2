"""Ministral 3 in the layout of `transformers`: merged patches, and a decoder with YaRN and scaled queries."""

from reference.cases import Json
from reference.families import pixtral
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish, resave
from reference.families.kit.conversations import Conversations, for_resaved, with_pictures
from reference.families.kit.counts import placeholder_counter, record_counts
from reference.families.kit.llava_layout import PUBLISHED_NAMES
from reference.families.kit.settings import DECODER, TOWER, without

SIDE = 56  # At most 7 by 7 tokens.
PIXTRAL_TOWER = TOWER | {"model_type": "pixtral", "hidden_act": "silu", "image_size": SIDE, "rope_theta": 50.0}

# Most prompts are longer than the trained length, past which queries are scaled.
YARN: Json = {
    "rope_type": "yarn",
    "rope_theta": DECODER["rope_theta"],
    "factor": 64.0,
    "original_max_position_embeddings": 32,
    "beta_fast": 4.0,
    "beta_slow": 0.5,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.2,
}

REAL_TOWER: Json = {"vision_config": {"image_size": 1540, "patch_size": 14}}
MINISTRAL_3: dict[str, Json] = {
    "config.json": REAL_TOWER,
    "preprocessor_config.json": {"size": {"longest_edge": 1540}, "patch_size": 14},
    "processor_config.json": {"patch_size": 14},
}


def ministral_decoder(vocab_size: int) -> Json:
    """The head is tied, as in the smallest model."""
    own = {"model_type": "ministral3", "vocab_size": vocab_size, "rope_parameters": YARN, "tie_word_embeddings": True}
    return without(DECODER, "rope_theta") | own


def model_config(decoder: Json) -> Json:
    return {
        "architectures": ["Mistral3ForConditionalGeneration"],
        "model_type": "mistral3",
        "image_token_index": 10,
        "multimodal_projector_bias": False,
        "projector_hidden_act": "gelu",
        "spatial_merge_size": 2,
        "vision_feature_layer": -1,
        "text_config": decoder | {"sliding_window": None},
        "vision_config": PIXTRAL_TOWER,
    }


def conversations() -> Conversations:
    """`transformers` fails on a prompt whose pictures have one token in all, so the smallest picture has two."""
    # 150x66 shrinks to a height of 24.6, which is 3 rows when rounded down and 4 when rounded to nearest.
    return without(with_pictures([(1, 9), (257, 27), (150, 66), (21, 10)]), "odd size 1x1")


def files() -> dict[str, Json]:
    files = pixtral.files()
    files["config.json"] = model_config(ministral_decoder(files["config.json"]["text_config"]["vocab_size"]))
    files["preprocessor_config.json"] |= {"size": {"longest_edge": SIDE}, "patch_size": TOWER["patch_size"]}
    files["processor_config.json"] |= {"spatial_merge_size": 2}
    return files


def build() -> None:
    checkpoint = publish("mistral3", files(), renames=PUBLISHED_NAMES)
    record_cases(checkpoint, conversations())
    record_counts(checkpoint, MINISTRAL_3, placeholder_counter("[IMG]"))
    record_cases(resave(checkpoint, "bfloat16", save_original_format=False), for_resaved())
