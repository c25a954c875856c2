"""Embeddings and scores from Python and from `tapetum batch`."""

import csv
import json

import pytest

from reference.cases import picture_of
from reference.pooling.checkpoints import (
    EMBEDDER_INSTRUCTION,
    PICTURE,
    RERANKER_INSTRUCTION,
    SAVED_RERANKER_INSTRUCTION,
)
from tapetum import LLM, EmbeddingRequestOutput, PoolingParams, ScoringRequestOutput
from tapetum.config import PoolerConfig
from tests.support.batch import ids, read, write
from tests.support.checkpoints import TINY
from tests.support.documents import INVOICE, pdf
from tests.support.launch import failure, run
from tests.support.pooling import (
    EMBEDDED,
    EMBEDDINGS,
    F32,
    INSTRUCTION,
    LONG_TEXT,
    NAMES,
    RECIPE,
    RECORDED,
    WORDS,
    assert_close,
    content_of,
    expected,
    messages_of,
    ranking,
    sigmoid,
    unit,
)

PICTURED = "a picture and a text"
PHOTO = picture_of(RECORDED["inputs"][PICTURED][0])
QUESTION = RECORDED["inputs"][PICTURED][1]["text"]
SAVED = sigmoid(ranking(SAVED_RERANKER_INSTRUCTION, "a text")["logits"])


@pytest.fixture(scope="module")
def llm(embedder_folder):
    return LLM(embedder_folder, dtype="float32")


def test_embed_takes_vllms_prompts_and_pythons_own_objects(llm):
    written = f"<|im_start|>system\n{EMBEDDER_INSTRUCTION}<|im_end|>\n<|im_start|>user\n{PICTURE}{QUESTION}<|im_end|>\n"
    media = {"multi_modal_data": {"image": PHOTO}}
    prompts = [
        {"prompt": f"{written}<|im_start|>assistant\n", **media},
        {"prompt": PICTURE + QUESTION, **media},
        {"text": QUESTION, "image": PHOTO},
        {"content": [{"type": "image_pil", "image_pil": PHOTO}, QUESTION]},
    ]
    for result in llm.embed(prompts, use_tqdm=False):
        assert isinstance(result, EmbeddingRequestOutput) and result.finished and result.outputs.hidden_size == 40
        assert result.prompt_token_ids == EMBEDDED["templated"][PICTURED]["tokens"]
        assert_close(result.outputs.embedding, expected(PICTURED))

    params = [PoolingParams(dimensions=8), PoolingParams(instruction=INSTRUCTION), PoolingParams(use_activation=False)]
    by_ids = {"prompt_token_ids": EMBEDDED["plain"]["tokens"]}
    cut, instructed, plain = llm.embed([WORDS, WORDS, by_ids], pooling_params=params, use_tqdm=False)
    assert_close(cut.outputs.embedding, unit(EMBEDDED["templated"]["a text"]["last"][:8]))
    assert instructed.prompt_token_ids == EMBEDDED["instructed"]["tokens"]
    assert_close(plain.outputs.embedding, EMBEDDED["plain"]["last"])
    [short] = llm.embed(LONG_TEXT, tokenization_kwargs={"truncate_prompt_tokens": 64}, use_tqdm=False)
    assert len(short.prompt_token_ids) == 64


def test_score_gives_a_cosine_or_a_rerankers_probability(llm, first_reranker_folder):
    [cosine] = llm.score(WORDS, {"image": PHOTO}, use_tqdm=False)
    assert_close(cosine.outputs.score, expected("a text") @ expected("a picture"))

    overrides = json.loads(RECIPE)
    config = PoolerConfig(use_activation=False)
    reranker = LLM(
        first_reranker_folder, runner="pooling", hf_overrides=overrides, pooler_config=config, dtype="float32"
    )
    recorded = ranking(RERANKER_INSTRUCTION, PICTURED)
    results = reranker.score({"text": QUESTION, "image": PHOTO}, map(content_of, NAMES), use_tqdm=False)
    assert all(isinstance(result, ScoringRequestOutput) for result in results)
    assert results[0].prompt_token_ids == recorded["first_prompt"]
    assert_close([result.outputs.score for result in results], recorded["logits"])


def test_a_wrong_call_raises_and_names_its_prompt(llm):
    with pytest.raises(ValueError, match="prompt at index 1: `dimensions` is 41"):
        llm.embed(["a", "b"], pooling_params=[PoolingParams(), PoolingParams(dimensions=41)], use_tqdm=False)
    with pytest.raises(ValueError, match="2 queries for 3 document"):
        llm.score(["a", "b"], ["c", "d", "e"])
    with pytest.raises(ValueError, match="`padding` in `tokenization_kwargs`"):
        llm.embed("a", tokenization_kwargs={"padding": True})
    with pytest.raises(ValueError, match="--runner generate"):
        llm.generate("a", use_tqdm=False)
    with pytest.raises(ValueError, match="--runner pooling"):
        LLM(TINY).embed("a", use_tqdm=False)


def batch(model, source, output, *flags):
    result = run("batch", model, *F32, "-i", source, "-o", output, *flags)
    assert result.returncode == 0, result.stderr
    return read(output)


def data(record):
    return record["response"]["body"]["data"]


def test_a_file_of_requests_goes_to_the_pooling_routes(embedder_folder, tmp_path):
    requests = {
        EMBEDDINGS: {"messages": messages_of("a picture")},
        "/v1/score": {"text_1": WORDS, "text_2": LONG_TEXT},
        "/v1/rerank": {"query": WORDS, "documents": [LONG_TEXT, WORDS]},
    }
    lines = [
        json.dumps({"custom_id": url, "method": "POST", "url": url, "body": body}) for url, body in requests.items()
    ]
    paths = [embedder_folder, write(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"]
    embedded, scored, ranked = records = batch(*paths)
    assert_close(data(embedded)[0]["embedding"], expected("a picture"))
    assert_close(data(scored)[0]["score"], expected("a text") @ expected("a long text"))
    assert [result["index"] for result in ranked["response"]["body"]["results"]] == [1, 0]
    assert batch(*paths) == records

    mean = run("batch", embedder_folder, *F32, "-i", paths[1], "-o", paths[2], "--pooler-config.pooling_type", "MEAN")
    assert "--pooler-config" in failure(mean)


def test_a_folder_is_embedded_or_scored_page_by_page(embedder_folder, reranker_folder, tmp_path):
    (folder := tmp_path / "in").mkdir()
    PHOTO.save(folder / "a.png")
    (folder / "b.pdf").write_bytes(pdf(INVOICE, "0 0 1 rg 20 20 90 150 re f"))
    records = batch(embedder_folder, folder, tmp_path / "embeddings.jsonl")
    assert ids(records) == ["a.png", "b.pdf#page=1", "b.pdf#page=2"]
    assert_close(data(records[0])[0]["embedding"], expected("a picture"))
    assert data(records[1]) != data(records[2])
    assert batch(embedder_folder, folder, tmp_path / "embeddings.jsonl") == records

    output = tmp_path / "scores.jsonl"
    assert "give the query with --prompt" in failure(run("batch", reranker_folder, "-i", folder, "-o", output))
    records = batch(reranker_folder, folder, output, "--prompt", WORDS, "--table", tmp_path / "scores.csv")
    assert_close(data(records[0])[0]["score"], SAVED[NAMES.index("a picture")])
    _, first, *_ = csv.reader((tmp_path / "scores.csv").read_text("utf-8-sig").splitlines())
    assert first[0] == "a.png" and str(data(records[0])[0]["score"]) in first
