"""Tensor parallelism, on ranks of the CPU. The sharding is the one that cards get."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from reference.cases import step_gaps
from reference.server import serve
from tests.support.checkpoints import FAMILIES
from tests.support.families import MAX_GAP, VARIANTS, answer, cases_of


def answers(checkpoint, cases, ranks):
    with (
        serve(checkpoint, "--dtype", "float32", "--device", "cpu", "--tensor-parallel-size", str(ranks)) as server,
        ThreadPoolExecutor(4) as pool,
    ):
        return list(pool.map(lambda case: answer(server, case), cases))


def assert_ranks_agree(checkpoint, cases):
    alone = answers(checkpoint, cases, 1)
    for ranks in [2, 4]:
        for case, one, several in zip(cases, alone, answers(checkpoint, cases, ranks), strict=True):
            assert [step["token"] for step in several.steps] == [step["token"] for step in one.steps], case["name"]
            assert max(step_gaps(one.steps, several.steps)) < MAX_GAP, (case["name"], ranks)


@pytest.mark.parametrize("variant", VARIANTS)
def test_two_and_four_ranks_match_one(variant):
    assert_ranks_agree(FAMILIES / variant / "checkpoint", cases_of(variant))


def test_smolvlms_nine_and_three_heads_split_unevenly(smol_folder):
    assert_ranks_agree(smol_folder, [case for case in cases_of("idefics3") if case["name"] == "one picture"])
