"""Mixtures of experts: what the families' cases would notice, and files that do not fit their settings."""

import numpy as np
import pytest

from reference.server import serve
from tests.support.checkpoints import patched
from tests.support.families import MAX_GAP, cases_of, gap
from tests.support.launch import failure, run
from tests.support.weights import tensors_of

EXPERTS = "model.language_model.layers.0.mlp.experts"


@pytest.mark.parametrize("variant", ["qwen3_5_moe", "qwen3_vl_moe"])
def test_a_wrong_expert_would_be_caught(variant, tmp_path):
    folder = patched(variant, tmp_path / "model", {})
    with tensors_of(folder) as tensors:
        for name in [f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"]:
            dtype, shape, values = tensors[name]
            stack = np.frombuffer(values, np.uint16).reshape(shape).copy()
            stack[-1] = stack[0]
            tensors[name] = (dtype, shape, stack.tobytes())
    with serve(folder, "--dtype", "float32") as server:
        assert gap(server, cases_of(variant)[0]) > 100 * MAX_GAP


def test_a_stack_with_an_expert_too_few_is_named(tmp_path):
    folder = patched("qwen3_5_moe", tmp_path / "model", {})
    with tensors_of(folder) as tensors:
        dtype, [count, *matrix], values = tensors[f"{EXPERTS}.down_proj"]
        tensors[f"{EXPERTS}.down_proj"] = (dtype, [count - 1, *matrix], values[len(values) // count :])
    assert "layers.0.mlp.experts.down_proj" in failure(run("serve", folder, "--port", 0))


def test_more_chosen_experts_than_there_are_is_refused(tmp_path):
    folder = patched("qwen3_moe", tmp_path / "model", {"config.json": {"num_experts_per_tok": 8}})
    assert "num_experts_per_tok" in failure(run("serve", folder, "--port", 0))
