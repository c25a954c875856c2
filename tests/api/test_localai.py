"""LocalAI's model files, templates and routes."""

import json
import os
import re

import pytest
from openai import OpenAI

from tests.support.checkpoints import FAMILIES, TINY, copy_of_tiny
from tests.support.launch import (
    HELLO,
    PICTURE_PART,
    PORT,
    QUESTION,
    answer_ids,
    failure,
    launch,
    ok,
    recorded,
    run,
    wait_for,
)

CASE = recorded("one picture")
WITH_PICTURE = [{"role": "user", "content": [{"type": "text", "text": QUESTION}, PICTURE_PART]}]
TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Bye"},
]

# A list in the style of those that were written for Qwen-VL on the AutoGPTQ backend.
LIST = """\
- name: gpt-4-vision-preview
  parameters:
    model: checkpoint
    temperature: 0.2
    top_k: 80
    top_p: 0.7
  context_size: 4096
  threads: 1600
  backend: autogptq
  f16: true
  cuda: true
  gpu_layers: -1
  debug: true
  embeddings: false
  roles:
    user: "USER:"
    assistant: "ASSISTANT:"
    system: "SYSTEM:"
  template:
    chat: &template |
      Instruct: {{.Input}}
      Output:
    completion: *template
- &base
  name: greedy
  aliases: [other-name]
  context_size: 200
  parameters: {model: checkpoint, temperature: 0, max_tokens: 6}
- <<: *base
  name: merged
  aliases: []
  system_prompt: Be kind.
"""
LIST_PROMPT = "Instruct: SYSTEM:Be brief.\nUSER:Hi\nASSISTANT:Hello\nUSER:Bye\nOutput:\n"


def model(name, **keys):
    """JSON is YAML too."""
    return json.dumps({"name": name} | keys | {"parameters": {"model": "checkpoint"} | keys.get("parameters", {})})


FILES = {
    "list.yaml": LIST,
    "files.yml": model("files", template={"chat": "outer", "chat_message": "turn"}, system_prompt="Be kind."),
    "outer.tmpl": "{{.SystemPrompt}}|{{.Input}}|",
    "turn.tmpl": '{{if eq .RoleName "user"}}Q{{else}}A{{end}}{{.MessageIndex}} {{.Content}}'
    "{{if .LastMessage}}!{{end -}}\n",
    "sprig.yaml": model(
        "sprig",
        roles={"user": "me"},
        template={
            "chat_message": '{{.Role | default "it" | upper}}={{.Content | trim | toJson}}',
            "join_chat_messages_by_character": ";",
        },
    ),
    "tools.yaml": model(
        "tools", template={"chat": "{{.Input}}", "function": "{{range .Functions}}[{{.Name}}]{{end}}{{.Input}}"}
    ),
    "numbered.yaml": model(
        "numbered",
        template={"chat": "{{.Input}}", "multimodal": "{{.Text}}{{range .Images}} {{.ID}}=[img-{{.ID}}]{{end}}"},
    ),
    "same.yaml": model(
        "same",
        roles={"user": "User:"},
        template={"chat": "<|im_start|>{{.Input}}<end_of_utterance>\nAssistant:"},
    ),
    "own.yaml": model("own", template={"chat": "unused {{.Input}}", "use_tokenizer_template": True}),
    "plain.yaml": model("plain"),
    "seeded.yaml": model("seeded", parameters={"seed": 7}, stopwords=["two"]),
    "absent.yaml": model("absent", parameters={"model": "./no/such/folder"}),
    "notes.txt": "not a model",
}


def write(folder, files):
    (folder / "checkpoint").symlink_to(TINY)
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
    return folder


@pytest.fixture(scope="module")
def localai(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("models"), FILES)
    flags = ["--address", f"127.0.0.1:{PORT}", "--dtype", "float32", "--max-batch-total-tokens", 4096]
    with launch("--models-path", folder, *flags) as server:
        yield server


def tokens(server, name, messages=HELLO, **fields):
    fields = {"max_tokens": 24, "ignore_eos": True, "return_token_ids": True} | fields
    return ok(server.chat(messages, model=name, **fields))["choices"][0]["token_ids"]


def test_every_model_of_the_folder_is_listed(localai):
    names = "gpt-4-vision-preview greedy other-name merged files sprig tools numbered same own plain seeded absent"
    assert {entry["id"] for entry in ok(localai.http.get("/v1/models"))["data"]} == set(names.split())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt-4-vision-preview", LIST_PROMPT),
        ("files", "Be kind.|A0 Be brief.\nQ1 Hi\nA2 Hello\nQ3 Bye!|"),
        ("sprig", 'IT="Be brief.";ME="Hi";IT="Hello";ME="Bye"'),
    ],
)
def test_go_templates(localai, name, expected):
    assert localai.templated(TURNS, model=name) == expected


def test_the_checkpoints_template_applies_otherwise(localai):
    turn = "User: Hello<end_of_utterance>\nAssistant:"
    assert localai.templated(model="plain") == localai.templated(model="own") == f"<|im_start|>{turn}"
    assert localai.templated(model="merged") == f"<|im_start|>System: Be kind.<end_of_utterance>\n{turn}"


def test_the_function_template_applies_with_tools(localai):
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    assert localai.templated(model="tools", tools=tools) == "[look]Hello"
    assert localai.templated(model="tools") == "Hello"


def test_the_completion_template_is_an_anchor_of_the_chat_template(localai):
    name = "gpt-4-vision-preview"
    body = {"model": name, "prompt": "Hi", "max_tokens": 1, "return_token_ids": True}
    [choice] = ok(localai.http.post("/completions", json=body))["choices"]
    text = ok(localai.http.post("/detokenize", json={"model": name, "tokens": choice["prompt_token_ids"]}))
    assert text["prompt"] == "Instruct: Hi\nOutput:\n"


def test_a_picture_goes_before_the_text_and_usage_is_true(localai):
    reply = ok(localai.chat(WITH_PICTURE, model="same", temperature=0, max_tokens=6, return_token_ids=True))
    assert reply["prompt_token_ids"] == CASE["prompt_token_ids"]
    assert reply["choices"][0]["token_ids"] == answer_ids(CASE)
    usage = reply["usage"]
    length = len(CASE["prompt_token_ids"])
    assert (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) == (length, 6, length + 6)


def test_pictures_are_numbered_across_the_conversation(localai):
    second = {"role": "user", "content": [PICTURE_PART, PICTURE_PART, {"type": "text", "text": "Not [img-1]"}]}
    text = localai.templated([*WITH_PICTURE, {"role": "assistant", "content": "Boxes"}, second], model="numbered")
    assert text == f"{QUESTION} 0=<image>\nBoxes\nNot [img-1] 1=<image> 2=<image>"


def test_a_numbered_placeholder_in_a_raw_prompt(localai):
    body = {
        "model": "plain",
        "prompt": f"<|im_start|>User:[img-0]{QUESTION}<end_of_utterance>\nAssistant:",
        "multi_modal_data": {"image": [PICTURE_PART["image_url"]["url"]]},
        "max_tokens": 1,
        "return_token_ids": True,
    }
    [choice] = ok(localai.http.post("/v1/completions", json=body))["choices"]
    assert choice["prompt_token_ids"] == CASE["prompt_token_ids"]


def test_many_streamed_turns(localai):
    client = OpenAI(base_url=localai.url, api_key="-")
    messages = []
    lengths = []
    for _ in range(4):
        messages += WITH_PICTURE
        request = {"model": "gpt-4-vision-preview", "messages": messages, "max_tokens": 5, "seed": 1}
        whole = client.chat.completions.create(**request)
        *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
        answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert answer == whole.choices[0].message.content
        assert last.usage.total_tokens == whole.usage.total_tokens
        messages.append({"role": "assistant", "content": answer})
        lengths.append(last.usage.prompt_tokens)
    assert lengths == sorted(set(lengths))


@pytest.mark.parametrize(
    ("name", "defaults"),
    [
        ("plain", {"temperature": 0.9, "top_k": 40, "top_p": 0.95}),
        ("gpt-4-vision-preview", {"temperature": 0.2, "top_k": 80, "top_p": 0.7}),
    ],
)
def test_sampling_defaults(localai, name, defaults):
    unset = tokens(localai, name, seed=3)
    assert unset == tokens(localai, name, seed=3, **defaults)
    assert unset != tokens(localai, name, seed=3, temperature=1.5, top_k=0, top_p=1)


def test_length_seed_and_stop_words_of_a_file(localai):
    assert len(tokens(localai, "greedy", max_tokens=None)) == 6
    assert len(tokens(localai, "other-name", max_tokens=9)) == 9
    assert tokens(localai, "seeded") == tokens(localai, "plain", seed=7)
    [choice] = ok(localai.chat(model="seeded", guided_regex="one two three", max_tokens=20))["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("one ", "stop")


def test_context_and_threads_are_lowered_with_a_notice(localai):
    for name, context in [("greedy", 200), ("gpt-4-vision-preview", 2048)]:
        assert ok(localai.http.post("/tokenize", json={"model": name, "prompt": "a"}))["max_model_len"] == context
    for word in ["4096", "1600 threads", "backend", "f16", "cuda", "gpu_layers", "debug", "embeddings"]:
        assert any(word in line for line in localai.log.splitlines() if "WARN" in line), word


def test_an_unknown_or_unloadable_model_leaves_the_others_serving(localai):
    unknown = localai.chat(model="nobody")
    absent = localai.chat(model="absent")
    assert unknown.status_code == 404 and "greedy" in unknown.json()["error"]["message"]
    assert absent.status_code == 503 and "./no/such/folder" in absent.json()["error"]["message"]
    ok(localai.chat(model="plain"))


def test_models_load_on_first_use_and_pictures_touch_no_file(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    untouched = scratch.stat().st_mtime_ns
    with launch("--models-path", write(tmp_path, {"list.yaml": LIST}), env={"TMPDIR": scratch}) as server:
        assert "loaded" not in server.log
        for name in ["greedy", "merged", "other-name"]:
            ok(server.chat(WITH_PICTURE, model=name))
        assert [server.log.count(f"loaded {name}") for name in ["greedy", "merged", "gpt"]] == [1, 1, 0]
    assert scratch.stat().st_mtime_ns == untouched


def test_an_idle_model_makes_room(tmp_path):
    # A cache is only reserved, so planning for most of the memory does not use it.
    advice = failure(run("run", TINY, "Hello", "--max-batch-total-tokens", "900g"))
    most = int(re.search(r"--max-batch-total-tokens (\d+)", advice)[1])
    folder = write(tmp_path, {"list.yaml": LIST})
    with launch("--models-path", folder, "--max-batch-total-tokens", most * 6 // 10) as server:
        first, _, again = (tokens(server, name) for name in ["greedy", "merged", "greedy"])
        assert first == again
        assert re.findall(r"unloading (\w+)", server.log) == ["greedy", "merged"]


@pytest.mark.parametrize("prefix", ["", "LOCALAI_"])
@pytest.mark.parametrize(("variable", "name"), [("MODELS_PATH", ""), ("CONFIG_FILE", "list.yaml")])
def test_variables_alone_start_a_server(tmp_path, prefix, variable, name):
    path = write(tmp_path, {"list.yaml": LIST}) / name
    with launch(env={prefix + variable: path, f"{prefix}ADDRESS": f"127.0.0.1:{PORT}"}) as server:
        ok(server.chat(model="greedy"))


def test_files_saved_on_windows_read_the_same(tmp_path):
    files = {"list.yaml": LIST, "files.yml": FILES["files.yml"], "turn.tmpl": FILES["turn.tmpl"]}
    files["outer.tmpl"] = "{{.Input}}\nA:"
    write(tmp_path, {name: "\ufeff" + text.replace("\n", "\r\n") for name, text in files.items()})
    with launch("--models-path", tmp_path) as server:
        assert server.templated(TURNS, model="gpt-4-vision-preview") == LIST_PROMPT
        assert server.templated(model="files") == "Q0 Hello!\nA:"


def test_a_parameter_that_changes_answers_is_not_silently_dropped(tmp_path):
    files = {"a.yaml": model("a", parameters={"frequency_penalty": 2, "temperature": 0})}
    with launch("--models-path", write(tmp_path, files)) as server:
        is_obeyed = tokens(server, "a", max_tokens=200) == tokens(server, "a", max_tokens=200, frequency_penalty=2)
        assert is_obeyed or "frequency_penalty" in server.log


def test_readyz_waits_for_the_model(tmp_path):
    # Loading stands still until something is written to the pipe.
    settings = copy_of_tiny(tmp_path, without=["config.json"]) / "config.json"
    os.mkfifo(settings)
    with launch("serve", settings.parent, until="/healthz") as server:
        assert server.http.get("/readyz").status_code == 503
        assert server.http.post("/generate", json={"inputs": "a"}).json()["error_type"] == "healthcheck"
        settings.write_text((TINY / "config.json").read_text())
        wait_for(lambda: server.http.get("/readyz").status_code == 200)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name: a\nparameters: [\n", "line"),
        ("just words", "mapping"),
        ("parameters: {model: checkpoint}", "`name`"),
        ("name: a", "parameters.model"),
        (model("a", parameters={"temperature": "warm"}), "parameters.temperature"),
        (model("a", parameters={"model": "llava.Q4.gguf"}), "GGUF"),
        (model("a", context_size="big"), "context_size"),
        (model("a", lora_adapter="x"), "lora_adapter"),
        (model("a", roles=["user"]), "roles"),
        (model("a", template={"chat": "missing"}), "missing.tmpl"),
        (model("a", template={"chat": "{{if .Input}}"}), "template.chat"),
        (model("a", template={"chat": "{{.Input | shout}}"}), "shout"),
        (model("a", pii={"enabled": True}), "pii"),
        (model("a", alias=["b"]), "alias"),
    ],
)
def test_an_error_names_the_file_and_the_cause(tmp_path, text, cause):
    message = failure(run("--config-file", write(tmp_path, {"bad.yaml": text}) / "bad.yaml", "--port", 0))
    assert "bad.yaml" in message and cause in message


def test_a_bad_or_disabled_model_costs_only_itself(tmp_path):
    files = {
        "a.yaml": "name: a\nparameters: [\n",
        "list.yaml": f"[{model('quantized', parameters={'model': 'llava.gguf'})}, {model('good')}]",
        "off.yaml": model("off", disabled=True, lora_adapter="unread"),
        "on.yaml": model("on", disabled=False),
    }
    write(tmp_path, files)
    (tmp_path / "binary.yaml").write_bytes(b"\xff\x00\x80")
    with launch("--models-path", tmp_path) as server:
        assert [entry["id"] for entry in ok(server.http.get("/v1/models"))["data"]] == ["good", "on"]
        for name, status, cause in [("a", 503, "a.yaml"), ("quantized", 503, "GGUF"), ("off", 403, "disabled")]:
            reply = server.chat(model=name)
            assert reply.status_code == status and cause in reply.text
        ok(server.chat(model="good"))
        assert re.findall(r"ERROR.*/(\w+)\.yaml", server.log) == ["a", "binary", "list"]


def test_an_alias_is_another_name_for_the_later_of_two_models(tmp_path):
    aliases = {"friendly": "twin", "chained": "friendly", "lost": "nobody", "closed": "off"}
    files = {f"{name}.yaml": f"name: {name}\nalias: {target}" for name, target in aliases.items()}
    files["off.yaml"] = model("off", disabled=True)
    files["twins.yaml"] = f"[{model('twin', context_size=100)}, {model('twin', max_model_len=200)}]"
    with launch("--models-path", write(tmp_path, files)) as server:
        assert ok(server.chat(model="friendly"))["model"] == "friendly"
        assert ok(server.http.post("/tokenize", json={"model": "twin", "prompt": "a"}))["max_model_len"] == 200
        assert [server.chat(model=name).status_code for name in ["chained", "lost", "closed"]] == [503, 503, 403]
        assert server.log.count("loaded twin") == 1 and "two models are named" in server.log


def test_a_file_as_the_gallery_writes_it(tmp_path):
    templates = {
        "chat": "{{-.Input}}",
        "chat_message": '{{if ne .RoleName "system"}}{{.Content}}{{end}}',
        "multimodal": "{{range .Images}}<|image_{{add1 .ID}}|>{{end}}:{{.Text}}",
    }
    files = {}
    for family in ["idefics3", "phi3_v"]:
        entry = {"name": family, "config_file": json.dumps({"known_usecases": ["vision"], "template": templates})}
        files[f"{family}.yaml"] = json.dumps(entry | {"parameters": {"model": str(FAMILIES / family / "checkpoint")}})
    parts = [PICTURE_PART, PICTURE_PART, {"type": "text", "text": "Hi"}]
    messages = [{"role": "system", "content": ""}, {"role": "user", "content": parts}]
    with launch("--models-path", write(tmp_path, files)) as server:
        assert server.templated(messages, model="idefics3") == "<image><image>:Hi"
        assert server.templated(messages, model="phi3_v") == "<|image_1|><|image_2|>:Hi"
        assert "known_usecases" not in server.log


def test_variables_for_the_checkpoints_template(tmp_path):
    files = {
        "a.yaml": model("a", chat_template_kwargs={"mood": "calm"}, reasoning={"disable": True}),
        "b.yaml": model("b", reasoning_effort="low"),
    }
    template = "{{ mood }},{{ enable_thinking }},{{ reasoning_effort }}"
    with launch("--models-path", write(tmp_path, files), "--chat-template", template) as server:
        assert [server.templated(model=name) for name in "ab"] == ["calm,False,", ",True,low"]


def test_a_missing_or_empty_folder_is_named(tmp_path):
    for folder in [tmp_path / "missing", tmp_path]:
        assert str(folder) in failure(run("--models-path", folder, "--port", 0))
