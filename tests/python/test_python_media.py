"""Documents and videos in every form that Python has for them, and the parameters that OCR needs."""

import numpy as np
import pytest

from reference.pictures import data_url
from tapetum import LLM, SamplingParams
from tapetum.multimodal.utils import fetch_image
from tapetum.sampling_params import RepetitionDetectionParams
from tests.support.attachments import FRAMES, PAGES, TWO_PAGES, asking, film, scan, video_part
from tests.support.checkpoints import TINY
from tests.support.documents import INVOICE, pdf
from tests.support.launch import CHAT, answer_ids, ok
from tests.support.pictures import encode

GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
ARRAY = np.stack(FRAMES)
FILM = film(seconds=2)


@pytest.fixture(scope="module")
def llm():
    return LLM(TINY, dtype="float32", media_io_kwargs={"pdf": {"dpi": 18}})


def summary(results):
    [result] = results
    return result.prompt_token_ids, result.outputs[0].token_ids, result.outputs[0].cumulative_logprob


def chat(llm, *parts, **keywords):
    return summary(llm.chat(asking(*parts), GREEDY, use_tqdm=False, **keywords))


def watch(llm, video, prompt="<video>Why?", **entries):
    return summary(llm.generate({"prompt": prompt, "multi_modal_data": {"video": video}} | entries, GREEDY, False))


def test_pages_are_answered_as_transformers_answers_their_pictures(llm, tmp_path):
    (path := tmp_path / "scan.tif").write_bytes(scan(*PAGES))
    expected = TWO_PAGES["prompt_token_ids"], answer_ids(TWO_PAGES)[:4]
    for kind, key, source in [
        ("file", "file", path),
        ("file", "file", path.read_bytes()),
        ("file", "file", str(path)),
        ("image", "path", path),
        ("image", "image", str(path)),
        ("image_pil", "image_pil", path),
    ]:
        assert chat(llm, {"type": kind, key: source})[:2] == expected
    assert chat(llm, *({"type": "image", "image": page} for page in PAGES))[:2] == expected


def test_fetch_image_does_not_take_a_first_page_for_its_document():
    with pytest.raises(ValueError, match="several pages"):
        fetch_image(encode(scan(*PAGES)))


def test_pages_are_chosen_in_each_call(llm):
    def read(data, **keywords):
        return summary(llm.generate("<image>", GREEDY, False, multi_modal_data={"image": data}, **keywords))

    second = {"pdf": {"pages": "2"}}
    assert read(pdf("", INVOICE), media_io_kwargs=second) == read(pdf(INVOICE), media_io_kwargs={"pdf": {"dpi": 18}})
    chosen = chat(llm, {"type": "file", "file": scan(*PAGES)}, media_io_kwargs=second)
    assert chosen == chat(llm, {"type": "image", "image": PAGES[1]})


def test_a_video_file_is_answered_as_the_server_answers_it(llm, tiny, tmp_path):
    (path := tmp_path / "clip.mp4").write_bytes(FILM)
    body = {"messages": asking(video_part(FILM)), "temperature": 0, "max_tokens": 4, "return_token_ids": True}
    reply = ok(tiny.http.post(CHAT, json=body))
    for part in [video_part(FILM), *({"type": "video", "video": source} for source in [path, str(path), FILM])]:
        assert chat(llm, part)[:2] == (reply["prompt_token_ids"], reply["choices"][0]["token_ids"])
    assert watch(llm, path) == watch(llm, [FILM]) != watch(llm, FILM, media_io_kwargs={"video": {"num_frames": 2}})


def test_frames_in_any_form_are_one_video(llm):
    expected = watch(llm, FRAMES)
    as_qwens_tools_give_them = ARRAY.transpose(0, 3, 1, 2).astype("float32")
    urls = [data_url(frame) for frame in FRAMES]
    for video in [
        ARRAY,
        list(ARRAY),
        [ARRAY],
        ARRAY[None],
        [urls],
        (ARRAY, None),
        as_qwens_tools_give_them,
        ARRAY / 255,
    ]:
        assert watch(llm, video) == expected
    assert watch(llm, FRAMES[::-1]) != expected
    assert watch(llm, [ARRAY, ARRAY], "<video><video>") == watch(llm, [FRAMES, FRAMES], "<video><video>")
    listed = chat(llm, {"type": "video", "video": urls})
    assert chat(llm, {"type": "video", "video": FRAMES}) == listed
    assert chat(llm, {"type": "video", "video": (ARRAY, {"fps": 2})}) == listed


def test_metadata_says_whether_frames_are_sampled(llm):
    metadata = {"fps": 4.0, "frames_indices": np.arange(4), "total_num_frames": 4, "video_backend": "opencv"}
    whole, *_ = watch(llm, (ARRAY, metadata))
    sampled, *_ = watch(llm, [(ARRAY, metadata | {"do_sample_frames": True})])
    assert len(whole) == len(watch(llm, ARRAY)[0])
    assert len(sampled) == len(watch(llm, ARRAY[:2])[0])


@pytest.mark.parametrize(
    ("video", "error", "words"),
    [
        (7, TypeError, "a video is a int"),
        (ARRAY[0], ValueError, "3 dimensions"),
        (ARRAY - 300.0, ValueError, "not 0 to 255"),
        (ARRAY[:0], ValueError, "video 1"),
        ([FRAMES[0], PAGES[0]], ValueError, "video 1"),
        ((ARRAY, {"fps": 0}), ValueError, "metadata.fps"),
        ((ARRAY, {"frames_indices": [0]}), ValueError, "video 1"),
    ],
)
def test_a_bad_video_is_named(llm, video, error, words):
    with pytest.raises(error, match=words):
        watch(llm, video)


def test_a_video_that_is_cut_to_fit_says_so():
    llm = LLM(TINY, max_model_len=128, fit_images=True)
    [result] = llm.chat(asking({"type": "video", "video": film(seconds=10)}), GREEDY, use_tqdm=False)
    assert 0 < result.videos_cut_to_frames < 20 and len(result.prompt_token_ids) < 128


def test_a_loop_is_detected(llm):
    detection = RepetitionDetectionParams(max_pattern_size=3, min_count=5)
    params = SamplingParams(allowed_token_ids=[70], repetition_detection=detection, prediction="Anything.")
    [answer] = llm.generate("Hi", params, use_tqdm=False)[0].outputs
    assert (answer.token_ids, answer.finish_reason, answer.stop_reason) == (
        [70] * 5,
        "repetition",
        "repetition_detected",
    )
