"""The stages that time the server, as its clients see it. Each says whether it met the targets that bind it."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from bench.gpu.checkpoint import configuration, step_bytes
from bench.gpu.load import Request, Stream, send
from bench.gpu.report import Row
from bench.gpu.settings import Settings
from bench.gpu.traffic import GREEDY, NUCLEUS, SAMPLED, Sampling, photo_request, photo_requests, text_requests

FIRST_TOKEN_SECONDS = 0.060
BANDWIDTH_SHARE = 0.8
STREAMS_TOKENS_PER_SECOND = 8500
BATCH_SECONDS = 3.5

FIRST_TOKEN_WARM_UPS = 2
FIRST_TOKEN_REPEATS = 7
DECODE_REPEATS = 3
# The first stream may end before the last prompt is read. Then the next length is tried.
STREAM_LENGTHS = (256, 1024, 4096)
FEWEST_WINDOW_STEPS = 64

Traffic = Callable[[Settings, int, Sampling], list[Request]]


@dataclass
class Window:
    """The time in which every stream was decoding."""

    start: float
    end: float
    tokens: int  # Of all streams together.
    steps: int

    @property
    def seconds(self) -> float:
        return self.end - self.start


def decode_window(streams: list[Stream]) -> Window:
    start = max(stream.arrivals[0] for stream in streams)
    end = min(stream.arrivals[-1] for stream in streams)
    tokens = sum(start < arrival <= end for stream in streams for arrival in stream.arrivals)
    return Window(start, end, tokens, steps=round(tokens / len(streams)))


def measure_window(settings: Settings, url: str, traffic: Traffic, sampling: Sampling) -> Window:
    for tokens in STREAM_LENGTHS:
        window = decode_window(send(url, traffic(settings, tokens, sampling)).streams)
        if window.steps >= FEWEST_WINDOW_STEPS:
            return window
    raise RuntimeError(f"the streams did not decode together for {FEWEST_WINDOW_STEPS} of their {tokens} steps")


def speed_row(settings: Settings, measure: str, found: str, target: str, met: bool) -> Row:
    return Row(measure, found, target, met, binding=settings.shape.has_speed_targets)


def first_token(settings: Settings, url: str) -> bool:
    request = photo_request(settings, 0, 1, GREEDY)
    for _ in range(FIRST_TOKEN_WARM_UPS):
        send(url, [request])
    times = [send(url, [request]).seconds for _ in range(FIRST_TOKEN_REPEATS)]
    width, height = settings.shape.photo
    row = speed_row(
        settings,
        f"First token, one {width}×{height} picture",
        f"{median(times) * 1e3:.1f} ms ({min(times) * 1e3:.1f} to {max(times) * 1e3:.1f})",
        f"{FIRST_TOKEN_SECONDS * 1e3:.0f} ms",
        median(times) <= FIRST_TOKEN_SECONDS,
    )
    return settings.report.add(row)


def decode_row(settings: Settings, url: str, sampling: Sampling, repeats: int) -> Row:
    tokens = settings.shape.answer_tokens
    request = photo_request(settings, 0, tokens, sampling)
    streams = [send(url, [request]).streams[0] for _ in range(repeats)]
    step_seconds = median(stream.arrivals[-1] - stream.arrivals[0] for stream in streams) / (tokens - 1)
    mean_context = streams[0].prompt_tokens + tokens // 2
    read = step_bytes(configuration(settings.shape), mean_context)
    bandwidth = float(settings.bandwidth_file.read_text())
    share = read / step_seconds / bandwidth
    measure = f"Decode, one stream, {sampling.name} ({read / 1e6:.5g} MB a token)"
    found = f"{1 / step_seconds:.1f} tokens/s, {step_seconds * 1e3:.3f} ms a step, {share:.1%}"
    if sampling == NUCLEUS:
        return Row(measure, found)
    target = f"{BANDWIDTH_SHARE:.0%} of the measured {bandwidth / 1e9:.1f} GB/s"
    return speed_row(settings, measure, found, target, share >= BANDWIDTH_SHARE)


def decode(settings: Settings, url: str) -> bool:
    passed = True
    for sampling, repeats in [(GREEDY, DECODE_REPEATS), (SAMPLED, DECODE_REPEATS), (NUCLEUS, 1)]:
        passed &= settings.report.add(decode_row(settings, url, sampling, repeats))
    return passed


def streams_row(settings: Settings, url: str, traffic: Traffic, sampling: Sampling) -> Row:
    window = measure_window(settings, url, traffic, sampling)
    rate = window.tokens / window.seconds
    prompts = "a picture each" if traffic is photo_requests else "short text"
    measure = f"Decode, {settings.shape.requests} streams, {prompts}, {sampling.name}"
    found = f"{rate:.0f} tokens/s, {settings.shape.requests / rate * 1e3:.2f} ms a step over {window.steps} steps"
    if traffic is not photo_requests or sampling != SAMPLED:
        return Row(measure, found)
    target = f"{STREAMS_TOKENS_PER_SECOND} tokens/s"
    return speed_row(settings, measure, found, target, rate >= STREAMS_TOKENS_PER_SECOND)


def streams(settings: Settings, url: str) -> bool:
    # The short prompts go first, and so warm the server up for the row that has a target.
    passed = settings.report.add(streams_row(settings, url, text_requests, SAMPLED))
    for sampling in [SAMPLED, GREEDY, NUCLEUS]:
        passed &= settings.report.add(streams_row(settings, url, photo_requests, sampling))
    return passed


def batch(settings: Settings, url: str) -> bool:
    shape = settings.shape
    send(url, photo_requests(settings, shape.answer_tokens, SAMPLED))  # This round is the warm-up.
    passed = True
    for sampling in [GREEDY, SAMPLED]:
        timed = send(url, photo_requests(settings, shape.answer_tokens, sampling))
        if sampling == GREEDY:
            settings.batch_file.write_text(str(timed.seconds))
        all_begun = decode_window(timed.streams).start - timed.start
        row = speed_row(
            settings,
            f"{shape.requests} requests at once, a picture and {shape.answer_tokens} tokens each, {sampling.name}",
            f"{timed.seconds:.3f} s, every first token by {all_begun:.3f} s",
            f"{BATCH_SECONDS} s",
            timed.seconds <= BATCH_SECONDS,
        )
        passed &= settings.report.add(row)
    return passed
