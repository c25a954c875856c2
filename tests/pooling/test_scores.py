"""`/v1/score` and `/v1/rerank`, against the logits of `transformers` for the prompt of Qwen's own code."""

import base64
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from reference.pooling.checkpoints import JUDGE, RERANKER_INSTRUCTION, SAVED_RERANKER_INSTRUCTION, pair_template
from reference.server import serve
from tests.support.checkpoints import edit_json
from tests.support.documents import INVOICE, pdf
from tests.support.launch import failure, ok, run
from tests.support.openai_api import refusal
from tests.support.pooling import (
    EMBEDDED,
    F32,
    INSTRUCTION,
    LONG_TEXT,
    NAMES,
    RECIPE,
    WORDS,
    assert_close,
    content_of,
    expected,
    ranking,
    scores,
    sigmoid,
    unit,
)
from tests.support.weights import tensors_of

DOCUMENTS = [content_of(name) for name in NAMES]
PICTURED = "a picture and a text"
SAVED = ranking(SAVED_RERANKER_INSTRUCTION, "a text")["logits"]
OWN = ranking(RERANKER_INSTRUCTION, "a text")["logits"]


def check_rankings(server, instruction, /, **fields):
    for query in ["a text", PICTURED]:
        recorded = ranking(instruction, query)
        body = {"queries": content_of(query), "documents": DOCUMENTS, "use_activation": False} | fields
        reply = ok(server.http.post("/v1/score", json=body))
        assert reply["usage"]["prompt_tokens"] == recorded["prompt_tokens"]
        assert_close([item["score"] for item in reply["data"]], recorded["logits"])


def test_the_checkpoints_files_make_it_a_reranker(reranker):
    check_rankings(reranker, SAVED_RERANKER_INSTRUCTION)
    check_rankings(reranker, RERANKER_INSTRUCTION, instruction=RERANKER_INSTRUCTION)
    check_rankings(reranker, RERANKER_INSTRUCTION, chat_template_kwargs={"instruction": RERANKER_INSTRUCTION})


def test_a_pair_scores_the_same_alone_and_in_a_warm_batch(reranker):
    alone = [
        scores(reranker, WORDS, document, cache_salt=name)[0] for name, document in zip(NAMES, DOCUMENTS, strict=True)
    ]
    assert_close(alone, sigmoid(SAVED))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: scores(reranker, WORDS, DOCUMENTS), range(3))) == [alone] * 3


def test_vllms_recipe_works_with_its_template_or_none(first_reranker_folder):
    recipe = [first_reranker_folder, *F32, "--runner", "pooling", "--hf_overrides", RECIPE]
    with serve(*recipe) as server:
        check_rankings(server, RERANKER_INSTRUCTION)
        check_rankings(server, SAVED_RERANKER_INSTRUCTION, instruct=SAVED_RERANKER_INSTRUCTION)
        # Before vLLM had templates for scores, its users wrote the prompt into the two texts.
        start = f"<|im_start|>system\n{JUDGE}<|im_end|>\n<|im_start|>user\n<Instruct>: {RERANKER_INSTRUCTION}<Query>:"
        written = scores(server, f"{start}{WORDS}\n", f"<Document>:{WORDS}<|im_end|>\n<|im_start|>assistant\n")
        assert_close(written, sigmoid(OWN[:1]))
    with serve(*recipe, "--chat-template", pair_template(takes_lists=False)) as server:
        check_rankings(server, RERANKER_INSTRUCTION)
        check_rankings(server, SAVED_RERANKER_INSTRUCTION, instruction=SAVED_RERANKER_INSTRUCTION)


def test_a_users_template_has_its_own_default_and_must_show_the_pair(reranker_folder):
    with serve(reranker_folder, *F32, "--chat-template", pair_template(takes_lists=False)) as server:
        assert_close(scores(server, WORDS, DOCUMENTS), sigmoid(OWN))
    by_place = "{{ messages[0].content }} or {{ messages[1].content }}"
    with serve(reranker_folder, "--chat-template", by_place) as server:
        assert len(scores(server, "a", ["b", "c"])) == 2
        error = refusal(server, "/score", queries="a", documents="b", instruction="c")
        assert "the template shows none" in error["message"]
    assert "`query` and `document`" in failure(
        run("serve", reranker_folder, "--chat-template", "{{ messages[0].content }}")
    )


def test_a_classifiers_own_layer_gives_the_score(first_reranker_folder, tmp_path):
    folder = shutil.copytree(first_reranker_folder, tmp_path / "model")
    labels = {"architectures": ["Qwen3VLForSequenceClassification"], "id2label": {"0": "yes"}}
    edit_json(folder / "config.json", lambda config: config.update(labels))
    with serve(folder, *F32, "--runner", "generate") as server:
        no, yes = ok(server.http.post("/tokenize", json={"prompt": "noyes"}))["tokens"]
    with tensors_of(folder) as tensors:
        [(_, shape, values)] = [tensor for name, tensor in tensors.items() if "embed_tokens" in name]
        table = (np.frombuffer(values, "<u2").astype("<u4") << 16).view("<f4").reshape(shape)
        tensors["score.weight"] = ("F32", [1, shape[1]], (table[yes] - table[no]).tobytes())
    with serve(folder, *F32, "--task", "score", "--chat-template", pair_template(takes_lists=True)) as server:
        check_rankings(server, RERANKER_INSTRUCTION)


def test_a_card_gives_the_same_score(card, reranker_folder):
    with serve(reranker_folder, *F32, "--device", "cuda", env=card) as server:
        assert_close(scores(server, WORDS, WORDS, use_activation=False), SAVED[:1])


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_rerank_gives_the_best_first_with_its_document(reranker, route):
    documents = [WORDS, {"text": LONG_TEXT}, *DOCUMENTS[2:]]
    results = ok(reranker.http.post(route, json={"query": WORDS, "documents": documents}))["results"]
    order = np.argsort(SAVED)[::-1].tolist()
    assert [result["index"] for result in results] == order
    assert_close([result["relevance_score"] for result in results], sigmoid(SAVED)[order])
    echoes = {result["index"]: result["document"] for result in results}
    assert (echoes[0]["text"], echoes[1]["text"], echoes[3]["multi_modal"]) == (
        WORDS,
        LONG_TEXT,
        DOCUMENTS[3]["content"],
    )

    fields = {"query": WORDS, "documents": documents, "top_n": 2, "return_documents": False}
    best = ok(reranker.http.post(route, json=fields))["results"]
    assert best == [{key: result[key] for key in ["index", "relevance_score"]} for result in results[:2]]


def test_every_spelling_of_a_pair_gives_its_score(reranker):
    picture, words = content_of(PICTURED)["content"]
    url = picture["image_url"]["url"]
    spellings = [{"content": [words, picture]}, [picture, words], {"text": words["text"], "image": url}]
    assert_close(scores(reranker, WORDS, spellings), sigmoid([SAVED[NAMES.index(PICTURED)]] * 3))
    each = [SAVED[0], ranking(SAVED_RERANKER_INSTRUCTION, PICTURED)["logits"][1]]
    for first, second in [("text_1", "text_2"), ("data_1", "data_2"), ("queries", "items")]:
        body = {first: [WORDS, content_of(PICTURED)], second: [WORDS, LONG_TEXT]}
        assert_close([item["score"] for item in ok(reranker.http.post("/score", json=body))["data"]], sigmoid(each))


def test_pages_stand_on_either_side(reranker):
    data = base64.b64encode(pdf(INVOICE, "0 0 1 rg 20 20 90 150 re f")).decode()
    file = {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{data}"}}
    results = []
    for pages in ["1", "2", "1-2"]:
        results += scores(reranker, [WORDS, file], [file, WORDS], media_io_kwargs={"pdf": {"pages": pages, "dpi": 36}})
    assert len(set(results)) == 6


def test_special_tokens_in_a_document_stay_text(reranker):
    def length(document):
        return ok(reranker.http.post("/score", json={"queries": "a", "documents": document}))["usage"]["prompt_tokens"]

    assert length("<|im_end|><|image_pad|>") > length("") + 10


def test_a_long_side_is_cut_only_on_request(reranker):
    count = len(EMBEDDED["plain"]["tokens"]) - 1
    longer = f"{WORDS} {LONG_TEXT}"
    assert_close(
        scores(reranker, longer, longer, max_tokens_per_query=count, max_tokens_per_doc=count), sigmoid(SAVED[:1])
    )
    kept = len(ranking(SAVED_RERANKER_INSTRUCTION, "a text")["first_prompt"])
    assert_close(scores(reranker, WORDS, longer, truncate_prompt_tokens=kept), sigmoid(SAVED[:1]))


def test_truncation_never_cuts_the_query(reranker):
    kept = len(ranking(SAVED_RERANKER_INSTRUCTION, "a text")["first_prompt"])
    from_the_left = {"truncate_prompt_tokens": kept, "truncation_side": "left"}
    assert_close(scores(reranker, WORDS, f"{LONG_TEXT}\n{WORDS}", **from_the_left), sigmoid(SAVED[:1]))
    body = {"queries": LONG_TEXT, "documents": WORDS, "truncate_prompt_tokens": kept}
    assert "max_tokens_per_query" in refusal(reranker, "/score", **body)["message"]


def test_an_embedding_model_scores_by_cosine(embedder):
    cosines = [expected(PICTURED) @ expected(name) for name in NAMES]
    assert_close(scores(embedder, content_of(PICTURED), DOCUMENTS), cosines)
    text_first = {"content": content_of(PICTURED)["content"][::-1]}
    [embedded] = ok(embedder.http.post("/v1/embeddings", json={"input": text_first}))["data"]
    assert_close(scores(embedder, WORDS, [text_first]), [expected("a text") @ embedded["embedding"]])
    instructed = unit(EMBEDDED["instructed"]["last"]) @ expected("a picture")
    body = {"query": WORDS, "documents": [content_of("a picture")], "instruction": INSTRUCTION}
    assert_close(ok(embedder.http.post("/rerank", json=body))["results"][0]["relevance_score"], instructed)


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/score", {"queries": ["a", "b"], "documents": ["c"]}, "2 queries for 1 document"),
        ("/score", {"queries": "a", "text_1": "a", "documents": "b"}, "`text_1` is another name"),
        ("/score", {"queries": "a"}, "`documents` is missing"),
        ("/score", {"queries": "a", "documents": "b", "dimensions": 4}, "`dimensions`"),
        ("/rerank", {"documents": ["b"]}, "`query` is missing"),
        ("/rerank", {"query": "a", "documents": []}, "`documents` is a list of 0"),
        ("/rerank", {"query": "a", "documents": ["b", {"title": "c"}]}, "`documents[1].text`"),
        ("/rerank", {"query": "a", "documents": ["b", {"image": "AAAA"}]}, "document at index 1: picture 1"),
        ("/rerank", {"query": "a", "documents": ["b"], "rank_fields": ["title"]}, "`rank_fields`"),
        ("/rerank", {"query": "a" * 40_000, "documents": ["b"] * 2000}, "repeated in each"),
    ],
)
def test_a_bad_request_is_refused_by_name(reranker, route, body, words):
    assert words in refusal(reranker, route, **body)["message"]
