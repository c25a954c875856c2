"""Idefics2: pictures that keep their shape, a perceiver resampler, and a Mistral decoder."""

from reference.cases import Json
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish
from reference.families.kit.conversations import with_pictures
from reference.families.kit.counts import placeholder_counter, record_counts
from reference.families.kit.settings import BILINEAR, DECODER, PIXEL_STEPS, SIGLIP_COLOURS, TOWER, without
from reference.families.kit.vocabulary import sentencepiece_style

# On this grid of 20, a side of 20 patches gets other positions from f32 arithmetic than from the integer formula.
SIDE = 80
LATENTS = 7

# The tokenizer adds the BOS. Content must be a list. No space follows the colon when a picture does.
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role.capitalize() }}:{{ '' if turn.content[0].type == 'image' else ' ' }}"
    "{% for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{{ 'Assistant:' if add_generation_prompt else '' }}"
)

IDEFICS2_8B: dict[str, Json] = {
    "config.json": {
        "vision_config": {"image_size": 980, "patch_size": 14},
        "perceiver_config": {"resampler_n_latents": 64},
    },
    "preprocessor_config.json": {"size": {"longest_edge": 980, "shortest_edge": 378}},
    "processor_config.json": {"image_seq_len": 64},
}


def files(splitting: bool) -> dict[str, Json]:
    added = ["<fake_token_around_image>", "<image>", "<end_of_utterance>"]
    vocabulary = sentencepiece_style("first", last=added)
    # Left to its default: a head size of 40 / 4.
    decoder = without(DECODER, "head_dim") | {"intermediate_size": 52, "vocab_size": len(vocabulary)}
    return {
        "config.json": {
            "architectures": ["Idefics2ForConditionalGeneration"],
            "model_type": "idefics2",
            "torch_dtype": "bfloat16",
            "image_token_id": vocabulary["<image>"],
            "tie_word_embeddings": False,
            "text_config": decoder | {"model_type": "mistral", "pad_token_id": 0},
            "vision_config": TOWER | {"model_type": "idefics2", "image_size": SIDE},
            # It takes its width and its norms' epsilon from the decoder.
            "perceiver_config": {
                "model_type": "idefics2",
                "resampler_n_latents": LATENTS,
                "resampler_depth": 2,
                "resampler_n_heads": 4,
                "resampler_head_dim": 6,
                "num_key_value_heads": 2,
            },
        },
        "generation_config.json": {
            "bos_token_id": 1,
            "eos_token_id": [2, vocabulary["<end_of_utterance>"]],
            "pad_token_id": 0,
        },
        "preprocessor_config.json": {
            "image_processor_type": "Idefics2ImageProcessor",
            "processor_class": "Idefics2Processor",
            "do_convert_rgb": True,
            "do_image_splitting": splitting,
            "do_pad": True,
            "size": {"longest_edge": SIDE, "shortest_edge": 28},
            "resample": BILINEAR,
            **PIXEL_STEPS,
            **SIGLIP_COLOURS,
        },
        "processor_config.json": {
            "processor_class": "Idefics2Processor",
            "image_seq_len": LATENTS,
            "chat_template": TEMPLATE,
        },
        **vocabulary.llama_files(legacy=False, pad_token="<unk>", additional_special_tokens=added),
    }


def build() -> None:
    for variant, splitting in (("idefics2", True), ("idefics2_unsplit", False)):
        checkpoint = publish(variant, files(splitting))
        conversations = with_pictures([(257, 27), (161, 184)])
        if splitting:
            del conversations["odd size 1x1"]  # Three of its quarters are empty.
        record_cases(checkpoint, conversations)
        record_counts(checkpoint, IDEFICS2_8B, placeholder_counter("<image>"))
