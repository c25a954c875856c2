"""What is known of each published checkpoint, by the name of its folder."""

from dataclasses import dataclass

INDEX = "model.safetensors.index.json"


@dataclass
class Published:
    family: str  # The tiny checkpoint of the same kind.
    sibling: str | None = None  # Has the files that this one lacks.
    has_index: bool = False
    templates: tuple[str, ...] = ()  # The files that hold one.
    index: str = INDEX
    counts: str = "counts.json"


BOTH = ("chat_template.json", "tokenizer_config.json")
IN_TOKENIZER = ("tokenizer_config.json",)
PHI_3 = "microsoft--Phi-3-vision-128k-instruct"
PHI_3_5 = "microsoft--Phi-3.5-vision-instruct"
AWQ = "Qwen--Qwen2-VL-2B-Instruct-AWQ"
GPTQ = "Qwen--Qwen-VL-Chat-Int4"
IN_OWN_FILE = ("chat_template.jinja",)
QWEN3_VL = "Qwen--Qwen3-VL-4B-Instruct"
QWEN3_5 = "Qwen--Qwen3.5-0.8B"
GEMMA_4 = "google--gemma-4-E2B-it"
MINISTRAL_3 = "mistralai--Ministral-3-8B-Instruct-2512"
RUNNABLE = {
    "Qwen--Qwen2-VL-2B-Instruct": Published("qwen2_vl", templates=BOTH),
    "Qwen--Qwen2-VL-7B-Instruct": Published("qwen2_vl", has_index=True, templates=BOTH),
    "MBZUAI--AIN": Published("qwen2_vl", "Qwen--Qwen2-VL-7B-Instruct", has_index=True),
    "Qwen--Qwen2.5-VL-7B-Instruct": Published("qwen2_5_vl", has_index=True, templates=BOTH),
    "Qwen--Qwen3-VL-4B-Instruct": Published("qwen3_vl", templates=BOTH),
    "Qwen--Qwen3-VL-8B-Instruct": Published("qwen3_vl", "Qwen--Qwen3-VL-4B-Instruct", True, ("chat_template.jinja",)),
    "llava-hf--llava-1.5-7b-hf": Published("llava", has_index=True, templates=("chat_template.json",)),
    "llava-hf--llava-v1.6-mistral-7b-hf": Published("llava_next", "llava-hf--llava-1.5-7b-hf", templates=BOTH),
    "mistral-community--pixtral-12b": Published("pixtral"),
    "mistralai--Pixtral-12B-2409": Published("pixtral_mistral"),
    "google--gemma-3-4b-it": Published("gemma3", templates=("chat_template.json",)),
    "google--medgemma-27b-it": Published("gemma3", "google--gemma-3-4b-it", has_index=True),
    "OpenGVLab--InternVL2-1B": Published("internvl2_qwen2", templates=IN_TOKENIZER),
    "OpenGVLab--InternVL2-2B": Published("internvl2_internlm2", templates=IN_TOKENIZER),
    "OpenGVLab--InternVL2-4B": Published("internvl2_phi3", templates=IN_TOKENIZER),
    "OpenGVLab--InternVL2-8B": Published("internvl2_internlm2", "OpenGVLab--InternVL2-2B"),
    "nvidia--NVLM-D-72B": Published("nvlm_d", has_index=True, templates=IN_TOKENIZER),
    "openbmb--MiniCPM-V-2_6": Published("minicpm_v", has_index=True, templates=IN_TOKENIZER),
    PHI_3: Published("phi3_v", PHI_3_5, has_index=True, counts="counts-16-crops.json"),
    PHI_3_5: Published("phi3_v", PHI_3, has_index=True, templates=IN_TOKENIZER),
    "Qwen--Qwen-VL-Chat": Published("qwen_vl", has_index=True, index="pytorch_model.bin.index.json"),
    GPTQ: Published("qwen_vl", has_index=True),
    AWQ: Published("qwen2_vl", templates=BOTH),
    "Qwen--Qwen3-VL-2B-Instruct": Published("qwen3_vl", QWEN3_VL),
    "Qwen--Qwen3-VL-4B-Thinking": Published("qwen3_vl", templates=IN_TOKENIZER),
    "Qwen--Qwen3-VL-30B-A3B-Instruct": Published("qwen3_vl", templates=IN_TOKENIZER),
    "Qwen--Qwen3-VL-30B-A3B-Instruct-FP8": Published("qwen3_vl", templates=IN_TOKENIZER),
    "Qwen--Qwen3-VL-30B-A3B-Thinking": Published("qwen3_vl", templates=IN_TOKENIZER),
    QWEN3_5: Published("qwen3_5", templates=IN_OWN_FILE + IN_TOKENIZER),
    "Qwen--Qwen3.5-27B": Published("qwen3_5", QWEN3_5, templates=IN_OWN_FILE),
    "Qwen--Qwen3.5-35B-A3B": Published("qwen3_5", QWEN3_5, templates=IN_OWN_FILE),
    "Qwen--Qwen3.5-122B-A10B": Published("qwen3_5", QWEN3_5),
    GEMMA_4: Published("gemma4", templates=IN_OWN_FILE),
    "google--gemma-4-E4B-it": Published("gemma4", GEMMA_4),
    "google--gemma-4-26B-A4B-it": Published("gemma4", GEMMA_4),
    "google--gemma-4-31B-it": Published("gemma4", GEMMA_4),
    "mistralai--Mistral-Small-3.1-24B-Instruct-2503": Published("mistral3"),
    "mistralai--Mistral-Small-3.2-24B-Instruct-2506": Published("mistral3_tekken"),
    MINISTRAL_3: Published("mistral3"),
    "mistralai--Ministral-3-3B-Instruct-2512": Published("mistral3", MINISTRAL_3),
    "mistralai--Ministral-3-3B-Instruct-2512-BF16": Published("mistral3", MINISTRAL_3),
    "lightonai--LightOnOCR-1B-1025": Published("lighton_ocr"),
    "lightonai--LightOnOCR-2-1B-bbox-soup": Published("lighton_ocr"),
    "OpenGVLab--InternVL3-1B-hf": Published("internvl"),
    "OpenGVLab--InternVL3-8B-hf": Published("internvl"),
    "LiquidAI--LFM2-VL-450M": Published("lfm2_vl"),
    "LiquidAI--LFM2-VL-1.6B": Published("lfm2_vl"),
    "LiquidAI--LFM2-VL-3B": Published("lfm2_vl"),
    "openbmb--MiniCPM-V-4.6": Published("minicpm4_6", templates=IN_OWN_FILE + IN_TOKENIZER),
    "PaddlePaddle--PaddleOCR-VL": Published("paddleocr_vl"),
    "PaddlePaddle--PaddleOCR-VL-1.5": Published("paddleocr_vl", counts="counts-1.5.json"),
    "zai-org--GLM-OCR": Published("glm_ocr"),
    "deepseek-community--deepseek-vl-1.3b-chat": Published("deepseek_vl"),
}
# Only a chat template of these has been found.
TEMPLATE_ONLY = {
    "Qwen--Qwen3.6-35B-A3B": Published("qwen3_5", templates=IN_OWN_FILE),
    "Qwen--Qwen3.8-27B": Published("qwen3_5", templates=IN_OWN_FILE),
    "OpenGVLab--InternVL3_5-8B": Published("internvl3_5", templates=IN_OWN_FILE),
}
INDEXED = [name for name, published in RUNNABLE.items() if published.has_index]
TEMPLATES = [(name, file) for name, published in (RUNNABLE | TEMPLATE_ONLY).items() for file in published.templates]
# What the refusal must name.
REFUSED = {"internlm--internlm-xcomposer2-4khd-7b": "4KHD"}

# For the families whose files do not list their tokens. An id that no published file gives is a stand-in.
SPECIAL_TOKENS = {
    "gemma4": {
        **{0: "<pad>", 1: "<eos>", 2: "<bos>", 3: "<unk>", 50: "<|tool_response>", 105: "<|turn>", 106: "<turn|>"},
        **{255999: "<|image>", 258880: "<|image|>", 258882: "<image|>"},
    },
    "mistral3": {1: "<s>", 2: "</s>", 10: "[IMG]", 12: "[IMG_BREAK]", 13: "[IMG_END]"},
    "glm_ocr": {
        **{59246: "<|endoftext|>", 59253: "<|user|>"},
        **{59256: "<|begin_of_image|>", 59257: "<|end_of_image|>", 59280: "<|image|>"},
    },
    "minicpm4_6": {
        **{248044: "<|endoftext|>", 248045: "<|im_start|>", 248046: "<|im_end|>", 248056: "<|image_pad|>"},
        **dict(enumerate(["<image>", "</image>", "<slice>", "</slice>", "<image_id>", "</image_id>"], 248078)),
    },
    "lfm2_vl": {
        **{0: "<|pad|>", 1: "<|startoftext|>", 2: "<|endoftext|>", 6: "<|im_start|>", 7: "<|im_end|>", 396: "<image>"},
        **{397 + tile: f"<|img_row_{tile // 10 + 1}_col_{tile % 10 + 1}|>" for tile in range(100)},
        **{497: "<|img_thumbnail|>", 498: "<|image_start|>", 499: "<|image_end|>"},
    },
    "gemma3": {
        **{0: "<pad>", 1: "<eos>", 2: "<bos>", 3: "<unk>", 105: "<start_of_turn>", 106: "<end_of_turn>"},
        **{255999: "<start_of_image>", 256000: "<end_of_image>", 262144: "<image_soft_token>"},
    },
    "pixtral": {
        0: "<unk>",
        1: "<s>",
        2: "</s>",
        3: "[INST]",
        4: "[/INST]",
        10: "[IMG]",
        12: "[IMG_BREAK]",
        13: "[IMG_END]",
    },
}


# The ids on which the publisher's code or generation_config.json stops, with the tokenizer's own end token.
QWEN_ENDS = {151643, 151645}
END_TOKENS = {
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "internvl2_qwen2", "minicpm_v"], QWEN_ENDS),
    **dict.fromkeys(["llava", "llava_next", "pixtral", "pixtral_mistral"], frozenset({2})),
    "gemma3": {1, 106},
    "internvl2_internlm2": {2, 92542},
    "internvl2_phi3": {2, 32000, 32007},
    "phi3_v": {2, 32000, 32007},
    "qwen_vl": QWEN_ENDS | {151644},
    **dict.fromkeys(["nvlm_d", "internvl", "lighton_ocr"], QWEN_ENDS),
    **dict.fromkeys(["qwen3_5", "minicpm4_6"], frozenset({248044, 248046})),
    **dict.fromkeys(["mistral3", "mistral3_tekken", "paddleocr_vl"], frozenset({2})),
    "gemma4": {1, 50, 106},
    "glm_ocr": {59246, 59253},
    "lfm2_vl": {7},
    "deepseek_vl": {100001},
}
