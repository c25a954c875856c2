"""What `transformers` gave for the pooling checkpoints, and ways to ask a server for the same."""

import json

import numpy as np

from reference.cases import request_messages
from reference.pooling.checkpoints import FIXTURE
from tests.support.launch import ok

RECORDED = json.loads(FIXTURE.read_text())
EMBEDDED = RECORDED["embedder"]
INSTRUCTION = RECORDED["instruction"]
NAMES = list(RECORDED["inputs"])
WORDS = RECORDED["inputs"]["a text"][0]["text"]
LONG_TEXT = RECORDED["inputs"]["a long text"][0]["text"]
F32 = ["--dtype", "float32"]
EMBEDDINGS = "/v1/embeddings"
# This is the line of vLLM's recipe for Qwen3-VL-Reranker.
RECIPE = (
    '{"architectures": ["Qwen3VLForSequenceClassification"],"classifier_from_token": ["no", "yes"],'
    '"is_original_qwen3_reranker": true}'
)
MAX_GAP = 1e-4


def messages_of(name):
    return request_messages([{"role": "user", "content": RECORDED["inputs"][name]}])


def content_of(name):
    return {"content": messages_of(name)[0]["content"]}


def unit(values):
    return np.array(values) / np.linalg.norm(values)


def expected(name):
    return unit(EMBEDDED["templated"][name]["last"])


def sigmoid(logits):
    return 1 / (1 + np.exp(-np.array(logits)))


def ranking(instruction, query):
    return next(case for case in RECORDED["reranker"] if (case["instruction"], case["query"]) == (instruction, query))


def assert_close(actual, wanted):
    assert np.shape(actual) == np.shape(wanted)
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=MAX_GAP)


def embed(server, **body):
    return [item["embedding"] for item in ok(server.http.post(EMBEDDINGS, json=body))["data"]]


def scores(server, queries, documents, **fields):
    reply = ok(server.http.post("/v1/score", json={"queries": queries, "documents": documents} | fields))
    return [item["score"] for item in reply["data"]]
