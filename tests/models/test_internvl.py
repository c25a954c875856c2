"""What is particular to InternVL in the layout of `transformers`."""

import pytest

from reference.cases import ask
from reference.server import serve
from tests.support.checkpoints import patched
from tests.support.launch import failure, recorded, run


def test_a_request_s_max_patches_replaces_the_checkpoint_s(tmp_path):
    case = recorded("odd size 257x27", "internvl")
    folder = patched("internvl", tmp_path / "model", {"preprocessor_config.json": {"max_patches": 2}})
    with serve(folder, "--dtype", "float32") as server:
        assert len(ask(server.http, case["messages"], 1).prompt_token_ids) < len(case["prompt_token_ids"])
        actual = ask(server.http, case["messages"], 1, mm_processor_kwargs={"max_patches": 6})
    assert actual.prompt_token_ids == case["prompt_token_ids"]


@pytest.mark.parametrize(
    ("file", "patch", "name"),
    [
        ("config.json", {"downsample_ratio": 0.25}, "downsample_ratio"),
        ("config.json", {"text_config": {"model_type": "gpt_oss"}}, "gpt_oss"),
        ("config.json", {"vision_config": {"image_size": [16, 24]}}, "image_size"),
        ("config.json", {"vision_config": {"use_absolute_position_embeddings": False}}, "use_absolute_position"),
        ("preprocessor_config.json", {"size": {"width": 24}}, "size.width"),
        ("processor_config.json", {"image_seq_length": 5}, "image_seq_length"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(file, patch, name, tmp_path):
    folder = patched("internvl", tmp_path / "model", {file: patch})
    assert name in failure(run("run", folder, "Hi")).replace(str(folder), "")
