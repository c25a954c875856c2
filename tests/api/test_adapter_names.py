"""The ways to start a server with adapters, and to name one in a request."""

import json
import shutil

import pytest

from reference.cases import request_messages, tokens_of
from tests.support import batch
from tests.support.adapters import ADAPTERS, WEIGHTS, adapted_cases, check_against_peft, copy_of_adapter, modules
from tests.support.checkpoints import TINY
from tests.support.launch import answer_ids, failure, launch, ok, recorded, run
from tests.support.mock_hub import ASK, NAME, mock_hub, tiny_answer

BASE = "idefics3"
F32 = ["--dtype", "float32"]
DECODER = ADAPTERS / BASE / "decoder"
EVERYTHING = ADAPTERS / BASE / "everything"
TEXT = adapted_cases(BASE, "decoder")[0]


@pytest.fixture(scope="module")
def server():
    as_json = json.dumps({"name": "everything", "path": str(EVERYTHING), "base_model_name": "tiny"})
    flags = ["--enable-lora", "--lora-modules", f"decoder={DECODER}", as_json, "--max-loras", 2, "--max-cpu-loras", 4]
    with launch("serve", TINY, *F32, "--served-model-name", "tiny", *flags) as server:
        yield server


def test_adapters_are_listed_with_their_parent(server):
    cards = ok(server.http.get("/v1/models"))["data"]
    assert [(card["id"], card["root"], card["parent"]) for card in cards] == [
        ("tiny", str(TINY), None),
        ("decoder", str(DECODER), "tiny"),
        ("everything", str(EVERYTHING), "tiny"),
    ]
    assert ok(server.http.get("/v1/models/decoder")) == cards[1]


def test_each_route_takes_an_adapter_as_its_model(server):
    check_against_peft(server, BASE)
    assert ok(server.chat(model="decoder"))["model"] == "decoder"
    body = batch.GREEDY | {"model": "decoder", "prompt": TEXT["prompt_token_ids"], "repetition_penalty": 1}
    reply = ok(server.http.post("/v1/completions", json=body))
    assert (reply["model"], reply["choices"][0]["token_ids"]) == ("decoder", tokens_of(TEXT["steps"]))
    reply = ok(server.http.post("/v1/responses", json={"model": "decoder", "input": "Hi", "max_output_tokens": 16}))
    assert reply["model"] == "decoder"
    unknown = server.chat(model="decodre")
    assert unknown.status_code == 404 and "tiny, decoder, everything" in unknown.text


def test_tgis_launch_and_adapter_id():
    env = {"MODEL_ID": TINY, "LORA_ADAPTERS": f"mine={DECODER}, {EVERYTHING}", "HOSTNAME": "127.0.0.1"}
    with launch("serve", *F32, env=env) as server:
        prompt = server.templated(request_messages(TEXT["messages"]))

        def generate(adapter):
            parameters = {"adapter_id": adapter, "max_new_tokens": 6, "details": True}
            return server.http.post("/generate", json={"inputs": prompt, "parameters": parameters})

        def tokens(adapter):
            return [token["id"] for token in ok(generate(adapter))["details"]["tokens"]]

        assert tokens("mine") == tokens_of(TEXT["steps"])
        assert tokens(str(EVERYTHING)) == tokens_of(adapted_cases(BASE)[0]["steps"])
        # The base's second token ends its answer.
        assert tokens(None) == answer_ids(recorded(TEXT["name"]))[:2]
        unknown = generate("other")
        assert unknown.status_code == 422 and "adapter_id" in unknown.text

        check_against_peft(server, BASE, "decoder", model="mine")
        ok(server.chat(model="tgi"))
        assert server.chat(model="mien").status_code == 404


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--lora-modules", DECODER], "NAME=PATH"),
        (["--lora-modules", '{"name": "a"}'], "path"),
        (["--lora-modules", f"={DECODER}"], "empty"),
        (["--lora-modules", "a=/no/where"], "/no/where"),
        (["--lora-modules", f"a={DECODER}", f"a={EVERYTHING}"], "two models"),
        (["--lora-adapters", f"a={DECODER}", "--served-model-name", "a"], "two models"),
    ],
)
def test_a_wrong_list_of_adapters_is_refused(flags, cause):
    result = run("serve", TINY, "--port", 0, *flags)
    assert result.returncode in (1, 2) and cause in result.stderr


def test_an_adapter_named_as_the_model_loads_its_base(tmp_path):
    adapter = copy_of_adapter(tmp_path / "adapter", base_model_name_or_path=str(TINY))
    with launch("serve", adapter, *F32, "--lora-modules", f"decoder={DECODER}") as server:
        check_against_peft(server, BASE, model=str(adapter))
        check_against_peft(server, BASE, "decoder")
        expected = ok(server.chat(temperature=0, max_tokens=4))["choices"][0]["message"]["content"]
    answered = run("run", adapter, *ASK, *F32).stdout
    assert answered.strip() == expected.strip() != tiny_answer().strip()


def test_an_adapter_beside_a_whole_model_is_applied_to_it(tmp_path):
    folder = copy_of_adapter(shutil.copytree(TINY, tmp_path / "model"))
    with launch("serve", folder, *F32) as server:
        check_against_peft(server, BASE, model=str(folder))
    (folder / "adapter_config.json").unlink()
    assert f"({WEIGHTS}) without its adapter_config.json" in failure(run("run", folder, *ASK))


@pytest.mark.parametrize("base", [None, "/where/it/was/trained"])
def test_an_adapter_whose_base_is_unknown_says_what_to_do(base, tmp_path):
    assert "--lora-modules" in failure(run("run", copy_of_adapter(tmp_path, base_model_name_or_path=base), *ASK))


def test_an_adapter_or_its_base_may_be_on_the_hub(tmp_path):
    with mock_hub(tmp_path / "base") as hub:
        adapter = copy_of_adapter(tmp_path / "named", base_model_name_or_path=NAME)
        with launch("serve", adapter, *F32, env=hub.env) as server:
            check_against_peft(server, BASE, model=str(adapter))
    with mock_hub(tmp_path / "adapter") as hub:
        adapter = copy_of_adapter(tmp_path / "published", base_model_name_or_path=str(TINY))
        hub.files = {file.name: file.read_bytes() for file in adapter.iterdir()}
        for arguments in [[TINY, "--lora-adapters", f"{NAME}@v2"], [NAME]]:
            with launch("serve", *arguments, *F32, env=hub.env) as server:
                check_against_peft(server, BASE, model=NAME)


def test_a_batch_names_adapters_and_does_not_resume_with_another(tmp_path):
    messages = request_messages(TEXT["messages"])
    lines = [batch.line(str(model), model=model, messages=messages) for model in [None, "decoder"]]
    source = batch.write(tmp_path / "in.jsonl", lines)
    output = tmp_path / "out.jsonl"
    records = batch.batch(source, output, *modules(BASE))
    expected = [answer_ids(recorded(TEXT["name"])), tokens_of(TEXT["steps"])]
    assert [batch.choice(record)["token_ids"] for record in records] == expected
    assert batch.attempt(source, output, *modules(BASE)).returncode == 0
    assert "adapter differs" in failure(batch.attempt(source, output, "--lora-modules", f"decoder={EVERYTHING}"))
