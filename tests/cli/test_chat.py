"""`tapetum run` at a terminal. The length of a prompt shows what has reached the model."""

import contextlib
import json
import re
import shlex
import signal
import socket
import stat

import pytest

from tests.support import puppet
from tests.support.checkpoints import TINY, copy_of_tiny, edit_json, patched
from tests.support.launch import LIMIT_SECONDS, PICTURE, PICTURE_PART, QUESTION, ok, run
from tests.support.terminal import ALT_ENTER, CTRL_C, CTRL_D, ENTER, LEFT, READY, UP, pasted, terminal

SHORT = ["--dtype", "float32", "--max-tokens", 3]
PARAGRAPH = "The first line.\n\n/clear is no command here.\nThe last line."
ESCAPE = "\x1b"


@contextlib.contextmanager
def chatting(home, model=TINY, flags=SHORT, env=None, **options):
    with terminal("run", model, *flags, env={"HOME": home} | (env or {}), cwd=home, **options) as chat:
        chat.until(READY)
        yield chat


@pytest.fixture
def chat(tmp_path):
    with chatting(tmp_path) as chat:
        yield chat


@pytest.fixture
def length(tiny):
    """The prompt lengths that a first message with this text and these pictures gives."""

    def count(text, pictures=0):
        content = [PICTURE_PART] * pictures + [{"type": "text", "text": text}]
        return [ok(tiny.http.post("/tokenize", json={"messages": [{"role": "user", "content": content}]}))["count"]]

    return count


def lengths(shown):
    return [int(count) for count in re.findall(r"prompt: (\d+) tokens", shown)]


def alone(chat, keys):
    """The prompt lengths that these keys give in a new conversation."""
    chat.say("/clear")
    return lengths(chat.say(keys))


def test_arrow_keys_edit_the_line_and_recall_earlier_ones(chat, length):
    assert alone(chat, "What is it?" + LEFT * 3 + "in the picture, and where is ") == length(
        "What is in the picture, and where is it?"
    )
    assert alone(chat, UP * 2) == length("What is in the picture, and where is it?")
    chat.type(CTRL_D)
    chat.finish()
    assert chat.process.returncode == 0


def test_several_lines_are_one_message(chat, length):
    expected = length(PARAGRAPH)
    assert alone(chat, pasted(PARAGRAPH)) == expected
    assert alone(chat, PARAGRAPH.replace("\n", ALT_ENTER)) == expected
    assert alone(chat, '"""' + PARAGRAPH.replace("\n", ENTER) + '"""') == expected


def test_lines_that_are_typed_ahead_are_all_taken(chat, length):
    chat.type(ENTER.join(["One", "/clear", QUESTION, "/bye", ""]))
    assert lengths(chat.finish()) == length("One") + length(QUESTION)


def test_the_history_is_private_and_outlasts_the_chat(tmp_path, length):
    with chatting(tmp_path) as chat:
        chat.say(pasted(PARAGRAPH))
        chat.say(" A secret")
    with chatting(tmp_path, env={"TAPETUM_NO_HISTORY": 1}) as chat:
        chat.say("Another secret")
    file = tmp_path / ".local/state/tapetum/history"
    assert "secret" not in file.read_text()
    assert [stat.S_IMODE(path.stat().st_mode) for path in [file, file.parent]] == [0o600, 0o700]
    with chatting(tmp_path) as chat:
        assert lengths(chat.say(UP)) == length(PARAGRAPH)


def test_a_history_that_cannot_be_saved_is_reported_once(tmp_path):
    (blocker := tmp_path / "file").touch()
    with chatting(tmp_path, env={"XDG_STATE_HOME": blocker}) as chat:
        shown = chat.say("One") + chat.say("Two")
    assert shown.count("history is not saved") == 1 and len(lengths(shown)) == 2


def test_tab_completes_commands_and_paths(chat, length, tmp_path):
    PICTURE.save(tmp_path / "my photo.png")
    assert "Added" in chat.say("/im\tmy\t")
    assert lengths(chat.say(QUESTION)) == length(QUESTION, 1)
    assert alone(chat, "What's in it? my\t") == length("What's in it?", 1)


def test_tab_shows_no_escape_code_from_a_files_name(chat, tmp_path):
    for name in ["one.png", "only.png", f"on{ESCAPE}]0;title\a.png"]:
        (tmp_path / name).touch()
    shown = chat.say("on\t\t")
    assert "only.png" in shown and "title" not in shown


def test_a_path_is_found_in_every_form_that_terminals_write(chat, length, tmp_path):
    # A Mac's screenshots have a narrow space before "PM".
    PICTURE.save(path := tmp_path / "Al's shot #2 (é) at 1.02\u202fPM.PNG")
    escaped = re.sub(r"([ '()#])", r"\\\1", str(path))
    forms = [
        escaped,
        shlex.quote(str(path)),
        "'" + str(path).replace("'", r"'\''") + "'",
        f'"{path}"',
        str(path),
        path.as_uri(),
        path.as_uri().replace("file://", "file://laptop"),
        shlex.quote(path.as_uri()),
        escaped.replace(str(tmp_path), "~"),
        f'"{path.name}"',
    ]
    for form in forms:
        assert alone(chat, pasted(form) + " " + QUESTION) == length(QUESTION, 1), form
        assert alone(chat, QUESTION + " " + pasted(form + " ")) == length(QUESTION, 1), form
        assert "Added" in chat.say("/image " + pasted(form)), form
    for form in forms[:-1]:
        assert alone(chat, QUESTION + pasted(form)) == length(QUESTION, 1), form


def test_paths_within_a_sentence_leave_their_names(chat, length, tmp_path):
    for name in ["a.png", "b b.png", "upload"]:
        PICTURE.save(tmp_path / name, "PNG")
    assert alone(chat, f"Is {tmp_path}/a.png like ({tmp_path}/b b.png)?") == length("Is a.png like (b b.png)?", 2)
    assert alone(chat, f"'{tmp_path}/a.png''{tmp_path}/b b.png' ./upload Why?") == length("Why?", 3)
    assert alone(chat, "Is a.png.bak older?") == length("Is a.png.bak older?")
    assert alone(chat, pasted(f"{tmp_path}/a.png\n{tmp_path}/b b.png\n")) == []
    assert lengths(chat.say(QUESTION)) == length(QUESTION, 2)
    assert alone(chat, f"/image a.png {QUESTION}") == length(QUESTION, 1)


def test_a_path_that_adds_nothing_is_named(chat, length, tmp_path):
    (tmp_path / "notes.txt").write_text("No picture.")
    (tmp_path / "broken.png").write_text("No picture.")
    for line, problem in [
        ("./typo.png What is it?", "there is no file"),
        ("./notes.txt", "error"),
        ("What is ./broken.png?", "error"),
    ]:
        shown = chat.say(line)
        assert problem in shown and lengths(shown) == []
    for line, reason in [("Why is /static/logo.png gone?", "does not exist"), ("Read ./notes.txt", "is no picture")]:
        chat.say("/clear")
        shown = chat.say(line)
        assert reason in shown and lengths(shown) == length(line)


def test_several_files_are_added_together_or_not_at_all(chat, length, tmp_path):
    (tmp_path / "scans").mkdir()
    for name in ["a.png", "scans/b.png"]:
        PICTURE.save(tmp_path / name)
    shown = chat.say("/image a.png typo.png")
    assert "error" in shown and lengths(shown) == []
    assert lengths(chat.say("/image a.png scans/")) == []
    assert lengths(chat.say(QUESTION)) == length(QUESTION, 2)


def test_a_message_that_fails_says_that_its_files_are_gone(chat, tmp_path):
    PICTURE.save(tmp_path / "a.png")
    chat.say("/image a.png")
    assert "Add them again" in chat.say(pasted("7 " * 1500))


def test_a_mistyped_command_is_not_sent(chat, length):
    for line, advice in [("/imgae a.png", "did you mean /image?"), ("/set verbose", "/help"), ("/clear it", "no text")]:
        shown = chat.say(line)
        assert advice in shown and lengths(shown) == []
    assert "Ctrl-C" in chat.say("/?")
    for text in ["/* What is this? */", "/no_think Why?", "/usr/bin is what?"]:
        assert alone(chat, text) == length(text)


@pytest.fixture
def endless(tmp_path):
    """A model and flags whose answers outlast any test."""
    context = {"text_config": {"max_position_embeddings": 200_000}}
    schema = {"type": "array", "items": {"const": "again"}, "minItems": 50_000}
    return patched("idefics3", tmp_path / "model", {"config.json": context}), ["--json-schema", json.dumps(schema)]


def test_ctrl_c_stops_an_answer_and_keeps_the_conversation(endless, tmp_path, length):
    def stopped():
        chat.type(QUESTION + ENTER)
        chat.until("again")
        chat.type(CTRL_C)
        shown = chat.until(READY)
        assert "stopped by Ctrl-C" in shown
        return lengths(shown)

    with chatting(tmp_path, *endless) as chat:
        first = stopped()
        chat.type("Half a line" + CTRL_C)
        assert "Ctrl-D" in chat.until(READY)
        assert first == length(QUESTION) and stopped()[0] > 2 * first[0]


def test_ctrl_c_ends_a_single_answer_as_it_does_any_command(endless):
    model, flags = endless
    with terminal("run", model, QUESTION, *flags) as single:
        single.until("again")
        single.type(CTRL_C)
        single.finish()
        assert single.process.returncode == -signal.SIGINT


def test_ctrl_c_stops_a_download(chat, length):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(LIMIT_SECONDS)
        chat.type(f"/image http://127.0.0.1:{silent.getsockname()[1]}/a.png{ENTER}")
        with silent.accept()[0]:
            chat.type(CTRL_C)
            assert "Stopped" in chat.until(READY)
            assert lengths(chat.say(QUESTION)) == length(QUESTION)


def test_only_answers_go_to_a_stdout_that_is_a_file(tmp_path):
    with open(file := tmp_path / "answers.txt", "wb") as answers, chatting(tmp_path, stdout=answers) as chat:
        chat.say(QUESTION)
    assert file.read_text() == run("run", TINY, QUESTION, *SHORT).stdout


@pytest.mark.parametrize("options", [{"env": {"TERM": "dumb"}}, {"preexec_fn": None}], ids=["dumb", "uncontrolled"])
def test_the_prompt_stays_out_of_a_file_where_lines_cannot_be_edited(tmp_path, options):
    options = options | {"env": {"HOME": tmp_path} | options.get("env", {})}
    file = tmp_path / "answers.txt"
    with open(file, "wb") as answers, terminal("run", TINY, *SHORT, stdout=answers, **options) as chat:
        chat.until("> ")
        chat.type(QUESTION + ENTER + CTRL_D)
        chat.finish()
    assert file.read_text() == run("run", TINY, QUESTION, *SHORT).stdout


@pytest.fixture
def reasoning(tmp_path):
    """A command whose model reasons before it answers."""
    PICTURE.save(photo := tmp_path / "a.png")
    return ["run", puppet.write(tmp_path / "model"), "--dtype", "float32", "-i", photo, QUESTION]


@pytest.mark.parametrize("env", [{}, {"NO_COLOR": 1}], ids=str)
def test_reasoning_is_dimmed_and_goes_to_stderr(reasoning, tmp_path, env):
    file = tmp_path / "answer.txt"
    with open(file, "wb") as answer, terminal(*reasoning, env={"NO_COLOR": ""} | env, stdout=answer) as single:
        shown = single.finish()
    assert file.read_text() == puppet.ANSWER + "\n"
    dimmed = "".join(re.findall(rf"{ESCAPE}\[2m(.*?){ESCAPE}\[0m", shown))
    assert dimmed == ("" if env else puppet.THOUGHT)
    assert puppet.THOUGHT in re.sub(rf"{ESCAPE}\[\dm", "", shown) and "think>" not in shown


def test_reasoning_in_a_log_is_plain_and_can_be_turned_off(reasoning):
    assert run(*reasoning).stderr.startswith(puppet.THOUGHT + "\n")
    direct = run(*reasoning, "--no-think")
    assert direct.stdout == puppet.ANSWER + "\n" and puppet.THOUGHT not in direct.stderr


@pytest.fixture
def escaping(tiny, tmp_path):
    """A model whose answer to the question has the escape character in it."""
    body = {"messages": [{"role": "user", "content": [{"type": "text", "text": QUESTION}]}], "max_tokens": 3}
    reply = ok(tiny.http.post("/v1/chat/completions", json=body | {"temperature": 0, "return_token_ids": True}))
    token = next(token for token in reply["choices"][0]["token_ids"] if token not in reply["prompt_token_ids"])

    def swap(tokenizer):
        vocabulary = tokenizer["model"]["vocab"]
        name = next(name for name, number in vocabulary.items() if number == token)
        # A byte-level vocabulary writes a control character 256 places further on.
        escape = chr(ord(ESCAPE) + 256)
        vocabulary[name], vocabulary[escape] = vocabulary[escape], token

    edit_json((model := copy_of_tiny(tmp_path)) / "tokenizer.json", swap)
    return model


def test_an_answer_cannot_drive_the_terminal(escaping, tmp_path):
    assert ESCAPE in run("run", escaping, QUESTION, *SHORT).stdout
    with open(tmp_path / "log", "wb") as log, terminal("run", escaping, QUESTION, *SHORT, stderr=log) as single:
        shown = single.finish()
    assert shown.strip() and ESCAPE not in shown


def test_the_eight_bit_escape_codes_are_kept_from_the_terminal_too(tmp_path):
    PICTURE.save(photo := tmp_path / "a.png")
    schema = ["--json-schema", json.dumps({"const": "a\x9b2Jb"})]
    with terminal("run", TINY, QUESTION, *schema) as single:
        shown = single.finish()
    assert "2Jb" in shown and "\x9b" not in shown
    with terminal("batch", TINY, "-i", photo, "-o", "-", "--prompt", QUESTION, *schema) as batch:
        shown = batch.finish()
    record = json.loads(shown.split("\r\n")[0])
    assert json.loads(record["response"]["body"]["choices"][0]["message"]["content"]) == "a\x9b2Jb"
    assert "\x9b" not in shown


def test_a_checkpoints_words_in_an_error_cannot_drive_the_terminal(tmp_path):
    config = {"model_type": "other", "architectures": [f"{ESCAPE}[2JOther"]}
    errors = run("run", patched("idefics3", tmp_path / "model", {"config.json": config}), QUESTION).stderr
    assert "Other" in errors and ESCAPE not in errors
