"""Idefics3 and SmolVLM: tiles of 6 by 6 patches, a pixel shuffle, and a Llama decoder."""

from tokenizers import pre_tokenizers

from reference.cases import Json
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish, resave
from reference.families.kit.conversations import for_resaved, with_pictures
from reference.families.kit.counts import placeholder_counter, record_counts
from reference.families.kit.settings import DECODER, LANCZOS, PIXEL_STEPS, SIGLIP_COLOURS, TOWER
from reference.families.kit.vocabulary import byte_level

# The template writes the BOS. No space follows the colon when a picture does.
TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    "{% set parts = [{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content %}"
    "{{ turn.role | capitalize }}:{{ '' if parts[0].type == 'image' else ' ' }}"
    "{% for part in parts %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)

SMOLVLM_256M: dict[str, Json] = {
    "config.json": {"scale_factor": 4, "vision_config": {"image_size": 512, "patch_size": 16}},
    "preprocessor_config.json": {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
    "processor_config.json": {"image_seq_len": 64},
}


def files() -> dict[str, Json]:
    tile_names = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    wrappers = ["<fake_token_around_image>", "<image>", "<end_of_utterance>"]
    vocabulary = byte_level(
        pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        ),
        first=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        last=["<global-img>", *tile_names, *wrappers],
    )
    return {
        "config.json": {
            "architectures": ["Idefics3ForConditionalGeneration"],
            "model_type": "idefics3",
            "torch_dtype": "bfloat16",
            "image_token_id": vocabulary["<image>"],
            "scale_factor": 3,
            "tie_word_embeddings": False,
            "text_config": DECODER
            | {"model_type": "llama", "vocab_size": len(vocabulary), "pad_token_id": 2, "rope_scaling": None},
            "vision_config": TOWER | {"model_type": "idefics3", "image_size": 24},
        },
        "generation_config.json": {"eos_token_id": vocabulary["<end_of_utterance>"], "pad_token_id": 2},
        "preprocessor_config.json": {
            "image_processor_type": "Idefics3ImageProcessor",
            "processor_class": "Idefics3Processor",
            "do_convert_rgb": True,
            "do_image_splitting": True,
            "do_pad": True,
            "size": {"longest_edge": 72},
            "max_image_size": {"longest_edge": 24},
            "resample": LANCZOS,
            **PIXEL_STEPS,
            **SIGLIP_COLOURS,
        },
        "processor_config.json": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        "chat_template.json": {"chat_template": TEMPLATE},
        **vocabulary.files(
            "GPT2Tokenizer",
            add_prefix_space=False,
            bos_token="<|im_start|>",
            eos_token="<end_of_utterance>",
            pad_token="<|im_end|>",
            unk_token="<|endoftext|>",
            additional_special_tokens=wrappers,
        ),
    }


def build() -> None:
    checkpoint = publish("idefics3", files())
    record_cases(checkpoint, with_pictures([(257, 27), (161, 184)]))
    record_counts(checkpoint, SMOLVLM_256M, placeholder_counter("<image>"))
    record_cases(resave(checkpoint, "float16"), for_resaved())
