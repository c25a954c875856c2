"""The settings that size and merge pictures in the OCR families, MiniCPM-V 4.6 and LFM2-VL."""

import pytest

from reference.pictures import data_url, picture
from reference.server import serve
from tests.support.checkpoints import FAMILIES, patched
from tests.support.launch import failure, run
from tests.support.pictures import seen

PHOTO = data_url(picture(4, 150, 110))
IMAGE = "preprocessor_config.json"


@pytest.mark.parametrize(
    ("variant", "kwargs", "settings"),
    [
        ("paddleocr_vl", {"max_pixels": 1024}, {"max_pixels": 1024}),
        ("glm_ocr", {"size": {"longest_edge": 2048}}, {"size": {"longest_edge": 2048}}),
        # GLM's `size` counts the two frames that a picture is copied to.
        ("glm_ocr", {"max_pixels": 1024}, {"size": {"longest_edge": 2048}}),
        ("minicpm4_6", {"max_slice_nums": 3}, {"max_slice_nums": 3}),
        ("minicpm4_6", {"max_slice_nums": 1}, {"slice_mode": False}),
        ("lfm2_vl", {"max_tiles": 3}, {"max_tiles": 3}),
        ("lfm2_vl", {"do_image_splitting": False}, {"do_image_splitting": False}),
        ("lfm2_vl", {"max_image_tokens": 12}, {"max_image_tokens": 12}),
        ("lfm2_vl", *2 * [{"min_image_tokens": 300, "max_image_tokens": 400}]),
    ],
)
def test_a_request_s_options_act_as_the_checkpoint_s_settings_do(variant, kwargs, settings, tmp_path):
    with serve(patched(variant, tmp_path / "model", {IMAGE: settings})) as edited:
        expected = seen(edited, PHOTO)
    with serve(FAMILIES / variant / "checkpoint") as server:
        assert seen(server, PHOTO, mm_processor_kwargs=kwargs) == expected != seen(server, PHOTO)


@pytest.mark.parametrize(
    ("variant", "file", "key", "value"),
    [
        ("paddleocr_vl", IMAGE, "temporal_patch_size", 2),
        ("glm_ocr", IMAGE, "merge_size", 3),
        ("minicpm4_6", "config.json", "merger_times", 2),
        ("minicpm4_6", "config.json", "merge_kernel_size", [2, 1]),
        ("minicpm4_6", "config.json", "insert_layer_id", 3),
        ("minicpm4_6", "config.json", "downsample_mode", "64x"),
        ("minicpm4_6", IMAGE, "downsample_mode", "4x"),
        ("lfm2_vl", IMAGE, "tile_size", 36),
        ("lfm2_vl", IMAGE, "downsample_factor", 1),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(variant, file, key, value, tmp_path):
    folder = patched(variant, tmp_path / "model", {file: {key: value}})
    assert f"{file}: {key}" in failure(run("serve", folder, "--port", 0))


def test_glm_ocr_ignores_only_as_many_layers_as_predict_further_tokens(tmp_path):
    folder = patched("glm_ocr", tmp_path / "model", {"config.json": {"text_config": {"num_nextn_predict_layers": 0}}})
    assert "language_model.layers.2." in failure(run("serve", folder, "--port", 0))
