"""Servers that many tests share. Each is a real `tapetum serve` on loopback."""

import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from reference.server import serve
from tests.support import cuda_shim
from tests.support.checkpoints import SMOLVLM, TINY


@pytest.fixture(scope="session")
def tiny():
    """Random weights: it answers at once, with nonsense."""
    with serve(TINY, "--served-model-name", "tiny", "--dtype", "float32") as server:
        yield server


@pytest.fixture(scope="session")
def smol_folder(tmp_path_factory):
    """SmolVLM-256M, set to one tile a picture."""
    folder = tmp_path_factory.mktemp("smol")
    for file in Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.safetensors"])).iterdir():
        if file.name == "preprocessor_config.json":
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | {"size": {"longest_edge": 512}}))
        else:
            (folder / file.name).symlink_to(file.resolve())
    return folder


@pytest.fixture(scope="session")
def smol(smol_folder):
    """Real weights, for the few tests that need a sensible answer."""
    with serve(smol_folder, "--served-model-name", "smol") as server:
        yield server


@pytest.fixture(scope="session")
def card(tmp_path_factory):
    """The variables under which the binary finds one card, which is the host shim."""
    return cuda_shim.build(tmp_path_factory.mktemp("shim"))


@pytest.fixture
def shim_events(tmp_path):
    return cuda_shim.Events(tmp_path)
