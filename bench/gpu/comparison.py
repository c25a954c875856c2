"""The stages that set tapetum beside `transformers`. Only the worker that runs it imports `peer`."""

from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import httpx

from bench.gpu.load import send
from bench.gpu.report import Row
from bench.gpu.settings import Settings
from bench.gpu.traffic import GREEDY, photo_requests
from reference.cases import Answer, ask, step_gaps, tokens_of


def ask_alone(settings: Settings, url: str) -> Answer:
    """The answer that is scored. This also reports how it changes among other requests."""
    shape = settings.shape
    others = photo_requests(settings, shape.answer_tokens, GREEDY)[1:]
    with httpx.Client(base_url=url, timeout=None, trust_env=False) as http, ThreadPoolExecutor(1) as pool:
        alone = ask(http, shape.scored_messages(), shape.scored_steps)
        load = pool.submit(send, url, others)
        batched = ask(http, shape.scored_messages(), shape.scored_steps)
        load.result()
    same = alone == batched
    gaps = step_gaps(alone.steps, batched.steps)
    found = "same bits" if same else f"a gap of {fmean(gaps):.1e} over {len(gaps)} steps"
    target = "same bits, or the docs give the gap"
    settings.report.add(Row("The same request alone and in a batch", found, target, same, binding=False))
    return alone


def accuracy(settings: Settings, own: Answer) -> bool:
    from bench.gpu.peer import score

    exact, rounded = score(settings, tokens_of(own.steps))
    prompt_row = Row(
        "Prompt tokens",
        str(len(own.prompt_token_ids)),
        f"the same {len(exact.prompt_token_ids)} as `transformers`",
        own.prompt_token_ids == exact.prompt_token_ids,
    )
    gap = fmean(step_gaps(exact.steps, own.steps))
    limit = fmean(step_gaps(exact.steps, rounded.steps))
    gap_row = Row(
        f"Log-probability gap from `transformers` f32, {len(exact.steps)} steps",
        f"{gap:.2e}",
        f"at most its own {settings.dtype} gap, {limit:.2e}",
        gap <= limit,
    )
    passed = settings.report.add(prompt_row)
    passed &= settings.report.add(gap_row)
    return passed


def speed_up(settings: Settings) -> bool:
    from bench.gpu.peer import time_batch

    seconds = time_batch(settings)
    if settings.batch_file.exists():
        found = f"{seconds / float(settings.batch_file.read_text()):.2f}× as fast"
    else:
        found = "no time to compare"
    return settings.report.add(Row(f"Against batched `generate`, which takes {seconds:.2f} s", found))
