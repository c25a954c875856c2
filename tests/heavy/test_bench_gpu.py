"""The logic of bench/gpu, on the CPU with a tiny shape."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bench.gpu import families, load, timeline, timing
from bench.gpu.report import Report, Row
from bench.gpu.timeline import Activity, Gap, Usage
from reference.server import BINARY, ROOT
from tests.support.checkpoints import FAMILIES
from tests.support.launch import LIMIT_SECONDS

# `transformers` cannot share the tests' environment: `text-generation` holds `huggingface_hub` back.
TORCH_PYTHON = os.environ.get("TAPETUM_TORCH_PYTHON", ROOT / ".venv-torch/bin/python")

# This stands in for the binary. It notes each start, and its first server passes a health check and then hangs.
HANGING_BINARY = """
import http.server, os, sys, time
from pathlib import Path

starts = Path(sys.argv[0]).with_name("starts")
is_first = not starts.exists()
with starts.open("a") as file:
    print(os.getpid(), file=file)
if not is_first:
    os.execv(BINARY, [BINARY, *sys.argv[1:]])

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        print("last words before the hang", file=sys.stderr, flush=True)
        time.sleep(3600)

http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The checkpoint is written once, by the first test that needs it."""
    return tmp_path_factory.mktemp("bench")


@pytest.fixture
def bench(tmp_path, folder):
    def run(*arguments, binary=BINARY):
        command = [TORCH_PYTHON, "-m", "bench.gpu", "--shape", "tiny", "--device", "cpu"]
        command += ["--limit", str(LIMIT_SECONDS), "--setup-limit", str(LIMIT_SECONDS)]
        command += ["--out", tmp_path / "out", "--folder", folder, *arguments]
        env = os.environ | {"HF_HUB_OFFLINE": "1", "TAPETUM": str(binary)}
        return subprocess.run(
            command, cwd=ROOT, env=env, capture_output=True, encoding="utf-8", timeout=3 * LIMIT_SECONDS
        )

    return run


def executable(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


def rows(output, start):
    """The other cells of each table row whose first cell starts so."""
    return [line[2:-2].split(" | ")[1:] for line in output.splitlines() if line.startswith(f"| {start}")]


def row(output, start):
    [cells] = rows(output, start)
    return cells


def stages_run(output):
    return re.findall(r"^## (\S+)$", output, re.MULTILINE)


def is_running(pid):
    return Path(f"/proc/{pid}").exists()


def test_it_checks_the_families_and_prints_every_target(bench, tmp_path):
    result = bench("--families", "qwen2_vl", "llama")
    assert result.returncode == 0, result.stdout + result.stderr
    for family in ["qwen2_vl", "llama"]:
        *gaps, verdict = row(result.stdout, family)
        float32, bfloat16, float16 = map(float, gaps)
        assert verdict == "ok" and float32 < 1e-4 and float32 < float16 < bfloat16
    for measure in ["Prompt tokens", "Log-probability gap", "The same request alone and in a batch"]:
        assert row(result.stdout, measure)[-1] == "met"
    timings = {"First token": 1, "Decode, one stream": 3, "Decode, 4 streams": 4, "4 requests at once": 2}
    timings["Experts and recurrent layers"] = 2
    for measure, count in timings.items():
        figures = [float(cells[0].split()[0]) for cells in rows(result.stdout, measure)]
        assert len(figures) == count and min(figures) > 0
    assert row(result.stdout, "Against batched `generate`")[0].endswith("× as fast")
    # Two layers (q and o, k and v, the MLP, biases and norms), the head, and the cache halfway through the answer.
    weights = 2 * (2 * 48 * 48 + 2 * 48 * 24 + 3 * 48 * 88 + 96 + 2 * 48) + 4096 * 48
    cache = 2 * 2 * 24 * (int(row(result.stdout, "Prompt tokens")[0]) + 64)
    [megabytes] = set(re.findall(r"\((\S+) MB a token\)", result.stdout))
    assert float(megabytes) == pytest.approx(2 * (weights + cache) / 1e6, rel=1e-4)

    assert "profile: skipped, because it needs a card" in result.stdout
    assert result.stdout.count("Set-up: server start") == 1
    assert (tmp_path / "out/results.md").read_text(encoding="utf-8") == result.stdout


def test_stages_can_be_chosen_and_the_checkpoint_is_kept(bench):
    result = bench("--stages", "batch", "first-token")
    assert result.returncode == 0, result.stdout + result.stderr
    assert stages_run(result.stdout) == ["first-token", "batch"]

    result = bench("--stages", "families", "decode", "--families", "llama", "--dtypes", "float16")
    assert result.returncode == 0, result.stdout + result.stderr
    assert stages_run(result.stdout) == ["families", "decode"]
    assert row(result.stdout, "Family") == ["float16", "Result"]
    assert "those of an earlier run" in result.stdout


def test_a_failed_stage_is_reported_and_the_next_still_runs(bench):
    result = bench("--device", "cuda:99", "--stages", "operations", "families", "--families", "llama")
    assert result.returncode == 1 and "`tapetum doctor` failed" in result.stdout
    assert "the server failed" in row(result.stdout, "llama")[-1]
    assert "Failed: operations, families" in result.stdout


def test_a_hung_stage_is_killed_with_its_children(bench, tmp_path):
    script = f"""#!/bin/sh
        [ "$1" = doctor ] || exec "{BINARY}" "$@"
        echo "norms: ok"
        sleep 3600 &
        echo $$ $! > "{tmp_path}/pids"
        wait
    """
    binary = executable(tmp_path / "tapetum", script)
    start = time.monotonic()
    result = bench(
        "--stages", "operations", "families", "--families", "llama", "--limit", "operations=5", binary=binary
    )
    assert result.returncode == 1 and time.monotonic() - start < LIMIT_SECONDS
    results = (tmp_path / "out/results.md").read_text(encoding="utf-8")
    assert "norms: ok" in results and "operations: cut off at its limit of 5 s" in results
    assert row(results, "llama")[-1] == "ok"
    assert not any(map(is_running, (tmp_path / "pids").read_text().split()))


def test_a_hung_server_is_replaced_and_earlier_results_and_its_log_survive(bench, tmp_path):
    doctor = "import sys\nif sys.argv[1] == 'doctor': sys.exit(print('norms: ok'))"
    binary = executable(tmp_path / "tapetum", f"#!{sys.executable}\nBINARY = {BINARY!r}\n{doctor}\n{HANGING_BINARY}")
    result = bench(
        "--stages", "operations", "first-token", "decode", "batch", "--limit", "first-token=5", binary=binary
    )
    assert result.returncode == 1, result.stdout + result.stderr
    results = (tmp_path / "out/results.md").read_text(encoding="utf-8")
    assert "operations: passed" in results and "first-token: cut off at its limit of 5 s" in results
    assert "decode: passed" in results and "Failed: first-token (" in results
    assert "last words before the hang" in (tmp_path / "out/server.log").read_text()
    servers = (tmp_path / "starts").read_text().split()
    assert len(servers) == 2 and not any(map(is_running, servers))


def test_a_server_that_cannot_start_is_tried_once(bench, tmp_path):
    result = bench("--stages", "first-token", "decode", "--server-flags", "--no-such-flag")
    assert result.returncode == 1 and "decode: failed: it needs the set-up that failed above" in result.stdout
    assert "unknown flag --no-such-flag" in result.stdout
    assert (tmp_path / "out/server.log").read_text().count("$ tapetum serve") == 1


def test_every_process_gets_the_kernels_and_only_the_timed_server_gets_the_flags(bench, tmp_path):
    script = f"""#!/bin/sh
        echo "$TAPETUM_KERNELS $*" >> "{tmp_path}/starts"
        unset TAPETUM_KERNELS
        exec "{BINARY}" "$@"
    """
    arguments = ["--stages", "operations", "families", "first-token", "--families", "llama", "--dtypes", "float32"]
    arguments += ["--kernels", tmp_path, "--server-flags", "--max-num-seqs 7"]
    result = bench(*arguments, binary=executable(tmp_path / "tapetum", script))
    assert result.returncode == 0, result.stdout + result.stderr
    starts = (tmp_path / "starts").read_text().splitlines()
    assert all(start.startswith(f"{tmp_path.resolve()} ") for start in starts)
    assert ["--max-num-seqs 7" in start for start in starts] == [False, False, True]


def test_only_a_missed_binding_target_fails(tmp_path):
    report = Report(tmp_path)
    assert not report.add(Row("First token", "61 ms", "60 ms", met=False))
    assert report.add(Row("First token", "61 ms", "60 ms", met=False, binding=False))
    assert report.add(Row("First token", "59 ms", "60 ms", met=True))
    assert report.add(Row("First token", "59 ms"))


def test_each_wrong_family_is_named_and_the_rest_still_run(tmp_path, monkeypatch, capsys):
    def change_prompt(case):
        case["prompt_token_ids"][0] += 1

    def change_answer(case):
        case["steps"][-1]["token"] += 1

    def shift_log_probabilities(case):
        for step in case["steps"]:
            step["top"] = {token: value + 2e-4 for token, value in step["top"].items()}

    changes = {"prompt": change_prompt, "answer": change_answer, "shifted": shift_log_probabilities}
    for name in ["broken", *changes, "sound"]:
        shutil.copytree(FAMILIES / "llama", tmp_path / name)
    (tmp_path / "broken/checkpoint/config.json").unlink()
    for name, change in changes.items():
        recorded = json.loads((tmp_path / name / "cases.json").read_text())
        change(recorded["cases"][0])
        (tmp_path / name / "cases.json").write_text(json.dumps(recorded))
    monkeypatch.setattr(families, "FIXTURES", tmp_path)

    assert not families.report_families(Report(tmp_path), ["broken", *changes, "sound"], "cpu", ["float32", "float16"])
    table = capsys.readouterr().out
    assert row(table, "broken") == ["-", "-", "float32: the server failed, float16: the server failed"]
    assert row(table, "prompt")[-1].startswith("float32: prompt tokens differ (text alone)")
    assert row(table, "answer")[-1] == "float32: answers differ (text alone)"
    assert row(table, "shifted")[-1] == "float32: gap too wide (text alone)"
    assert row(table, "sound")[-1] == "ok"


def test_a_token_arrives_with_the_last_byte_of_its_event():
    def chunk(event):
        data = f"data: {json.dumps(event)}\n\n".encode()
        return b"%x\r\n%s\r\n" % (len(data), data)

    head = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
    one = chunk({"choices": [{"token_ids": [7]}]})
    two = chunk({"choices": [{"token_ids": [8, 9]}]})
    usage = chunk({"choices": [], "usage": {"prompt_tokens": 5}})
    pieces = [head + one + two[:10], two[10:], usage + b"0\r\n\r\n"]
    assert load.parse(pieces, [1, 2, 3], tokens=3) == load.Stream(prompt_tokens=5, arrivals=[1, 2, 2])
    with pytest.raises(RuntimeError, match="asked for 3 tokens, got 1"):
        load.parse(pieces[:1], [1], tokens=3)
    with pytest.raises(RuntimeError, match="the stream failed: broken"):
        load.parse([head + chunk({"error": "broken"})], [1], tokens=3)
    with pytest.raises(RuntimeError, match="503"):
        load.parse([b"HTTP/1.1 503 Service Unavailable\r\n\r\n"], [1], tokens=3)


def test_the_rate_counts_only_the_time_in_which_all_streams_decode():
    early = load.Stream(prompt_tokens=1, arrivals=[0, 10, 20, 21, 22, 23])
    late = load.Stream(prompt_tokens=1, arrivals=[20, 21, 22, 23, 23.5, 24])
    assert timing.decode_window([early, late]) == timing.Window(start=20, end=23, tokens=6, steps=3)


def test_overlapping_kernels_are_charged_once_and_gaps_are_named():
    activities = [
        Activity("product", "8,1,1", 130, 160),  # It is launched early, and waits for the norm.
        Activity("norm", "1,1,1", 110, 140),
        Activity("copy", "1 KiB", 135, 150),  # It is wholly hidden.
        Activity("product", "8,1,1", 180, 190),
        Activity("product", "4,1,1", 195, 230),  # It outlasts the window.
        Activity("earlier", "1,1,1", 50, 100),
        Activity("later", "1,1,1", 240, 250),
    ]
    summary = timeline.summarize(activities, 100, 200)
    assert summary.usage == {
        ("norm", "1,1,1"): Usage(count=1, duration=30, exclusive=30),
        ("product", "8,1,1"): Usage(count=2, duration=40, exclusive=30),
        ("copy", "1 KiB"): Usage(count=1, duration=15, exclusive=0),
        ("product", "4,1,1"): Usage(count=1, duration=35, exclusive=5),
    }
    assert summary.gaps == [
        Gap(start=60, length=20, before="product", after="product"),
        Gap(start=0, length=10, before="the window's start", after="norm"),
        Gap(start=90, length=5, before="product", after="product"),
    ]
    assert summary.idle + sum(usage.exclusive for usage in summary.usage.values()) == summary.length == 100


def test_a_profile_gives_each_kernel_by_step_and_folds_the_rarest_grids(monkeypatch):
    monkeypatch.setattr(timeline, "SHOWN_KERNELS", 1)
    activities = [
        Activity("product", "8,1,1", 0, 4_000_000),
        Activity("norm", "1,1,1", 4_000_000, 5_000_000),
        Activity("norm", "2,1,1", 5_000_000, 7_000_000),
    ]
    text = timeline.render("Decode", timeline.summarize(activities, 0, 10_000_000), steps=2)
    assert "10.00 ms, of which the card is idle for 3.00 ms (30.0%)" in text
    assert row(text, "product") == ["8,1,1", "1", "4000.0", "4000.0", "4.000", "40.0%", "2000.0"]
    assert row(text, "norm") == ["other grids", "2", "1500.0", "1500.0", "3.000", "30.0%", "1500.0"]
    assert row(text, "3000.0") == ["7.00", "norm", "the window's end"]
