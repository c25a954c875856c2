"""Chat completions and the small routes, through the `openai` client."""

import base64
import io
import json
import math
import shutil

import pytest
from PIL import Image

from reference.cases import text
from reference.pictures import data_url
from reference.server import serve
from tests.support.checkpoints import TINY, edit_json
from tests.support.openai_api import END, PICTURED, PROMPTS, SEARCHES, TEXT, chat, client, complete, user

[GREEDY] = SEARCHES["text: greedy"]["answers"]
SPECIAL = {0, 1, 2, *range(369, 409)}


def tokens_of(server, *arguments, **fields):
    return chat(server, *arguments, **fields).choices[0].token_ids


@pytest.fixture(scope="module")
def letters(tiny):
    """Fields that make an answer of ASCII letters, which can be cut anywhere."""
    ids = [tiny.http.post("/tokenize", json={"prompt": letter}).json()["tokens"][0] for letter in "abcdefghijklmnop"]
    return {"allowed_token_ids": ids, "temperature": 2, "seed": 1, "max_tokens": 40}


@pytest.mark.parametrize("key", ["EMPTY", "-"])
def test_a_reply_has_the_documented_shape(tiny, key):
    raw = client(tiny, key).chat.completions.with_raw_response.create(
        model="tiny", messages=PICTURED, max_tokens=5, temperature=0, top_p=0.9
    )
    reply = json.loads(raw.text)
    type(raw.parse()).model_validate(reply)
    assert set(reply) >= {"id", "object", "created", "model", "system_fingerprint", "choices", "usage"}
    [choice] = reply["choices"]
    assert set(choice) == {"index", "message", "logprobs", "finish_reason", "stop_reason"}
    assert set(choice["message"]) == {"role", "content", "reasoning"}
    assert (reply["object"], reply["model"], choice["finish_reason"]) == ("chat.completion", "tiny", "length")
    length = len(PROMPTS["picture"]["token_ids"])
    usage = reply["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) == (length, 5, length + 5)


@pytest.mark.parametrize("media_type", ["image/jpeg", "image/jpg"])
def test_a_real_model_names_a_colour(smol, media_type):
    file = io.BytesIO()
    Image.new("RGB", (64, 64), "red").save(file, "JPEG")
    url = f"data:{media_type};base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, text("What color is this? Answer in one word.")]
    [choice] = chat(smol, user(parts)).choices
    assert "red" in choice.message.content.lower() and choice.finish_reason == "stop"


@pytest.mark.parametrize("model", [None, "tiny", "tgi", "dummy"])
def test_names_for_the_only_model(tiny, model):
    reply = tiny.http.post("/v1/chat/completions", json={"model": model, "messages": TEXT, "max_tokens": 1})
    assert reply.json()["model"] == "tiny"


def test_max_completion_tokens_comes_before_max_tokens(tiny):
    assert tokens_of(tiny, max_tokens=9, max_completion_tokens=4) == GREEDY[:4]


@pytest.mark.parametrize("maximum", [None, 100_000])
def test_an_answer_ends_with_the_context(tiny, maximum):
    reply = complete(tiny, [50] * 2040, max_tokens=maximum, ignore_eos=True)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (2048, "length")


def test_unset_fields_come_from_the_generation_config(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    defaults = {"max_new_tokens": 19, "do_sample": True, "top_k": 1, "repetition_penalty": 1.8}
    edit_json(folder / "generation_config.json", lambda config: config.update(defaults))
    [penalised] = SEARCHES["text: repetition_penalty"]["answers"]
    with serve(folder, "--dtype", "float32") as server:
        assert tokens_of(server, max_tokens=None, temperature=None) == penalised[:19]
        assert tokens_of(server, repetition_penalty=1) == GREEDY


@pytest.mark.parametrize("fields", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}], ids=str)
def test_a_filter_that_leaves_one_token_is_greedy(tiny, fields):
    assert tokens_of(tiny, temperature=2, **fields) == GREEDY


def test_a_seed_fixes_the_answer(tiny):
    sampled = {"temperature": 1.5, "ignore_eos": True}
    first = tokens_of(tiny, seed=7, **sampled)
    assert first == tokens_of(tiny, seed=7, top_k=0, **sampled) == tokens_of(tiny, seed=7, top_k=-1, **sampled)
    assert first != tokens_of(tiny, seed=8, **sampled)
    assert tokens_of(tiny, **sampled) != tokens_of(tiny, **sampled)


def test_tokens_are_drawn_as_often_as_their_logprobs_say(tiny):
    draws = [
        choice
        for seed in range(8)
        for choice in chat(tiny, temperature=1, n=128, max_tokens=1, seed=seed, logprobs=True).choices
    ]
    likeliest = [choice for choice in draws if choice.token_ids == GREEDY[:1]]
    chance = math.exp(likeliest[0].logprobs.content[0].logprob)
    assert len(likeliest) / len(draws) == pytest.approx(chance, abs=4 * math.sqrt(chance * (1 - chance) / len(draws)))


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.7), (-2, 0), (-1, -0.5)])
def test_penalties_follow_openai_s_formula(tiny, presence, frequency):
    fields = {"presence_penalty": presence, "frequency_penalty": frequency, "max_tokens": 60, "ignore_eos": True}
    steps = chat(tiny, logprobs=True, top_logprobs=20, return_tokens_as_token_ids=True, **fields).choices[0].logprobs
    seen = []
    for step in steps.content:
        scores = {
            entry.token: entry.logprob - presence * (entry.token in seen) - frequency * seen.count(entry.token)
            for entry in [step, *step.top_logprobs]
        }
        assert scores[step.token] == pytest.approx(max(scores.values()), abs=1e-4)
        seen.append(step.token)


def test_logit_bias_and_allowed_token_ids(tiny):
    assert tokens_of(tiny, logit_bias={"70": 100}, max_tokens=3) == [70] * 3
    assert GREEDY[0] not in tokens_of(tiny, logit_bias={str(GREEDY[0]): -100})
    assert set(tokens_of(tiny, allowed_token_ids=[70, 71, 72], temperature=2)) <= {70, 71, 72}


def test_the_end_token_ignore_eos_and_skip_special_tokens(tiny):
    ending = {"logit_bias": {str(END): 100}, "max_tokens": 2}
    [choice] = chat(tiny, **ending).choices
    assert (choice.message.content, choice.finish_reason, choice.stop_reason) == ("", "stop", None)
    [choice] = chat(tiny, ignore_eos=True, **ending).choices
    assert (choice.message.content, choice.finish_reason, choice.token_ids) == ("", "length", [END] * 2)
    [choice] = chat(tiny, ignore_eos=True, skip_special_tokens=False, **ending).choices
    assert choice.message.content == "<end_of_utterance>" * 2


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("as_list", [False, True])
def test_a_stop_text_across_tokens(tiny, letters, keep, as_list):
    whole = chat(tiny, **letters).choices[0].message.content
    stop = whole[10:14]
    fields = letters | {"stop": ["zz", stop, "yy", "xx"] if as_list else stop, "include_stop_str_in_output": keep}
    expected = whole[: whole.index(stop)] + stop * keep
    [choice] = chat(tiny, **fields).choices
    assert (choice.message.content, choice.finish_reason, choice.stop_reason) == (expected, "stop", stop)
    assert "".join(chunk.choices[0].delta.content for chunk in chat(tiny, stream=True, **fields)) == expected


def test_the_start_of_a_stop_text_is_not_lost_at_the_end(tiny, letters):
    whole = chat(tiny, **letters).choices[0].message.content
    assert chat(tiny, stop=whole[-3:] + "z", **letters).choices[0].message.content == whole


def test_a_stop_token_is_the_stop_reason(tiny):
    [choice] = chat(tiny, stop_token_ids=[GREEDY[0]]).choices
    assert (choice.token_ids, choice.finish_reason, choice.stop_reason) == (GREEDY[:1], "stop", GREEDY[0])


def test_best_of_keeps_the_likeliest(tiny):
    fields = {"temperature": 1, "seed": 3, "max_tokens": 6}
    drawn = chat(tiny, n=6, logprobs=True, **fields)
    assert [choice.index for choice in drawn.choices] == list(range(6))
    assert len({tuple(choice.token_ids) for choice in drawn.choices}) == 6
    assert drawn.usage.prompt_tokens == len(PROMPTS["text"]["token_ids"])
    ranked = sorted(drawn.choices, key=lambda choice: -sum(step.logprob for step in choice.logprobs.content))
    kept = chat(tiny, n=2, best_of=6, **fields).choices
    assert [(c.index, c.token_ids, c.logprobs) for c in kept] == [(i, ranked[i].token_ids, None) for i in range(2)]


def test_a_stream_equals_the_whole_reply(tiny):
    fields = {"n": 3, "temperature": 1, "seed": 5, "max_tokens": 40, "logprobs": True, "top_logprobs": 2}
    whole = chat(tiny, PICTURED, **fields)
    *chunks, last = chat(tiny, PICTURED, stream=True, stream_options={"include_usage": True}, **fields)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert {(chunk.id, chunk.object, chunk.usage) for chunk in chunks} == {(last.id, "chat.completion.chunk", None)}
    assert chunks[0].prompt_token_ids == whole.prompt_token_ids
    for choice in whole.choices:
        first, *parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert (first.delta.role, first.delta.content) == ("assistant", "")
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        streamed = [step.logprob for part in parts for step in part.logprobs.content]
        assert streamed == pytest.approx([step.logprob for step in choice.logprobs.content], abs=1e-3)


def test_a_stream_is_server_sent_events_that_end_with_done(tiny):
    response = tiny.http.post("/v1/chat/completions", json={"messages": TEXT, "max_tokens": 2, "stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.text.endswith("}\n\ndata: [DONE]\n\n")


def test_logprobs_have_bytes_that_spell_the_answer(tiny):
    [choice] = chat(tiny, logprobs=True, top_logprobs=20).choices
    for step in choice.logprobs.content:
        top = [entry.logprob for entry in step.top_logprobs]
        assert len(top) == 20 and top == sorted(top, reverse=True) and -9999 <= top[-1] <= top[0] <= 0
        assert (step.top_logprobs[0].bytes, top[0]) == (step.bytes, step.logprob)
    steps = zip(choice.token_ids, choice.logprobs.content, strict=True)
    spelled = b"".join(bytes(step.bytes) for token, step in steps if token not in SPECIAL)
    assert spelled.decode(errors="replace") == choice.message.content


def test_logprob_tokens_can_be_ids(tiny):
    steps = chat(tiny, logprobs=True, return_tokens_as_token_ids=True).choices[0].logprobs.content
    assert [(step.token, step.top_logprobs) for step in steps] == [(f"token_id:{token}", []) for token in GREEDY]


def test_cache_salt_partitions_the_prefix_cache(tiny):
    def cached(salt):
        return chat(tiny, PICTURED, max_tokens=1, cache_salt=salt).usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) > 0 for salt in ["one", "one", "two"]] == [False, True, False]


def test_truncate_prompt_tokens_keeps_the_end(tiny):
    assert chat(tiny, truncate_prompt_tokens=5).prompt_token_ids == PROMPTS["text"]["token_ids"][-5:]


def test_unknown_fields_are_ignored(tiny):
    assert tokens_of(tiny, [TEXT[0] | {"temperature": 2}], user="someone", novelty={"a": 1}) == GREEDY


def test_mm_processor_kwargs_need_no_flag(tiny):
    parts = [{"type": "image_url", "image_url": {"url": data_url(Image.new("RGB", (90, 90)))}}]
    settings = [None, {"size": {"longest_edge": 48}}, {"do_image_splitting": False}]
    slots = [chat(tiny, user(parts), mm_processor_kwargs=each).prompt_token_ids.count(407) for each in settings]
    assert slots == [4 * tiles for tiles in (10, 5, 1)]


def test_models(tiny):
    listing = client(tiny).models.list()
    [model] = listing.data
    assert (listing.object, model.id, model.object, model.max_model_len) == ("list", "tiny", "model", 2048)
    fields = set(model.to_dict())
    assert fields == {"id", "object", "created", "owned_by", "root", "parent", "max_model_len", "permission"}


def test_health_and_version(tiny):
    assert [(reply.status_code, reply.content) for reply in map(tiny.http.get, ["/health", "/ping"])] == [
        (200, b"")
    ] * 2
    assert list(tiny.http.get("/version").json()) == ["version"]


def test_tokenize_and_detokenize(tiny):
    ids = PROMPTS["text"]["token_ids"]
    prompt = PROMPTS["text"]["text"]
    expected = {"count": len(ids), "max_model_len": 2048, "tokens": ids, "token_strs": None}
    assert tiny.http.post("/tokenize", json={"prompt": prompt}).json() == expected
    assert tiny.http.post("/tokenize", json={"messages": TEXT}).json() == expected
    assert tiny.http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": prompt}
    reply = tiny.http.post("/tokenize", json={"messages": PICTURED, "return_token_strs": True}).json()
    assert reply["tokens"] == PROMPTS["picture"]["token_ids"]
    assert reply["token_strs"].count("<image>") == reply["tokens"].count(407) > 0
