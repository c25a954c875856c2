"""vLLM's launch lines, its spellings of flags, and the flags that set defaults for requests."""

import base64
import io
import json
import re
import shlex

import pytest
from PIL import Image

from reference.pictures import data_url
from reference.server import ROOT
from tests.support.checkpoints import FAMILIES, QWEN, TINY, patched
from tests.support.launch import CHAT, HELLO, PICTURE_PART, QUESTION, failure, launch, ok, run
from tests.support.mock_hub import NAME, mock_hub
from tests.support.weights import tensors_of
from tests.video import files as video_files

WITH_PICTURE = [{"role": "user", "content": [{"type": "text", "text": QUESTION}, PICTURE_PART]}]
# The kinds of line in vLLM's recipes for Qwen-VL, for two cards.
LAUNCH_LINES = [
    """--data-parallel-size 4 --mm-encoder-tp-mode data --limit-mm-per-prompt '{"image":2,"video":0}'""",
    "--tensor-parallel 2 --enable-expert-parallel --async-scheduling --limit-mm-per-prompt.video 0",
    """--pipeline-parallel-size 1 --guided-decoding-backend xgrammar --disable-chunked-mm-input --max-num-seqs 10240
        --attention-backend ROCM_AITER_FA --compilation-config '{"mode": 3}' --load-format fastsafetensors""",
    """-O3 -cc.custom_ops+ -rms_norm -ep -dp=2 --no-async-scheduling --no_enable_prefix_caching --no-enable-lora
        --cudagraph-capture-sizes 1 2 4 -O 2 --structured-outputs-config.backend=xgrammar --reasoning-parser None""",
]


def refusal(*flags):
    return failure(run("serve", TINY, *flags, "--port", 0))


@pytest.mark.parametrize("line", LAUNCH_LINES, ids=lambda line: line.split()[0])
def test_a_launch_line_starts_with_one_notice(line):
    with launch("serve", FAMILIES / "qwen3_vl/checkpoint", "--device", "cpu", *shlex.split(line)) as server:
        ok(server.chat(WITH_PICTURE))
        assert server.log.count("no effect") == 1


def test_abbreviations_and_negations(tmp_path):
    (file := tmp_path / "flags.yaml").write_text("served_model: short\nlanguage-model-only: true")
    with launch("serve", TINY, "--config", file, "--max-model=300", "--no-language-model") as server:
        [entry] = ok(server.http.get("/v1/models"))["data"]
        assert (entry["id"], entry["max_model_len"]) == ("short", 300)
        ok(server.chat(WITH_PICTURE))
    assert re.search("--max-num is ambiguous.*--max-num-batched-tokens", refusal("--max-num", 4))
    assert "unknown flag --no-max-model-len" in refusal("--no-max-model-len")


@pytest.mark.parametrize(
    "flags",
    [
        "--logprobs-mode processed_logprobs",
        "--disable-sliding-window",
        "--middleware auth.check",
        "--logits-processors a.B c.D",
        "--load-format dummy",
        "--structured-outputs-config.disable_any_whitespace true",
        "--ssl-cert-reqs 2",
    ],
)
def test_a_flag_that_would_change_results_or_access_is_refused_by_name(flags):
    message = refusal(*flags.split())
    assert flags.split()[0] in message and "not implemented" in message


def test_the_refused_flags_are_those_that_the_docs_list():
    section = (ROOT / "docs/flags.md").read_text().split("### Refused")[1]
    [row] = re.findall(r"^\| (.*) \| None \|$", section, re.MULTILINE)
    names = re.findall("`([a-z0-9-]+)`", row)
    assert len(names) > 30
    for name in names:
        assert f"--{name} is not implemented" in refusal(f"--{name}=1")


def test_language_model_only():
    with launch("serve", TINY, "--language-model-only", "--limit-mm-per-prompt", 4) as server:
        assert server.chat(WITH_PICTURE).status_code == 400
        ok(server.chat())


def test_language_model_only_leaves_the_vision_encoder_out(tmp_path):
    width = 1 << 15
    wide = patched("idefics3", tmp_path / "wide", {"config.json": {"vision_config": {"intermediate_size": width}}})
    with tensors_of(wide) as tensors:
        for name, (dtype, shape, values) in tensors.items():
            if "vision_model" in name and name.endswith(("fc1.weight", "fc1.bias", "fc2.weight")):
                axis = int("fc2" in name)
                widened = [*shape[:axis], width, *shape[axis + 1 :]]
                tensors[name] = (dtype, widened, bytes(len(values) // shape[axis] * width))

    def mebibytes_and_answer(*flags):
        with launch("serve", wide, *flags) as server:
            answer = ok(server.chat(temperature=0, logprobs=True))["choices"]
            return int(re.search(r"weights (\d+) MiB", server.log)[1]), answer

    whole, expected = mebibytes_and_answer()
    assert whole > 4
    assert mebibytes_and_answer("--language-model-only") == (1, expected)


def with_clips(count):
    url = "data:video/mp4;base64," + base64.b64encode(video_files.write(count=80, rate=2)).decode()
    return [{"role": "user", "content": [{"type": "video_url", "video_url": {"url": url}}] * count}]


@pytest.mark.parametrize(
    ("flags", "most"),
    [("--limit-mm-per-prompt.video 0", 0), ("--limit-mm-per-prompt image=0,video=1", 1), ("--language-model-only", 0)],
)
def test_the_limit_on_clips(flags, most):
    with launch("serve", QWEN, "--media-io-kwargs.video.num_frames", 2, *flags.split()) as server:
        ok(server.chat(with_clips(most)))
        reply = server.chat(with_clips(most + 1))
    assert reply.status_code == 400 and "--limit-mm-per-prompt" in reply.text


def test_a_reply_says_when_a_clip_was_cut_to_fit():
    with launch("serve", QWEN, "--fit-images", "--max-model-len", 60) as server:
        reply = server.chat(with_clips(1))
    assert 0 < ok(reply)["videos_cut_to_frames"] == int(reply.headers["x-videos-cut-to-frames"]) < 80


def test_how_files_are_read(tmp_path):
    pages = [Image.new("RGB", (40, 30), color) for color in ["red", "green", "blue"]]
    pages[0].save(file := tmp_path / "pages.pdf", save_all=True, append_images=pages[1:])
    document = {"type": "image_url", "image_url": {"url": file.as_uri()}}
    clear = {"type": "image_url", "image_url": {"url": data_url(Image.new("RGBA", (40, 30)))}}
    flags = ["--media-io-kwargs.pdf.pages", 2, "--media-io-kwargs.image.rgba_background_color", "[0,0,255]"]
    with launch("serve", TINY, "--allowed-local-media-path", tmp_path, *flags) as server:
        body = {"messages": [{"role": "user", "content": [document, clear]}]}
        pictures = ok(server.http.post("/ui/preview", json=body))["pictures"]
    files = [base64.b64decode(picture["views"][0]["image"].split(",")[1]) for picture in pictures]
    colors = [Image.open(io.BytesIO(file)).convert("RGB").getpixel((5, 5)) for file in files]
    assert colors == [pytest.approx((0, 128, 0), abs=4), pytest.approx((0, 0, 255), abs=4)]


def test_default_variables_of_the_template_yield_to_a_requests():
    template = "{{ mood }} {{ enable_thinking }} {{ messages | length }}"
    flags = [
        "--default-chat-template-kwargs",
        '{"mood": "calm"}',
        "--default-chat-template-kwargs.enable_thinking=False",
    ]
    with launch("serve", TINY, "--chat-template", template, "--trust-request-chat-template", *flags) as server:
        assert server.templated() == "calm False 1"
        assert server.templated(chat_template_kwargs={"enable_thinking": True}) == "calm True 1"
        assert server.templated(chat_template="Own {{ mood }}") == "Own calm"


@pytest.mark.parametrize(("form", "expected"), [("auto", "SL"), ("string", "SS"), ("openai", "LL")])
def test_the_form_of_content(form, expected):
    template = (
        "{% for m in messages %}{{ 'S' ~ m.content if m.content is string else 'L' ~ m.content[0].text }}{% endfor %}"
    )
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    with launch("serve", TINY, "--chat-template", template, "--chat-template-content-format", form) as server:
        assert [server.templated(HELLO), server.templated(parts)] == [f"{letter}Hello" for letter in expected]


def test_content_as_a_string_has_its_pictures_first():
    with launch("serve", QWEN, "--chat-template-content-format", "string") as server:
        assert f"<|vision_end|>\n{QUESTION}" in server.templated(WITH_PICTURE)


def test_overridden_sampling_defaults(tiny):
    def tokens(server, **fields):
        fields = {"max_tokens": 20, "seed": 1, "ignore_eos": True, "return_token_ids": True} | fields
        return ok(server.http.post(CHAT, json={"messages": HELLO} | fields))["choices"][0]["token_ids"]

    defaults = {"temperature": 0.1, "top_k": 3, "presence_penalty": 1.5}
    overrides = json.dumps(defaults | {"max_new_tokens": 20, "do_sample": True})
    with launch("serve", TINY, "--dtype", "float32", "--override-generation-config", overrides) as server:
        assert tokens(server) == tokens(server, **defaults) == tokens(tiny, **defaults)
        assert tokens(server) != tokens(server, temperature=2, top_k=0)
        assert len(tokens(server, max_tokens=None)) == len(tokens(server, max_tokens=50)) == 20
        assert "do_sample" in server.log
    result = run("serve", TINY, "--override-generation-config.top_p", 7)
    assert result.returncode == 2 and "`top_p`" in result.stderr


def test_a_revision_for_the_tokenizer_alone(tmp_path):
    with mock_hub(tmp_path) as hub:
        missing = failure(hub.ask("--tokenizer-revision", "v9"))
        assert "v9" in missing and NAME in missing
        assert hub.ask("--tokenizer-revision", "v2").returncode == 0
        assert {file.name for file in (hub.folder / "refs").iterdir()} == {"main", "v2"}
