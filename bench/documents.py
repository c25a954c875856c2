"""Speed and memory on PDF files and on a long clip.

    python -m bench.documents [--peer-python PYTHON] [--stages speculation pages scaling clip] [--tiny]

Needs Linux, an otherwise idle machine and a built target/release/tapetum. The stage `pages` runs its peer in a Python
that has `transformers`, `torch` and `pypdfium2`. Progress goes to stderr, the table to stdout. It exits non-zero if a
target is missed.
"""

import argparse
import base64
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from bench.client import tokens_of
from bench.long_clip import write_clip
from bench.process_memory import Peak, status_bytes, watch
from bench.report_pages import report
from reference.cases import Json
from reference.pictures import data_url, picture
from reference.server import BINARY, ROOT, Server, serve

TINY = str(ROOT / "tests/fixtures/families/idefics3/checkpoint")
PROMPT = "Convert this page to docling."
CHAT = "/v1/chat/completions"
MEGABYTE = 1e6

LEAST_DECODE_SPEED_UP = 1.6
LEAST_SPEED_UP_OVER_PEER = 2
MOST_TIME_FOR_TEN_TIMES_THE_PAGES = 11
MOST_MEMORY_GROWTH = 1.1
MOST_CLIP_BYTES = 300 * MEGABYTE


@dataclass(frozen=True)
class Sizes:
    page_model: str = "ibm-granite/granite-docling-258M"
    clip_model: str = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    max_tokens: int = 1024  # A page takes granite-docling about 650.
    rounds: int = 2
    pages: int = 8
    few_pages: int = 50
    clip_seconds: int = 600
    frames: int = 32


TINY_SIZES = Sizes(TINY, TINY, max_tokens=8, rounds=1, pages=2, few_pages=1, clip_seconds=1, frames=2)


@dataclass
class Row:
    measure: str
    own: str
    against: str
    target: str
    met: bool


@dataclass
class Decoded:
    tokens: list[int]
    tokens_per_second: float
    accepted: int


@dataclass
class BatchRun:
    seconds: float
    tokens: int
    peak: Peak


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def chat_about(medium: Json, question: str, max_tokens: int) -> Json:
    content = [medium, {"type": "text", "text": question}]
    return {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": max_tokens}


def decode(server: Server, body: Json) -> Decoded:
    """The answer ends by itself, and is timed from its first token to its last."""
    fields = {"return_token_ids": True, "stream": True, "stream_options": {"include_usage": True}}
    tokens: list[int] = []
    arrivals = []
    with server.http.stream("POST", CHAT, json=body | fields) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                if new_tokens := tokens_of(chunk):
                    tokens += new_tokens
                    arrivals.append(time.perf_counter())
    details = chunk["usage"].get("completion_tokens_details") or {}
    rate = (len(tokens) - 1) / max(arrivals[-1] - arrivals[0], 1e-9)
    return Decoded(tokens, rate, details.get("accepted_prediction_tokens", 0))


def speculation(sizes: Sizes) -> list[Row]:
    """The servers take turns, so that a change in the machine's speed reaches both. Only the first round prefills."""
    file = {
        "filename": "report.pdf",
        "file_data": f"data:application/pdf;base64,{base64.b64encode(report(1)).decode()}",
    }
    body = chat_about({"type": "file", "file": file}, PROMPT, sizes.max_tokens)
    slow = []
    fast = []
    with serve(sizes.page_model, "--no-speculation") as plain, serve(sizes.page_model) as speculating:
        for _ in range(sizes.rounds):
            slow.append(decode(plain, body))
            fast.append(decode(speculating, body))
            note(f"plain {slow[-1].tokens_per_second:.1f}, speculating {fast[-1].tokens_per_second:.1f} tokens/s")
    own = median(run.tokens_per_second for run in fast)
    against = median(run.tokens_per_second for run in slow)
    is_same = all(run.tokens == slow[0].tokens for run in slow + fast)
    return [
        Row(
            f"Decoding a typeset page of {len(fast[0].tokens)} tokens, {fast[0].accepted} of them from its text layer",
            f"{own:.1f} tokens/s, {own / against:.2f}×, {'the same' if is_same else 'other'} tokens",
            f"`--no-speculation`, {against:.1f} tokens/s",
            f"{LEAST_DECODE_SPEED_UP}×, the same tokens",
            is_same and own >= LEAST_DECODE_SPEED_UP * against,
        )
    ]


def write_report(folder: Path, pages: int) -> Path:
    pdf = folder / f"{pages}.pdf"
    pdf.write_bytes(report(pages))
    return pdf


def run_batch(model: str, pdf: Path, max_tokens: int, watches_memory: bool = True) -> BatchRun:
    """The whole command is timed, with its start. Watching its memory takes some time from the model's cores."""
    output = pdf.with_suffix(".jsonl")
    flags = ["--prompt", PROMPT, "--max-tokens", str(max_tokens), "--overwrite"]
    start = time.perf_counter()
    with (
        subprocess.Popen([BINARY, "batch", model, "-i", pdf, "-o", output, *flags]) as process,
        watch(process.pid) if watches_memory else contextlib.nullcontext(Peak()) as peak,
    ):
        status = process.wait()
    seconds = time.perf_counter() - start
    if status != 0:
        raise RuntimeError(f"the batch ended with status {status}")
    replies = [json.loads(line)["response"]["body"] for line in output.read_bytes().splitlines()]
    return BatchRun(seconds, sum(reply["usage"]["completion_tokens"] for reply in replies), peak)


def run_peer(python: str, model: str, pdf: Path, max_tokens: int) -> Any:
    command = [python, "-m", "bench.documents_peer", model, str(pdf), PROMPT, str(max_tokens)]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def pages(sizes: Sizes, folder: Path, peer_python: str) -> list[Row]:
    pdf = write_report(folder, sizes.pages)
    peer = run_peer(peer_python, sizes.page_model, pdf, sizes.max_tokens)
    note(f"transformers: {peer['seconds']:.1f} s")
    own = run_batch(sizes.page_model, pdf, sizes.max_tokens, watches_memory=False)
    speed_up = peer["seconds"] / own.seconds
    return [
        Row(
            f"{sizes.pages} such pages, from PDF to text",
            f"{60 * sizes.pages / own.seconds:.2f} pages/min, {speed_up:.2f}× ({own.tokens} tokens)",
            f"`transformers` {peer['description']}, with pypdfium2, "
            f"{60 * sizes.pages / peer['seconds']:.2f} pages/min ({peer['tokens']} tokens)",
            f"{LEAST_SPEED_UP_OVER_PEER}×",
            speed_up >= LEAST_SPEED_UP_OVER_PEER,
        )
    ]


def describe(peak: Peak) -> str:
    return f"{peak.own / MEGABYTE:.0f} + {peak.children / MEGABYTE:.0f} MB"


def scaling(sizes: Sizes, folder: Path) -> list[Row]:
    many_pages = 10 * sizes.few_pages
    few = run_batch(TINY, write_report(folder, sizes.few_pages), TINY_SIZES.max_tokens)
    many = run_batch(TINY, write_report(folder, many_pages), TINY_SIZES.max_tokens)
    slowdown = many.seconds / few.seconds
    growth = many.peak.total / few.peak.total
    return [
        Row(
            f"Time of a {many_pages}-page PDF in `batch`, on a tiny checkpoint",
            f"{many.seconds:.1f} s, {slowdown:.1f}×",
            f"{sizes.few_pages} pages, {few.seconds:.1f} s",
            f"at most {MOST_TIME_FOR_TEN_TIMES_THE_PAGES}×",
            slowdown <= MOST_TIME_FOR_TEN_TIMES_THE_PAGES,
        ),
        Row(
            "Its peak memory, and that of its child processes",
            f"{describe(many.peak)}, {growth:.2f}×",
            f"{sizes.few_pages} pages, {describe(few.peak)}",
            f"at most {MOST_MEMORY_GROWTH}×",
            growth <= MOST_MEMORY_GROWTH,
        ),
    ]


def clip(sizes: Sizes, folder: Path) -> list[Row]:
    """The idle server has answered about one small picture, so that its weights have been read."""
    path = folder / "clip.mp4"
    write_clip(path, sizes.clip_seconds)
    small = {"type": "image_url", "image_url": {"url": data_url(picture(0, 64, 64))}}
    warm_up = chat_about(small, "What is it?", 1) | {"mm_processor_kwargs": {"do_image_splitting": False}}
    video = {"type": "video_url", "video_url": {"url": path.as_uri()}}
    body = chat_about(video, "What happens?", 8) | {"media_io_kwargs": {"video": {"num_frames": sizes.frames}}}
    with serve(sizes.clip_model, "--allowed-local-media-path", folder, "--max-body-bytes", "256M") as server:
        pid = server.process.pid
        server.http.post(CHAT, json=warm_up).raise_for_status()
        idle = status_bytes(pid, "VmRSS")
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # The kernel forgets the peak so far.
        start = time.perf_counter()
        with watch(pid) as peak:
            usage = server.http.post(CHAT, json=body).raise_for_status().json()["usage"]
        seconds = time.perf_counter() - start
    above_idle = peak.total - idle
    return [
        Row(
            f"Peak memory for a 720p clip of {sizes.clip_seconds} s and {path.stat().st_size / MEGABYTE:.0f} MB, "
            f"sampled to {sizes.frames} frames ({usage['prompt_tokens']} tokens, {seconds:.1f} s), with children",
            f"{above_idle / MEGABYTE:.0f} MB above idle",
            f"idle, {idle / MEGABYTE:.0f} MB",
            f"under {MOST_CLIP_BYTES / MEGABYTE:.0f} MB",
            above_idle < MOST_CLIP_BYTES,
        )
    ]


def main() -> None:
    names = ["speculation", "pages", "scaling", "clip"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stages", nargs="+", choices=names, default=names, help="default: all")
    parser.add_argument("--peer-python", default=sys.executable, help="the peer's interpreter (default: this one)")
    parser.add_argument("--tiny", action="store_true", help="only try the script: small sizes, and no miss is an error")
    arguments = parser.parse_args()
    if not Path(BINARY).is_file():
        parser.error(f"{BINARY} does not exist: run `cargo build --release`")
    sizes = TINY_SIZES if arguments.tiny else Sizes()

    print("| Measure | tapetum | Against | Target | Result |\n| --- | --- | --- | --- | --- |")
    passed = True
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        stages = {
            "speculation": lambda: speculation(sizes),
            "pages": lambda: pages(sizes, folder, arguments.peer_python),
            "scaling": lambda: scaling(sizes, folder),
            "clip": lambda: clip(sizes, folder),
        }
        for name in arguments.stages:
            note(f"{name}...")
            for row in stages[name]():
                result = "met" if row.met else "missed"
                print(f"| {row.measure} | {row.own} | {row.against} | {row.target} | {result} |", flush=True)
                passed &= row.met
    sys.exit(0 if passed or arguments.tiny else 1)


if __name__ == "__main__":
    main()
