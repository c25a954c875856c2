"""`/v1/embeddings`, against the states of `transformers`."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from jsonschema import Draft202012Validator

from reference.cases import picture_of, request_messages
from reference.pooling.checkpoints import BASE, EMBEDDER_INSTRUCTION, write_json
from reference.server import serve
from tests.support.checkpoints import FAMILIES, TINY, copy_of_tiny
from tests.support.families import cases_of
from tests.support.launch import HELLO, failure, ok, run
from tests.support.loopback import serving
from tests.support.mock_hub import NAME, mock_hub
from tests.support.openai_api import client, refusal
from tests.support.pooling import (
    EMBEDDED,
    EMBEDDINGS,
    F32,
    INSTRUCTION,
    LONG_TEXT,
    NAMES,
    RECORDED,
    WORDS,
    assert_close,
    content_of,
    embed,
    expected,
    messages_of,
    unit,
)
from tests.support.weights import tensors_of

ALL = [expected(name) for name in NAMES]
CONVERSATIONS = [messages_of(name) for name in NAMES]
POOLING = [*F32, "--runner", "pooling"]
MEAN = ["--pooler-config", '{"pooling_type": "MEAN", "use_activation": false}']


def altered(source, folder, files):
    shutil.copytree(source, folder)
    for name, content in files.items():
        write_json(folder / name, content)
    return folder


def family_gap(server, family, mode):
    recorded = RECORDED["families"][family]
    [case] = [case for case in cases_of(family) if case["name"] == recorded["case"]]
    [values] = embed(server, messages=request_messages(case["messages"]), add_generation_prompt=True)
    return np.abs(values - (unit(recorded["last"]) if mode == "last" else np.array(recorded["mean"]))).max()


@pytest.mark.parametrize("name", NAMES)
def test_an_input_alone_gets_the_publishers_prompt(embedder, name):
    for form in [{"messages": messages_of(name)}, {"input": content_of(name)}]:
        reply = ok(embedder.http.post(EMBEDDINGS, json=form | {"cache_salt": f"alone {list(form)}"}))
        assert reply["usage"]["prompt_tokens"] == len(EMBEDDED["templated"][name]["tokens"])
        assert_close(reply["data"][0]["embedding"], expected(name))


def test_a_mixed_batch_with_warm_caches_gives_the_same_bits(embedder):
    alone = [
        embed(embedder, messages=messages, cache_salt=name)[0]
        for name, messages in zip(NAMES, CONVERSATIONS, strict=True)
    ]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: embed(embedder, messages=CONVERSATIONS), range(4))) == [alone] * 4
    warm = ok(embedder.http.post(EMBEDDINGS, json={"messages": CONVERSATIONS}))
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] > warm["usage"]["prompt_tokens"] / 2
    assert_close([item["embedding"] for item in warm["data"]], ALL)


def test_the_openai_client_gets_floats_or_base64(embedder):
    create = partial(client(embedder).embeddings.create, model="embedder")
    names = ["a text", "a long text", "a text with Markdown"]
    texts = [RECORDED["inputs"][name][0]["text"] for name in names]
    # The client asks for base64 unless it is told otherwise.
    reply = create(input=texts)
    assert (reply.object, reply.model, [item.index for item in reply.data]) == ("list", "embedder", [0, 1, 2])
    assert_close([item.embedding for item in reply.data], [expected(name) for name in names])
    floats = create(input=texts[0], encoding_format="float").data[0].embedding
    assert np.array_equal(np.float32(floats), np.float32(reply.data[0].embedding))

    recorded = EMBEDDED["templated"]["a text"]
    assert_close(create(input=WORDS, dimensions=8).data[0].embedding, unit(recorded["last"][:8]))
    assert_close(create(input=recorded["tokens"]).data[0].embedding, expected("a text"))
    by_ids = create(input=[recorded["tokens"], EMBEDDED["plain"]["tokens"]])
    assert_close(by_ids.data[1].embedding, unit(EMBEDDED["plain"]["last"]))


def test_the_requests_of_vllms_examples_give_the_same_prompt(embedder):
    system = {"role": "system", "content": [{"type": "text", "text": EMBEDDER_INSTRUCTION}]}
    opening = {"role": "assistant", "content": [{"type": "text", "text": ""}]}
    messages = [system, *messages_of("a picture and a text"), opening]
    online = embed(embedder, messages=messages, continue_final_message=True, add_special_tokens=True)
    assert_close(online, [expected("a picture and a text")])
    turns = f"<|im_start|>system\n{EMBEDDER_INSTRUCTION}<|im_end|>\n<|im_start|>user\n{WORDS}<|im_end|>\n"
    assert_close(embed(embedder, input=f"{turns}<|im_start|>assistant\n"), [expected("a text")])


def test_a_request_may_change_the_instruction_and_the_normalisation(embedder):
    instructed = [unit(EMBEDDED["instructed"]["last"])]
    assert_close(embed(embedder, input=WORDS, instruction=INSTRUCTION), instructed)
    assert_close(
        embed(embedder, messages=[{"role": "system", "content": INSTRUCTION}, *messages_of("a text")]), instructed
    )
    assert_close(embed(embedder, input=WORDS, prompt_name="default"), [expected("a text")])
    assert_close(embed(embedder, input=WORDS, use_activation=False), [EMBEDDED["templated"]["a text"]["last"]])
    without_end = embed(embedder, input=EMBEDDED["templated"]["a text"]["tokens"][:-1])
    assert embed(embedder, messages=messages_of("a text"), add_special_tokens=False) == without_end
    assert embed(embedder, input=WORDS, add_special_tokens=False) == embed(
        embedder, input=EMBEDDED["plain"]["tokens"][:-1]
    )


def test_truncation_cuts_the_input_and_keeps_what_is_around_it(embedder):
    tokens = EMBEDDED["templated"]["a long text"]["tokens"]
    # The template's end is what follows a picture's last marker, and its start is what comes before the first.
    names = ok(embedder.http.post("/tokenize", json={"prompt": "<|vision_start|><|vision_end|>"}))["tokens"]
    with_picture = EMBEDDED["templated"]["a picture"]["tokens"]
    head = with_picture.index(names[0])
    tail = len(with_picture) - 1 - with_picture.index(names[1])
    kept = head + tail + 9
    for form in [{"input": LONG_TEXT}, {"messages": messages_of("a long text")}]:
        cut = partial(embed, embedder, **form, truncate_prompt_tokens=kept)
        assert cut() == embed(embedder, input=tokens[: kept - tail] + tokens[-tail:])
        assert cut(truncation_side="left") == embed(embedder, input=tokens[:head] + tokens[head - kept :])

    too_long = {"input": [WORDS, LONG_TEXT * 9]}
    assert "input at index 1: the prompt has" in refusal(embedder, EMBEDDINGS, **too_long)["message"]
    filled = ok(embedder.http.post(EMBEDDINGS, json={"input": LONG_TEXT * 9, "truncate_prompt_tokens": -1}))
    assert filled["usage"]["prompt_tokens"] == 512
    cut_picture = refusal(embedder, EMBEDDINGS, input=content_of("a picture"), truncate_prompt_tokens=kept)
    assert "picture 1 would be cut" in cut_picture["message"]


def test_each_input_gets_its_own_download(embedder_folder, tmp_path):
    for index, part in enumerate([*RECORDED["inputs"]["a picture"], *RECORDED["inputs"]["two pictures"]]):
        picture_of(part).save(tmp_path / f"{index}.png")
    host = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    parts = [{"image_url": f"http://127.0.0.1:{host.server_port}/{index}.png"} for index in range(3)]
    with serving(host), serve(embedder_folder, *F32, "--allowed-media-domains", "127.0.0.1") as server:
        values = embed(server, input=[{"content": parts[1:]}, WORDS, parts[0]])
        assert_close(values, [expected(name) for name in ["two pictures", "a text", "a picture"]])
        pairs = {"queries": parts[0], "documents": [WORDS, {"content": parts[1:]}]}
        cosines = [item["score"] for item in ok(server.http.post("/score", json=pairs))["data"]]
        assert_close(cosines, [expected("a picture") @ expected(name) for name in ["a text", "two pictures"]])


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({}, "`input` is missing"),
        ({"input": []}, "`input` is a list of 0"),
        ({"input": ["a"] * 2049}, "--max-client-batch-size"),
        ({"input": ["a", 5]}, "`input[1]` is 5"),
        ({"input": [10**6]}, "token id 1000000"),
        ({"input": "a", "messages": HELLO}, "`messages` is not read"),
        ({"input": "a", "image": "AAAA"}, "`image` is not read"),
        ({"input": "a", "dimensions": 41}, "from 1 to 40"),
        ({"input": "a", "dimensions": 0}, "`dimensions` is 0"),
        ({"input": "a", "encoding_format": "bytes"}, "float, base64"),
        ({"input": "a", "embed_dtype": "float16"}, "`embed_dtype`"),
        ({"input": "a", "prompt_name": "query"}, '["default"]'),
        ({"input": "a", "chat_template": "{{ 1 }}"}, "--trust-request-chat-template"),
        ({"input": "a b c d", "truncate_prompt_tokens": 3}, "around its input"),
        ({"input": [5], "instruction": "Hi"}, "would not reach the model"),
        ({"input": ["a"] * 2000, "instruction": "b" * 40_000}, "repeated in each"),
        ({"input": ["a", {"image_url": "data:image/png;base64,AAAA"}]}, "input at index 1: picture 1"),
    ],
)
def test_a_bad_request_is_refused_by_name(embedder, body, words):
    assert words in refusal(embedder, EMBEDDINGS, **body)["message"]


def test_the_wrong_kind_of_model_says_what_to_do(embedder, reranker, tiny):
    assert "--runner pooling" in refusal(tiny, EMBEDDINGS, input="a")["message"]
    assert "--runner pooling" in refusal(tiny, "/v1/rerank", query="a", documents=["b"])["message"]
    assert "reranker" in refusal(reranker, EMBEDDINGS, input="a")["message"]
    assert "/v1/embeddings" in refusal(embedder)["message"]
    assert "/v1/rerank" in refusal(reranker, "/v1/completions", prompt="a")["message"]


def test_requests_and_replies_are_described(embedder):
    document = ok(embedder.http.get("/openapi.json"))
    for route, body in [
        (EMBEDDINGS, {"input": [WORDS, content_of("a picture")], "encoding_format": "base64"}),
        (EMBEDDINGS, {"messages": HELLO, "dimensions": 4}),
        ("/v1/score", {"text_1": "a", "text_2": ["b", content_of("a picture")]}),
        ("/v2/rerank", {"query": content_of("a picture"), "documents": ["b"], "top_n": 1}),
    ]:
        described = document["paths"][route]["post"]
        reply = ok(embedder.http.post(route, json=body))
        for part, value in [(described["requestBody"], body), (described["responses"]["200"], reply)]:
            schema = part["content"]["application/json"]["schema"] | {"components": document["components"]}
            Draft202012Validator(schema).validate(value)


@pytest.mark.parametrize("family", RECORDED["families"])
def test_any_family_pools_in_small_steps(family):
    flags = [FAMILIES / family / "checkpoint", *POOLING, "--max-num-batched-tokens", "17"]
    with serve(*flags) as server:
        assert max(family_gap(server, family, "last") for _cold_then_warm in range(2)) < 1e-4
    with serve(*flags, *MEAN) as server:
        assert max(family_gap(server, family, "mean") for _cold_then_warm in range(2)) < 1e-4


def test_two_ranks_and_a_cache_that_callers_take_from_each_other(embedder_folder):
    small = ["--max-model-len", "320", "--max-batch-total-tokens", "512", "--max-num-batched-tokens", "8"]
    means = [EMBEDDED["templated"][name]["mean"] for name in NAMES]
    with serve(embedder_folder, *F32, *MEAN, *small, "-tp", "2") as server, ThreadPoolExecutor(3) as pool:
        for values in pool.map(lambda _: embed(server, messages=CONVERSATIONS), range(3)):
            assert_close(values, means)


def test_a_card_gives_the_same_states(card, embedder_folder):
    with serve(embedder_folder, *F32, "--device", "cuda", env=card) as server:
        names = ["a text", "a picture"]
        assert_close(embed(server, input=[content_of(name) for name in names]), [expected(name) for name in names])


def test_a_checkpoint_without_a_head_loads(tmp_path):
    folder = copy_of_tiny(tmp_path)
    with tensors_of(folder) as tensors:
        del tensors["lm_head.weight"]
    with serve(folder, *F32, "--task", "embed") as server:
        assert family_gap(server, "idefics3", "last") < 1e-4


def test_the_tensors_may_have_the_names_that_automodel_saves(embedder_folder, tmp_path):
    folder = shutil.copytree(embedder_folder, tmp_path / "model")
    with tensors_of(folder) as tensors:
        for name in list(tensors):
            tensors[name.removeprefix("model.")] = tensors.pop(name)
    with serve(folder, *F32) as server:
        assert_close(embed(server, input=content_of("a picture")), [expected("a picture")])


def test_without_a_template_in_the_files_a_text_follows_its_instruction(embedder_folder, tmp_path):
    switches = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": False}
    files = {
        "modules.json": json.loads((embedder_folder / "modules.json").read_text())[:2],
        "1_Pooling/config.json": switches,
        "sentence_bert_config.json": {"max_seq_length": 512, "do_lower_case": False},
        "config_sentence_transformers.json": {"prompts": {"query": INSTRUCTION, "document": ""}},
    }
    plain, instructed = EMBEDDED["plain"]["mean"], EMBEDDED["plain and instructed"]["mean"]
    with serve(altered(embedder_folder, tmp_path / "model", files), *F32) as server:
        assert_close(embed(server, input=WORDS), [plain])
        assert_close(embed(server, input=WORDS, prompt_name="query"), [instructed])
        [pair] = ok(server.http.post("/score", json={"text_1": WORDS, "text_2": WORDS}))["data"]
        assert_close(pair["score"], unit(plain) @ unit(instructed))


def test_the_hub_gives_the_files_of_the_modules(embedder_folder, tmp_path):
    files = [file for file in embedder_folder.rglob("*") if file.is_file()]
    with mock_hub(tmp_path) as hub:
        hub.files = {str(file.relative_to(embedder_folder)): file.read_bytes() for file in files}
        for offline in ["0", "1"]:
            env = {name: str(value) for name, value in hub.env.items()} | {"HF_HUB_OFFLINE": offline}
            with serve(NAME, *F32, env=env | {"HF_HUB_CACHE": str(hub.cache)}) as server:
                assert_close(embed(server, input=WORDS), [expected("a text")])


def module(name, path=""):
    return [{"type": "sentence_transformers.models.Transformer", "path": ""}, {"type": name, "path": path}]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"modules.json": module("sentence_transformers.models.Dense", "2_Dense")}, "models.Dense"),
        ({"modules.json": module("custom_st.Pooling", "1_Pooling")}, "custom_st.Pooling"),
        ({"modules.json": module("sentence_transformers.models.Pooling", "../x")}, "outside the checkpoint"),
        ({"modules.json": module("sentence_transformers.models.Pooling", "gone")}, "has no gone/config.json"),
        ({"modules.json": {}}, "modules.json is not a valid list"),
        ({"1_Pooling/config.json": {"pooling_mode": "cls"}}, "pooling_mode is cls"),
        ({"1_Pooling/config.json": {"pooling_mode": ["mean", "max"]}}, "mean and max"),
        ({"1_Pooling/config.json": {"pooling_mode_weightedmean_tokens": True}}, "weightedmean_tokens"),
        ({"1_Pooling/config.json": {"pooling_mode": "mean", "include_prompt": False}}, "include_prompt"),
        ({"sentence_bert_config.json": {"do_lower_case": True}}, "do_lower_case"),
        ({"sentence_bert_config.json": {"processing_kwargs": {"image": {"do_resize": False}}}}, "image.do_resize"),
    ],
)
def test_files_that_are_not_implemented_are_refused(embedder_folder, tmp_path, files, words):
    assert words in failure(run("serve", altered(embedder_folder, tmp_path / "model", files)))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ('--pooler-config {"pooling_type":"CLS"}', 'pooling_type is "CLS"'),
        ('--pooler-config {"step_tag_id":1}', "`step_tag_id` in --pooler-config"),
        ("--pooler-config.dimensions 41", "embeddings have 40"),
        ('--hf-overrides {"architectures":["Other"]}', "architectures"),
        ('--hf-overrides {"classifier_from_token":["nay","yea"]}', '"nay"'),
        ("--convert classify", "classifier_from_token"),
        ("--runner generate --convert embed", "--runner pooling"),
        ("--runner generate --task embed", "contradicts"),
    ],
)
def test_flags_that_are_not_implemented_are_refused(flags, words):
    assert words in failure(run("serve", BASE, *flags.split()))


def test_the_flags_choose_the_runner_and_the_lengths(embedder_folder):
    with serve(embedder_folder, "--runner", "generate") as server:
        assert ok(server.http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 1}))["choices"]
    lengths = ["--hf-overrides", '{"matryoshka_dimensions": [8, 16]}', "--pooler-config", '{"dimensions": 16}']
    with serve(TINY, "--convert", "embed", *lengths) as server:
        assert [len(embed(server, input="a", **fields)[0]) for fields in [{}, {"dimensions": 8}]] == [16, 8]
        assert "one of [8, 16]" in refusal(server, EMBEDDINGS, input="a", dimensions=9)["message"]
