"""The small files of published checkpoints, which are not ours to keep in the repository.

    TAPETUM_CHECKPOINTS=<folder>:<folder> pytest tests/published

The folders hold one `<org>--<model>` folder for each checkpoint, with no weights or vocabularies.
"""

import json
import os
import re
import shutil
import subprocess
from base64 import b64encode
from pathlib import Path

import jinja2
import pytest
from PIL import Image

from reference.cases import image, request_messages, text
from reference.server import BINARY, free_port, serve
from reference.templates import render
from reference.token_cases import CLOCK, WEATHER, call, real_tekken, result, says
from tests.published.catalog import (
    AWQ,
    END_TOKENS,
    GPTQ,
    INDEX,
    INDEXED,
    PHI_3_5,
    REFUSED,
    RUNNABLE,
    SPECIAL_TOKENS,
    TEMPLATE_ONLY,
    TEMPLATES,
)
from tests.support.checkpoints import FAMILIES, edit_json
from tests.support.launch import LIMIT_SECONDS


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    """One folder with a link to each checkpoint."""
    folders = os.environ.get("TAPETUM_CHECKPOINTS", "").split(os.pathsep)
    if not all(folder and Path(folder).is_dir() for folder in folders):
        pytest.fail("set TAPETUM_CHECKPOINTS to the folders of published checkpoints' files", pytrace=False)
    links = tmp_path_factory.mktemp("published")
    for folder in folders:
        for checkpoint in Path(folder).resolve().iterdir():
            if checkpoint.is_dir():
                (links / checkpoint.name).symlink_to(checkpoint)
    return links


def read_json(file):
    return json.loads(file.read_text(encoding="utf-8"))


def synthetic_tokenizer(special):
    """Byte-level, with `special` at their ids. Two newlines are one token, as they are around Gemma's pictures."""
    alphabet = [chr(code) for code in [*range(33, 127), *range(161, 173), *range(174, 324)]]
    newline = chr(256 + ord("\n"))
    first_ordinary = 1000 if min(special) < 1000 else 0
    ordinary = {name: token for token, name in enumerate([*alphabet, newline * 2], start=first_ordinary)}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    vocabulary = ordinary | {name: token for token, name in special.items()}
    return {
        "version": "1.0",
        "added_tokens": [{"id": token, "content": name, **flags} for token, name in special.items()],
        "pre_tokenizer": as_bytes,
        "decoder": as_bytes,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [[newline, newline]]},
    }


def synthetic_tiktoken():
    """Of the published length, since the ids of the special tokens follow from it."""
    tokens = [bytes([byte]) for byte in range(256)] + [b"\xff" + rank.to_bytes(3) for rank in range(256, 151643)]
    return b"".join(b"%s %d\n" % (b64encode(token), rank) for rank, token in enumerate(tokens))


def as_llava_next(config):
    """LLaVA 1.5's settings, with Mistral 7B as the decoder."""
    config.update(model_type="llava_next", architectures=["LlavaNextForConditionalGeneration"])
    config["text_config"].update(model_type="mistral", max_position_embeddings=32768, sliding_window=None)


def listed_tokens(folder):
    entries = read_json(folder / "tokenizer_config.json")["added_tokens_decoder"]
    return {int(token): entry["content"] for token, entry in entries.items()}


def completed(root, name, folder):
    """A copy with all but the weights."""
    published = RUNNABLE[name]
    folder.mkdir()
    for source in filter(None, [published.sibling, name]):
        for file in (root / source).iterdir():
            if source == name or file.name != INDEX or published.has_index:
                shutil.copyfile(file, folder / file.name)
    assert (folder / published.index).exists() == published.has_index
    if name == AWQ:  # This copy has a lower limit than the publisher's, with which the counts were recorded.
        edit_json(folder / "preprocessor_config.json", lambda settings: settings.update(max_pixels=12845056))
    if published.family == "llava_next":
        edit_json(folder / "config.json", as_llava_next)
    if published.family in ["pixtral_mistral", "mistral3_tekken"]:
        (folder / "tekken.json").write_text(json.dumps(real_tekken()))
        return folder
    if published.family == "qwen_vl":
        (folder / "qwen.tiktoken").write_bytes(synthetic_tiktoken())
        return folder
    if published.family == "nvlm_d":  # Its tile tags are text, so the recorded counts hold for this vocabulary only.
        shutil.copyfile(FAMILIES / "nvlm_d/checkpoint/tokenizer.json", folder / "tokenizer.json")
        return folder
    special = SPECIAL_TOKENS.get(published.family) or listed_tokens(folder)
    (folder / "tokenizer.json").write_text(json.dumps(synthetic_tokenizer(special)))
    return folder


def serve_error(folder, *flags):
    command = [BINARY, "serve", folder, *flags, "--port", str(free_port())]
    done = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT_SECONDS)
    assert done.returncode > 0 and "panicked" not in done.stderr, done.stderr
    return done.stderr


def test_every_folder_and_template_is_covered(root):
    assert {folder.name for folder in root.iterdir() if folder.is_dir()} == {*RUNNABLE, *REFUSED, *TEMPLATE_ONLY}
    files = [file for name in RUNNABLE | TEMPLATE_ONLY for file in (root / name).iterdir()]
    holders = [file for file in files if file.suffix == ".jinja" or "chat_template" in read_json(file)]
    assert {(file.parent.name, file.name) for file in holders} == set(TEMPLATES)


@pytest.mark.parametrize("name", RUNNABLE)
def test_count_gives_the_processor_s_cost_without_weights(root, name, tmp_path):
    sizes = read_json(FAMILIES / RUNNABLE[name].family / RUNNABLE[name].counts)["sizes"][:20]
    expected = {f"{width}x{height}.png": tokens for width, height, tokens in sizes}
    for file, (width, height, _) in zip(expected, sizes, strict=True):
        Image.new("1", (width, height)).save(tmp_path / file)
    command = [BINARY, "count", completed(root, name, tmp_path / "model"), *expected]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    counted = re.findall(r"^(\S+\.png): .* (\d+) tokens?$", done.stdout, re.MULTILINE)
    assert {file: int(tokens) for file, tokens in counted} == expected


@pytest.mark.parametrize("name", RUNNABLE)
def test_the_end_tokens_are_the_publisher_s(root, name, tmp_path):
    folder = completed(root, name, tmp_path / "model")
    if RUNNABLE[name].family == "nvlm_d":  # Its stand-in vocabulary has other ids than the published one.
        (folder / "tokenizer.json").write_text(json.dumps(synthetic_tokenizer(listed_tokens(folder))))
    Image.new("1", (8, 8)).save(picture := tmp_path / "a.png")
    environment = os.environ | {"RUST_LOG": "tapetum_models=debug"}
    done = subprocess.run([BINARY, "count", folder, picture], env=environment, capture_output=True, text=True)
    [tokens] = re.findall(r"end tokens: (\[.*\])", done.stderr)
    assert set(json.loads(tokens)) == END_TOKENS[RUNNABLE[name].family]


@pytest.mark.parametrize("name", INDEXED)
def test_the_index_is_accepted_and_only_the_shards_are_missed(root, name, tmp_path):
    folder = completed(root, name, tmp_path / "model")
    assert f"has no {min(read_json(folder / RUNNABLE[name].index)['weight_map'].values())}" in serve_error(folder)


@pytest.mark.parametrize(("name", "method", "other"), [(AWQ, "awq", "gptq"), (GPTQ, "gptq", "awq")])
def test_the_quantization_is_found_from_the_settings(root, name, method, other, tmp_path):
    folder = completed(root, name, tmp_path / "model")
    assert "has no model" in serve_error(folder, "--quantization", method)
    error = serve_error(folder, "--quantization", other).replace(str(folder), "")
    assert method in error and other in error and "has no model" not in error


# The end of a tensor's name, which is the same in every spelling of its prefix.
@pytest.mark.parametrize(
    "pattern",
    [
        r"layers\.17\.mlp\.down_proj\.weight$|(?<=\.h)\.17\.mlp\.c_proj\.(weight|qzeros)$",
        r"(blocks|encoder\.layers)\.17\.(attn\.proj|(self_)?attn\.out_proj)\.bias$",
    ],
    ids=["decoder", "tower"],
)
@pytest.mark.parametrize("change", ["added", "removed"])
@pytest.mark.parametrize("name", INDEXED)
def test_a_tensor_too_many_or_too_few_in_the_index_is_named(root, name, change, pattern, tmp_path):
    folder = completed(root, name, tmp_path / "model")
    file = folder / RUNNABLE[name].index
    shards = read_json(file)["weight_map"]
    [found] = filter(None, (re.search(pattern, tensor) for tensor in shards))
    if change == "added":
        named = f"{found.string}_extra"
        shards[named] = shards[found.string]
    else:
        named = found[0]
        del shards[found.string]
    edit_json(file, lambda index: index.update(weight_map=shards))
    error = serve_error(folder)
    assert named in error and ".safetensors" not in error and ".bin" not in error


def test_a_scale_that_the_settings_do_not_account_for_is_refused_with_its_layer(root, tmp_path):
    folder = completed(root, "Qwen--Qwen2-VL-7B-Instruct", tmp_path / "model")
    layer = "model.layers.17.mlp.down_proj"
    edit_json(folder / INDEX, lambda index: index["weight_map"].update({f"{layer}.weight_scale": "scales.safetensors"}))
    error = serve_error(folder)
    assert layer in error and "quantization_config" in error


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_run_is_refused_by_name(root, name):
    assert REFUSED[name] in serve_error(root / name).replace(name, "")


def test_another_architecture_is_refused_with_the_list_of_ours(root, tmp_path):
    folder = completed(root, PHI_3_5, tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config.update(model_type="phi4mm", architectures=["Phi4MM"]))
    error = serve_error(folder)
    assert all(word in error for word in ["Phi4MM", "qwen2_vl", "llava", "gemma3", "phi3_v"])


AWKWARD = "  Qu'est-ce que c'est ? ☕ <b>\"1 & 2\"</b> {{ x }}\r\n\n"
STRINGS = {
    "one question": [says("user", "Hi")],
    "awkward text": [says("user", AWKWARD)],
    "system message": [says("system", "Be brief. "), says("user", "Hi")],
    "several turns": [says("user", "Hi"), says("assistant", " Hello.\n"), says("user", AWKWARD)],
    "two user turns": [says("user", "Hi"), says("user", "Anyone?")],
}
LISTS = {
    "text parts": [says("user", [text("One. "), text(AWKWARD)])],
    "picture first": [says("user", [image(1, 20, 20), text("What is it?")])],
    "picture alone": [says("user", [image(1, 20, 20)])],
    "pictures between text": [says("user", [text("This "), image(1, 20, 20), text("or"), image(2, 30, 9), text("?")])],
    "system parts": [says("system", [text("Be brief.")]), says("user", [text("What is it?"), image(1, 20, 20)])],
    "pictures in several turns": [
        says("user", [image(1, 20, 20), text("What is it?")]),
        says("assistant", [text("A box.")]),
        says("user", "Sure?"),
        says("assistant", "Yes."),
        says("user", [text("And this?"), image(2, 9, 30)]),
    ],
}
WITH_TOOLS = {
    "tools": [says("user", "Is it raining?")],
    "tools and a system message": [says("system", "Be brief."), says("user", "Is it raining?")],
    "calls and results": [
        says("user", "Is it raining?"),
        says("assistant", "", tool_calls=[call(1, "weather", city="Zürich <1>", days=1.5), call(2, "clock")]),
        result(1, '{"rain": true}'),
        result(2, "noon"),
        says("assistant", "Once more.", tool_calls=[call(3, "clock")]),
        result(3, "one"),
    ],
}


def as_one_user_turn(messages):
    """What two messages come to for a template that has no system role, or whose roles must alternate."""
    first, second = (message["content"] for message in messages)
    if isinstance(first, str):
        return [says("user", f"{first}\n\n{second}")]
    return [says("user", [text(f"{first[0]['text']}\n\n{second[0]['text']}"), *second[1:]])]


def for_jinja(message, lists_only):
    """As `transformers` documents a message: a call's arguments are an object."""
    message = json.loads(json.dumps(message))
    if lists_only and isinstance(message["content"], str):
        message["content"] = [text(message["content"])]
    for tool_call in message.get("tool_calls", []):
        tool_call["function"]["arguments"] = json.loads(tool_call["function"]["arguments"])
    return message


@pytest.mark.parametrize(("name", "file"), TEMPLATES)
def test_the_chat_template_renders_as_in_jinja2(root, name, file, tmp_path):
    path = root / name / file
    template = path.read_bytes().decode() if path.suffix == ".jinja" else read_json(path)["chat_template"]
    (tmp_path / "template.jinja").write_bytes(template.encode())
    tiny = FAMILIES / (RUNNABLE | TEMPLATE_ONLY)[name].family / "checkpoint"
    roles = {key: value for key, value in read_json(tiny / "tokenizer_config.json").items() if key.endswith("_token")}
    # LLaVA's templates drop the text of a string, so the server has to give them a list.
    lists_only = "selectattr" in template
    conversations = STRINGS | (LISTS if "image" in template else {}) | (WITH_TOOLS if "tools" in template else {})

    def in_jinja(messages, tools):
        return render(template, [for_jinja(message, lists_only) for message in messages], **roles, **tools)

    with serve(tiny, "--chat-template", tmp_path / "template.jinja") as server:
        for title, messages in conversations.items():
            tools = {"tools": [WEATHER, CLOCK]} if title in WITH_TOOLS else {}
            reply = server.http.post("/chat_tokenize", json={"messages": request_messages(messages), **tools})
            assert reply.status_code == 200, (title, reply.text)
            try:
                expected = in_jinja(messages, tools)
            except jinja2.TemplateError:
                expected = None
            if expected is None or "Be brief" in json.dumps(messages) and "Be brief" not in expected:
                expected = in_jinja(as_one_user_turn(messages), tools)
            # Gemma 4's template prints a system message's list of parts as Python would, so it is given the text.
            expected = expected.replace(repr([text("Be brief.")]), "Be brief.")
            assert reply.json()["templated_text"] == expected, title
