"""HTTPS, a proxy's root path, and the limit on open files."""

import re
import socket
import ssl
import subprocess
from pathlib import Path

import httpx
import pytest

from reference.server import BINARY, free_port
from tests.support.checkpoints import TINY
from tests.support.launch import CHAT, HELLO, LIMIT_SECONDS, environment, events, failure, launch, ok, run, wait_for

BODY = {"messages": HELLO, "max_tokens": 2}


def make_certificate(folder, name):
    certificate = folder / f"{name}.crt"
    key = folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-subj", "/CN=test", "-days", "1"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


@pytest.mark.parametrize("is_one_file", [False, True])
def test_https(tmp_path, is_one_file):
    certificate, key = make_certificate(tmp_path, "server")
    (both := tmp_path / "both.pem").write_text(key.read_text() + certificate.read_text(), newline="\r\n")
    flags = ["--ssl-certfile", both] if is_one_file else ["--ssl-certfile", certificate, "--ssl-keyfile", key]
    port = free_port()
    trust = ssl.create_default_context(cafile=certificate)
    url = f"https://127.0.0.1:{port}"
    command = [BINARY, "serve", TINY, "--port", str(port), *flags]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(command, stderr=log, env=environment({})) as process,
        httpx.Client(base_url=url, verify=trust, trust_env=False, timeout=LIMIT_SECONDS) as http,
    ):
        try:
            wait_for(lambda: process.poll() is not None or f"listening on {url}" in Path(log.name).read_text())
            # A client that never begins its handshake holds up no other.
            with socket.create_connection(("127.0.0.1", port)):
                assert ok(http.post(CHAT, json=BODY))["usage"]["completion_tokens"] == 2
                assert events(http.post(CHAT, json=BODY | {"stream": True}))[-1] == "[DONE]"
            with pytest.raises(httpx.TransportError):
                http.get(f"http://127.0.0.1:{port}/health")
            process.terminate()
            assert process.wait(LIMIT_SECONDS) == 0
        finally:
            process.kill()


def test_a_bad_certificate_or_key_is_named(tmp_path):
    certificate, key = make_certificate(tmp_path, "server")
    _, other_key = make_certificate(tmp_path, "other")
    cases = [
        (["--ssl-keyfile", key], "needs --ssl-certfile"),
        (["--ssl-certfile", certificate], "no private key"),
        (["--ssl-certfile", key, "--ssl-keyfile", key], "no certificate"),
        (["--ssl-certfile", tmp_path / "absent.crt"], "absent.crt"),
        (["--ssl-certfile", certificate, "--ssl-keyfile", other_key], "other.key cannot be used with"),
    ]
    for flags, cause in cases:
        assert cause in failure(run("serve", TINY, *flags, "--port", 0))


def test_routes_answer_with_and_without_the_root_path():
    key = {"Authorization": "Bearer secret"}
    with launch("serve", TINY, "--root-path", "models/vision/", "--api-key", "secret") as server:
        for root in ["", "/models/vision"]:
            ok(server.http.post(root + CHAT, json=BODY, headers=key))
            assert server.http.post(root + CHAT, json=BODY).status_code == 401
            assert server.http.get(f"{root}/health").status_code == 200
            assert server.http.get(root, headers={"Accept": "text/html"}).headers["location"] == "/models/vision/ui"
        assert server.http.get("/models/visionary/health", headers=key).status_code == 404
        assert ok(server.http.get("/openapi.json", headers=key))["servers"] == [{"url": "/models/vision"}]
    assert "expected the path" in run("serve", TINY, "--root-path", "https://llm.example/a").stderr


def test_the_soft_limit_on_open_files_is_raised():
    script = 'ulimit -Sn 100; ulimit -Hn 900; exec "$0" "$@"'
    with launch("-c", script, BINARY, "serve", TINY, program="/bin/sh") as server:
        limits = Path(f"/proc/{server.process.pid}/limits").read_text()
    assert re.search(r"Max open files +900 +900 ", limits)
