"""The ways in which a request brings a clip, and chooses its frames."""

import base64

import pytest
from PIL import Image

from reference.pictures import data_url
from tests.support.attachments import FRAMES, asking, file_part, film, video_part
from tests.support.checkpoints import FAMILIES, TINY
from tests.support.launch import CHAT, PICTURE_PART, PICTURE_URL, launch, ok
from tests.support.openai_api import refusal
from tests.support.pictures import encode

FILM = film(seconds=3)
URL = encode(FILM, "video/mp4")
FRAME_URLS = [data_url(frame) for frame in FRAMES]
JPEG_LIST = "data:video/jpeg;base64," + ",".join(url.split(",")[1] for url in FRAME_URLS)


def scores(server, messages, **fields):
    """They are equal exactly when the model has been given the same."""
    body = {"messages": messages, "temperature": 0, "max_tokens": 2, "logprobs": True} | fields
    return ok(server.http.post(CHAT, json=body))["choices"][0]["logprobs"]


def times(server, part, **settings):
    """When each frame that the model gets is shown."""
    body = {"messages": asking(part), "media_io_kwargs": {"video": settings}}
    [clip] = ok(server.http.post("/ui/preview", json=body))["pictures"]
    seconds = sorted({view["seconds"] for view in clip["views"]})
    assert len(seconds) == clip["frames"]
    return seconds


@pytest.fixture(scope="module")
def configured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    (folder / "clip.mp4").write_bytes(FILM)
    flags = ["--allowed-local-media-path", folder, "--limit-mm-per-prompt", '{"image": 0, "video": 1}']
    with launch("serve", TINY, "--media-io-kwargs", '{"video": {"num_frames": 2}}', *flags) as server:
        server.clip = folder / "clip.mp4"
        yield server


def test_every_spelling_brings_the_same_clip(tiny):
    expected = scores(tiny, asking(video_part(FILM), question="Why?"))
    parts = [
        {"type": "video_url", "video_url": URL},
        {"type": "input_video", "video_url": URL},
        {"type": "video", "video": URL},
        {"type": "video", "url": URL},
        {"video": base64.b64encode(FILM).decode()},
        {"type": "image_url", "image_url": URL},
        file_part(FILM),
    ]
    for part in parts:
        assert scores(tiny, asking(part, question="Why?")) == expected, part.keys()
    assert scores(tiny, [{"role": "user", "content": "Why?", "string_videos": [URL]}]) == expected
    assert scores(tiny, asking(video_part(film(seconds=2)), question="Why?")) != expected


def test_a_raw_prompt_has_a_placeholder_for_each_clip(tiny):
    def tokens(prompt, **media):
        return ok(tiny.http.post("/tokenize", json={"prompt": prompt, "multi_modal_data": media}))["tokens"]

    expected = tokens(f"A![]({URL})B![]({PICTURE_URL})")
    assert tokens("A<video>B<image>", video=URL, image=PICTURE_URL) == expected
    assert tokens("A[vid-0]B[img-0]", video=[URL], image=[PICTURE_URL]) == expected
    error = refusal(tiny, "/v1/completions", prompt="<video>", multi_modal_data={"video": [URL, URL]})
    assert "1 video placeholder(s) for 2 video(s)" in error["message"]


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({}, 6),
        ({"fps": 1}, 3),
        ({"num_frames": 5}, 5),
        ({"max_frames": 4}, 4),
        ({"num_frames": -1, "fps": -1, "video_backend": "opencv", "frame_recovery": False}, 6),
    ],
)
def test_frames_are_chosen(tiny, settings, count):
    assert len(times(tiny, video_part(FILM), **settings)) == count


def test_a_part_lies_over_its_request_and_that_over_the_server(configured):
    part = {"type": "video", "path": str(configured.clip)}
    assert len(times(configured, part)) == 2
    assert len(times(configured, part, fps=1)) == 3
    assert len(times(configured, part | {"nframes": 4}, fps=1)) == 4


def test_clips_and_pictures_have_limits_of_their_own(configured):
    for parts in [[video_part(FILM)] * 2, [file_part(FILM)] * 2, [PICTURE_PART]]:
        assert "--limit-mm-per-prompt" in refusal(configured, messages=asking(*parts))["message"]


def test_a_list_of_frames_is_taken_whole_at_its_own_rate(tiny):
    vllms = {"type": "video_url", "video_url": {"url": JPEG_LIST}}
    qwens = {"type": "video", "video": FRAME_URLS}
    assert times(tiny, vllms) == [0, 1, 2, 3]
    assert times(tiny, vllms, fps=10, frames_indices=[0, 5, 20, 40], total_num_frames=50) == [0, 0.5, 2, 4]
    assert times(tiny, qwens) == [0, 0.5, 1, 1.5]
    assert scores(tiny, asking(qwens | {"sample_fps": 1})) == scores(tiny, asking(vllms))


def test_listed_frames_are_shown_on_the_background(tiny):
    clear = data_url(Image.new("RGBA", (48, 32)))
    black = data_url(Image.new("RGB", (48, 32)))
    on_black = {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}}
    shown = scores(tiny, asking({"type": "video", "video": [clear] * 2}), **on_black)
    assert shown == scores(tiny, asking({"type": "video", "video": [black] * 2}))


@pytest.mark.parametrize(
    ("part", "start"),
    [
        (video_part(FILM[:200]), "video 1 "),
        (video_part(b"no clip"), "video 1 is not in a video format"),
        ({"type": "video", "video": [FRAME_URLS[0], encode(b"no picture")]}, "frame 2 of video 1 "),
        ({"type": "video", "video": [URL]}, "frame 1 of video 1 "),
        ({"type": "video", "video": [FRAME_URLS[0], PICTURE_URL]}, "video 1 "),
        ({"type": "video_url", "video_url": "data:video/jpeg;base64" + ",AAAA" * 5000}, "the prompt lists more than"),
        ({"type": "video", "video": URL, "video_start": 1}, "`messages[0].content[0].video_start`"),
        ({"type": "video", "video": URL, "fps": 0}, "`messages[0].content[0].fps`"),
        ({"type": "video_url"}, "`messages[0].content[0].video_url`"),
    ],
)
def test_a_bad_clip_is_named(tiny, part, start):
    assert refusal(tiny, messages=asking(part))["message"].startswith(start)


@pytest.mark.parametrize(
    "settings", [{"fps": 0}, {"num_frames": 0}, {"max_duration": 10}, {"video_backend": "opencv_dynamic"}]
)
def test_a_bad_setting_is_named(tiny, settings):
    [key] = settings
    assert refusal(tiny, media_io_kwargs={"video": settings})["param"] == f"media_io_kwargs.video.{key}"


def test_a_familys_own_placeholder_stands_for_a_clip():
    own = "<|vision_start|><|video_pad|><|vision_end|>"
    with launch("serve", FAMILIES / "qwen2_vl/checkpoint") as server:

        def tokens(prompt):
            body = {"prompt": prompt, "multi_modal_data": {"video": URL}, "return_token_strs": True}
            return ok(server.http.post("/tokenize", json=body))["token_strs"]

        names = tokens(f"A{own}B")
        assert names == tokens("A<video>B") and names.count("<|video_pad|>") > 1
