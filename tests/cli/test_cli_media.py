"""Documents and clips in `tapetum run` and `tapetum count`."""

import re
import subprocess

import pytest

from reference.server import BINARY
from tests.support.attachments import ABOUT_PAGES, PAGES, TWO_PAGES, asking, file_part, film, scan, video_part
from tests.support.checkpoints import TINY
from tests.support.documents import INVOICE, pdf
from tests.support.launch import LIMIT_SECONDS, environment, ok, run

REPORT = pdf(INVOICE, "", INVOICE)  # It is ASCII throughout.
FILM = film(seconds=3)


def ask(*words, stdin=b""):
    command = [BINARY, "run", TINY, "--max-tokens", "2", *words]
    result = subprocess.run(command, env=environment({}), input=stdin, capture_output=True, timeout=LIMIT_SECONDS)
    return result.returncode, result.stderr.decode()


def prompt_tokens(*words, stdin=b""):
    status, notes = ask(*words, stdin=stdin)
    assert status == 0, notes
    return int(re.search(r"prompt: (\d+) tokens", notes)[1])


def test_a_scan_is_as_long_as_its_pictures_are_for_transformers(tmp_path):
    (path := tmp_path / "scan.tif").write_bytes(scan(*PAGES))
    assert prompt_tokens(path, ABOUT_PAGES) == len(TWO_PAGES["prompt_token_ids"])


@pytest.mark.parametrize(
    ("name", "data", "part"), [("a.pdf", REPORT, file_part), ("a.mp4", FILM, video_part)], ids=["pdf", "mp4"]
)
def test_a_file_is_named_piped_in_or_added_to_a_chat(tiny, tmp_path, name, data, part):
    (path := tmp_path / name).write_bytes(data)
    expected = ok(tiny.http.post("/tokenize", json={"messages": asking(part(data))}))["count"]
    assert prompt_tokens("--file", path, ABOUT_PAGES) == expected
    assert prompt_tokens(ABOUT_PAGES, stdin=data) == expected
    assert prompt_tokens(stdin=f"/file {path}\n{ABOUT_PAGES}\n".encode()) == expected
    fewer = '{"pdf": {"pages": "2"}, "video": {"num_frames": 2}}'
    assert prompt_tokens("-i", "-", ABOUT_PAGES, "--media-io-kwargs", fewer, stdin=data) < expected


def test_what_is_piped_in_is_never_read_in_part():
    for data in [REPORT, FILM, film(1, "webm", "libvpx-vp9")]:
        status, notes = ask("Why?", stdin=data + data)
        assert status == 1 and "one after the other" in notes
    status, notes = ask(stdin=REPORT)
    assert status == 1 and "give a question" in notes
    status, notes = ask("Why?", stdin=REPORT[:20])
    assert status == 1 and "the file on stdin" in notes


def test_count_gives_each_page_and_clip_as_the_server_does(tiny, tmp_path):
    (report := tmp_path / "report.pdf").write_bytes(REPORT)
    (clip := tmp_path / "clip.mp4").write_bytes(FILM)
    result = run("count", TINY, report, clip, "--media-io-kwargs", '{"pdf": {"pages": "2-", "dpi": 72}}')
    body = {
        "messages": asking(file_part(REPORT), video_part(FILM)),
        "media_io_kwargs": {"pdf": {"pages": "2-", "dpi": 72}},
    }
    costs = [medium["tokens"] for medium in ok(tiny.http.post("/ui/preview", json=body))["pictures"]]
    *lines, total = result.stdout.splitlines()
    starts = [f"{report}#page=2: 240x200, ", f"{report}#page=3: 240x200, ", f"{clip}: 48x32, 6 frames, "]
    for line, start, cost in zip(lines, starts, costs, strict=True):
        assert line.startswith(start) and line.endswith(f" {cost} tokens")
    assert total.startswith(f"total: {sum(costs)} tokens")
