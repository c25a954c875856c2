"""Every family's tiny checkpoint on one device, against the answers recorded from `transformers`."""

import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from math import isfinite
from pathlib import Path
from statistics import fmean

import httpx

from bench.gpu.report import Report, append, table_head, table_line
from reference.cases import Answer, Json, ask, step_gaps, tokens_of
from reference.families.kit.files import FIXTURES, read_json
from reference.server import serve

FAMILY_NAMES = sorted(folder.name for folder in FIXTURES.iterdir())
FLOAT32_LIMIT = 1e-4
ANSWER_LIMIT_SECONDS = 30
# Starting a server takes longer than its answers, so several share the card.
SERVERS = 6
MEMORY_SHARE = 0.1


@dataclass
class Outcome:
    """One family in one dtype."""

    gaps: list[float] = field(default_factory=list)  # Each case's mean.
    faults: list[str] = field(default_factory=list)


def faults_of(case: Json, answer: Answer, gap: float, dtype: str) -> list[str]:
    """In 16 bits an answer may diverge from the recorded one at a near-tie, and its gap need only be finite."""
    is_exact = dtype == "float32"
    is_close = gap < FLOAT32_LIMIT if is_exact else isfinite(gap)
    faults = []
    if answer.prompt_token_ids != case["prompt_token_ids"]:
        faults.append("prompt tokens differ")
    if is_exact and tokens_of(answer.steps) != tokens_of(case["steps"]):
        faults.append("answers differ")
    if not is_close:
        faults.append("gap too wide")
    return faults


def check(family: str, device: str, dtype: str, log: Path) -> Outcome:
    outcome = Outcome()
    flags = ["--device", device, "--dtype", dtype, "--gpu-memory-utilization", str(MEMORY_SHARE)]
    try:
        # The servers share the log, so each writes only what went wrong.
        with serve(FIXTURES / family / "checkpoint", *flags, "--log-level", "warning", log_file=log) as server:
            server.http.timeout = httpx.Timeout(ANSWER_LIMIT_SECONDS)
            for case in read_json(FIXTURES / family / "cases.json")["cases"]:
                answer = ask(server.http, case["messages"], len(case["steps"]))
                gap = fmean(step_gaps(case["steps"], answer.steps))
                outcome.gaps.append(gap)
                outcome.faults += [f"{fault} ({case['name']})" for fault in faults_of(case, answer, gap, dtype)]
    # One family's failure must not cost the others their turn on the card. JSON has null for a NaN: a TypeError.
    except (RuntimeError, TypeError, httpx.TransportError) as error:
        message = f"{family}, {dtype}: {type(error).__name__}: {error}"
        append(log, message)
        print(message, file=sys.stderr, flush=True)
        return Outcome(faults=["the server failed"])
    return outcome


def family_line(family: str, outcomes: dict[str, Outcome]) -> str:
    gaps = [f"{max(outcome.gaps):.1e}" if outcome.gaps else "-" for outcome in outcomes.values()]
    faults = [f"{dtype}: {outcome.faults[0]}" for dtype, outcome in outcomes.items() if outcome.faults]
    return table_line(family, *gaps, ", ".join(faults) or "ok")


def report_families(report: Report, families: list[str], device: str, dtypes: list[str]) -> bool:
    """Write each family's widest gap as soon as it is known, and say whether all passed."""
    titles = [f"float32, under {FLOAT32_LIMIT:.0e}" if dtype == "float32" else dtype for dtype in dtypes]
    report.write("\n" + table_head("Family", *titles, "Result"))
    outcomes: dict[str, dict[str, Outcome]] = {family: {} for family in families}
    with ThreadPoolExecutor(SERVERS) as pool:
        runs = {
            pool.submit(check, family, device, dtype, report.server_log): (family, dtype)
            for family in families
            for dtype in dtypes
        }
        for run in as_completed(runs):
            family, dtype = runs[run]
            known = outcomes[family]
            known[dtype] = run.result()
            if known.keys() == set(dtypes):
                report.write(family_line(family, {dtype: known[dtype] for dtype in dtypes}))
    return not any(run.result().faults for run in runs)
