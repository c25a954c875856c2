"""`LoRARequest`, against what PEFT has recorded."""

import asyncio
import os

import pytest

from reference.cases import request_messages, tokens_of
from tapetum import LLM, AsyncLLM, SamplingParams
from tapetum.lora.request import LoRARequest
from tests.support.adapters import ADAPTERS, KINDS, WEIGHTS, adapted_cases, copy_of_adapter
from tests.support.checkpoints import TINY
from tests.support.launch import answer_ids, recorded

BASE = "idefics3"
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
REQUESTS = {kind: LoRARequest(kind, number, str(ADAPTERS / BASE / kind)) for number, kind in enumerate(KINDS, 1)}
CASE = recorded("two pictures between text")
MESSAGES = request_messages(CASE["messages"])
EXPECTED = {kind: tokens_of(adapted_cases(BASE, kind)[-1]["steps"]) for kind in KINDS} | {None: answer_ids(CASE)}


@pytest.fixture(scope="module")
def llm():
    return LLM(TINY, dtype="float32", enable_lora=True)


def answers(llm, requests):
    results = llm.chat([MESSAGES] * len(requests), GREEDY, use_tqdm=False, lora_request=requests)
    return [result.outputs[0].token_ids for result in results]


def test_each_prompt_may_have_an_adapter_of_its_own(llm):
    kinds = [*KINDS, None] * 2
    assert answers(llm, [REQUESTS.get(kind) for kind in kinds]) == [EXPECTED[kind] for kind in kinds]
    text = adapted_cases(BASE, "decoder")[0]
    prompt = {"prompt_token_ids": text["prompt_token_ids"]}
    results = llm.generate([prompt] * 2, GREEDY, use_tqdm=False, lora_request=REQUESTS["decoder"])
    assert [result.outputs[0].token_ids for result in results] == [tokens_of(text["steps"])] * 2


def test_more_adapters_than_fit_take_turns():
    llm = LLM(TINY, dtype="float32", enable_lora=True, max_loras=1, max_lora_rank=3)
    requests = [LoRARequest("copy", number, REQUESTS["everything"].path) for number in range(1, 7)]
    assert answers(llm, requests * 2) == [EXPECTED["everything"]] * 12
    with pytest.raises(ValueError, match="rank 17, which is above --max-lora-rank"):
        answers(llm, [REQUESTS["decoder"]])


def test_a_folder_is_read_again_for_a_new_id_or_in_place_and_no_cache_answers_for_the_old_files(llm, tmp_path):
    first = LoRARequest("trained", 10, copy_of_adapter(tmp_path))
    in_place = LoRARequest("trained", 11, tmp_path, load_inplace=True)
    assert answers(llm, [first, in_place]) == [EXPECTED["everything"]] * 2
    copy_of_adapter(tmp_path, kind="pictures")
    os.utime(tmp_path / WEIGHTS, (0, 0))
    requests = [first, in_place, LoRARequest("trained", 12, tmp_path)]
    assert answers(llm, requests) == [EXPECTED[kind] for kind in ["everything", "pictures", "pictures"]]
    assert answers(llm, [LoRARequest("trained", 10, tmp_path, load_inplace=True)]) == [EXPECTED["pictures"]]
    assert answers(llm, [first]) == [EXPECTED["pictures"]]


def test_a_bad_adapter_costs_only_its_own_call(llm, tmp_path):
    with pytest.raises(ValueError, match="use_dora"):
        answers(llm, [LoRARequest("dora", 20, copy_of_adapter(tmp_path, use_dora=True))])
    with pytest.raises(ValueError, match="/no/where"):
        answers(llm, [LoRARequest("absent", 21, "/no/where")])
    with pytest.raises(TypeError, match="LoRARequest"):
        llm.chat(MESSAGES, GREEDY, lora_request="decoder")
    with pytest.raises(ValueError, match="1 prompts and 2 `lora_request`"):
        llm.chat(MESSAGES, GREEDY, lora_request=[None, None])
    assert answers(llm, [REQUESTS["decoder"]]) == [EXPECTED["decoder"]]


def test_an_adapter_as_the_model_and_a_request_without_enable_lora(tmp_path):
    llm = LLM(copy_of_adapter(tmp_path, base_model_name_or_path=str(TINY)), dtype="float32")
    assert answers(llm, [None]) == [EXPECTED["everything"]]
    with pytest.raises(ValueError, match="enable_lora"):
        answers(llm, [REQUESTS["decoder"]])


def test_streams_take_adapters_too():
    engine = AsyncLLM(TINY, dtype="float32", enable_lora=True)

    async def answer(kind):
        outputs = [output async for output in engine.chat(MESSAGES, GREEDY, kind, lora_request=REQUESTS[kind])]
        return outputs[-1].outputs[0].token_ids

    async def answer_all():
        return await asyncio.gather(*map(answer, KINDS))

    assert asyncio.run(answer_all()) == [EXPECTED[kind] for kind in KINDS]
    engine.shutdown()
