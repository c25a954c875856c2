"""Tiny checkpoints with the files of Qwen3-VL-Embedding and Qwen3-VL-Reranker, and servers for them."""

import pytest

from reference.pooling import checkpoints
from reference.server import serve
from tests.support.pooling import F32


@pytest.fixture(scope="session")
def embedder_folder(tmp_path_factory):
    return checkpoints.embedder(tmp_path_factory.mktemp("pooling") / "embedder")


@pytest.fixture(scope="session")
def reranker_folder(tmp_path_factory):
    return checkpoints.reranker(tmp_path_factory.mktemp("pooling") / "reranker", has_modules=True)


@pytest.fixture(scope="session")
def first_reranker_folder(tmp_path_factory):
    return checkpoints.reranker(tmp_path_factory.mktemp("pooling") / "reranker", has_modules=False)


@pytest.fixture(scope="package")
def embedder(embedder_folder):
    with serve(embedder_folder, *F32, "--served-model-name", "embedder", "--max-model-len", "512") as server:
        yield server


@pytest.fixture(scope="package")
def reranker(reranker_folder):
    with serve(reranker_folder, *F32) as server:
        yield server
