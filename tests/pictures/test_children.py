"""The processes that render pages: their limits, their number and their end."""

import contextlib
import os
import shutil
import signal
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from reference.server import BINARY
from tests.support.checkpoints import TINY
from tests.support.documents import INVOICE, endless, pdf, previews, refusal_of, stream
from tests.support.launch import launch, ok, wait_for
from tests.support.pictures import encode, messages, post

SERVE = ["serve", TINY, "--threads", "1"]


def status(process_id):
    """The fields of /proc/PID/stat from the third on. A process that has ended has none."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()
        if fields[0] != "Z":
            return fields
    return []


def children(server):
    running = (int(name) for name in os.listdir("/proc") if name.isdigit())
    return [child for child in running if status(child)[1:2] == [str(server.process.pid)]]


def renderer_at_work(server):
    """Waits for a child that has taken a third of a second of CPU time."""

    def busy():
        return [child for child in children(server) if sum(map(int, status(child)[11:13])) > 33]

    wait_for(busy)
    return busy()[0]


def ask(server, data, **fields):
    return post(server, messages(encode(data)), **fields)


@pytest.fixture(scope="module")
def server():
    with launch(*SERVE) as server:
        yield server


def test_an_endless_page_fails_only_its_own_request(server):
    with ThreadPoolExecutor() as threads:
        refused = threads.submit(refusal_of, server, endless(), pages="1")
        wait_for(lambda: len(children(server)) > 0)
        ok(ask(server, pdf(INVOICE)))
        assert not refused.done()
        assert "page 1 of document 1 takes longer to decode than the time limit of 10 seconds" in refused.result()
    ok(ask(server, endless(), media_io_kwargs={"pdf": {"pages": "2"}}))


def test_a_page_that_inflates_to_gigabytes_fails_only_its_own_request(server):
    compressor = zlib.compressobj()
    start = compressor.compress(bytes(1 << 24)) + compressor.flush(zlib.Z_FULL_FLUSH)
    block = compressor.compress(bytes(1 << 24)) + compressor.flush(zlib.Z_FULL_FLUSH)
    bomb = pdf(stream(start + block * 63, "/Filter/FlateDecode"))
    assert "more memory to decode than the limit of 768 MB" in refusal_of(server, bomb)
    ok(ask(server, pdf(INVOICE)))


def test_many_files_share_a_few_children_which_end_with_their_requests(server):
    most = 3 + min(max(os.cpu_count() // 8, 2), 8)
    with ThreadPoolExecutor(24) as threads:
        replies = [threads.submit(ask, server, pdf(f"{INVOICE} % {index}", INVOICE)) for index in range(24)]
        while not all(reply.done() for reply in replies):
            # A child that ends while the list is made could be counted beside its successor.
            assert len(set(children(server)) & set(children(server))) <= most
    for reply in replies:
        ok(reply.result())
    wait_for(lambda: not children(server))


def test_a_long_file_is_sent_to_its_children_once(server):
    """Each copy of the file costs a child page faults, which the kernel adds up for its parent."""

    def faults_of_children(data):
        wait_for(lambda: not children(server))
        before = int(status(server.process.pid)[8])
        previews(server, data, dpi=18)
        wait_for(lambda: not children(server))
        return int(status(server.process.pid)[8]) - before

    ballast = [stream(bytes(8 << 20))]
    assert faults_of_children(pdf(*[INVOICE] * 20, objects=ballast)) < 3 * faults_of_children(
        pdf(INVOICE, objects=ballast)
    )


def test_a_child_ends_when_the_server_is_killed():
    with launch(*SERVE) as server, ThreadPoolExecutor() as threads:
        reply = threads.submit(previews, server, endless(), pages="1")
        child = renderer_at_work(server)
        server.process.send_signal(signal.SIGKILL)
        ticks = []
        while fields := status(child):
            ticks = fields[11:13]
        # Its own time limit would have ended it after 1,000.
        assert sum(map(int, ticks)) < 500
        assert isinstance(reply.exception(), httpx.TransportError)


def test_pages_are_rendered_after_the_binary_is_replaced(tmp_path):
    binary = Path(shutil.copy(BINARY, tmp_path))
    with launch(*SERVE, program=binary) as server:
        binary.unlink()
        binary.write_text("no program")
        ok(ask(server, pdf(INVOICE)))


def test_pages_are_rendered_under_a_limit_on_address_space():
    with launch("-c", 'ulimit -v 6000000 && exec "$@"', "sh", BINARY, *SERVE, program="/bin/sh") as server:
        ok(ask(server, pdf(INVOICE)))
