"""The stage that runs four workloads on a traced server, and writes where the card's time went in each."""

from bench.gpu.load import send
from bench.gpu.report import Row, append
from bench.gpu.settings import Settings
from bench.gpu.timeline import headline, render, summarize
from bench.gpu.timing import FIRST_TOKEN_WARM_UPS, decode_window, measure_window
from bench.gpu.trace import TraceReader
from bench.gpu.traffic import GREEDY, SAMPLED, photo_request, photo_requests


def report_profile(settings: Settings, url: str) -> bool:
    shape = settings.shape
    trace = TraceReader(settings.scratch)

    def report(title: str, start: float, end: float, steps: int | None = None) -> None:
        activities = trace.read()
        summary = summarize(activities, round(start * 1e9), round(end * 1e9))
        if not summary.usage:
            raise RuntimeError(f"none of the trace's {len(activities)} new records is in the window of: {title}")
        append(settings.report.profile, render(title, summary, steps))
        settings.report.add(Row(f"Traced: {title}", headline(summary)))

    request = photo_request(settings, 0, 1, GREEDY)
    for _ in range(FIRST_TOKEN_WARM_UPS):
        send(url, [request])
    trace.read()  # This drops the records of the start and the warm-up.
    first = send(url, [request])
    report("First token", first.start, first.end)

    window = decode_window(send(url, [photo_request(settings, 0, shape.answer_tokens, GREEDY)]).streams)
    report(f"Decode, one stream, {GREEDY.name}", window.start, window.end, window.steps)

    window = measure_window(settings, url, photo_requests, SAMPLED)
    report(f"Decode, {shape.requests} streams, {SAMPLED.name}", window.start, window.end, window.steps)

    # The streams had the same prompts, so they were the warm-up.
    batch = send(url, photo_requests(settings, shape.answer_tokens, SAMPLED))
    report(f"{shape.requests} requests at once, {SAMPLED.name}", batch.start, batch.end)
    return True
