"""Inputs for `tapetum batch`, and ways to run it and to read its records."""

import json
import subprocess

from reference.server import BINARY
from tests.support.checkpoints import TINY
from tests.support.launch import CHAT, HELLO, environment, run, wait_for

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}
MODEL = [TINY, "--dtype", "float32"]


def line(custom_id, url=CHAT, **fields):
    """One request of an input file. A chat says hello unless `fields` give its messages."""
    defaults = {"messages": HELLO} if url == CHAT else {}
    body = GREEDY | defaults | fields
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def write(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def read(output):
    content = output.read_bytes()
    assert content.endswith(b"\n") or content == b""
    return [json.loads(line) for line in content.split(b"\n")[:-1]]


def attempt(source, output, *flags, **options):
    return run("batch", *MODEL, "-i", source, "-o", output, *flags, **options)


def batch(source, output, *flags, **options):
    """The records of a run that got to its end. Its status must say whether any is an error."""
    result = attempt(source, output, *flags, **options)
    assert "record(s) written" in result.stderr and result.stdout == "", result.stderr
    records = read(output)
    assert result.returncode == any(record["error"] for record in records), result.stderr
    return records


def ids(records):
    return [record["custom_id"] for record in records]


def choice(record):
    """The first choice of a record that must be an answer."""
    assert (record["error"], record["response"]["status_code"]) == (None, 200), record
    return record["response"]["body"]["choices"][0]


def message(record):
    """The error message of a record that must be a refusal."""
    assert record["response"]["status_code"] == 400, record
    return record["error"]["message"]


def start(source, output, *flags):
    command = [BINARY, "batch", *MODEL, "-i", source, "-o", output, *flags]
    return subprocess.Popen(command, env=environment({}), stderr=subprocess.DEVNULL)


def wait_for_records(process, output, count):
    def is_there():
        assert process.poll() is None, "it ended before it could be stopped"
        return output.exists() and output.read_bytes().count(b"\n") >= count

    wait_for(is_there)
