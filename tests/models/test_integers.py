"""Products in 16-bit integers, which are the default on x86-64 without BF16."""

import json
import re
from pathlib import Path
from statistics import mean

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from reference.cases import ask_case, step_gaps
from reference.gaps import DEFAULT_SHARE
from reference.server import integer_set, serve
from reference.smolvlm_cases import FIXTURE
from tests.support.checkpoints import SMOLVLM
from tests.support.weights import join_weights, split_weights

# A power of two changes no rounding, so `transformers` gives the recorded answers in both of its dtypes.
OUTLIER = 1024
CHANNELS = [3, 200, 201, 530]
HEAD = 64


class Weights:
    """The bf16 tensors of one file, which can be scaled in place."""

    def __init__(self, file):
        self.header, data = split_weights(file.read_bytes())
        self.data = bytearray(data)

    def scale(self, name, index, factor):
        entry = self.header[name]
        assert entry["dtype"] == "BF16"
        start, end = entry["data_offsets"]
        stored = np.frombuffer(self.data, np.uint16, (end - start) // 2, start).reshape(entry["shape"])
        values = (stored[index].astype(np.uint32) << 16).view(np.float32)
        stored[index] = (values * factor).view(np.uint32) >> 16

    def scale_outputs(self, layer, channels, factor):
        self.scale(f"{layer}.weight", channels, factor)
        if f"{layer}.bias" in self.header:
            self.scale(f"{layer}.bias", channels, factor)

    def move(self, writer, channels, readers, read_channels=None):
        """Makes some outputs of `writer` outliers, and the weights that read them as much smaller."""
        self.scale_outputs(writer, channels, OUTLIER)
        for reader in readers:
            self.scale(f"{reader}.weight", (slice(None), read_channels or channels), 1 / OUTLIER)

    def layers(self, pattern):
        found = {match[0] for name in self.header if (match := re.match(pattern + r"\.\d+", name))}
        assert len(found) >= 12
        return found


def add_outliers(weights, layer, *, norms, output, mlp_inputs, group):
    """`group` query heads share a key head."""
    q, k, v, o = (f"{layer}.self_attn.{name}" for name in ["q_proj", "k_proj", "v_proj", output])
    weights.move(f"{layer}.{norms[0]}", CHANNELS, [q, k, v])
    weights.move(f"{layer}.{norms[1]}", CHANNELS, [f"{layer}.mlp.{name}" for name in mlp_inputs])
    weights.move(v, [7], [o], [7 + HEAD * head for head in range(group)])
    # Rotary embeddings turn these two channels together.
    pair = [5, 5 + HEAD // 2]
    weights.scale_outputs(k, pair, OUTLIER)
    weights.scale_outputs(q, [channel + HEAD * head for head in range(group) for channel in pair], 1 / OUTLIER)


@pytest.fixture
def with_outliers(tmp_path):
    """SmolVLM-256M as the same function, with outliers in the inputs of its layers and in its keys and values."""
    for file in Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.safetensors"])).iterdir():
        (tmp_path / file.name).symlink_to(file.resolve())
    file = tmp_path / "model.safetensors"
    weights = Weights(file)
    for layer in weights.layers("model.vision_model.encoder.layers"):
        norms = ["layer_norm1", "layer_norm2"]
        add_outliers(weights, layer, norms=norms, output="out_proj", mlp_inputs=["fc1"], group=1)
    for layer in weights.layers("model.text_model.layers"):
        norms = ["input_layernorm", "post_attention_layernorm"]
        add_outliers(weights, layer, norms=norms, output="o_proj", mlp_inputs=["gate_proj", "up_proj"], group=3)
        weights.move(f"{layer}.mlp.up_proj", CHANNELS, [f"{layer}.mlp.down_proj"])
    file.unlink()
    file.write_bytes(join_weights(weights.header, weights.data))
    yield tmp_path
    file.unlink()


def test_outlier_channels_leave_the_gap_under_half_that_of_transformers_in_bf16(with_outliers):
    cases = json.loads(FIXTURE.read_text())["models"][SMOLVLM]
    with serve(with_outliers, env={"TAPETUM_CPU": integer_set() or ""}) as server:
        for case in cases[:2]:
            gaps = step_gaps(case["steps"], ask_case(server.http, case).steps)
            assert mean(gaps) < DEFAULT_SHARE * mean(case["bf16_gaps"][: len(gaps)]), case["name"]
