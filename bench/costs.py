"""The least arithmetic and memory traffic that an Idefics3 checkpoint needs, from its own files."""

import json
from dataclasses import dataclass
from pathlib import Path

from reference.cases import Json

BYTES_PER_VALUE = 2  # This holds for the weights and the KV cache, in the default dtype.


@dataclass
class Costs:
    """A multiply-add counts as two FLOPs. Norms, biases and activations are too small to count."""

    config: Json
    weights_file_bytes: int

    @classmethod
    def of(cls, folder: Path) -> "Costs":
        config = json.loads((folder / "config.json").read_text())
        weights = folder / "model.safetensors"
        return cls(config, weights.stat().st_size)

    @property
    def tile_edge(self) -> int:
        return int(self.config["vision_config"]["image_size"])

    def first_token_flops(self, tiles: int, prompt_tokens: float) -> float:
        text = self.config["text_config"]
        # There are two products for each pair of tokens, of which the causal mask leaves half.
        attention = text["num_hidden_layers"] * self._heads_width("num_attention_heads") * prompt_tokens**2
        decoder = prompt_tokens * self._decoder_weights() + attention + self._output_head_weights()
        return 2 * float(tiles * self._tile_multiply_adds() + decoder)

    def decode_flops(self, context_tokens: float) -> float:
        """FLOPs for one decoded token."""
        layers = self.config["text_config"]["num_hidden_layers"]
        attention = 2 * layers * self._heads_width("num_attention_heads") * context_tokens
        return 2 * float(self._decoder_weights() + self._output_head_weights() + attention)

    def decode_bytes(self, context_tokens: float) -> float:
        """Bytes read for one decoded token."""
        layers = self.config["text_config"]["num_hidden_layers"]
        cached_per_token = 2 * layers * self._heads_width("num_key_value_heads")
        values = self._decoder_weights() + self._output_head_weights() + context_tokens * cached_per_token
        return BYTES_PER_VALUE * float(values)

    def _tile_multiply_adds(self) -> int:
        # Published files leave out values that equal the class's defaults.
        vision = {"intermediate_size": 3072, "num_hidden_layers": 12} | self.config["vision_config"]
        width = vision["hidden_size"]
        patch = vision["patch_size"]
        patches = (vision["image_size"] // patch) ** 2
        layer = 4 * width**2 + 2 * width * vision["intermediate_size"] + 2 * patches * width
        embedding = 3 * patch**2 * width
        connector = width * self.config["text_config"]["hidden_size"]  # Pixel shuffle only regroups the patches.
        return int(patches * (embedding + vision["num_hidden_layers"] * layer + connector))

    def _decoder_weights(self) -> int:
        text = self.config["text_config"]
        attention = 2 * self._heads_width("num_attention_heads") + 2 * self._heads_width("num_key_value_heads")
        mlp = 3 * text["intermediate_size"]
        return int(text["num_hidden_layers"] * text["hidden_size"] * (attention + mlp))

    def _output_head_weights(self) -> int:
        text = self.config["text_config"]
        return int(text["vocab_size"] * text["hidden_size"])

    def _heads_width(self, count: str) -> int:
        text = self.config["text_config"]
        return int(text[count] * text["head_dim"])
