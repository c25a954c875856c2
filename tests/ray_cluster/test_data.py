"""The Ray Data stage."""

import os
import signal
import time

import numpy as np
import pytest
import ray

from reference.pictures import picture
from tapetum import LLM, SamplingParams
from tapetum.ray.data import chat
from tests.support.checkpoints import TINY
from tests.support.launch import LIMIT_SECONDS

ROWS = 64
BAD_ROWS = {5: b"not a picture", 40: "no such file.png"}
FATAL_ROW = 34
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


def test_every_row_comes_out_once_though_a_worker_is_killed(tmp_path):
    pictures = [picture(seed, 40 + seed % 3, 30) for seed in range(ROWS)]
    bad_rows = BAD_ROWS
    fatal_row = FATAL_ROW

    def conversation(image):
        return [{"role": "user", "content": "What is this?", "images": [image]}]

    def messages(row):
        """Runs in the actors, and leaves a file whose name says where. Its text could be cut off by the kill."""
        node = ray.get_runtime_context().get_node_id()
        gpus = os.environ["CUDA_VISIBLE_DEVICES"]
        (tmp_path / f"{node}-{gpus}.worker").touch()
        # Otherwise the first actor could answer every row before the second has started.
        deadline = time.monotonic() + LIMIT_SECONDS
        while len(list(tmp_path.glob("*.worker"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        if row["id"] == fatal_row and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return conversation(bad_rows.get(row["id"], row["image"]))

    rows = [{"id": index, "image": np.asarray(image)} for index, image in enumerate(pictures)]
    dataset = ray.data.from_items(rows, override_num_blocks=16)
    stage = chat(dataset, messages, GREEDY, model=TINY, num_gpus=1, num_replicas=2, batch_size=4, threads=1)
    found = sorted(stage.take_all(), key=lambda row: row["id"])

    assert [row["id"] for row in found] == list(range(ROWS))
    assert (tmp_path / "killed").exists()
    places = [file.stem.split("-") for file in tmp_path.glob("*.worker")]
    assert len({node for node, _ in places}) == 2 and {gpus for _, gpus in places} == {"0"}
    assert "picture 1" in found[5]["error"] and "no such file.png" in found[40]["error"]
    expected = LLM(TINY).chat([conversation(image) for image in pictures], GREEDY)
    for row, image, result in zip(found, pictures, expected, strict=True):
        assert np.array_equal(row["image"], image)
        answer = [row[name] for name in ["generated_text", "finish_reason", "num_input_tokens", "num_generated_tokens"]]
        if row["id"] in BAD_ROWS:
            assert answer == [None] * 4
        else:
            assert (answer, row["error"]) == ([result.outputs[0].text, "length", len(result.prompt_token_ids), 6], None)


def test_a_row_says_that_its_pictures_were_shrunk_or_that_it_could_not_be_sent():
    image = picture(1, 64, 48)
    flags = {"max_model_len": 256, "fit_images": True}
    contents = [["Hello"], [{"type": "image_pil", "image_pil": image}] * 8, [image]]

    def messages(row):
        return [{"role": "user", "content": contents[row["id"]]}]

    stage = chat(ray.data.range(3, override_num_blocks=1), messages, GREEDY, model=TINY, num_gpus=0, **flags)
    plain, crowded, unsent = sorted(stage.take_all(), key=lambda row: row["id"])
    [expected] = LLM(TINY, **flags).chat(messages(crowded), GREEDY)
    assert crowded["images_shrunk_to_tokens"] == expected.images_shrunk_to_tokens > 0
    assert plain["images_shrunk_to_tokens"] is plain["error"] is None
    assert "image_pil" in unsent["error"]


def test_several_answers_a_row_are_refused():
    with pytest.raises(ValueError, match="`n` is 2"):
        chat(ray.data.from_items([1]), list, SamplingParams(n=2), model=TINY, num_gpus=0)
