"""Keep a server on a tiny checkpoint busy with good, bad and abandoned requests, and see that it stays sound.

    python -m bench.soak [--requests 10000] [--clients 64] [--photos 64] [--greedy-seconds 5]
        [--stages mixed photos greedy scaling] [flags for `tapetum serve`]

It starts its own servers on loopback, prints a line for each check, and exits non-zero if one fails. Linux only.
"""

import argparse
import base64
import collections
import functools
import io
import itertools
import json
import re
import socket
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx
from PIL import Image

from bench import greedy
from bench.client import peak_resident_bytes
from reference.cases import Json, text
from reference.pictures import picture
from reference.server import ROOT, Server, serve

CHAT = "/v1/chat/completions"
MIB = 1 << 20
# They are small enough to be full early in the run.
SMALL_CACHES = ["--feature-cache-bytes", "4M", "--max-batch-total-tokens", "16384"]
# The share of the requests after which the caches count as full.
WARM_SHARE = 0.25
MEMORY_GROWTH = 0.05
# Ten times the input may take at most this many times as long.
SLOWDOWN = 15
REPLY_SECONDS = 300
# Beside a greedy client, the bystanders' 99th-percentile wait may be this many times as long.
BYSTANDER_SLOWDOWN = 5
BYSTANDERS = 8
# Bystanders go on for at most this much longer, until a greedy client that reads its replies has had one.
GREEDY_REPLY_SECONDS = 60
STAGES = ["mixed", "photos", "greedy", "scaling"]

Check = tuple[bool, str]  # It says whether it passed, and what was found.
Checks = Iterator[Check]


def encode(image: Image.Image, kind: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return buffer.getvalue()


def chat(files: list[bytes], **fields: object) -> Json:
    urls = ["data:;base64," + base64.b64encode(file).decode() for file in files]
    content = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), text("What is in the picture?")]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "ignore_eos": True} | fields


def good_request(index: int) -> Json:
    """Its picture is like no other, and its answer depends only on `index`."""
    kind = ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"][index % 6]
    file = encode(picture(index, 20 + index % 97, 20 + index % 89), kind)
    return chat([file], max_tokens=1 + index % 23, temperature=index % 2, seed=index, logprobs=True)


@functools.cache
def good_body(index: int) -> bytes:
    """Making one takes nearly as long as answering it, and most are sent twice."""
    return json.dumps(good_request(index)).encode()


def bad_body(index: int) -> bytes:
    png = encode(picture(index, 40, 30), "PNG")
    whole = json.dumps(chat([png]))
    faults = [
        whole[:-20],
        whole.replace("base64,", "base64,!"),
        json.dumps(chat([png[: len(png) // 2]])),
        json.dumps(chat([png, b"%PDF-1.7"])),
        json.dumps(chat([png], n=100_000)),
        json.dumps(chat([png], unread=json.loads("[" * 100 + "]" * 100))),
        whole.replace("What is", "word " * 5000),
    ]
    return faults[index // 10 % len(faults)].encode()


def abandon(server: Server, index: int) -> None:
    """Leaves in the middle of the body, as soon as it is sent, or once the answer has begun."""
    body = json.dumps(good_request(index) | {"max_tokens": 1000, "stream": True}).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    moment = ["in the body", "after the body", "in the answer"][index // 10 % 3]
    if moment == "in the body":
        body = body[: len(body) // 2]
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), REPLY_SECONDS) as client:
        client.sendall(head + body)
        if moment == "in the answer":
            client.recv(1)


def resident_bytes(server: Server) -> int:
    [kibibytes] = re.findall(r"VmRSS:\s+(\d+) kB", Path(f"/proc/{server.process.pid}/status").read_text())
    return int(kibibytes) * 1024


def planned_bytes(server: Server) -> int:
    [plan] = re.findall("memory, at most: (.*)", Path(f"/proc/{server.process.pid}/fd/2").read_text())
    return sum(map(int, re.findall(r"(\d+) MiB", plan))) * MIB


def becomes_idle(server: Server) -> bool:
    gauges = r"^vllm:(?:num_requests_running|num_requests_waiting|kv_cache_usage_perc)\{.*\} (\S+)$"
    for _ in range(100):
        page = server.http.get("/metrics").text
        values = [float(value) for value in re.findall(gauges, page, re.MULTILINE)]
        if values == [0, 0, 0]:
            return True
        time.sleep(0.1)
    return False


def connect(server: Server) -> httpx.Client:
    return httpx.Client(base_url=server.url, timeout=REPLY_SECONDS, trust_env=False, verify=False)


@dataclass
class Outcome:
    """`verdict` begins with "unexpected" if the server did wrong."""

    verdict: str
    choices: object = None


def send(server: Server, http: httpx.Client, index: int) -> Outcome:
    if index % 10 == 3:
        abandon(server, index)
        return Outcome("abandoned")
    is_bad = index % 10 == 8
    body = bad_body(index) if is_bad else good_body(index)
    response = http.post(CHAT, content=body)
    if response.status_code == 503 and "overloaded" in response.text:
        return Outcome("overloaded")
    if response.status_code != (400 if is_bad else 200):
        return Outcome(f"unexpected {response.status_code} to a {'bad' if is_bad else 'good'} request")
    if is_bad:
        return Outcome("refused")
    return Outcome("answered", response.json()["choices"])


def check_memory(memory: list[int]) -> Check:
    """It compares medians over windows, because the requests in flight come and go."""
    warm = memory[int(len(memory) * WARM_SHARE) :]
    window = max(1, len(memory) // 20)
    levels = [statistics.median(warm[start : start + window]) / MIB for start in range(0, len(warm), window)]
    is_flat = max(levels) <= levels[0] * (1 + MEMORY_GROWTH)
    return is_flat, f"memory with full caches: {levels[0]:.1f} MiB at first, {max(levels):.1f} MiB at most"


def check_answers(command: list[str], outcomes: dict[int, Outcome], seconds: float) -> Check:
    """Sends each answered request again, alone, to a server that has no caches and no speculation."""
    answered = {index: outcome.choices for index, outcome in outcomes.items() if outcome.verdict == "answered"}
    deadline = time.monotonic() + seconds
    same = 0
    with serve(*command, "--no-enable-prefix-caching", "--no-speculation") as plain:
        for index, choices in answered.items():
            if time.monotonic() >= deadline:
                break
            reply = plain.http.post(CHAT, content=good_body(index)).json()
            if reply.get("choices") == choices:
                same += 1
    return 0 < same == len(answered), f"{same} of {len(answered)} answers equal those given alone with no cache"


def soak(command: list[str], requests: int, clients: int, seconds: float) -> Checks:
    outcomes: dict[int, Outcome] = {}
    memory: list[int] = []
    deadline = time.monotonic() + seconds
    with serve(*command) as server, ThreadPoolExecutor(clients) as pool:

        def run_client(first: int) -> None:
            with connect(server) as http:
                for index in range(first, requests, clients):
                    if time.monotonic() > deadline:
                        return
                    try:
                        outcomes[index] = send(server, http, index)
                    except (httpx.TransportError, OSError) as error:
                        outcomes[index] = Outcome(f"unexpected {type(error).__name__}")
                    if server.process.poll() is not None:
                        raise RuntimeError(f"the server has ended, with status {server.process.returncode}")
                    memory.append(resident_bytes(server))

        list(pool.map(run_client, range(clients)))
        yield becomes_idle(server), "no request or KV page is left behind"

    verdicts = collections.Counter(outcome.verdict for outcome in outcomes.values())
    is_clean = len(outcomes) == requests and not any(verdict.startswith("unexpected") for verdict in verdicts)
    yield is_clean, f"{len(outcomes)} of {requests} requests from {clients} clients: {dict(verdicts)}"

    yield check_memory(memory)
    yield check_answers(command, outcomes, seconds)


def large_photos(command: list[str], count: int) -> Checks:
    jpeg = encode(picture(0, 1000, 750).resize((8000, 6000)), "JPEG")
    with serve(*command) as server, ThreadPoolExecutor(count) as pool:
        at_rest = resident_bytes(server)

        def ask(index: int) -> int:
            # Bytes after a JPEG's end make it another file, which has to be decoded again.
            with connect(server) as http:
                return http.post(CHAT, json=chat([jpeg + str(index).encode()])).status_code

        statuses = collections.Counter(pool.map(ask, range(count)))
        taken = peak_resident_bytes(server.process.pid) - at_rest
        planned = planned_bytes(server)
    yield set(statuses) == {200}, f"{count} photos of 48 megapixels at once, by status: {dict(statuses)}"
    yield taken <= planned, f"they took {taken // MIB} MiB, and {planned // MIB} MiB were planned"


def bystanders_wait(server: Server, seconds: float, has_seen_enough: Callable[[], bool] = lambda: True) -> float:
    """The 99th percentile of the times that short requests take, in seconds. They go on for at least `seconds`."""
    deadline = time.monotonic() + seconds

    def run_client(first: int) -> list[float]:
        waits: list[float] = []
        with connect(server) as http:
            for index in itertools.count(first, BYSTANDERS):
                waits.append(http.post(CHAT, json=good_request(index)).raise_for_status().elapsed.total_seconds())
                if time.monotonic() > deadline + (0 if has_seen_enough() else GREEDY_REPLY_SECONDS):
                    break
        return waits

    with ThreadPoolExecutor(BYSTANDERS) as pool:
        waits = sorted(itertools.chain.from_iterable(pool.map(run_client, range(BYSTANDERS))))
    return waits[len(waits) * 99 // 100]


def fairness(command: list[str], seconds: float) -> Checks:
    """Each greedy client gets a server of its own, whose peak memory is then that client's doing."""
    statuses: list[int] = []
    jpeg = encode(picture(0, 400, 300).resize((4000, 3000)), "JPEG")
    photos = chat([jpeg + str(index).encode() for index in range(60)])
    with greedy.server_settings() as (flags, variables):
        command = [*command, *flags, "--fit-images"]
        with serve(*command, env=variables) as server:
            alone = bystanders_wait(server, seconds)
        for name, start in greedy.clients(photos, statuses).items():
            with serve(*command, env=variables) as server:
                at_rest = resident_bytes(server)
                with start(server) as has_had_its_turn:
                    beside = bystanders_wait(server, seconds, has_had_its_turn)
                    is_served = has_had_its_turn()
                taken = peak_resident_bytes(server.process.pid) - at_rest
                planned = planned_bytes(server)
                replies = dict(collections.Counter(statuses))
            statuses.clear()
            waits = f"a bystander's 99th percentile went from {alone * 1e3:.0f} ms to {beside * 1e3:.0f} ms"
            yield beside <= BYSTANDER_SLOWDOWN * alone, f"{name}: {waits}"
            memory = f"{taken // MIB} MiB taken of {planned // MIB} MiB planned; replies by status: {replies}"
            yield taken <= planned and is_served and set(replies) <= {200}, f"{name}: {memory}"


def scaling(command: list[str]) -> Checks:
    def many_pictures(scale: int) -> Json:
        return chat([encode(picture(index, 200, 150), "PNG") for index in range(30 * scale)])

    def one_large_picture(scale: int) -> Json:
        return chat([encode(picture(0, 200, 150).resize((1000, 1000 * scale)), "BMP")])

    def many_messages(scale: int) -> Json:
        turns = [{"role": role, "content": [text("Hello there.")]} for role in ["user", "assistant"]]
        return {"messages": turns * 500 * scale}

    bodies: list[tuple[str, str, Callable[[int], Json]]] = [
        ("pictures", "/tokenize", many_pictures),
        ("bytes in one picture", CHAT, one_large_picture),
        ("messages", "/tokenize", many_messages),
    ]
    with serve(*command, "--no-enable-prefix-caching") as server:

        def seconds(path: str, body: Json) -> float:
            content = json.dumps(body).encode()
            replies = [server.http.post(path, content=content).raise_for_status() for _ in range(5)]
            return min(reply.elapsed.total_seconds() for reply in replies)

        for name, path, make in bodies:
            small = seconds(path, make(1))
            large = seconds(path, make(10))
            yield large <= SLOWDOWN * small, f"ten times the {name}: {small * 1e3:.0f} ms became {large * 1e3:.0f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--checkpoint", default=str(ROOT / "tests/fixtures/families/idefics3/checkpoint"))
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--photos", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=900, help="for sending the requests, and again for checking")
    parser.add_argument("--greedy-seconds", type=float, default=5, help="beside each greedy client, at least")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    options, flags = parser.parse_known_args()
    command = [options.checkpoint, "--disable-log-stats", *SMALL_CACHES, *flags]
    failures = 0
    stages = {
        "mixed": soak(command, options.requests, options.clients, options.seconds),
        "photos": large_photos(command, options.photos),
        "greedy": fairness(command, options.greedy_seconds),
        "scaling": scaling(command),
    }
    for stage in options.stages:
        for passed, finding in stages[stage]:
            print("ok    " if passed else "FAILED", finding, flush=True)
            if not passed:
                failures += 1
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
