"""`tapetum run` and `tapetum count`."""

import io
import json
import os
import re
import shlex
import subprocess

import pytest
from PIL import Image

from reference.pictures import picture
from reference.server import BINARY
from tests.support.checkpoints import FAMILIES, TINY, copy_of_tiny
from tests.support.launch import LIMIT_SECONDS, PICTURE, QUESTION, answer_ids, environment, failure, ok, recorded, run

SHORT = ["--dtype", "float32", "--max-tokens", 6]
CASE = recorded("one picture")


@pytest.fixture
def photo(tmp_path):
    PICTURE.save(path := tmp_path / "my photo.png")
    return path


def prompt_lengths(result):
    return [int(count) for count in re.findall(r"prompt: (\d+) tokens", result.stderr)]


def test_the_answer_is_alone_on_stdout_and_timings_are_on_stderr(smol_folder, tmp_path):
    Image.new("RGB", (64, 64), "red").save(red := tmp_path / "red.jpg")
    result = run("run", smol_folder, "--image", red, "What color is this? One word.", "--max-tokens", 8)
    assert result.returncode == 0
    assert re.fullmatch(r"red\.?\n", result.stdout.lower())
    assert re.search(r"first token after .*tokens/s", result.stderr)


def test_several_pictures_keep_their_order(tiny, tmp_path):
    case = recorded("two adjacent pictures")
    flags = []
    *pictures, question = case["messages"][0]["content"]
    for part in pictures:
        picture(part["seed"], part["width"], part["height"]).save(path := tmp_path / f"{part['seed']}.png")
        flags += ["--image", path]
    result = run("run", TINY, *flags, question["text"], "--dtype", "float32", "--max-tokens", 5)
    assert prompt_lengths(result) == [len(case["prompt_token_ids"])]
    expected = ok(tiny.http.post("/detokenize", json={"tokens": answer_ids(case)[:5]}))["prompt"]
    assert result.stdout == expected.lstrip() + "\n"
    assert "cut off" in result.stderr


@pytest.mark.parametrize(("mark", "line_end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_chat_remembers_until_cleared(photo, mark, line_end):
    lines = [f"/image {photo}", QUESTION, "", "And?", "/clear", f"/image '{photo}'", QUESTION, "/exit", "Unread"]
    result = run("run", TINY, *SHORT, stdin=mark + line_end.join(lines))
    assert result.returncode == 0
    first, second, third = prompt_lengths(result)
    assert first == third == len(CASE["prompt_token_ids"]) < second
    alone = run("run", TINY, *SHORT, "--image", photo, QUESTION).stdout
    assert result.stdout.startswith(alone) and result.stdout.endswith(alone)


def piped(content, *arguments):
    command = [BINARY, "run", *map(str, [TINY, *SHORT, *arguments])]
    result = subprocess.run(command, env=environment({}), input=content, capture_output=True, timeout=LIMIT_SECONDS)
    return subprocess.CompletedProcess(command, result.returncode, result.stdout.decode(), result.stderr.decode())


def outcome(result):
    assert result.returncode == 0, result.stderr
    return result.stdout, prompt_lengths(result)


def test_a_picture_that_is_piped_in_is_seen(photo):
    expected = outcome(piped(b"", "-i", photo, QUESTION))
    for flags in [[], ["-i", "-"], ["-i", "/dev/stdin"]]:
        assert outcome(piped(photo.read_bytes(), *flags, QUESTION)) == expected
    both = outcome(piped(b"", "-i", photo, "-i", photo, QUESTION))
    assert outcome(piped(photo.read_bytes(), "-i", photo, QUESTION)) == both


def test_a_text_that_is_piped_in_goes_before_the_question():
    expected = outcome(piped(b"", f"BMW is\na maker.\n\n{QUESTION}"))
    assert outcome(piped("\ufeffBMW is\r\na maker.\r\n".encode(), QUESTION)) == expected
    assert outcome(piped(b"\n", QUESTION)) == outcome(piped(b"", QUESTION))


def test_what_is_piped_in_and_cannot_be_used_is_refused(photo):
    for content in ["café".encode("latin-1"), "text".encode("utf-16-le"), photo.read_bytes()[:20]]:
        assert "stdin" in failure(piped(content, QUESTION))
    unasked = piped(photo.read_bytes())
    assert (unasked.returncode, unasked.stdout) == (1, "") and "question" in unasked.stderr


def encoded(kind, **options):
    file = io.BytesIO()
    PICTURE.save(file, kind, **options)
    return file.getvalue()


JPEG = encoded("JPEG")
# A phone's photo is such a file: its index lists further images, such as a gain map, which follow the first.
MULTI_PICTURE_JPEG = encoded("MPO", save_all=True, append_images=[picture(1, 20, 20)])


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP"])
def test_pictures_that_are_piped_in_one_after_the_other_are_refused(kind):
    content = encoded(kind)
    assert "several pictures" in failure(piped(content + content, QUESTION))
    assert "several pictures" in failure(piped(content + JPEG, "-i", "-", QUESTION))
    alone = outcome(piped(content, QUESTION))
    assert outcome(piped(content + b"BM is a note, and no picture.\0\xff\xd8\xff", QUESTION)) == alone


def test_the_images_that_belong_to_a_piped_photo_are_no_further_pictures():
    def segment(marker, contents):
        return b"\xff" + marker + (len(contents) + 2).to_bytes(2) + contents

    expected = outcome(piped(JPEG, QUESTION))
    start, rest = JPEG[:2], JPEG[2:]
    with_thumbnails = start + segment(b"\xe3", JPEG + JPEG) + rest
    with_preview = JPEG + start + JPEG[JPEG.index(b"\xff\xdb") :]
    with_depth_map = encoded("JPEG", xmp=b"<Container:Directory/>") + encoded("PNG")
    with_video = JPEG + b"\0\0\0\x18ftypmp42" + bytes(100)
    for content in [MULTI_PICTURE_JPEG, with_thumbnails, with_preview, with_depth_map, with_video]:
        assert outcome(piped(content, QUESTION)) == expected
    assert "several pictures" in failure(piped(MULTI_PICTURE_JPEG * 2, QUESTION))


def test_an_answer_is_not_limited_by_the_checkpoints_default(tmp_path):
    model = copy_of_tiny(tmp_path)
    expected = run("run", model, QUESTION, "--max-model-len", 40)
    settings = json.loads((file := model / "generation_config.json").read_text())
    file.write_text(json.dumps(settings | {"max_new_tokens": 1}))
    assert "answer: 1 tokens" not in expected.stderr
    assert outcome(run("run", model, QUESTION, "--max-model-len", 40)) == outcome(expected)


def test_a_slow_pipeline_is_waited_for_and_an_idle_pipe_is_not(photo):
    """The two run side by side, since each takes the whole of `run`'s patience."""
    command = [str(word) for word in [BINARY, "run", TINY, *SHORT, QUESTION]]
    options = {"env": environment({}), "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    pipeline = f"(read go; cat {shlex.quote(str(photo))}) | {shlex.join(command)}"
    with subprocess.Popen(pipeline, shell=True, **options) as slow, subprocess.Popen(command, **options) as idle:
        assert b"Waiting" in slow.stderr.readline()
        assert slow.communicate(b"go\n")[0].decode() == piped(b"", "-i", photo, QUESTION).stdout
        assert idle.wait(LIMIT_SECONDS) == 0 and idle.stdout.read().decode() == piped(b"", QUESTION).stdout


def test_a_pipe_that_does_not_block_is_read_to_its_end():
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    os.write(writer, b"Two ")
    command = [str(word) for word in [BINARY, "run", TINY, *SHORT, QUESTION]]
    with subprocess.Popen(command, env=environment({}), stdin=reader, stdout=subprocess.PIPE) as process:
        expected = piped(b"Two parts", QUESTION).stdout
        os.write(writer, b"parts")
        os.close(writer)
        os.close(reader)
        assert process.communicate()[0].decode() == expected


def test_several_files_may_follow_one_flag(tmp_path):
    a, b, c = [tmp_path / name for name in ["a.png", "b b.png", "c"]]
    for seed, path in enumerate([a, b, c]):
        picture(seed, 30 + 40 * seed, 30).save(path, "PNG")
    expected = outcome(piped(b"", "-i", a, "-i", b, "-i", c, QUESTION))
    for words in [["-i", a, b, c, QUESTION], [QUESTION, "-i", a, b, c], ["-i", a, b, "-i", c, QUESTION]]:
        assert outcome(piped(b"", *words)) == expected
    assert outcome(piped(QUESTION.encode(), "-i", a, b, c)) == expected
    assert outcome(run("run", "-i", a, TINY, b, c, QUESTION, *SHORT)) == expected


def test_a_file_is_never_taken_for_the_question(photo):
    (notes := photo.with_name("notes.txt")).write_text("No picture.")
    assert "typo.jpg" in failure(piped(b"", "-i", photo, "typo.jpg"))
    assert "notes.txt" in failure(piped(b"", "-i", photo, notes))
    assert "quotes" in failure(piped(b"", "What", "is", "it?"))
    unasked = piped(b"", "-i", photo, photo)
    assert (unasked.returncode, unasked.stdout) == (1, "") and "no question" in unasked.stderr
    assert outcome(piped(b"", "Describe a.jpg")) and outcome(piped(b"", "--", "a.jpg"))


def test_a_system_message(tmp_path):
    picture(8, 40, 56).save(path := tmp_path / "a.png")
    result = run("run", TINY, *SHORT, "--system", "Answer in short sentences.", "-i", path, "What is this?")
    assert prompt_lengths(result) == [len(recorded("system message")["prompt_token_ids"])]


def test_chat_goes_on_after_a_bad_line(photo):
    lines = ["/image nowhere.png", "x " * 3000, f"/image {photo}", QUESTION]
    result = run("run", TINY, *SHORT, stdin="\n".join(lines))
    assert "nowhere.png" in result.stderr and "2048" in result.stderr
    assert prompt_lengths(result) == [len(CASE["prompt_token_ids"])]
    assert result.returncode == 1


def test_too_long_says_where_the_tokens_went(photo):
    message = failure(run("run", TINY, "--image", photo, QUESTION, "--max-model-len", 60))
    total = len(CASE["prompt_token_ids"])
    assert f"{total} tokens" in message and "60" in message and "--max-model-len" in message
    assert sum(map(int, re.findall(r"costs (\d+)", message))) == total


@pytest.mark.parametrize("command", ["run", "count"])
@pytest.mark.parametrize("kind", ["missing", "folder", "empty", "text", "header cut"])
def test_a_bad_picture_is_named(photo, command, kind):
    path = photo.with_name("bad.png")
    if kind == "folder":
        path.mkdir()
    elif kind != "missing":
        path.write_bytes({"empty": b"", "text": b"<html>Not found</html>", "header cut": photo.read_bytes()[:20]}[kind])
    arguments = ["--image", path, QUESTION] if command == "run" else [path]
    assert "bad.png" in failure(run(command, TINY, *arguments))


def test_a_picture_cut_off_after_its_header(photo):
    photo.write_bytes(photo.read_bytes()[:500])
    assert re.search("picture 1|my photo.png", failure(run("run", TINY, "--image", photo, QUESTION)))


def test_a_bad_model_path_is_named(tmp_path):
    for model in [tmp_path / "missing", tmp_path, TINY / "model.safetensors"]:
        assert str(model) in failure(run("run", model, QUESTION))


def test_an_unknown_instruction_set_lists_the_known_ones():
    message = failure(run("run", TINY, QUESTION, env={"TAPETUM_CPU": "quantum"}))
    assert "TAPETUM_CPU" in message and "portable" in message


def test_the_short_flags_of_the_engine_work():
    short = run("run", TINY, *SHORT, "-q", "int8", "-tp=2", "--", "-q")
    spelled = run("run", TINY, *SHORT, "--quantization", "int8", "--tensor-parallel-size=2", "--", "-q")
    assert (short.returncode, short.stdout, prompt_lengths(short)) == (0, spelled.stdout, prompt_lengths(spelled))
    assert "--tensor-parallel-size" in run("doctor", "-tp", 0).stderr


def test_count_gives_the_recorded_costs_without_weights(tmp_path):
    folder = copy_of_tiny(tmp_path, without=["*.safetensors"])
    counts = json.loads((FAMILIES / "idefics3/counts.json").read_text())
    for name, changes in counts["overrides"].items():
        settings = json.loads((folder / name).read_text())
        merged = {key: settings[key] | value if isinstance(value, dict) else value for key, value in changes.items()}
        (folder / name).write_text(json.dumps(settings | merged))
    expected = {}
    for width, height, tokens in counts["sizes"][:8]:
        Image.new("1", (width, height)).save(path := tmp_path / f"{width}-{height}.png")
        expected[path] = rf"{re.escape(str(path))}: {width}.{height}, \d+ tiles?, {tokens} tokens"
    *lines, total = run("count", folder, *expected).stdout.splitlines()
    for pattern, line in zip(expected.values(), lines, strict=True):
        assert re.fullmatch(pattern, line)
    assert total.startswith(f"total: {sum(tokens for _, _, tokens in counts['sizes'][:8])} tokens")


def test_count_goes_on_after_a_bad_file(photo):
    result = run("count", TINY, "nowhere.png", photo)
    assert result.returncode == 1 and "nowhere.png" in result.stderr
    assert result.stdout.startswith(f"{photo}: 64")


def test_count_obeys_a_token_budget(photo):
    full, limited = (run("count", TINY, photo, *flags).stdout for flags in ([], ["--max-image-tokens", 30]))
    assert int(limited.split()[-2]) <= 30 < int(full.split()[-2])
