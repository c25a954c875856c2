"""What the engine does with clips and pages: sampling, fitting, caching, and sharing the picture queue."""

import base64
import functools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from reference.cases import ask, clip, frames_of, frames_part, text
from reference.pictures import data_url
from tests.support.blank_clips import blank_clip
from tests.support.checkpoints import FAMILIES, TINY, patched
from tests.support.documents import INVOICE, endless, pdf
from tests.support.launch import PICTURE_PART, launch, ok, wait_for

DEBUG = {"RUST_LOG": "tapetum_engine=debug"}
QWEN = FAMILIES / "qwen2_5_vl/checkpoint"


def user(*parts):
    return [{"role": "user", "content": [text(part) if isinstance(part, str) else part for part in parts]}]


def video(width, height, frames, rate):
    url = "data:video/mp4;base64," + base64.b64encode(blank_clip(width, height, frames, rate)).decode()
    return {"type": "video_url", "video_url": {"url": url}}


def document(data):
    return {"type": "file", "file": {"file_data": "data:application/pdf;base64," + base64.b64encode(data).decode()}}


def logged(server, verb):
    """The number of frames in each pass through a clip, or of tiles in each pass of the encoder."""
    return [int(count) for count in re.findall(rf"{verb} (\d+) ", server.log)]


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def prompt_tokens(server, messages, **fields):
    return ok(server.http.post("/tokenize", json={"messages": messages} | fields))["count"]


@pytest.fixture(scope="module")
def qwen():
    with launch("serve", QWEN, "--max-model-len", 512) as server:
        yield server


@pytest.mark.parametrize("variant", ["llava", "phi3_v", "qwen_vl", "idefics", "minicpm_v", "glm_ocr"])
def test_a_family_with_no_video_form_gets_the_frames_as_pictures(variant):
    frames = frames_of(clip(1, 40, 30, 36))
    pictures = [{"type": "image_url", "image_url": {"url": data_url(frames[index])}} for index in (0, 12, 24)]
    with launch("serve", FAMILIES / variant / "checkpoint", "--no-enable-prefix-caching") as server:
        sampled = {"mm_processor_kwargs": {"do_sample_frames": True, "max_frames": 3}}
        as_clip = ask(server.http, user(PICTURE_PART, frames_part(frames), "What happens?"), 3, **sampled)
        assert as_clip == ask(server.http, user(PICTURE_PART, *pictures, "What happens?"), 3)


def test_such_a_family_gets_two_frames_a_second(tiny):
    picture = {"type": "image_url", "image_url": {"url": data_url(frames_of(clip(1, 64, 48, 1))[0])}}
    assert prompt_tokens(tiny, user(video(64, 48, 35, 10))) == prompt_tokens(tiny, user(*[picture] * 7))


@pytest.mark.parametrize(
    ("options", "frames"),
    [
        ({}, 20),
        ({"fps": 0.6}, 6),
        ({"fps": [1.0]}, 10),
        ({"num_frames": 8}, 8),
        ({"num_frames": 500}, 100),
        ({"max_frames": 4}, 4),
        ({"fps": 5, "num_frames": 30}, 30),
        ({"do_sample_frames": False}, 100),
    ],
)
def test_a_request_chooses_the_number_of_frames(qwen, options, frames):
    # Two frames of this size are 2 by 2 tokens, and a clip has a marker at each end.
    count = prompt_tokens(qwen, user(video(16, 16, 100, 10), "Hi"), mm_processor_kwargs=options)
    assert count - prompt_tokens(qwen, user("Hi")) == 2 + 4 * frames // 2


@pytest.mark.parametrize("edges", [(16, 256), (1 << 14, 1 << 15)], ids=["smaller", "larger"])
def test_a_size_for_clips_leaves_pictures_alone(qwen, edges):
    size = dict(zip(["shortest_edge", "longest_edge"], edges, strict=True))
    for_clips = {"videos_kwargs": {"size": size}}
    for part, same in [(video(64, 48, 2, 1), {"size": size}), (PICTURE_PART, {})]:
        count = functools.partial(prompt_tokens, qwen, user(part))
        assert count(mm_processor_kwargs={"size": size}) != count()
        assert count(mm_processor_kwargs=for_clips) == count(mm_processor_kwargs=same)


def test_equal_frames_are_encoded_once_and_a_second_question_decodes_nothing():
    still = video(64, 48, 40, 10)
    with launch("serve", QWEN, env=DEBUG) as server:
        # The questions come first, so that no page of the KV cache serves the second.
        for question in ["What is this?", "Does it move?"]:
            ok(server.chat(user(question, still)))
            assert logged(server, "decoding") == [8]
            assert logged(server, "encoding") == [1]


def test_a_long_clip_is_decoded_as_prefill_reaches_it(tmp_path):
    folder = patched("qwen2_5_vl", tmp_path / "model", {"config.json": {"max_position_embeddings": 16384}})
    with launch("serve", folder, env=DEBUG) as server:
        reply = ok(server.chat(user(video(64, 48, 280, 2), "What is this?")))
        passes = logged(server, "decoding")
    # Two frames are 48 tokens. The first pass is for 4,096 tokens, and each later one for 2,048.
    assert reply["usage"]["prompt_tokens"] > 140 * 48
    assert sum(passes) == 280 and len(passes) == 3
    assert 48 * max(passes) // 2 <= 4096 + 48


def test_slow_pages_do_not_hold_up_a_picture():
    with ThreadPoolExecutor(3) as pool, launch("serve", TINY) as server:
        slow = [pool.submit(server.chat, user(document(endless() + b" " * index))) for index in range(3)]
        wait_for(lambda: re.search(r"num_requests_running\S* 3", server.http.get("/metrics").text))
        ok(server.chat(user(PICTURE_PART, "What is this?")))
        assert not any(request.done() for request in slow)


def test_a_clip_that_is_too_long_is_told_what_fits_and_can_be_fitted(qwen):
    messages = user(video(64, 48, 600, 10), "What happens?")
    message = refusal(qwen.chat(messages))
    assert "video 1 (120 frame(s) of 64x48) costs 2882" in message
    frames = int(re.search(r"max_frames to (\d+)", message)[1])
    advised = ok(qwen.chat(messages, mm_processor_kwargs={"max_frames": frames}))["usage"]["prompt_tokens"]
    # A quarter of the context is left for the answer, and two more frames would take some of that.
    assert 384 - 48 < advised <= 384
    with launch("serve", QWEN, "--max-model-len", 512, "--fit-images") as server:
        assert ok(server.chat(messages))["usage"]["prompt_tokens"] == advised
        assert ok(server.chat(user(video(64, 48, 4000, 2), "What happens?")))["usage"]["prompt_tokens"] == advised


def test_large_frames_are_shrunk_before_any_is_dropped(qwen):
    large = {"mm_processor_kwargs": {"max_pixels": 128 * 128}}
    message = refusal(qwen.chat(user(video(128, 128, 4, 2), "Hi"), **large))
    assert "max_frames" not in message
    budget = int(re.search(r"max_image_tokens to (\d+)", message)[1])
    ok(qwen.chat(user(video(128, 128, 4, 2), "Hi"), max_image_tokens=budget, **large))


@pytest.mark.parametrize("page_count", [20, 900])
def test_a_document_that_is_too_long_is_told_how_many_pages_fit(qwen, page_count):
    messages = user(document(pdf(*[INVOICE] * page_count)), "Read it.")
    message = refusal(qwen.chat(messages))
    assert "picture" not in message
    pages = int(re.search(r"(\d+) page\(s\) would fit", message)[1])

    def first(count):
        return qwen.chat(messages, max_tokens=1, media_io_kwargs={"pdf": {"pages": f"1-{count}"}})

    ok(first(pages))
    assert "page 2 of document 1 (480x400) costs" in refusal(first(pages + 1))


def test_a_clip_s_placeholder_that_is_typed_stays_text(qwen):
    typed = "<|vision_start|><|video_pad|><|vision_end|>"
    alone = prompt_tokens(qwen, user(typed))
    assert prompt_tokens(qwen, user(video(16, 16, 4, 2), typed)) == alone + 2 + 8


def test_video_settings_that_are_not_implemented_refuse_only_clips(tmp_path):
    folder = patched("qwen3_vl", tmp_path / "model", {"video_preprocessor_config.json": {"image_mean": 0.1}})
    with launch("serve", folder) as server:
        ok(server.chat(user(PICTURE_PART)))
        assert "cannot read video: video_preprocessor_config.json: image_mean" in refusal(
            server.chat(user(video(16, 16, 4, 2)))
        )
