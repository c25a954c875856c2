"""The shapes that can be timed, and the work that each is given."""

from dataclasses import dataclass, field

from bench.workload import PHOTO_SIZE, QUESTION
from reference.cases import Json, image
from reference.families.kit.conversations import Size, turn

PATCH = 14
MERGE = 2
DECODER_2B: Json = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
}
DECODER_7B: Json = DECODER_2B | {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "tie_word_embeddings": False,
}
TOWER: Json = {"depth": 32, "embed_dim": 1280, "num_heads": 16}
EXPERTS_35B: Json = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "vocab_size": 248320,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
TINY_EXPERTS: Json = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}


@dataclass(frozen=True)
class Shape:
    decoder: Json  # Adds to the fixture's config.json.
    tower: Json  # Adds to its vision_config.
    photo: Size = PHOTO_SIZE
    requests: int = 64  # At once.
    answer_tokens: int = 128
    scored_steps: int = 32
    has_speed_targets: bool = False
    expert_decoder: Json = field(default_factory=lambda: EXPERTS_35B)  # It is for the stage `experts`.

    def scored_messages(self) -> list[Json]:
        """The photo at the size that the model reads, since versions of Pillow resize it to different values."""
        width, height = (round(side / (PATCH * MERGE)) * PATCH * MERGE for side in self.photo)
        return [turn("user", image(0, width, height), QUESTION)]


SHAPES = {
    "7b": Shape(DECODER_7B, TOWER, has_speed_targets=True),
    "2b": Shape(DECODER_2B, TOWER),
    "tiny": Shape(
        {"vocab_size": 4096, "tie_word_embeddings": False},
        {},
        (256, 192),
        requests=4,
        scored_steps=16,
        expert_decoder=TINY_EXPERTS,
    ),
}
