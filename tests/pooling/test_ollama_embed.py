"""Ollama's routes for embeddings, through its own client and against the states of `transformers`."""

import ollama
import pytest

from tests.support.clients import ollama_client
from tests.support.pooling import EMBEDDED, LONG_TEXT, WORDS, assert_close, embed, expected, unit

MODEL = "embedder"


def test_texts_get_the_embeddings_of_transformers(embedder):
    client = ollama_client(embedder.url)
    names = ["a text", "a long text"]
    reply = client.embed(MODEL, [WORDS, LONG_TEXT])
    assert_close(reply.embeddings, [expected(name) for name in names])
    assert reply.prompt_eval_count == sum(len(EMBEDDED["templated"][name]["tokens"]) for name in names)
    assert_close(client.embeddings(f"{MODEL}:latest", WORDS).embedding, expected("a text"))


@pytest.mark.parametrize("dimensions", [0, 8, 4096])
def test_dimensions(embedder, dimensions):
    reply = ollama_client(embedder.url).embed(MODEL, WORDS, dimensions=dimensions)
    assert_close(reply.embeddings, [unit(expected("a text")[: dimensions or None])])


def test_a_long_text_is_cut_unless_that_is_turned_off(embedder):
    client = ollama_client(embedder.url)
    reply = client.embed(MODEL, LONG_TEXT * 9)
    assert reply.prompt_eval_count == 512
    assert_close(reply.embeddings, embed(embedder, input=LONG_TEXT * 9, truncate_prompt_tokens=-1))
    with pytest.raises(ollama.ResponseError, match="the prompt has.*400"):
        client.embed(MODEL, LONG_TEXT * 9, truncate=False)


def test_no_text_gets_no_embedding(embedder):
    client = ollama_client(embedder.url)
    assert client.embed(MODEL, "").embeddings == client.embed(MODEL, []).embeddings == []
    assert client.embeddings(MODEL, "").embedding == []


def test_an_app_can_tell_the_kinds_of_model_apart(embedder, tiny):
    shown = ollama_client(embedder.url).show(MODEL)
    assert shown.capabilities == ["embedding", "vision"]
    assert shown.modelinfo["qwen3_vl.embedding_length"] == len(expected("a text"))
    for server, route, body in [(tiny, "/api/embed", {"input": "a"}), (embedder, "/api/generate", {"prompt": "a"})]:
        response = server.http.post(route, json=body)
        assert response.status_code == 400 and "--runner" in response.json()["error"]
