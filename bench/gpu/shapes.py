"""The shapes of Qwen2-VL that can be timed, and the work that each is given."""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class Shape:
    decoder: Json  # Adds to the fixture's config.json.
    tower: Json  # Adds to its vision_config.
    photo: Size = PHOTO_SIZE
    requests: int = 64  # At once.
    answer_tokens: int = 128
    scored_steps: int = 32
    has_speed_targets: bool = False

    def scored_messages(self) -> list[Json]:
        """The photo at the size that the model reads, since versions of Pillow resize it to different values."""
        width, height = (round(side / (PATCH * MERGE)) * PATCH * MERGE for side in self.photo)
        return [turn("user", image(0, width, height), QUESTION)]


SHAPES = {
    "7b": Shape(DECODER_7B, TOWER, has_speed_targets=True),
    "2b": Shape(DECODER_2B, TOWER),
    "tiny": Shape({"vocab_size": 4096, "tie_word_embeddings": False}, {}, (256, 192), requests=4, scored_steps=16),
}
