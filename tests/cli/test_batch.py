"""`tapetum batch`, on a file of requests and on a folder of pictures."""

import base64
import collections
import contextlib
import http.server
import json
import os
import re
import signal
import time

import jsonschema
import pytest

from bench.client import peak_resident_bytes
from reference.cases import request_messages
from reference.pictures import picture
from tests.support.batch import (
    CHAT,
    MODEL,
    attempt,
    batch,
    choice,
    ids,
    line,
    message,
    read,
    start,
    wait_for_records,
    write,
)
from tests.support.checkpoints import FAMILIES, TINY
from tests.support.launch import PICTURE, QUESTION, answer_ids, failure, ok, run
from tests.support.loopback import serving
from tests.support.openai_api import PROMPTS, SEARCHES, refusal, user
from tests.support.pictures import PNG, messages


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "photos").mkdir()
    return tmp_path / "photos"


def test_records_are_in_order_with_the_answers_of_transformers(tmp_path, output):
    cases = json.loads((FAMILIES / "idefics3/cases.json").read_text())["cases"]
    lines = [line(case["name"], messages=request_messages(case["messages"])) for case in cases]
    lines.append(line("raw", "/v1/completions", prompt=PROMPTS["text"]["token_ids"]))
    records = batch(write(tmp_path / "in.jsonl", lines), output)
    assert ids(records) == [*(case["name"] for case in cases), "raw"]
    expected = [*map(answer_ids, cases), SEARCHES["text: greedy"]["answers"][0][:6]]
    assert [choice(record)["token_ids"] for record in records] == expected
    assert all(set(record) == {"id", "custom_id", "response", "error", "fingerprint"} for record in records)
    assert all(set(record["response"]) == {"status_code", "request_id", "body"} for record in records)
    assert len({record["id"] for record in records}) == len(records)


def test_vllms_command_line_works(tmp_path, output):
    source = write(tmp_path / "in.jsonl", [line("a", model=str(TINY))])
    flags = ["--input-file", source, "--output-file", output, "--max_model_len=1K", "--trust-remote-code"]
    result = run("run-batch", "--model", TINY, *flags)
    assert result.returncode == 0, result.stderr
    assert len(choice(read(output)[0])["token_ids"]) == 6


def test_a_file_saved_on_windows_is_read(tmp_path, output):
    source = tmp_path / "in.jsonl"
    source.write_bytes(f"\ufeff{line('café')}\r\n\r\n  \r\n{line('b')}\r\n\r\n{line('no line end')}".encode())
    records = batch(source, output)
    assert ids(records) == ["café", "b", "no line end"]
    assert len({tuple(choice(record)["token_ids"]) for record in records}) == 1
    assert batch(source, output) == records


def test_a_bad_line_gets_an_error_and_the_rest_go_on(tmp_path, output, tiny):
    broken = user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}])
    lines = [line("first"), line("hot", temperature=2.5), line("picture", messages=broken)]
    lines += ['{"custom_id": "cut', "[1]", json.dumps({"custom_id": "no body", "method": "POST", "url": CHAT})]
    source = write(tmp_path / "in.jsonl", [*lines, line("route", "/v1/moderations")])
    source.write_bytes(source.read_bytes() + b"\xff\xfe not UTF-8\n" + line("last").encode())
    first, hot, bad_picture, *malformed, last = records = batch(source, output)
    assert choice(first)["token_ids"] == choice(last)["token_ids"]
    assert message(hot) == refusal(tiny, temperature=2.5)["message"]
    assert message(bad_picture) == refusal(tiny, messages=broken)["message"]
    assert len(malformed) == 5 and all(record["error"]["message"] for record in malformed)
    assert ids([hot, bad_picture, *malformed[2:4]]) == ["hot", "picture", "no body", "route"]
    again = batch(source, output)
    assert ids(again) == ids(records) and [again[0], again[-1]] == [first, last]


@pytest.mark.parametrize("kill", [signal.SIGKILL, signal.SIGTERM])
def test_killed_again_and_again_it_loses_and_repeats_nothing(tmp_path, output, kill):
    # Every third line has the same `custom_id`, so only its place tells it from the others.
    names = ["same" if index % 3 == 0 else f"row {index}" for index in range(400)]
    prompts = [[1, 3 + index] for index in range(len(names))]
    lines = [line(name, "/v1/completions", prompt=ask, max_tokens=40) for name, ask in zip(names, prompts, strict=True)]
    source = write(tmp_path / "in.jsonl", lines)
    kept = b""
    for _ in range(3):
        with start(source, output, "--max-num-seqs", "1") as process:
            wait_for_records(process, output, kept.count(b"\n") + 1)
            process.send_signal(kill)
        written = output.read_bytes()
        assert written.startswith(kept)
        kept = written[: written.rindex(b"\n") + 1]
    assert kept.count(b"\n") < len(names)
    records = batch(source, output)
    assert output.read_bytes().startswith(kept)
    assert ids(records) == names
    assert [choice(record)["prompt_token_ids"] for record in records] == prompts


def test_a_torn_record_is_answered_again(tmp_path, output):
    source = write(tmp_path / "in.jsonl", map(line, "abc"))
    expected = batch(source, output)
    first, second, _ = output.read_bytes().splitlines(keepends=True)
    for torn in [first[:1], first + second[:40], first + second[:-1]]:
        output.write_bytes(torn)
        records = batch(source, output)
        assert ids(records) == list("abc")
        assert [choice(record) for record in records] == [choice(record) for record in expected]
        assert torn == first[:1] or records[0] == expected[0]


def test_an_output_that_belongs_to_another_input_is_refused_and_kept(tmp_path, output, folder):
    source = write(tmp_path / "in.jsonl", map(line, "abc"))
    batch(write(tmp_path / "other.jsonl", map(line, "xy")), output)
    PICTURE.save(folder / "a.png")
    notes = write(tmp_path / "notes.txt", ["Not a batch's output."])
    for arguments in [(source, output), (source, notes), (source, source), (folder, notes, "--prompt", QUESTION)]:
        before = arguments[1].read_bytes()
        assert arguments[1].name in failure(run("batch", *MODEL, "-i", arguments[0], "-o", *arguments[1:]))
        assert arguments[1].read_bytes() == before


def test_a_subfolder_that_cannot_be_read_gets_an_error_record(folder, output, monkeypatch):
    PICTURE.save(folder / "a.png")
    # A path that is too long stops root as well, which permissions do not.
    monkeypatch.chdir(folder)
    for name in ["x" * 250] * 17:
        os.mkdir(name)
        os.chdir(name)
    monkeypatch.undo()
    first, unread = batch(folder, output, "--prompt", QUESTION, "--max-tokens", 1)
    assert choice(first) and unread["custom_id"].endswith("x/") and "could not be read" in message(unread)


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        (FAMILIES / "llama/checkpoint", [], "picture"),
        (TINY, ["--limit-mm-per-prompt", 0], "--limit-mm-per-prompt"),
        (TINY, ["--max-image-tokens", 1], "max_image_tokens"),
        (TINY, ["--prompt", "x " * 3000], "2048"),
    ],
)
def test_what_would_fail_for_every_picture_writes_no_record(folder, output, model, flags, cause):
    PICTURE.save(folder / "a.png")
    assert cause in failure(run("batch", model, "-i", folder, "-o", output, "--prompt", QUESTION, *flags))
    assert read(output) == []


def test_a_schema_or_a_temperature_that_is_refused_is_named_by_its_flag(tmp_path, folder, output):
    PICTURE.save(folder / "a.png")
    deep = {"type": "boolean"}
    for _ in range(70):
        deep = {"items": deep}
    for schema, cause in [({"$ref": "#/nowhere"}, "is refused"), (deep, "--max-json-depth")]:
        (file := tmp_path / "schema.json").write_text(json.dumps(schema))
        refused = failure(attempt(folder, output, "--prompt", QUESTION, "--json-schema", file))
        assert "--json-schema" in refused and cause in refused
    assert "--temperature" in failure(attempt(folder, output, "--prompt", QUESTION, "--temperature", 2.5))
    assert read(output) == []


def test_a_folders_records_have_the_shape_of_a_files(tmp_path, folder, output):
    def shape(value):
        if isinstance(value, dict):
            return [(key, shape(field)) for key, field in value.items() if key != "fingerprint"]
        return [shape(item) for item in value] if isinstance(value, list) else type(value)

    (folder / "a.png").write_bytes(PNG)
    (folder / "b.png").write_bytes(PNG[:200])
    of_folder = batch(folder, output, "--prompt", QUESTION, "--max-tokens", 2)
    fields = {"max_tokens": 2, "return_token_ids": False}
    lines = [line(path.name, messages=messages(path.as_uri()), **fields) for path in sorted(folder.iterdir())]
    of_file = batch(write(tmp_path / "in.jsonl", lines), output, "--overwrite")
    assert shape(of_folder) == shape(of_file) and message(of_folder[1]) == message(of_file[1])


def test_what_is_missing_is_named(tmp_path, output, folder):
    assert "none.jsonl" in failure(run("batch", TINY, "-i", tmp_path / "none.jsonl", "-o", output))
    PICTURE.save(folder / "a.png")
    assert "--prompt" in failure(run("batch", TINY, "-i", folder, "-o", output))
    schema = ["--prompt", QUESTION, "--json-schema", tmp_path / "none.json"]
    assert "none.json" in failure(run("batch", TINY, "-i", folder, "-o", output, *schema))


def test_a_folder_is_searched_and_its_stray_files_do_no_harm(folder, output, tiny):
    names = ["a.png", "B.PNG", "deep/er/café 100%.Png", "photo.JPG", "photo.jpeg", "scan.tif", "web.webp"]
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture(seed, 50, 40).save(folder / name)
    (folder / ".thumbnails").mkdir()
    PICTURE.save(folder / ".thumbnails/a.png")
    for name in ["._a.png", ".DS_Store", "Thumbs.db", "notes.txt", "broken.png"]:
        (folder / name).write_bytes(b"not a picture")

    records = batch(folder, output, "--prompt", QUESTION, "--max-tokens", 6)
    assert sorted(ids(records)) == sorted([*names, "broken.png"])
    summary = attempt(folder, output, "--prompt", QUESTION, "--max-tokens", 6).stderr
    assert "5 file(s) skipped (3 hidden: " in summary
    assert '2 not named as pictures, documents or clips: "Thumbs.db", "notes.txt")' in summary
    by_name = dict(zip(ids(records), records, strict=True))
    assert "picture" in message(by_name["broken.png"])
    for name in names:
        url = "data:;base64," + base64.b64encode((folder / name).read_bytes()).decode()
        messages = user([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}])
        expected = ok(tiny.http.post(CHAT, json={"messages": messages, "temperature": 0, "max_tokens": 6}))
        assert choice(by_name[name])["message"] == expected["choices"][0]["message"]


def test_a_folders_answers_follow_the_schema(tmp_path, folder, output):
    schema = {"type": "object", "properties": {"indoors": {"type": "boolean"}}, "required": ["indoors"]}
    (tmp_path / "schema.json").write_text("\ufeff" + json.dumps(schema), encoding="utf-8")
    for seed in range(3):
        picture(seed, 30, 30).save(folder / f"{seed}.png")
    records = batch(folder, output, "--prompt", QUESTION, "--json-schema", tmp_path / "schema.json", "--temperature", 1)
    assert len(records) == 3
    for record in records:
        jsonschema.validate(json.loads(choice(record)["message"]["content"]), schema)


def test_a_folder_may_change_between_runs_and_hold_the_output(folder):
    output = folder / "out.jsonl"
    flags = ["--prompt", QUESTION, "--max-tokens", 2]
    for name in "bdfh":
        PICTURE.save(folder / f"{name}.png")
    done = batch(folder, output, *flags)[:2]
    first, second, third, _ = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(first + second + third[:30])
    (folder / done[0]["custom_id"]).unlink()
    for name in "acz":
        PICTURE.save(folder / f"{name}.png")
    records = batch(folder, output, *flags)
    assert records[:2] == done
    assert sorted(ids(records)) == [f"{name}.png" for name in "abcdfhz"]


def test_progress_is_on_stderr(tmp_path, output):
    result = run("batch", TINY, "-i", write(tmp_path / "in.jsonl", (line(f"row {n}") for n in range(37))), "-o", output)
    assert (result.returncode, result.stdout) == (0, "") and re.search(r"\b37\b", result.stderr)


def test_memory_does_not_grow_with_the_input(tmp_path):
    padding = "x" * 20_000
    peaks = []
    for count in [1_500, 9_000]:
        # The last records fill a pipe that nobody reads, so that the process stays to be measured.
        os.mkfifo(output := tmp_path / f"{count}.out")
        lines = (line(str(index), max_tokens=1, unknown=padding) for index in range(count + 500))
        with start(write(tmp_path / "in.jsonl", lines), output, "--max-num-seqs", "8") as process:
            with open(output, "rb") as records:
                assert all(choice(json.loads(records.readline())) for _ in range(count))
                peaks.append(peak_resident_bytes(process.pid))
            process.kill()
    assert peaks[1] - peaks[0] < 40e6, "the input grew by 150 MB"


def test_a_large_reply_takes_only_a_few_times_its_size(tmp_path):
    def peak_after_next_record(source, output):
        count = output.read_bytes().count(b"\n") if output.exists() else 0
        with start(source, output, "--max-num-seqs", "32") as process:
            try:
                wait_for_records(process, output, count + 1)
                return peak_resident_bytes(process.pid)
            finally:
                process.kill()

    # The later lines keep the process there to be measured.
    later = [line(str(index), max_tokens=300) for index in range(5000)]
    large = {"n": 32, "temperature": 1, "max_tokens": 300}
    plain = write(tmp_path / "plain.jsonl", [line("a", **large), *later])
    scored = write(tmp_path / "scored.jsonl", [line("a", logprobs=True, top_logprobs=20, **large), *later])
    baseline = peak_after_next_record(plain, tmp_path / "plain.out")
    writing = peak_after_next_record(scored, output := tmp_path / "scored.out")
    reading_back = peak_after_next_record(scored, output)
    size = output.read_bytes().index(b"\n")
    assert size > 10e6 and max(writing, reading_back) - baseline < 10 * size


def padded_picture(path, size):
    path.write_bytes(PNG)
    os.truncate(path, size)
    return path.as_uri()


def test_memory_does_not_grow_with_the_pictures_that_lines_name(tmp_path, output):
    count = 48
    size = 30 << 20
    pictured = line("a", messages=messages(padded_picture(tmp_path / "a.png", size)), max_tokens=1000)
    # A pipe that stays open keeps the process there to be measured.
    os.mkfifo(source := tmp_path / "in.jsonl")
    with open(source, "r+b", buffering=0) as pipe, start(source, output, "--max-num-seqs", "2") as process:
        try:
            pipe.write((f"{pictured}\n" * count).encode())
            wait_for_records(process, output, count)
            peak = peak_resident_bytes(process.pid)
        finally:
            process.kill()
    assert all(choice(json.loads(record)) for record in output.read_bytes().split(b"\n")[:count])
    assert peak < count * size / 2


def test_the_prompts_of_one_line_do_not_wait_for_each_others_pictures(tmp_path, output):
    prompts = [f"![]({padded_picture(tmp_path / 'a.png', 130 << 20)})"] * 3
    [record] = batch(write(tmp_path / "in.jsonl", [line("a", "/v1/completions", prompt=prompts)]), output)
    assert choice(record)


def test_the_limit_on_a_lines_pictures_can_be_raised(tmp_path, output):
    source = write(tmp_path / "in.jsonl", [line("a", messages=messages(padded_picture(tmp_path / "a.png", 3 << 30)))])
    [record] = batch(source, output, "--max-body-bytes", "2G")
    assert f"{2 << 30} bytes (--max-body-bytes)" in message(record)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"[{line('a')}]".encode(), "JSON array"),
        (f"[\n{line('a')},\n{line('b')}\n]".encode(), "JSON array"),
        (f"{line('a')}\r{line('b')}\r".encode(), "CR alone"),
        (line("a").encode("utf-16"), "UTF-16"),
        (json.dumps(json.loads(line("a")), indent=2).encode(), "line 1 is not valid JSON"),
        (b"\n{,}", "line 2 .* at column 2"),
        (b"name,prompt\r\na.png,What is it?\r\n", "line 1 is not valid JSON"),
        (b'{"prompt": "Hello"}', "`body`"),
        (line("a", "/v1/moderations").encode(), "must POST"),
        (PNG, "neither a folder nor"),
        (b"\n", "no requests"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_input_that_is_no_job_is_refused_before_any_record(tmp_path, output, content, cause):
    (source := tmp_path / "in.jsonl").write_bytes(content)
    assert re.search(cause, failure(attempt(source, output)))
    assert read(output) == []
    batch(write(tmp_path / "job.jsonl", [line("a")]), output)
    before = output.read_bytes()
    assert re.search(cause, failure(attempt(source, output, "--overwrite")))
    assert output.read_bytes() == before


LONG_TEXT = {"type": "object", "properties": {"text": {"type": "string", "minLength": 200}}, "required": ["text"]}
TOOL = {"type": "function", "function": {"name": "note", "parameters": LONG_TEXT}}


def test_an_answer_that_was_cut_off_in_its_format_is_an_error(tmp_path, output):
    named = {"name": "text", "schema": LONG_TEXT}
    cut = [
        line("guided", guided_json=LONG_TEXT),
        line("format", response_format={"type": "json_schema", "json_schema": named}),
        line("nested", structured_outputs={"json": LONG_TEXT}, n=2, temperature=1),
        line("stop", guided_json=LONG_TEXT, stop=["x"], max_tokens=50),
        line("raw", "/v1/completions", prompt="Hello", guided_json=LONG_TEXT),
        line(
            "responses",
            "/v1/responses",
            input="Hi",
            max_output_tokens=6,
            text={"format": {"type": "json_schema"} | named},
        ),
        line("named tool", tools=[TOOL], tool_choice={"type": "function", "function": {"name": "note"}}),
        line("any tool", tools=[TOOL], tool_choice="required"),
        line("choice", guided_choice=["x" * 200]),
    ]
    whole = [line("text"), line("json", guided_json={"type": "boolean"}, ignore_eos=False, max_tokens=20)]
    *errors, text, boolean = batch(write(tmp_path / "in.jsonl", cut + whole), output)
    assert all("cut off" in message(record) for record in errors)
    assert errors[0]["response"]["body"]["choices"][0]["message"]["content"].startswith("{")
    assert choice(text)["finish_reason"] == "length" and choice(boolean)


@contextlib.contextmanager
def picture_host(failures):
    """Each path first fails in the ways that `failures` lists for it. Yields the address, and when each was asked."""
    asked = collections.defaultdict(list)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path[1:].partition("?")[0]
            asked[name].append(time.monotonic())
            status = [*failures[name], 200][len(asked[name]) - 1]
            self.send_response(200 if status == "dropped" else status)
            self.send_header("Content-Length", str(len(PNG)))
            self.send_header("Retry-After", "1" if status == 429 else "0")
            self.end_headers()
            self.wfile.write(PNG[:20] if status == "dropped" else PNG)

    with serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as host:
        yield f"http://127.0.0.1:{host.server_port}", asked


def test_a_fetch_is_retried_with_backoff_if_its_failure_may_pass(tmp_path, output):
    failures = {"busy": [503, 500], "limited": [429], "dropped": ["dropped"], "missing": [404]}
    with picture_host(failures) as (url, asked):
        lines = [line(name, messages=messages(f"{url}/{name}?token=secret")) for name in failures]
        result = attempt(source := write(tmp_path / "in.jsonl", lines), output)
        *answers, missing = read(output)
        assert all(map(choice, answers)) and "404" in missing["error"]["message"]
        assert [len(asked[name]) for name in failures] == [3, 2, 2, 1]
        assert asked["busy"][2] - asked["busy"][1] >= 0.5 and asked["limited"][1] - asked["limited"][0] >= 1
        assert "secret" not in result.stderr + output.read_text()
        *kept, found = batch(source, output)
        assert kept == answers and choice(found)
