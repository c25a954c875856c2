"""No answer depends on stderr, and one that stdout does not take is a failure."""

import contextlib
import fcntl
import os
import subprocess
import sys

import httpx
import pytest

from reference.server import BINARY, free_port
from tests.support.batch import choice, line, read, write
from tests.support.checkpoints import TINY
from tests.support.launch import HELLO, LIMIT_SECONDS, PICTURE, environment, run, wait_for

ASK = ["run", TINY, "Hello", "--max-tokens", "4"]


@contextlib.contextmanager
def broken(name, kind):
    """The arguments of `Popen` that break the stream `name`."""
    if kind == "closed":
        yield {"preexec_fn": lambda: os.close({"stdout": 1, "stderr": 2}[name])}
    elif kind == "full disk":
        with open("/dev/full", "wb") as full:
            yield {name: full}
    else:
        ends = os.pipe()
        with open(ends[0], "rb") as reader, open(ends[1], "wb", buffering=0) as writer:
            if kind == "reader gone":
                reader.close()
            else:
                writer.write(bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
            yield {name: writer}


@pytest.fixture(params=["closed", "full disk", "reader gone", "never read"])
def no_log(request):
    with broken("stderr", request.param) as options:
        yield options


def finish(command, **options):
    return subprocess.run(command, env=environment({}), input=b"", timeout=LIMIT_SECONDS, **options)


def test_a_server_answers_and_stops_without_its_log(no_log):
    port = free_port()
    with (
        subprocess.Popen([BINARY, "serve", TINY, "--port", str(port)], env=environment({}), **no_log) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=LIMIT_SECONDS) as http,
    ):

        def is_up():
            with contextlib.suppress(httpx.TransportError):
                return http.get("/health").status_code == 200

        try:
            wait_for(is_up)
            replies = [http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 2}) for _ in range(20)]
            assert [reply.status_code for reply in replies] == [200] * 20
            server.terminate()
            assert server.wait(LIMIT_SECONDS) == 0
        finally:
            server.kill()


def test_run_answers_without_its_log(no_log):
    result = finish([BINARY, *ASK], stdout=subprocess.PIPE, **no_log)
    assert (result.returncode, result.stdout.decode()) == (0, run(*ASK).stdout)
    assert finish([BINARY, "run", "/no/where", "Hello"], **no_log).returncode == 1


@pytest.mark.parametrize("program", [[BINARY], [sys.executable, "-m", "tapetum"]], ids=["binary", "python"])
def test_a_batch_answers_without_its_log(no_log, tmp_path, program):
    source = write(tmp_path / "in.jsonl", map(line, "abc"))
    output = tmp_path / "out.jsonl"
    command = [*program, "batch", TINY, "-i", source, "-o", output, "--log-level", "info"]
    assert finish(command, **no_log).returncode == 0
    assert len([choice(record) for record in read(output)]) == 3


def test_python_answers_without_its_log_and_progress_bar(no_log):
    script = f"""
from tapetum import LLM, SamplingParams
print(len(LLM({str(TINY)!r}, log_level="info").generate(["a", "b"], SamplingParams(max_tokens=2))))
"""
    result = finish([sys.executable, "-c", script], stdout=subprocess.PIPE, **no_log)
    assert (result.returncode, result.stdout) == (0, b"2\n")


@pytest.mark.parametrize("kind", ["closed", "full disk", "reader gone"])
def test_an_answer_that_stdout_does_not_take_is_a_failure(kind, tmp_path):
    PICTURE.save(photo := tmp_path / "a.png")
    for arguments in [ASK, ["count", TINY, photo]]:
        with broken("stdout", kind) as options:
            result = finish([BINARY, *arguments], stderr=subprocess.PIPE, **options)
        if kind == "reader gone":
            assert (result.returncode, result.stderr) == (141, b"")
        else:
            assert result.returncode == 1 and b"could not write to stdout" in result.stderr
