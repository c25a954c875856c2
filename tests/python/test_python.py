"""`LLM`, against what `transformers` recorded and against the server."""

import gc
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest

from reference.cases import request_messages
from reference.pictures import data_url, picture
from reference.server import serve
from tapetum import LLM, SamplingParams, __version__
from tapetum.sampling_params import BeamSearchParams, GuidedDecodingParams, StructuredOutputsParams
from tests.support.checkpoints import FAMILIES, TINY, copy_of_tiny, edit_json
from tests.support.launch import HELLO, LIMIT_SECONDS, PICTURE, QUESTION, answer_ids, failure, ok, recorded, run
from tests.support.openai_api import PICTURED, PROMPTS, SEARCHES, TEXT, refusal, user

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
TEXT_PROMPT = {"prompt_token_ids": PROMPTS["text"]["token_ids"]}
# The recorded text has its BOS already, and this tokenizer adds none.
PICTURE_PROMPT = {"prompt": PROMPTS["picture"]["text"], "multi_modal_data": {"image": picture(3, 50, 30)}}
RAW = {"text": TEXT_PROMPT, "picture": PICTURE_PROMPT}


@pytest.fixture(scope="module")
def llm():
    return LLM(TINY, dtype="float32")


@pytest.fixture(scope="module")
def smol_llm(smol_folder):
    return LLM(smol_folder)


def tokens(results):
    return [[output.token_ids for output in result.outputs] for result in results]


def server_tokens(reply):
    return [choice["token_ids"] for choice in reply["choices"]]


def circular():
    entries = {}
    entries["itself"] = entries
    return entries


class Float16:
    """What `torch.float16` is to a package that does not import torch."""

    def __repr__(self):
        return "torch.float16"


VLLM_KEYWORDS = {
    "max_model_len": 2048,
    "max_num_batched_tokens": 64,
    "gpu_memory_utilization": 0.9,
    "limit_mm_per_prompt": {"image": 2},
    "dtype": Float16(),
    "quantization": "fp8",
    "tensor_parallel_size": 2,
    "trust_remote_code": True,
    "enforce_eager": True,
    "enable_chunked_prefill": False,
    "worker_use_ray": 2,
    "speculative_max_model_len": 2048,
    "max_seq_len_to_capture": 2048,
}
SAME_AS_FLAGS = ["--max-model-len=2048", "--dtype=float16", "--quantization=fp8", "--tensor-parallel-size=2"]
VLLM_SAMPLING = [
    {
        "temperature": 0.7,
        "top_p": 0.8,
        "top_k": 100,
        "seed": 7,
        "max_tokens": 8,
        "min_tokens": 3,
        "stop_token_ids": [2],
    },
    {"temperature": 0, "best_of": 3, "use_beam_search": True, "length_penalty": 1.2, "max_tokens": 5},
]


def assert_vllm_calls_give_the_servers_tokens(llm, server, template, placeholder, samplings):
    for count, fields in itertools.product([1, 2], samplings):
        pictures = [picture(seed, 70, 45) for seed in range(count)]
        params = SamplingParams(**fields)
        urls = [data_url(image) for image in pictures]
        image = pictures if count > 1 else pictures[0]
        neutral = {"top_p": 1, "top_k": 0, "repetition_penalty": 1, "return_token_ids": True}

        prompt = template.format("".join(placeholder.format(n + 1) for n in range(count)) + QUESTION)
        body = neutral | fields | {"prompt": prompt, "multi_modal_data": {"image": urls}}
        reply = ok(server.http.post("/v1/completions", json=body))
        results = [
            *llm.generate({"prompt": prompt, "multi_modal_data": {"image": image}}, sampling_params=params),
            *llm.generate(prompt=prompt, multi_modal_data={"image": image}, sampling_params=params),
        ]
        assert tokens(results) == [server_tokens(reply)] * 2
        assert results[0].prompt_token_ids == reply["choices"][0]["prompt_token_ids"]
        assert results[0].outputs[0].text == reply["choices"][0]["text"]

        question = {"type": "text", "text": QUESTION}
        by_url = user([*({"type": "image_url", "image_url": {"url": url}} for url in urls), question])
        as_parts = user([*({"type": "image_pil", "image_pil": image} for image in pictures), question])
        beside = [{"role": "user", "content": QUESTION, "images": [{"data": image} for image in pictures]}]
        reply = ok(server.http.post("/v1/chat/completions", json=neutral | fields | {"messages": by_url}))
        results = llm.chat([by_url, as_parts, beside], sampling_params=params)
        assert tokens(results) == [server_tokens(reply)] * 3
        assert [result.prompt_token_ids for result in results] == [reply["prompt_token_ids"]] * 3


@pytest.mark.parametrize(
    "family, template, placeholder",
    [
        ("idefics3", "User:{}<end_of_utterance>\nAssistant:", "<image>"),
        ("minicpm_v", "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n", "(<image>./</image>)\n"),
        ("internvl2_internlm2", "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n", "<image>\n"),
        ("phi3_v", "<|user|>\n{}<|end|>\n<|assistant|>\n", "<|image_{}|>\n"),
    ],
    ids=["Idefics3", "MiniCPM-V", "InternVL2", "Phi-3.5"],
)
def test_a_vllm_script_gives_the_servers_tokens(family, template, placeholder):
    checkpoint = FAMILIES / family / "checkpoint"
    llm = LLM(model=str(checkpoint), **VLLM_KEYWORDS)
    with serve(checkpoint, *SAME_AS_FLAGS) as server:
        assert_vllm_calls_give_the_servers_tokens(llm, server, template, placeholder, VLLM_SAMPLING)
    with pytest.raises(ValueError, match="limit-mm-per-prompt"):
        llm.chat([{"role": "user", "content": QUESTION, "images": [PICTURE] * 3}])


def test_smolvlm_gives_the_servers_tokens(smol_llm, smol):
    template = "<|im_start|>User:{}<end_of_utterance>\nAssistant:"
    assert_vllm_calls_give_the_servers_tokens(smol_llm, smol, template, "<image>", VLLM_SAMPLING[:1])


def test_conversations_come_back_in_order_with_the_answers_of_transformers(llm):
    cases = json.loads((FAMILIES / "idefics3/cases.json").read_text())["cases"]
    lengths = [1 + index % 6 for index in range(len(cases))]
    params = [SamplingParams(temperature=0, max_tokens=length, ignore_eos=True) for length in lengths]
    results = llm.chat([request_messages(case["messages"]) for case in cases], params)
    assert [result.prompt_token_ids for result in results] == [case["prompt_token_ids"] for case in cases]
    assert tokens(results) == [[answer_ids(case)[:length]] for case, length in zip(cases, lengths, strict=True)]
    assert len({result.request_id for result in results}) == len(cases)


def test_more_prompts_than_the_window_holds_come_back_in_order():
    llm = LLM(TINY, max_num_seqs=2)
    prompts = [[1, 10 + index, 20] for index in range(100)]
    results = llm.generate(({"prompt_token_ids": np.array(prompt)} for prompt in prompts), GREEDY)
    assert [result.prompt_token_ids for result in results] == prompts
    assert llm.generate([]) == llm.chat([]) == []


@pytest.mark.parametrize("name", SEARCHES)
def test_sampling_params_find_what_transformers_finds(llm, name):
    search = SEARCHES[name]
    results = llm.generate(RAW[search["prompt"]], SamplingParams(temperature=0, **search["fields"]))
    assert tokens(results) == [search["answers"]]


def test_beam_search_finds_what_transformers_finds(llm):
    results = llm.beam_search(list(RAW.values()), BeamSearchParams(beam_width=4, max_tokens=20))
    for name, result in zip(RAW, results, strict=True):
        prompt = PROMPTS[name]
        expected = [prompt["token_ids"] + answer for answer in SEARCHES[f"{name}: 4 beams"]["answers"]]
        assert [beam.tokens for beam in result.sequences] == expected
        assert all(beam.text.startswith(prompt["text"]) for beam in result.sequences)
        best = result.sequences[0]
        length = len(prompt["token_ids"])
        means = [beam.cum_logprob / (len(beam.tokens) - length) for beam in result.sequences]
        assert means == sorted(means, reverse=True)
        if name == "text":
            [scored] = llm.generate({"prompt_token_ids": best.tokens}, SamplingParams(prompt_logprobs=0))
            steps = zip(scored.prompt_logprobs[length:], best.tokens[length:], strict=True)
            assert best.cum_logprob == pytest.approx(sum(step[token].logprob for step, token in steps), abs=1e-3)


def test_logprobs_are_those_of_transformers(llm):
    case = recorded("text alone")
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=3)
    [chatted] = llm.chat(case["messages"], params)
    [generated] = llm.generate({"prompt_token_ids": case["prompt_token_ids"]}, params)
    for output in [chatted.outputs[0], generated.outputs[0]]:
        for position, step in zip(output.logprobs, case["steps"], strict=True):
            top = dict(itertools.islice(step["top"].items(), 3))
            assert {str(token): entry.logprob for token, entry in position.items()} == pytest.approx(top, abs=1e-3)
            assert [entry.rank for entry in position.values()] == [1, 2, 3]
        total = sum(step["top"][str(step["token"])] for step in case["steps"])
        assert output.cumulative_logprob == pytest.approx(total, abs=1e-3)


def test_a_chosen_token_has_its_rank_however_unlikely_it_is(llm):
    prompt = PROMPTS["text"]
    token = prompt["token_ids"][1]
    expected = prompt["scores"][0]
    params = SamplingParams(max_tokens=1, logprobs=2, allowed_token_ids=[token])
    [position] = llm.generate({"prompt_token_ids": prompt["token_ids"][:1]}, params)[0].outputs[0].logprobs
    assert list(position) == [token, *expected["top"]]
    assert position[token].logprob == pytest.approx(expected["logprob"], abs=1e-3)
    assert abs(position[token].rank - expected["rank"]) <= 1  # Unlikely tokens lie close together.
    assert position[token].decoded_token == "User"


def test_prompt_logprobs_are_those_of_transformers(llm):
    prompt = PROMPTS["text"]
    params = SamplingParams(max_tokens=1, prompt_logprobs=2)
    for [result] in [llm.chat(TEXT, params), llm.generate(TEXT_PROMPT, params)]:
        assert result.prompt_logprobs[0] is None
        steps = zip(result.prompt_logprobs[1:], prompt["token_ids"][1:], strict=True)
        expected = [score["logprob"] for score in prompt["scores"]]
        assert [step[token].logprob for step, token in steps] == pytest.approx(expected, abs=1e-3)


def test_an_output_describes_its_request(llm):
    search = SEARCHES["picture: stop token"]
    before = time.time()
    params = SamplingParams(temperature=0, **search["fields"])
    _ = llm.chat(PICTURED, params)
    [result] = llm.chat(PICTURED, params)
    [output] = result.outputs
    assert (result.prompt, result.finished, result.prompt_logprobs) == (PROMPTS["picture"]["text"], True, None)
    assert (output.index, output.finish_reason, [output.stop_reason]) == (0, "stop", params.stop_token_ids)
    assert output.logprobs is output.cumulative_logprob is None
    assert 0 < result.num_cached_tokens < len(result.prompt_token_ids)
    times = result.metrics
    assert before <= times.arrival_time < times.first_token_time <= times.finished_time <= time.time()
    assert 0 <= times.time_in_queue <= times.first_token_time - times.arrival_time


def test_token_ids_take_pictures_at_their_placeholders(llm, tiny):
    halves = PICTURE_PROMPT["prompt"].split("<image>")
    before, after = (ok(tiny.http.post("/tokenize", json={"prompt": half}))["tokens"] for half in halves)
    ids = [*before, json.loads((TINY / "config.json").read_text())["image_token_id"], *after]
    [result] = llm.generate({"prompt_token_ids": ids, "multi_modal_data": PICTURE_PROMPT["multi_modal_data"]})
    assert result.prompt_token_ids == PROMPTS["picture"]["token_ids"]


@pytest.mark.parametrize(
    "keywords",
    [
        {"mm_processor_kwargs": {"do_image_splitting": False}},
        {"add_generation_prompt": False},
        {"continue_final_message": True},
    ],
)
def test_template_keywords_give_the_servers_prompt(llm, tiny, keywords):
    messages = [*PICTURED, {"role": "assistant", "content": "It is"}]
    expected = ok(tiny.http.post("/tokenize", json={"messages": messages} | keywords))["tokens"]
    assert llm.chat(messages, **keywords)[0].prompt_token_ids == expected != llm.chat(messages)[0].prompt_token_ids


def test_a_chat_template_is_shown_its_variables_and_the_tools(llm):
    tools = [{"type": "function", "function": {"name": "zoom"}}]
    template = "{{ greeting }} {{ tools[0].function.name }}{{ messages[0].tool_calls }}"
    [result] = llm.chat(HELLO, chat_template=template, chat_template_kwargs={"greeting": "Hi"}, tools=tools)
    assert result.prompt == "Hi zoom"


@pytest.mark.parametrize(
    "keyword, kind", [("structured_outputs", StructuredOutputsParams), ("guided_decoding", GuidedDecodingParams)]
)
def test_structured_output_in_both_spellings(llm, keyword, kind):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    formats = [kind(json=schema), kind(choice=["yes", "no"]), kind(regex="[0-9]{3}"), kind(json_object=True)]
    results = llm.chat([HELLO] * 4, [SamplingParams(max_tokens=30, **{keyword: one}) for one in formats])
    by_schema, chosen, digits, any_object = (result.outputs[0].text for result in results)
    jsonschema.validate(json.loads(by_schema), schema)
    assert chosen in ["yes", "no"] and re.fullmatch("[0-9]{3}", digits) and any_object.startswith("{")


def test_parameters_may_be_numpy_numbers_sets_and_integer_keys(llm):
    params = SamplingParams(
        temperature=np.float32(0), max_tokens=np.int64(3), logit_bias={np.int64(77): 100}, stop_token_ids={5}
    )
    assert tokens(llm.chat(TEXT, params)) == [[[77, 77, 77]]]


def test_generation_config_applies_only_without_sampling_params(tmp_path):
    checkpoint = copy_of_tiny(tmp_path)
    edit_json(checkpoint / "generation_config.json", lambda config: config.update(top_k=1, repetition_penalty=1.8))
    llm = LLM(checkpoint, dtype="float32")
    assert tokens(llm.chat(TEXT)) == [[SEARCHES["text: repetition_penalty"]["answers"][0][:16]]]
    assert tokens(llm.chat(TEXT, SamplingParams(temperature=0))) == [[SEARCHES["text: greedy"]["answers"][0][:16]]]


def test_max_tokens_of_none_fills_the_context():
    llm = LLM(TINY, max_model_len=64)
    params = SamplingParams(max_tokens=None, ignore_eos=True)
    for [result] in [llm.generate("Hello", params), llm.chat(HELLO, params)]:
        assert len(result.prompt_token_ids) + len(result.outputs[0].token_ids) == 64


def test_the_engines_seed_fixes_every_draw():
    first, again, other = (
        tokens(LLM(TINY, seed=seed).generate(["Hello"] * 40, SamplingParams())) for seed in [0, 0, 1]
    )
    assert first == again != other
    assert len({tuple(answer) for [answer] in first}) > 1


def test_threads_share_one_llm(llm):
    params = SamplingParams(temperature=0, max_tokens=20)
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda name: tokens(llm.generate(RAW[name], params, False)), list(RAW) * 4))
    assert found == [[SEARCHES[f"{name}: greedy"]["answers"]] for name in RAW] * 4


@pytest.mark.parametrize("fields", [{"temperature": 2.5}, {"max_tokens": 0}, {"stop_token_ids": [10**6]}])
def test_a_bad_field_raises_the_servers_words(llm, tiny, fields):
    with pytest.raises(ValueError) as raised:
        llm.chat(TEXT, SamplingParams(**fields))
    assert str(raised.value) == refusal(tiny, **fields)["message"]


def test_a_bad_prompt_among_many_is_named_and_the_engine_goes_on(llm):
    with pytest.raises(ValueError, match="^prompt at index 2: the prompt has 0 picture placeholder"):
        llm.generate(["a", "b", {"prompt": "c", "multi_modal_data": {"image": PICTURE}}, "d"])
    assert len(llm.generate("a")) == 1


def test_an_error_keeps_the_answers_that_were_finished():
    llm = LLM(TINY, max_num_seqs=2)
    with pytest.raises(TypeError) as caught:
        llm.generate([*({"prompt_token_ids": [1, 10 + index]} for index in range(100)), 7], GREEDY)
    # At most 34 are in the engine at once.
    assert len(caught.value.outputs) >= 100 - 34
    assert all(result.prompt_token_ids == [1, 10 + index] for index, result in caught.value.outputs.items())


@pytest.mark.parametrize(
    "prompt, error",
    [
        ({}, ValueError),
        ({"prompt": "<image>", "multi_modal_data": {"image": np.zeros((8, 8))}}, ValueError),
        ({"prompt": "a", "mm_processor_kwargs": {"max_pixels": float("nan")}}, ValueError),
        (7, TypeError),
        ({"prompt": "a", "cache_salt": PICTURE}, TypeError),
    ],
)
def test_a_prompt_that_cannot_be_sent_is_named_too(llm, prompt, error):
    with pytest.raises(error, match="^prompt at index 1: "):
        llm.generate(["a", prompt, "c"])
    with pytest.raises(error, match="^(?!prompt at index)"):
        llm.generate([prompt])


def test_an_output_says_that_its_pictures_were_shrunk(llm):
    prompt = {"prompt": "<image>" * 4, "multi_modal_data": {"image": [PICTURE] * 4}}
    conversation = [{"role": "user", "content": QUESTION, "images": [PICTURE] * 4}]
    [whole] = llm.generate(prompt, GREEDY)
    assert whole.images_shrunk_to_tokens is None
    strict, fitting = (LLM(TINY, max_model_len=len(whole.prompt_token_ids), fit_images=fit) for fit in [None, True])
    for call in [
        lambda llm: llm.generate(prompt, GREEDY),
        lambda llm: llm.chat(conversation, GREEDY),
        lambda llm: llm.beam_search(prompt, BeamSearchParams(beam_width=2, max_tokens=2)),
    ]:
        with pytest.raises(ValueError, match=f"max_image_tokens to {call(fitting)[0].images_shrunk_to_tokens} "):
            call(strict)


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda llm: llm.generate(), TypeError, "either"),
        (lambda llm: llm.generate([1, 2]), TypeError, "string or a dict"),
        (lambda llm: llm.generate({}), ValueError, "prompt_token_ids"),
        (lambda llm: llm.generate({"prompt": "a", "prompt_embeds": [1]}), ValueError, "prompt_embeds"),
        (lambda llm: llm.generate({"prompt": "a", "multi_modal_data": {"video": PICTURE}}), ValueError, "video"),
        (lambda llm: llm.generate(["a", "b"], [GREEDY]), ValueError, "2 prompts and 1"),
        (lambda llm: llm.generate("a", {"temperature": 0}), TypeError, "SamplingParams"),
        (lambda llm: llm.chat("Hello"), TypeError, "list of messages"),
        (lambda llm: llm.chat([{"role": "nobody", "content": "a"}]), ValueError, "role"),
        (lambda llm: llm.chat(user([PICTURE])), TypeError, "image_pil"),
        (lambda llm: llm.generate({"prompt_token_ids": [1, -1]}), ValueError, "prompt_token_ids"),
        (lambda llm: llm.generate({"prompt_token_ids": "a"}), ValueError, "prompt_token_ids"),
        (lambda llm: llm.chat(HELLO, SamplingParams(logprobs=21)), ValueError, "logprobs` is 21"),
        (lambda llm: llm.chat([HELLO[0] | {"image": "a.png"}]), ValueError, "the model would not see it"),
        (lambda llm: llm.chat(HELLO, chat_template_kwargs=circular()), ValueError, "--max-json-depth"),
        (lambda _: SamplingParams(logits_processors=[print]), TypeError, "logits_processors"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(llm, call, error, words):
    with pytest.raises(error, match=words):
        call(llm)


@pytest.mark.parametrize("name, value", [("max_model_lem", "64"), ("middleware", "a"), ("tokenizer", "/no/where")])
def test_a_bad_keyword_raises_the_commands_words(name, value):
    with pytest.raises(ValueError) as raised:
        LLM(TINY, **{name: value})
    assert f"error: {raised.value}" == failure(run("serve", TINY, f"--{name.replace('_', '-')}={value}", "--port=0"))


def test_the_progress_bar_is_on_stderr_and_can_be_turned_off(llm, capsys):
    llm.generate(["a", "b"], GREEDY)
    shown = capsys.readouterr()
    assert shown.out == "" and "2/2" in shown.err
    llm.generate(["a", "b"], GREEDY, use_tqdm=False)
    assert capsys.readouterr() == ("", "")


def test_ctrl_c_stops_the_work_on_endless_input(smol_llm):
    """The timer's thread runs only if the GIL is released."""
    read = itertools.count()

    def endless_prompts():
        # The timer starts once `generate` is reading, so that the signal cannot come before the call.
        threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
        for number in read:
            yield f"Count from {number}:"

    prompts = endless_prompts()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs begin by ignoring it.
    with pytest.raises(KeyboardInterrupt):
        smol_llm.generate(prompts, SamplingParams(max_tokens=4000, ignore_eos=True))
    assert 0 < next(read) <= 256 + 32

    assert len(smol_llm.generate("Hello", GREEDY)[0].outputs[0].token_ids) == 6
    busy = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - busy < 0.1


def test_a_dropped_llm_frees_its_engine_at_once():
    llm = LLM(TINY)
    llm.generate("Hello")
    runner = weakref.ref(llm._runner)
    gc.disable()
    try:
        del llm
        assert runner() is None
    finally:
        gc.enable()


def test_a_script_needs_neither_torch_nor_numpy_and_exits():
    script = f"""
import sys
sys.modules.update(torch=None, numpy=None, ray=None)
from PIL import Image
from tapetum import LLM
llm = LLM({str(TINY)!r})
print(len(llm.generate({{"prompt": "<image>", "multi_modal_data": {{"image": Image.new("RGB", (9, 9))}}}})))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=LIMIT_SECONDS)
    assert (result.returncode, result.stdout) == (0, "1\n"), result.stderr


def test_the_package_runs_the_command(tmp_path):
    command = tmp_path / "tapetum"
    command.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m tapetum "$@"\n')
    command.chmod(0o755)
    assert run("--version", program=command).stdout == f"tapetum {__version__}\n"
    question = ["run", TINY, "Hello", "--max-tokens", 5]
    assert run(*question, program=command).stdout == run(*question).stdout != ""
    assert failure(run("run", "/no/where", "Hello", program=command)) == failure(run("run", "/no/where", "Hello"))
