"""The least arithmetic and memory traffic that an Idefics3 checkpoint needs, from its own files."""

import json
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download

from reference.cases import Json

BYTES_PER_VALUE = 2  # Weights and KV cache, in the default dtype.


@dataclass
class Costs:
    """A multiply-add counts as two FLOPs. Norms, biases and activations are too small to count."""

    config: Json
    weights_file_bytes: int

    @classmethod
    def of(cls, model: str) -> "Costs":
        def file(name: str) -> Path:
            return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))

        return cls(json.loads(file("config.json").read_text()), file("model.safetensors").stat().st_size)

    def first_token_flops(self, tiles: int, prompt_tokens: int) -> float:
        text = self.config["text_config"]
        # Two products for each pair of tokens, of which the causal mask leaves half.
        attention = text["num_hidden_layers"] * self._heads_width("num_attention_heads") * prompt_tokens**2
        decoder = prompt_tokens * self._decoder_weights() + attention + self._output_head_weights()
        return 2 * float(tiles * self._tile_multiply_adds() + decoder)

    def decode_bytes(self, context_tokens: float) -> float:
        """Bytes read for one decoded token."""
        cached_per_token = (
            2 * self.config["text_config"]["num_hidden_layers"] * self._heads_width("num_key_value_heads")
        )
        values = self._decoder_weights() + self._output_head_weights() + context_tokens * cached_per_token
        return BYTES_PER_VALUE * float(values)

    def _tile_multiply_adds(self) -> int:
        # Published files leave out values that equal the class's defaults.
        vision = {"intermediate_size": 3072, "num_hidden_layers": 12} | self.config["vision_config"]
        width, patch = vision["hidden_size"], vision["patch_size"]
        patches = (vision["image_size"] // patch) ** 2
        layer = 4 * width**2 + 2 * width * vision["intermediate_size"] + 2 * patches * width
        embedding = 3 * patch**2 * width
        connector = width * self.config["text_config"]["hidden_size"]  # Pixel shuffle only regroups the patches.
        return int(patches * (embedding + vision["num_hidden_layers"] * layer + connector))

    def _decoder_weights(self) -> int:
        text = self.config["text_config"]
        attention = 2 * self._heads_width("num_attention_heads") + 2 * self._heads_width("num_key_value_heads")
        return int(text["num_hidden_layers"] * text["hidden_size"] * (attention + 3 * text["intermediate_size"]))

    def _output_head_weights(self) -> int:
        text = self.config["text_config"]
        return int(text["vocab_size"] * text["hidden_size"])

    def _heads_width(self, count: str) -> int:
        text = self.config["text_config"]
        return int(text[count] * text["head_dim"])
