"""What is particular to the families that ship their own code. Each fixture's SOURCE.md names its reference."""

import json
import os
import pickle
import shutil
import zipfile
from statistics import mean

import pytest

from reference.cases import ask, image, request_messages, step_gaps, text
from reference.server import serve
from tests.support.checkpoints import FAMILIES, patched
from tests.support.families import MAX_GAP, family_servers
from tests.support.launch import HELLO, answer_ids, failure, launch, ok, recorded, run
from tests.support.pictures import png_header

# The token that ends a turn, from each publisher's conversation format.
TURN_ENDS = {
    "internvl2_internlm2": "<|im_end|>",
    "internvl2_phi3": "<|end|>",
    "internvl2_qwen2": "<|im_end|>",
    "internvl3_5": "<|im_end|>",
    "minicpm_v": "<|im_end|>",
    "nvlm_d": "<|im_end|>",
    "phi3_v": "<|end|>",
    "qwen_vl": "<|im_end|>",
    "xcomposer2": "[UNUSED_TOKEN_145]",
}
# For those whose cost depends on the picture, the setting that limits its tiles.
TILE_LIMITS = {
    "internvl2_internlm2": "max_dynamic_patch",
    "internvl2_phi3": "max_dynamic_patch",
    "internvl2_qwen2": "max_dynamic_patch",
    "minicpm_v": "max_slice_nums",
    "nvlm_d": "max_dynamic_patch",
    "phi3_v": "num_crops",
}
TWO_PICTURES = "two pictures between text"


@pytest.fixture(scope="module")
def served():
    with family_servers() as start:
        yield start


def fixture(family, name):
    return json.loads((FAMILIES / family / name).read_text(encoding="utf-8"))


def having(name):
    return sorted(file.parent.name for file in FAMILIES.glob(f"*/{name}"))


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def chat(server, messages, **fields):
    body = {"messages": request_messages(messages), "temperature": 0, "max_tokens": 2, "return_token_ids": True}
    return server.http.post("/v1/chat/completions", json=body | fields)


def complete(server, prompt, pictures=(), **fields):
    body = {"prompt": prompt, "temperature": 0, "repetition_penalty": 1, "ignore_eos": True, "return_token_ids": True}
    body |= {"logprobs": 20, "return_tokens_as_token_ids": True}
    urls = [part["image_url"]["url"] for part in request_messages(user(*pictures))[0]["content"]]
    body |= {"multi_modal_data": {"image": urls}} if urls else {}
    return server.http.post("/v1/completions", json=body | fields)


def token_id(server, name):
    return ok(server.http.post("/tokenize", json={"prompt": name}))["tokens"][-1]


def prompt_of(server, messages):
    return ok(server.http.post("/tokenize", json={"messages": request_messages(messages)}))["tokens"]


def parts_of(case, kind):
    return [part for part in case["messages"][-1]["content"] if part["type"] == kind]


def assert_recorded(server, case, messages=None, **fields):
    actual = ask(server.http, messages or case["messages"], len(case["steps"]), **fields)
    assert actual.prompt_token_ids == case["prompt_token_ids"], case["name"]
    assert [step["token"] for step in actual.steps] == answer_ids(case), case["name"]
    assert mean(step_gaps(case["steps"], actual.steps)) < MAX_GAP, case["name"]


def is_recorded(choice, case):
    """Whether a completion has the case's tokens and log-probabilities."""
    expected = [step["top"][str(step["token"])] for step in case["steps"]]
    is_close = choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=MAX_GAP)
    return is_close and choice["token_ids"] == answer_ids(case)


def costs(family, counts, sizes, folder, *flags):
    """What `tapetum count` gives at the real checkpoint's settings."""
    model = folder / "model"
    if not model.exists():
        patched(family, model, counts["overrides"])
    files = [folder / f"{width}x{height}" for width, height, _ in sizes]
    for file, (width, height, _) in zip(files, sizes, strict=True):
        file.write_bytes(png_header(width, height))
    result = run("count", model, *files, *flags)
    assert result.returncode == 0, result.stderr
    return [int(line.split(", ")[-1].split()[0]) for line in result.stdout.splitlines()[: len(sizes)]]


@pytest.mark.parametrize("family", having("options.json"))
def test_a_request_s_tile_limit_gives_the_publisher_s_answer(served, family):
    for case in fixture(family, "options.json")["cases"]:
        assert_recorded(served(family), case, mm_processor_kwargs=case["mm_processor_kwargs"])


@pytest.mark.parametrize("family", having("texts.json"))
def test_raw_texts_have_the_publisher_s_tokens(served, family):
    server = served(family)
    texts = fixture(family, "texts.json")["texts"]
    for entry in texts:
        reply = server.http.post("/tokenize", json={"prompt": entry["text"]})
        if "<IMG_CONTEXT>" in entry["text"]:  # A slot with no picture is an error, so that text goes in without it.
            assert reply.status_code == 400 and "belongs to no picture" in reply.text
            before, after = (
                ok(server.http.post("/tokenize", json={"prompt": part}))["tokens"]
                for part in entry["text"].replace("<IMG_CONTEXT>", "\0<img>").split("\0")
            )
            after = after[after.index(token_id(server, "<img>")) + 1 :]
            assert entry["token_ids"][: len(before)] == before and entry["token_ids"][len(before) + 1 :] == after
        elif entry["token_ids"][:2] == [token_id(server, "<s>")] * 2:  # tapetum adds no BOS token to a typed one.
            assert ok(reply)["tokens"] == entry["token_ids"][1:], entry["text"]
        else:
            assert ok(reply)["tokens"] == entry["token_ids"], entry["text"]


def test_phi_counts_at_sixteen_crops_from_the_settings_or_the_flag(tmp_path):
    counts = fixture("phi3_v", "counts-16-crops.json")
    expected = [tokens for _, _, tokens in counts["sizes"]]
    assert len(expected) >= 500
    assert costs("phi3_v", counts, counts["sizes"], tmp_path) == expected
    shutil.rmtree(tmp_path / "model")
    flag = ["--mm-processor-kwargs", '{"num_crops": 16}']
    assert costs("phi3_v", fixture("phi3_v", "counts.json"), counts["sizes"], tmp_path, *flag) == expected


@pytest.mark.parametrize("family", TURN_ENDS)
def test_two_pictures_need_no_placeholder_and_the_turn_s_end_stops_the_answer(served, family):
    server = served(family)
    case = recorded(TWO_PICTURES, family)
    assert_recorded(server, case)
    end = token_id(server, TURN_ENDS[family])
    assert end in case["prompt_token_ids"]
    [choice] = ok(chat(server, case["messages"], max_tokens=5, logit_bias={end: 100}))["choices"]
    assert (choice["token_ids"], choice["finish_reason"], choice["message"]["content"]) == ([end], "stop", "")


@pytest.mark.parametrize("order", [(1, 2), (2, 1)], ids=str)
def test_phi_s_placeholders_name_their_pictures_in_any_order(served, order):
    server = served("phi3_v")
    case = recorded(TWO_PICTURES, "phi3_v")
    pictures = [parts_of(case, "image")[number - 1] for number in order]
    typed = "\n".join([*(f"<|image_{n}|>" for n in order), *(part["text"] for part in parts_of(case, "text"))])
    assert_recorded(server, case, user(*pictures, text(typed)))

    raw = f"<|user|>\n{typed}<|end|>\n<|assistant|>\n"
    [choice] = ok(complete(server, raw, pictures, max_tokens=len(case["steps"])))["choices"]
    assert is_recorded(choice, case)
    [swapped] = ok(complete(server, raw, pictures[::-1], max_tokens=len(case["steps"])))["choices"]
    assert not is_recorded(swapped, case)


@pytest.mark.parametrize("numbers", [(1, 1), (1, 3), (0, 1)], ids=str)
def test_phi_s_placeholders_must_name_each_picture_once(served, numbers):
    server = served("phi3_v")
    pictures = [image(1, 20, 20), image(2, 30, 9)]
    typed = "".join(f"<|image_{number}|>\n" for number in numbers)
    for reply in [chat(server, user(*pictures, text(typed))), complete(server, typed, pictures)]:
        assert reply.status_code == 400 and "<|image_1|>" in reply.text


def test_phi_s_placeholders_are_numbered_under_a_localai_template(tmp_path):
    model = {"name": "a", "parameters": {"model": str(FAMILIES / "phi3_v/checkpoint")}}
    (tmp_path / "a.yaml").write_text(json.dumps(model | {"template": {"chat": "{{.Input}}"}}))
    messages = request_messages(user(image(1, 20, 20), image(2, 30, 9), text("Which?")))
    with launch("--config-file", tmp_path / "a.yaml") as server:
        assert server.templated(messages, model="a") == "<|image_1|><|image_2|>Which?"


def test_minicpm_takes_several_pictures_in_a_raw_prompt(served):
    server = served("minicpm_v")
    case = recorded(TWO_PICTURES, "minicpm_v")
    content = "\n".join(part.get("text", "(<image>./</image>)") for part in case["messages"][0]["content"])
    system = "<|im_start|>system\nYou answer with care.<|im_end|>\n"
    raw = f"{system}<|im_start|>user\n{content}<|im_end|>\n<|im_start|>assistant\n"
    [choice] = ok(complete(server, raw, parts_of(case, "image"), max_tokens=len(case["steps"])))["choices"]
    assert choice["prompt_token_ids"] == case["prompt_token_ids"]
    assert is_recorded(choice, case)


@pytest.mark.parametrize("mistake", ["(./)", "(<image>.0</image>)"])
def test_a_mistyped_placeholder_of_minicpm_s_is_told_the_right_form(served, mistake):
    server = served("minicpm_v")
    picture = image(1, 20, 20)
    reply = complete(server, f"{mistake}\nWhat is it?", [picture])
    assert reply.status_code == 400 and "(<image>./</image>)" in reply.text
    # A chat needs no placeholder, so there the mistake is only text.
    tokens = ok(chat(server, user(picture, text(mistake))))["prompt_token_ids"]
    assert tokens.count(token_id(server, "<image>")) == 1


@pytest.mark.parametrize(
    ("family", "typed"),
    [
        *TURN_ENDS.items(),
        ("internvl2_internlm2", "[UNUSED_TOKEN_145]"),  # The vocabulary's own name for <|im_end|>.
        ("internvl2_internlm2", "</img>"),
        ("internvl2_phi3", "<|assistant|>"),
        ("internvl2_qwen2", "<img>"),
        ("minicpm_v", "<slice>"),
        ("phi3_v", "<s>"),
        ("qwen_vl", "<|extra_0|>"),
        ("xcomposer2", "<s>"),
    ],
)
def test_a_special_token_typed_in_a_message_stays_text(served, family, typed):
    server = served(family)
    plain, tokens = (prompt_of(server, user(image(1, 20, 20), text(f"a{middle}b"))) for middle in ["", typed])
    special = token_id(server, typed)
    assert tokens.count(special) == plain.count(special)
    assert f"a{typed}b" in ok(server.http.post("/detokenize", json={"tokens": tokens}))["prompt"]


@pytest.mark.parametrize(
    ("family", "typed"),
    [
        ("internvl2_internlm2", "<IMG_CONTEXT> <image>"),
        ("minicpm_v", "<unk> (<image>./</image>)"),
        ("nvlm_d", "<|vision_pad|> <image>"),
        ("phi3_v", "<|image|> <|image_1|>"),
        ("qwen_vl", "<imgpad> <img></img> <img>cat.png</img>"),
        ("xcomposer2", "<unk> <ImageHere>"),
    ],
)
def test_a_slot_or_a_placeholder_typed_with_no_picture_stays_text(served, family, typed):
    server = served(family)
    assert typed in ok(server.http.post("/detokenize", json={"tokens": prompt_of(server, user(text(typed)))}))["prompt"]


@pytest.mark.parametrize("family", ["internvl2_internlm2", "internvl2_phi3", "internvl2_qwen2", "minicpm_v", "qwen_vl"])
def test_box_tokens_stay_in_a_grounding_answer(served, family):
    server = served(family)
    [choice] = ok(chat(server, HELLO, allowed_token_ids=[token_id(server, "<box>")]))["choices"]
    assert choice["message"]["content"] == "<box><box>"


@pytest.mark.parametrize("family", TURN_ENDS)
def test_a_schema_is_followed_with_each_kind_of_tokenizer(served, family):
    words = ["a café ☕", " 你好\n"]  # Spaces, an escape, and characters that take several tokens.
    properties = {"word": {"enum": words}, "count": {"type": "integer", "minimum": 10, "maximum": 99}}
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    reply = chat(served(family), messages, response_format=shape, max_tokens=200, temperature=1, seed=1, n=4)
    for choice in ok(reply)["choices"]:
        answer = json.loads(choice["message"]["content"])
        assert choice["finish_reason"] == "stop" and answer.keys() == properties.keys()
        assert answer["word"] in words and 10 <= answer["count"] <= 99


@pytest.mark.parametrize("family", TILE_LIMITS)
def test_a_budget_takes_the_largest_layout_within_it(served, family):
    server = served(family)
    messages = user(image(1, 96, 72), text("What is it?"))

    def length(**fields):
        return ok(chat(server, messages, **fields))["usage"]["prompt_tokens"]

    whole = length()
    lengths = sorted({length(mm_processor_kwargs={TILE_LIMITS[family]: tiles}) for tiles in range(1, 13)})
    lengths = [each for each in lengths if each <= whole]
    refused = chat(server, messages, max_image_tokens=1)
    assert refused.status_code == 400 and len(lengths) > 1
    least = int(refused.json()["error"]["message"].split("at least ")[1].split()[0])
    budgets = [each - lengths[0] + least for each in lengths]
    assert [length(max_image_tokens=budget) for budget in budgets] == lengths
    assert [length(max_image_tokens=budget - 1) for budget in budgets[1:]] == lengths[:-1]


@pytest.mark.parametrize("family", ["qwen_vl", "xcomposer2"])
def test_a_fixed_cost_is_met_or_refused(family, tmp_path):
    counts = fixture(family, "counts.json")
    [(width, height, cost)] = sizes = counts["sizes"][:1]
    assert costs(family, counts, sizes, tmp_path, "--max-image-tokens", cost) == [cost]
    result = run("count", tmp_path / "model", tmp_path / f"{width}x{height}", "--max-image-tokens", cost - 1)
    assert f"at least {cost} tokens" in failure(result)


@pytest.mark.parametrize("family", TILE_LIMITS)
def test_low_detail_keeps_the_tiles_that_fit_in_512_pixels_a_side(family, tmp_path):
    """A tiny checkpoint's tiles are small, so it is set to take hundreds of them."""
    setting = TILE_LIMITS[family]
    messages = request_messages(user(image(1, 700, 700)))
    file = "config.json" if setting == "max_dynamic_patch" else "preprocessor_config.json"

    def lengths(tiles):
        with serve(patched(family, tmp_path / str(tiles), {file: {setting: tiles}})) as server:
            for detail in ["high", "low"]:
                messages[0]["content"][0]["image_url"]["detail"] = detail
                yield ok(server.http.post("/tokenize", json={"messages": messages}))["count"]

    side = 28 if family == "minicpm_v" else 24
    (high, low) = lengths(600)
    (fitting_high, fitting_low) = lengths(512**2 // side**2)
    assert fitting_high == fitting_low == low < high


@pytest.mark.parametrize("family", TURN_ENDS)
def test_the_smallest_and_thinnest_pictures_are_answered(served, family):
    for width, height in [(1, 1), (1, 3), (3, 1), (5000, 1), (1, 5000), (3, 3000)]:
        [step] = ask(served(family).http, user(image(1, width, height), text("What is it?")), 1).steps
        assert all(-100 < value < 0 for value in step["top"].values()), (width, height)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("phi3_v", "answer crosses the original length"),
        ("phi3_v", "prompt of the original length"),
        ("internvl2_phi3", "the answer crosses the original length"),
        ("internvl2_phi3", "the prompt fills the original length and the answer crosses it"),
        ("qwen_vl", "answer crosses seq_length"),
    ],
)
def test_both_of_two_choices_cross_the_trained_length(served, family, name):
    case = recorded(name, family)
    fields = {"n": 2, "temperature": 1, "top_k": 1, "repetition_penalty": 1, "ignore_eos": True, "logprobs": True}
    choices = ok(chat(served(family), case["messages"], max_tokens=len(case["steps"]), **fields))["choices"]
    expected = [step["top"][str(step["token"])] for step in case["steps"]]
    assert [choice["token_ids"] for choice in choices] == [answer_ids(case)] * 2
    for choice in choices:
        assert [step["logprob"] for step in choice["logprobs"]["content"]] == pytest.approx(expected, abs=MAX_GAP)


# LongRoPE's rule is that each token comes as if all before it were a new prompt. The recorded cases show that such
# prompts are right on both sides of the original length, so a server that reuses nothing gives what is expected below.
ORIGINAL_LENGTH = fixture("phi3_v", "checkpoint/config.json")["original_max_position_embeddings"]
SHORT_PROMPT = recorded("text whose answer crosses the original length", "phi3_v")["prompt_token_ids"]


@pytest.fixture
def afresh(served):
    """The log-probabilities of the likeliest tokens after a prompt, or of `only`."""
    server = served("phi3_v", "--no-enable-prefix-caching", "--no-speculation")

    def following(tokens, only=None):
        allowed = {} if only is None else {"allowed_token_ids": [only]}
        [choice] = ok(complete(server, tokens, max_tokens=1, **allowed))["choices"]
        [top] = choice["logprobs"]["top_logprobs"]
        return {int(name.removeprefix("token_id:")): value for name, value in top.items()}

    return following


def assert_as_afresh(afresh, prompt, choice):
    answer = choice["token_ids"]
    assert len(prompt) <= ORIGINAL_LENGTH < len(prompt) + len(answer) - 1
    expected = [afresh(prompt + answer[:index], token)[token] for index, token in enumerate(answer)]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=MAX_GAP)


def test_sampled_choices_cross_the_original_length(served, afresh):
    reply = complete(served("phi3_v"), SHORT_PROMPT, n=2, temperature=1, seed=1, max_tokens=8)
    first, second = ok(reply)["choices"]
    assert first["token_ids"] != second["token_ids"]
    for choice in [first, second]:
        assert_as_afresh(afresh, SHORT_PROMPT, choice)


def test_beams_cross_the_original_length(served, afresh):
    width = 3
    length = 8
    beams = [(0, [])]
    for _ in range(length):
        longer = [
            (score + value, [*answer, token])
            for score, answer in beams
            for token, value in afresh(SHORT_PROMPT + answer).items()
        ]
        beams = sorted(longer, reverse=True)[:width]
    reply = complete(served("phi3_v"), SHORT_PROMPT, use_beam_search=True, n=width, max_tokens=length, logprobs=None)
    assert [choice["token_ids"] for choice in ok(reply)["choices"]] == [answer for _, answer in beams]


@pytest.mark.parametrize("gap", [14, 17, 20])
def test_drafts_cross_the_original_length(served, afresh, gap):
    """An answer of one token over and over is drafted in ever longer runs, and `gap` moves the crossing among them."""
    prompt = SHORT_PROMPT[: ORIGINAL_LENGTH - gap]
    [choice] = ok(complete(served("phi3_v"), prompt, logit_bias={300: 100}, max_tokens=gap + 10))["choices"]
    assert set(choice["token_ids"]) == {300}
    assert_as_afresh(afresh, prompt, choice)


@pytest.mark.parametrize(("mark", "line_end"), [(b"", b"\r\n"), (b"\xef\xbb\xbf", b"\n")], ids=["CRLF", "BOM"])
@pytest.mark.parametrize("family", ["internvl2_phi3", "internvl2_qwen2", "phi3_v", "qwen_vl"])
def test_text_files_saved_on_windows(family, mark, line_end, tmp_path):
    folder = patched(family, tmp_path / "model", {})
    for file in folder.iterdir():
        if file.suffix in [".json", ".txt", ".tiktoken"]:
            file.write_bytes(mark + file.read_bytes().replace(b"\n", line_end))
    with serve(folder, "--dtype", "float32") as server:
        assert_recorded(server, recorded("second turn", family))


def first_shard(folder):
    return min(patched("qwen_vl", folder / "model", {}).glob("*.bin"))


@pytest.mark.parametrize("kept", [0, 3, 2000, -30])
def test_a_bin_file_that_is_cut_short_is_named(kept, tmp_path):
    shard = first_shard(tmp_path)
    shard.write_bytes(shard.read_bytes()[:kept])
    message = failure(run("run", shard.parent, "Hi"))
    assert shard.name in message and "cut short" in message


class MakesFolder:
    """Python's own loader would call `os.mkdir` on reading this."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "bare pickle"])
def test_a_bin_file_that_names_a_function_is_refused_and_nothing_runs(zipped, tmp_path):
    shard = first_shard(tmp_path)
    trace = tmp_path / "trace"
    content = pickle.dumps({"lm_head.weight": MakesFolder(trace)}, protocol=2)
    if zipped:
        with zipfile.ZipFile(shard) as archive:
            entries = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(shard, "w") as archive:
            for name, original in entries.items():
                archive.writestr(name, content if name.endswith("/data.pkl") else original)
    else:
        shard.write_bytes(content)
    message = failure(run("run", shard.parent, "Hi"))
    assert shard.name in message and not trace.exists()
    assert not zipped or "mkdir" in message
    assert "is refused" in message and "download it again" not in message


def test_qwen_vl_s_template_leaves_no_mark_with_a_tokenizer_json(tmp_path):
    folder = patched("qwen_vl", tmp_path / "model", {})
    tokenizer = (FAMILIES / "qwen2_vl/checkpoint/tokenizer.json").read_text(encoding="utf-8")
    (folder / "tokenizer.json").write_text(tokenizer.replace("<|image_pad|>", "<imgpad>"), encoding="utf-8")
    with serve(folder) as server:
        prompt = ok(server.http.post("/detokenize", json={"tokens": prompt_of(server, HELLO)}))["prompt"]
    assert prompt.endswith("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
