"""`AsyncLLM`: its streams against what `transformers` recorded, and the ways to end them early."""

import asyncio
import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from reference.cases import request_messages
from reference.pictures import picture
from tapetum import LLM, AsyncEngineArgs, SamplingParams
from tapetum.sampling_params import RequestOutputKind
from tapetum.v1.engine.async_llm import AsyncLLM
from tests.support.checkpoints import FAMILIES, TINY
from tests.support.launch import HELLO, LIMIT_SECONDS, PICTURE, QUESTION, answer_ids, recorded
from tests.support.openai_api import PICTURED, PROMPTS, SEARCHES, TEXT, refusal

CUMULATIVE, DELTA, FINAL_ONLY = RequestOutputKind
CONVERSATIONS = {"text": TEXT, "picture": PICTURED}


@pytest.fixture(scope="module")
def engine():
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=TINY, dtype="float32"))
    yield engine
    engine.shutdown()


@pytest.fixture(scope="module")
def narrow(smol_folder):
    """It runs one sequence at a time, so a request gets an answer only once the one before it has stopped."""
    engine = AsyncLLM(smol_folder, max_num_seqs=1)
    yield engine
    engine.shutdown()


def greedy(kind=CUMULATIVE, **fields):
    return SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, output_kind=kind, **fields)


def endless(kind=CUMULATIVE):
    """SmolVLM needs minutes to fill its context."""
    return SamplingParams(max_tokens=None, ignore_eos=True, output_kind=kind)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, LIMIT_SECONDS))


async def read(stream):
    return [output async for output in stream]


async def assert_is_free(narrow, request_id):
    [output] = await read(narrow.generate("Hello", greedy(FINAL_ONLY), request_id))
    assert output.outputs[0].finish_reason == "length"


def joined(deltas, index):
    parts = [part for delta in deltas for part in delta.outputs if part.index == index]
    return [token for part in parts for token in part.token_ids]


class SlowTensor:
    """Its conversion lasts until the test ends it."""

    def __init__(self):
        self.has_begun = threading.Event()
        self.may_end = threading.Event()

    def __array__(self):
        self.has_begun.set()
        assert self.may_end.wait(LIMIT_SECONDS)
        return np.asarray(PICTURE)


def about(image):
    return [{"role": "user", "content": QUESTION, "images": [image]}]


def test_concurrent_conversations_get_the_answers_of_transformers(engine):
    cases = json.loads((FAMILIES / "idefics3/cases.json").read_text())["cases"]

    async def ask_all():
        streams = [engine.chat(request_messages(case["messages"]), greedy(), case["name"]) for case in cases]
        return await asyncio.gather(*map(read, streams))

    for case, outputs in zip(cases, run(ask_all()), strict=True):
        assert outputs[-1].outputs[0].token_ids == answer_ids(case)[:6]
        assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
        for output in outputs:
            tokens = output.outputs[0].token_ids
            assert (output.request_id, output.prompt_token_ids) == (case["name"], case["prompt_token_ids"])
            assert tokens == answer_ids(case)[: len(tokens)] != []


@pytest.mark.parametrize("name", SEARCHES)
def test_each_kind_of_output_has_what_transformers_finds(engine, name):
    search = SEARCHES[name]

    def outputs(kind):
        params = SamplingParams(temperature=0, output_kind=kind, **search["fields"])
        return run(read(engine.chat(CONVERSATIONS[search["prompt"]], params, "request")))

    [final] = outputs(FINAL_ONLY)
    assert [answer.token_ids for answer in final.outputs] == search["answers"]
    assert outputs(CUMULATIVE)[-1].outputs == final.outputs
    deltas = outputs(DELTA)
    assert [joined(deltas, answer.index) for answer in final.outputs] == search["answers"]
    texts = [part.text for delta in deltas for part in delta.outputs if part.index == 0]
    assert "".join(texts) == final.outputs[0].text


def test_deltas_have_the_logprobs_of_transformers(engine):
    case = recorded("text alone")
    prompt = {"prompt_token_ids": case["prompt_token_ids"]}
    deltas = run(read(engine.generate(prompt, greedy(DELTA, logprobs=0, prompt_logprobs=0), "request")))
    positions = [position for delta in deltas for position in delta.outputs[0].logprobs]
    found = [position[step["token"]].logprob for position, step in zip(positions, case["steps"], strict=True)]
    expected = [step["top"][str(step["token"])] for step in case["steps"]]
    assert found == pytest.approx(expected, abs=1e-3)
    assert deltas[-1].outputs[0].cumulative_logprob == pytest.approx(sum(expected), abs=1e-3)
    assert len(deltas[0].prompt_logprobs) == len(case["prompt_token_ids"])
    assert all(delta.prompt_logprobs is None for delta in deltas[1:])


def test_a_raw_prompt_takes_pictures(engine):
    prompt = {"prompt": PROMPTS["picture"]["text"], "multi_modal_data": {"image": picture(3, 50, 30)}}
    outputs = run(read(engine.generate(prompt, SamplingParams(temperature=0, max_tokens=20), "request")))
    assert outputs[-1].prompt_token_ids == PROMPTS["picture"]["token_ids"]
    assert [outputs[-1].outputs[0].token_ids] == SEARCHES["picture: greedy"]["answers"]


@pytest.mark.parametrize("fields", [{"n": 3}, {"n": 2, "best_of": 4}])
def test_several_answers_are_those_of_llm(engine, fields):
    params = SamplingParams(seed=1, output_kind=DELTA, **fields)
    [expected] = LLM(TINY, dtype="float32").chat(TEXT, params)
    deltas = run(read(engine.chat(TEXT, params, "request")))
    assert [joined(deltas, index) for index in range(params.n)] == [answer.token_ids for answer in expected.outputs]


@pytest.mark.parametrize("kind", [CUMULATIVE, DELTA])
def test_tokens_come_as_they_are_made_until_an_abort(narrow, kind):
    async def main():
        stream = narrow.generate("Hello", endless(kind), "request")
        first = await anext(stream)
        second = await anext(stream)
        assert not second.finished
        assert second.outputs[0].finish_reason is second.metrics.finished_time is None
        if kind is CUMULATIVE:
            assert 0 < len(first.outputs[0].token_ids) < len(second.outputs[0].token_ids)

        await narrow.abort("request")
        await assert_is_free(narrow, "request")
        *_, last = await read(stream)
        assert (last.finished, last.outputs[0].finish_reason) == (True, "abort")

    run(main())


def test_an_abort_takes_several_ids_and_ends_requests_that_wait(narrow):
    async def main():
        running = narrow.generate("Hello", endless(), "running")
        await anext(running)
        waiting = asyncio.create_task(read(narrow.generate("Hello", endless(FINAL_ONLY), "waiting")))
        await asyncio.sleep(0)
        await narrow.abort(["waiting", "unknown"])
        [output] = await waiting
        assert (output.outputs[0].token_ids, output.outputs[0].finish_reason) == ([], "abort")
        await narrow.abort(["running"])
        assert (await read(running))[-1].outputs[0].finish_reason == "abort"

    run(main())


def test_closing_a_stream_stops_its_work(narrow):
    async def main():
        stream = narrow.generate("Hello", endless(), "request")
        await anext(stream)
        await stream.aclose()
        await assert_is_free(narrow, "request")

    run(main())


def test_leaving_the_loop_over_a_stream_stops_its_work(narrow):
    async def main():
        async for _ in narrow.generate("Hello", endless(), "request"):
            break
        await assert_is_free(narrow, "next")

    run(main())


def test_cancelling_a_task_stops_its_work(narrow):
    async def main():
        stream = narrow.generate("Hello", endless(), "request")
        await anext(stream)
        task = asyncio.create_task(read(stream))
        await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await assert_is_free(narrow, "request")

    run(main())


def test_an_id_is_refused_while_its_request_runs(narrow):
    async def main():
        stream = narrow.generate("Hello", endless(), "request")
        await anext(stream)
        with pytest.raises(ValueError, match="'request' is running already"):
            await read(narrow.generate("Hello", greedy(), "request"))
        assert not (await anext(stream)).finished
        await stream.aclose()

    run(main())


def test_an_id_is_free_with_the_last_output(engine):
    async def main():
        stream = engine.chat(TEXT, greedy(FINAL_ONLY), "request")
        first = await anext(stream)
        [second] = await read(engine.chat(TEXT, greedy(FINAL_ONLY), "request"))
        assert first.outputs == second.outputs

    run(main())


def test_the_loop_goes_on_while_a_picture_is_converted(engine):
    async def main():
        image = SlowTensor()
        slow = asyncio.create_task(read(engine.chat(about(image), greedy(), "slow")))
        await asyncio.to_thread(image.has_begun.wait, LIMIT_SECONDS)
        assert (await read(engine.chat(HELLO, greedy(), "quick")))[-1].finished
        image.may_end.set()
        assert (await slow)[-1].outputs[0].token_ids == answer_ids(recorded("one picture"))

    run(main())


@pytest.mark.parametrize("way", ["abort", "cancel"])
def test_a_request_can_be_stopped_while_its_picture_is_converted(narrow, way):
    async def main():
        image = SlowTensor()
        task = asyncio.create_task(read(narrow.chat(about(image), endless(), "request")))
        await asyncio.to_thread(image.has_begun.wait, LIMIT_SECONDS)
        if way == "abort":
            await narrow.abort("request")
            image.may_end.set()
            assert (await task)[-1].outputs[0].finish_reason == "abort"
        else:
            task.cancel()
            await asyncio.wait([task])
            image.may_end.set()
        await assert_is_free(narrow, "request")

    run(main())


def test_waiting_requests_hold_no_threads(narrow):
    async def main():
        # If a request kept this one thread, no other could start.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        before = threading.active_count()
        names = [str(number) for number in range(50)]
        tasks = [asyncio.create_task(read(narrow.generate("Hello", endless(), name))) for name in names]
        await asyncio.sleep(0)
        await asyncio.to_thread(int)
        assert threading.active_count() <= before + 1
        await narrow.abort(names)
        assert [outputs[-1].outputs[0].finish_reason for outputs in await asyncio.gather(*tasks)] == ["abort"] * 50

    run(main())


def test_requests_that_wait_for_a_silent_host_hold_up_no_other(engine):
    async def main(url):
        names = [str(number) for number in range(40)]
        tasks = [asyncio.create_task(read(engine.chat(about(url), greedy(), name))) for name in names]
        await asyncio.sleep(0)
        outputs = await read(engine.chat(about(PICTURE), greedy(), "quick"))
        assert outputs[-1].outputs[0].token_ids == answer_ids(recorded("one picture"))
        await engine.abort(names)
        for [output] in await asyncio.gather(*tasks):
            assert (output.prompt_token_ids, output.outputs[0].finish_reason) == ([], "abort")

    with socket.create_server(("127.0.0.1", 0)) as silent:
        _, port = silent.getsockname()
        run(main(f"http://127.0.0.1:{port}/picture.png"))


def test_loops_on_several_threads_share_one_engine(engine):
    def ask(number):
        params = SamplingParams(temperature=0, max_tokens=20)
        return run(read(engine.chat(TEXT, params, str(number))))[-1].outputs[0].token_ids

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(ask, range(8))) == SEARCHES["text: greedy"]["answers"] * 8


def test_a_bad_request_raises_the_servers_words_and_frees_its_id(engine, tiny):
    with pytest.raises(ValueError) as raised:
        run(read(engine.chat(TEXT, SamplingParams(temperature=2.5), "request")))
    assert str(raised.value) == refusal(tiny, temperature=2.5)["message"]
    assert run(read(engine.chat(TEXT, None, "request")))[-1].finished


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda engine: engine.generate(["a", "b"], None, "request"), TypeError, "string or a dict"),
        (lambda engine: engine.generate("a", None, 7), TypeError, "request_id"),
        (lambda engine: engine.generate("a", greedy("delta"), "request"), TypeError, "RequestOutputKind"),
        (lambda engine: engine.chat("Hello", None, "request"), TypeError, "list of messages"),
        (lambda engine: engine.chat(about("no such file.png"), None, "request"), FileNotFoundError, "no such file"),
        (lambda engine: engine.chat(about(b"not a picture"), None, "request"), ValueError, "picture 1"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(engine, call, error, words):
    with pytest.raises(error, match=words):
        run(read(call(engine)))


def test_a_shutdown_aborts_the_streams_and_refuses_new_ones(smol_folder):
    engine = AsyncLLM(smol_folder)

    async def main():
        stream = engine.generate("Hello", endless(), "request")
        await anext(stream)
        engine.shutdown()
        assert (await read(stream))[-1].outputs[0].finish_reason == "abort"
        with pytest.raises(RuntimeError, match="shut down"):
            await read(engine.generate("Hello", None, "later"))

    run(main())
    engine.shutdown()


@pytest.mark.parametrize("runner", ["asyncio.run", "asyncio.new_event_loop().run_until_complete"])
def test_a_script_exits_cleanly_with_requests_in_flight(smol_folder, runner):
    script = f"""
import asyncio
from tapetum import AsyncLLM, SamplingParams
engine = AsyncLLM({str(smol_folder)!r})
params = SamplingParams(max_tokens=None, ignore_eos=True)
streams = [engine.chat({HELLO!r}, params, str(number)) for number in range(4)]
async def main():
    print([(await anext(stream)).finished for stream in streams])
{runner}(main())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=LIMIT_SECONDS)
    assert (result.returncode, result.stdout, result.stderr) == (0, f"{[False] * 4}\n", "")
