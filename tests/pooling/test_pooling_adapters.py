"""Embeddings and scores with LoRA adapters, against PEFT."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

from reference.server import serve
from tapetum import LLM
from tapetum.lora.request import LoRARequest
from tests.support.adapters import ADAPTERS, copy_of_adapter, modules
from tests.support.checkpoints import FAMILIES
from tests.support.pooling import (
    F32,
    LONG_TEXT,
    RECIPE,
    WORDS,
    assert_close,
    content_of,
    embed,
    expected,
    messages_of,
    scores,
    unit,
)

BASE = "qwen3_vl"
ADAPTED = json.loads((ADAPTERS / "pooling.json").read_text())
LONG = "a long text"


def expected_with(kind, name):
    return unit(ADAPTED[kind]["states"][name]) if kind else expected(name)


def test_embeddings_match_peft_alone_and_in_a_mixed_batch_with_warm_caches(embedder_folder):
    requests = [(kind, name) for kind in [None, *ADAPTED] for name in ADAPTED["everything"]["states"]]
    with serve(embedder_folder, *F32, *modules(BASE)) as server, ThreadPoolExecutor(len(requests)) as pool:

        def embedding(request):
            kind, name = request
            return embed(server, model=kind, messages=messages_of(name), add_generation_prompt=True)[0]

        alone = [embedding(request) for request in requests]
        assert list(pool.map(embedding, requests)) == alone
    assert_close(alone, [expected_with(*request) for request in requests])


def test_a_rerankers_scores_match_peft(first_reranker_folder):
    with serve(first_reranker_folder, *F32, "--hf-overrides", RECIPE, *modules(BASE)) as server:
        for kind, recorded in ADAPTED.items():
            documents = [content_of(name) for name in recorded["logits"]]
            logits = scores(server, WORDS, documents, model=kind, use_activation=False)
            assert_close(logits, list(recorded["logits"].values()))


def test_python_embeds_each_prompt_with_its_own_adapter(embedder_folder):
    llm = LLM(embedder_folder, dtype="float32", enable_lora=True)
    adapter = LoRARequest("mine", 1, ADAPTERS / BASE / "everything")
    results = llm.embed([LONG_TEXT] * 2, lora_request=[adapter, None], use_tqdm=False)
    assert_close([result.outputs.embedding for result in results], [expected_with("everything", LONG), expected(LONG)])


def test_an_adapters_own_modules_make_its_base_pool(embedder_folder, tmp_path):
    """The base generates. Only the embedder's tokenizer ends a text with the token that is pooled."""
    base = shutil.copytree(FAMILIES / BASE / "checkpoint", tmp_path / "base")
    shutil.copy(embedder_folder / "tokenizer.json", base)
    adapter = shutil.copytree(embedder_folder, tmp_path / "adapter")
    for file in base.iterdir():
        (adapter / file.name).unlink()
    copy_of_adapter(adapter, BASE, base_model_name_or_path=str(base))
    with serve(adapter, *F32) as server:
        assert_close(embed(server, input=LONG_TEXT), [expected_with("everything", LONG)])
