"""The parts of `reference.smolvlm` that run `transformers`. Needs `torch`."""

import json
from collections.abc import Iterator

import transformers

from reference import oracle
from reference.cases import RECORDED_TOP, Answer, Json, ask, step_gaps, tokens_of
from reference.gaps import DTYPE_FLAGS, FLOAT32_LIMIT, Result
from reference.server import serve
from reference.smolvlm_cases import FIXTURE, FULL, FULL_LENGTH, OPTIONS, SHORT_BY_MODEL, SHORT_LENGTH


def record_cases(name: str) -> Iterator[Json]:
    processor = oracle.load_processor(name)
    in_f32 = oracle.load_model(name)
    in_bf16 = oracle.load_model(name, "bfloat16")
    options = OPTIONS.get(name)
    for title, messages in SHORT_BY_MODEL[name].items():
        case = oracle.record(processor, in_f32, title, messages, SHORT_LENGTH, options)
        tokens = tokens_of(case["steps"])
        rounded = oracle.score(in_bf16, oracle.prepare(processor, messages, options), tokens)
        print(f"{name}, {title}: {processor.decode(tokens)!r}", flush=True)
        gaps = step_gaps(case["steps"], rounded)
        yield case | {"bf16_gaps": [round(gap, oracle.DECIMALS) for gap in gaps]}


def record(names: list[str]) -> None:
    """Records these models' cases again, and keeps those of the others."""
    recorded = json.loads(FIXTURE.read_text())["models"] if FIXTURE.exists() else {}
    recorded |= {name: list(record_cases(name)) for name in names}
    sections = []
    for name in recorded:
        # Each case has a line of its own, so that a change shows which cases it touched.
        cases = ",\n".join(json.dumps(case) for case in recorded[name])
        sections.append(f"{json.dumps(name)}: [\n{cases}\n]")
    models = ",\n".join(sections)
    FIXTURE.parent.mkdir(parents=True, exist_ok=True)
    FIXTURE.write_text(f'{{"transformers": "{transformers.__version__}", "models": {{\n{models}\n}}}}\n')


def own_answers(name: str, dtype: str) -> dict[str, Answer]:
    with serve(name, *DTYPE_FLAGS[dtype]) as server:
        return {title: ask(server.http, messages, FULL_LENGTH) for title, messages in FULL.items()}


def is_best(step: Json) -> bool:
    """Whether the step's token is the model's own choice, or ties with it to within rounding."""
    top: dict[str, float] = step["top"]
    return max(top.values()) - top.get(str(step["token"]), float("-inf")) < FLOAT32_LIMIT


def compare(name: str) -> Iterator[Result]:
    """Scoring follows tapetum's tokens, so every step is compared even where the two would diverge."""
    answers = {dtype: own_answers(name, dtype) for dtype in DTYPE_FLAGS}
    processor = oracle.load_processor(name)
    in_f32 = oracle.load_model(name)
    in_bf16 = oracle.load_model(name, "bfloat16")
    for title, messages in FULL.items():
        inputs = oracle.prepare(processor, messages)
        expected: list[Json] = []
        for dtype in DTYPE_FLAGS:
            answer = answers[dtype][title]
            tokens = tokens_of(answer.steps)
            if tokens != tokens_of(expected):  # The dtypes often give the same answer, and scoring is slow.
                expected = oracle.score(in_f32, inputs, tokens, RECORDED_TOP)
            bf16_gaps = []
            if dtype != "float32":
                bf16_gaps = step_gaps(expected, oracle.score(in_bf16, inputs, tokens))
            yield Result(
                model=name,
                case=title,
                dtype=dtype,
                same_prompt=answer.prompt_token_ids == oracle.prompt_token_ids(inputs),
                length=FULL_LENGTH,
                agreed=sum(map(is_best, expected)),
                gaps=step_gaps(expected, answer.steps),
                bf16_gaps=bf16_gaps,
            )
