"""Pictures by address. Every URL here leads to a server on loopback that this file starts, or to its own files."""

import contextlib
import gzip
import os
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from reference.server import serve
from tests.support.batch import batch, choice, line, message, write
from tests.support.checkpoints import TINY
from tests.support.launch import LIMIT_SECONDS, failure, run, wait_for
from tests.support.loopback import serving
from tests.support.pictures import PNG, encode, messages, post, refusal, seen
from tests.support.probes import connect

FETCH_SECONDS = 2
SIDE_BY_SIDE = 4
NO_PROXY = {"NO_PROXY": "*", "no_proxy": "*"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        route, _, rest = self.path[1:].partition("/")
        with contextlib.suppress(ConnectionError):
            getattr(self, f"serve_{route}")(rest)

    def begin(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def serve_picture(self, padding):
        self.begin(200, content_type="text/plain")
        self.wfile.write(PNG + bytes(int(padding or 0)))

    def serve_compressed(self, rest):
        coding, _, padding = rest.partition("/")
        compress = {"gzip": gzip.compress, "deflate": zlib.compress}[coding]
        body = compress(PNG + bytes(int(padding or 0)))
        self.begin(200, content_encoding=coding, content_length=len(body))
        self.wfile.write(body)

    def serve_hops(self, left):
        self.begin([301, 302, 303, 307, 308][int(left) % 5], location="/picture" if left == "1" else int(left) - 1)

    def serve_redirect(self, target):
        self.begin(302, location=target)

    def serve_missing(self, _):
        self.begin(404)

    def serve_broken(self, _):
        self.begin(200, content_length=len(PNG))
        self.wfile.write(PNG[:100])

    def serve_silent(self, _):
        self.rfile.read(1)

    def serve_dripping(self, _):
        self.begin(200)
        while True:
            self.wfile.write(b"\0")
            time.sleep(0.05)

    def serve_endless(self, _):
        self.begin(200)
        while True:
            self.wfile.write(bytes(1 << 16))

    def serve_together(self, _):
        self.server.barrier.wait(LIMIT_SECONDS)
        self.serve_picture("")

    def log_message(self, *_):
        pass


class Host(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.connections = 0
        self.barrier = threading.Barrier(SIDE_BY_SIDE)

    def verify_request(self, *_):
        self.connections += 1
        return True


@pytest.fixture
def host():
    with serving(Host()) as server:
        yield server


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    for name in ["media/a b.png", "media/inner/deep.png", "media-private/beside.png", "outside.png"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(PNG)
    (root / "media/link-in.png").symlink_to("inner/deep.png")
    (root / "media/link-out.png").symlink_to("../outside.png")
    (root / "media/up").symlink_to("..")
    (root / "media/large.png").write_bytes(PNG + bytes(2 << 20))
    os.mkfifo(root / "media/pipe")
    return root / "media"


@pytest.fixture(scope="module")
def server(folder):
    access = ["--allowed-media-domains", "127.0.0.1", "--allowed-local-media-path", folder]
    limits = ["--image-fetch-timeout", str(LIMIT_SECONDS), "--max-body-bytes", "1M"]
    with serve(TINY, "--dtype", "float32", *access, *limits, env=NO_PROXY) as server:
        yield server


@pytest.fixture(scope="module")
def impatient():
    """It fetches only what never arrives, since on a busy machine a sound fetch could miss its time-out too."""
    flags = ["--allowed-media-domains", "127.0.0.1", "--image-fetch-timeout", str(FETCH_SECONDS)]
    with serve(TINY, *flags, env=NO_PROXY) as server:
        yield server


def test_a_fetched_picture_equals_the_same_one_inline(server, host):
    assert seen(server, f"{host.url}/picture") == seen(server, encode(PNG))
    [(_, headers)] = host.requests
    assert headers["User-Agent"].startswith("tapetum/")


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_a_compressed_reply_is_read_and_counts_at_its_full_size(server, host, coding):
    assert seen(server, f"{host.url}/compressed/{coding}") == seen(server, encode(PNG))
    assert "--max-body-bytes" in refusal(post(server, messages(f"{host.url}/compressed/{coding}/{2 << 20}")))


def test_five_redirects_are_followed_and_no_more(server, host):
    assert seen(server, f"{host.url}/hops/5") == seen(server, encode(PNG))
    host.requests.clear()
    assert "redirects" in refusal(post(server, messages(f"{host.url}/hops/6")), 422)
    assert len(host.requests) == 6


def test_vllms_variable_turns_redirects_off(host):
    flags = ["--allowed-media-domains", "127.0.0.1", "--image-fetch-timeout", str(LIMIT_SECONDS)]
    with serve(TINY, *flags, env={"VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0"}) as server:
        assert "follows no redirects" in refusal(post(server, messages(f"{host.url}/hops/1")), 422)
    assert len(host.requests) == 1


def test_a_redirect_to_a_host_that_is_not_allowed_is_not_followed(server, host):
    url = f"{host.url}/redirect/http://localhost:{host.server_port}/picture"
    assert "--allowed-media-domains" in refusal(post(server, messages(url)))
    assert host.connections == 1


def test_a_redirect_to_a_file_is_not_followed(server, host, folder):
    url = f"{host.url}/redirect/{(folder / 'inner/deep.png').as_uri()}"
    assert "not http" in refusal(post(server, messages(url)), 422)


def test_an_allowed_name_in_front_of_the_host_allows_nothing(server, host):
    url = f"http://127.0.0.1@localhost:{host.server_port}/picture"
    assert "--allowed-media-domains" in refusal(post(server, messages(url)))
    assert host.connections == 0


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"])
def test_loopback_is_refused_by_default_without_connecting(tiny, host, name):
    message = refusal(post(tiny, messages(f"http://{name}:{host.server_port}/picture")))
    assert "picture 1" in message and "private" in message and "--allowed-media-domains" in message
    assert host.connections == 0


@pytest.mark.parametrize(("route", "cause"), [("missing", "404"), ("broken", "could not be fetched")])
def test_a_failed_fetch_gives_its_place_and_cause_but_not_its_url(server, host, route, cause):
    message = refusal(post(server, messages(encode(PNG), f"{host.url}/{route}/?signature=hush")), 422)
    assert "picture 2" in message and cause in message and "hush" not in message


@pytest.mark.parametrize("route", ["silent", "dripping"])
def test_a_slow_reply_is_given_up(impatient, host, route):
    """The host never finishes, so only the time-out can end the request."""
    response = post(impatient, messages(f"{host.url}/{route}"))
    assert "--image-fetch-timeout" in refusal(response, 422)
    assert f"more than {FETCH_SECONDS}s" in refusal(response, 422)


def test_a_client_that_leaves_stops_its_fetches(host):
    flags = ["--allowed-media-domains", "127.0.0.1", "--image-fetch-timeout", "3600", "--max-concurrent-requests", "1"]
    with serve(TINY, *flags, env=NO_PROXY) as server:
        with connect(server, {"messages": messages(*[f"{host.url}/silent"] * 20)}):
            wait_for(lambda: len(host.requests) == 16)
        wait_for(lambda: post(server, messages(encode(PNG))).status_code == 200)
    assert host.connections == 16


def test_an_endless_reply_is_cut_off(server, host):
    assert "--max-body-bytes" in refusal(post(server, messages(f"{host.url}/endless")))


def test_the_pictures_of_a_request_share_one_byte_limit(server, host):
    url = f"{host.url}/picture/400000"
    assert post(server, messages(url, url)).status_code == 200
    assert "--max-body-bytes" in refusal(post(server, messages(url, url, url)))


def test_the_prompts_of_a_request_share_that_limit_too(server, host):
    prompts = [f"![]({host.url}/picture/400000)"] * 3
    response = server.http.post("/v1/completions", json={"prompt": prompts, "max_tokens": 1})
    assert "--max-body-bytes" in refusal(response)


def test_pictures_are_fetched_side_by_side(server, host):
    """The host answers none of them until it has been asked for all."""
    urls = [f"{host.url}/together/{index}" for index in range(SIDE_BY_SIDE)]
    assert seen(server, *urls) == seen(server, *[encode(PNG)] * SIDE_BY_SIDE)


@pytest.mark.parametrize("path", ["a%20b.png", "inner/deep.png", "link-in.png", "inner/../a%20b.png"])
def test_a_file_inside_the_folder_is_read(server, folder, path):
    assert seen(server, f"{folder.as_uri()}/{path}") == seen(server, encode(PNG))


def test_whatever_is_not_a_file_inside_the_folder_gets_one_answer(server, folder):
    outside = ["../outside.png", "%2e%2e/outside.png", "..%2foutside.png", "../media-private/beside.png"]
    others = ["link-out.png", "up/outside.png", "../absent.png", "absent.png", "inner", "pipe"]
    [answer] = {refusal(post(server, messages(f"{folder.as_uri()}/{path}"))) for path in outside + others}
    assert "--allowed-local-media-path" in answer


def test_a_file_counts_against_the_byte_limit(server, folder):
    assert "--max-body-bytes" in refusal(post(server, messages((folder / "large.png").as_uri())))


def test_files_are_refused_by_default(tiny, folder):
    assert "--allowed-local-media-path" in refusal(post(tiny, messages((folder / "inner/deep.png").as_uri())))


def test_a_batch_reads_any_source_unless_they_are_limited(tmp_path, host, folder):
    files = [folder / "inner/deep.png", folder.parent / "outside.png"]
    urls = [f"{host.url}/picture", f"http://localhost:{host.server_port}/picture", *(file.as_uri() for file in files)]
    source = write(tmp_path / "in.jsonl", (line(url, messages=messages(url)) for url in urls))
    assert all(map(choice, batch(source, tmp_path / "any.jsonl")))
    flags = ["--allowed-media-domains", "127.0.0.1", "--allowed-local-media-path", folder]
    named, unnamed, inside, outside = batch(source, tmp_path / "limited.jsonl", *flags)
    assert choice(named) and choice(inside)
    assert "--allowed-media-domains" in message(unnamed) and "--allowed-local-media-path" in message(outside)
    for only, answered in [(flags[:2], [True, False, True, True]), (flags[2:], [True, True, True, False])]:
        records = batch(source, tmp_path / f"{only[0]}.jsonl", *only)
        assert [record["error"] is None for record in records] == answered


def test_a_url_is_shown_with_its_host_and_path_and_without_its_secrets(host):
    url = host.url.replace("//", "//user:hush@") + "/missing/logo@2x.png?key=hush@hush#hush"
    shown = failure(run("count", TINY, url))
    assert f'"{host.url}/missing/logo@2x.png"' in shown and "hush" not in shown
