"""Hold tapetum to `transformers` on the published SmolVLM, SmolVLM2 and granite-docling weights.

Run it as `python -m reference.smolvlm COMMAND`.

record    store short answers from `transformers` in tests/fixtures/smolvlm.json (needs torch)
check     compare tapetum with the stored answers
compare   score tapetum's own longer answers, on larger pictures, with `transformers` (needs torch)
"""

import argparse
import json
import sys
from collections.abc import Iterator

from reference.cases import ask_case, step_gaps
from reference.gaps import DTYPE_FLAGS, Result, report
from reference.server import instruction_sets, integer_set, serve
from reference.smolvlm_cases import FIXTURE, MODELS


def launches() -> Iterator[tuple[str, list[str], dict[str, str]]]:
    """Each dtype's name, flags and variables. A CPU with BF16 also checks the default of one without."""
    for dtype, flags in DTYPE_FLAGS.items():
        yield dtype, flags, {}
    without_bf16 = integer_set()
    if without_bf16 and without_bf16 != instruction_sets()[0]:
        yield "int16", [], {"TAPETUM_CPU": without_bf16}


def check(name: str) -> Iterator[Result]:
    cases = json.loads(FIXTURE.read_text())["models"][name]
    for dtype, flags, variables in launches():
        with serve(name, *flags, env=variables) as server:
            for case in cases:
                expected = case["steps"]
                answer = ask_case(server.http, case)
                gaps = step_gaps(expected, answer.steps)
                agreed = sum(expected[step]["token"] == answer.steps[step]["token"] for step in range(len(gaps)))
                yield Result(
                    model=name,
                    case=case["name"],
                    dtype=dtype,
                    same_prompt=answer.prompt_token_ids == case["prompt_token_ids"],
                    length=len(expected),
                    agreed=agreed,
                    gaps=gaps,
                    bf16_gaps=case["bf16_gaps"],
                )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    for command in ("record", "check", "compare"):
        commands.add_parser(command).add_argument("--model", choices=MODELS, help="only this one (default: all)")
    arguments = parser.parse_args()

    names = [arguments.model] if arguments.model else MODELS
    run = check
    if arguments.command != "check":
        from reference import smolvlm_oracle  # It is imported only here, so that `check` runs without torch.

        if arguments.command == "record":
            smolvlm_oracle.record(names)
            return 0
        run = smolvlm_oracle.compare
    passed = report(result for name in names for result in run(name))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
