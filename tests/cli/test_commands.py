"""The commands' flags for sampling, schemas, folders and streams, and their help and completions."""

import json
import re
import subprocess

import pytest

from reference.pictures import picture
from reference.server import BINARY
from tests.support.batch import choice, line, write
from tests.support.checkpoints import TINY
from tests.support.launch import CHAT, LIMIT_SECONDS, PICTURE, QUESTION, environment, failure, ok, run

ASK = ["run", TINY, "--dtype", "float32"]
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}},
    "required": ["colour"],
    "additionalProperties": False,
}
ANSWERS = [{"colour": "red"}, {"colour": "green"}]


def outcome(*words, **options):
    result = run(*ASK, "--max-tokens", 12, *words, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout, re.findall(r"prompt: (\d+) tokens", result.stderr)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 2, "seed": -7},
        {"top_k": 5, "seed": 1},
        {"temperature": 2, "top_p": 0.5, "seed": 1},
        {"temperature": 2, "min_p": 0.4, "seed": 1},
        {"temperature": 0, "repetition_penalty": 0.1},
        {"temperature": 0, "presence_penalty": -2, "frequency_penalty": -2},
    ],
    ids=str,
)
def test_a_sampling_flag_does_what_the_field_does(tiny, fields):
    body = {"messages": [{"role": "user", "content": [{"type": "text", "text": QUESTION}]}], "max_tokens": 12}
    expected = ok(tiny.http.post(CHAT, json=body | fields))["choices"][0]["message"]["content"]
    flags = [word for name, value in fields.items() for word in ["--" + name.replace("_", "-"), value]]
    answer, _ = outcome(QUESTION, *flags)
    assert answer.strip() == expected.strip() != outcome(QUESTION)[0].strip()


def test_stop_texts_end_an_answer():
    schema = ["--json-schema", '{"const": "one two three"}']
    result = run(*ASK, QUESTION, *schema, "--stop", "-none-", "--stop", " two")
    assert (result.returncode, result.stdout) == (1, '"one\n') and "--stop" in result.stderr


def test_a_sampling_flag_out_of_range_is_refused_before_the_model_loads():
    for flag, value, allowed in [("--temperature", "-1", "from 0 to 2"), ("--top-p", "nan", "above 0")]:
        result = run("run", "/no/model", QUESTION, flag, value)
        assert result.returncode == 2 and flag in result.stderr and allowed in result.stderr


def test_a_schema_is_a_file_or_json_and_may_have_openais_wrapper(tmp_path):
    (file := tmp_path / "schema.json").write_text("\ufeff" + json.dumps(SCHEMA))
    named = {"name": "colour", "strict": True, "schema": SCHEMA}
    for schema in [file, *map(json.dumps, [SCHEMA, named, {"type": "json_schema", "json_schema": named}])]:
        assert json.loads(run(*ASK, QUESTION, "--json-schema", schema).stdout) in ANSWERS
    cut = run(*ASK, QUESTION, "--json-schema", file, "--max-tokens", 2)
    assert cut.returncode == 1 and "JSON was cut off" in cut.stderr
    for bad, problem in [("typo.json", "typo.json"), ("{type: object}", "not valid JSON"), ('{"type": 4}', "refused")]:
        assert problem in failure(run(*ASK, QUESTION, "--json-schema", bad))


@pytest.fixture
def pages(tmp_path):
    """The pictures of one folder, in their order."""
    (folder := tmp_path / "scans").mkdir()
    (folder / "part").mkdir()
    (folder / "notes.txt").touch()
    paths = [folder / name for name in ["page2.png", "page10.png", "part/a.PNG"]]
    for seed, path in enumerate(paths):
        picture(seed, 30 + 40 * seed, 30).save(path)
    return paths


def test_a_folder_stands_for_its_files(pages):
    folder = pages[0].parent
    expected = outcome("-i", *pages, QUESTION)
    assert outcome("-i", folder, QUESTION) == outcome(QUESTION, folder) == expected
    assert outcome("-i", *pages[:2], folder / "part", QUESTION) == expected
    assert outcome(stdin=f"/image {folder}\n{QUESTION}\n") == expected
    counted = run("count", TINY, folder)
    assert counted.stdout == run("count", TINY, *pages).stdout and "notes.txt" in counted.stderr


def test_a_folder_of_too_many_files_is_refused_unread(tmp_path):
    for number in range(1000):
        (tmp_path / f"{number}.png").touch()
    assert "tapetum batch" in failure(run(*ASK, "-i", tmp_path, QUESTION))


def test_a_path_in_a_single_question_adds_its_file_where_there_is_no_other(tmp_path):
    PICTURE.save(photo := tmp_path / "a.png")
    question = f"{QUESTION} {photo}"
    assert outcome(question) == outcome("-i", photo, QUESTION) != outcome("--", question)
    assert outcome("-i", photo, question) == outcome("-i", photo, "--", question)


def test_a_batch_reads_stdin_and_writes_stdout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = write(tmp_path / "in.jsonl", map(line, "abc"))
    result = run("batch", TINY, "-i", "-", "-o", "-", stdin=source.read_text())
    records = [json.loads(text) for text in result.stdout.split("\n")[:-1]]
    assert result.returncode == 0 and [record["custom_id"] for record in records if choice(record)] == list("abc")
    assert list(tmp_path.iterdir()) == [source]
    assert "regular file" in failure(run("batch", TINY, "-i", source, "-o", "-", "--table", "a.csv"))


def test_a_batch_only_adds_to_a_stdout_that_is_a_file(tmp_path):
    source = write(tmp_path / "in.jsonl", map(line, "ab"))
    (log := tmp_path / "log").write_text("An earlier line.\n")
    for target, status in [(log, 0), (source, 1)]:
        with open(target, "a") as stdout:
            command = [BINARY, "batch", TINY, "-i", source, "-o", "-", "--overwrite"]
            result = subprocess.run(command, env=environment({}), stdout=stdout, timeout=LIMIT_SECONDS)
        assert result.returncode == status
    assert log.read_text().startswith("An earlier line.\n")
    assert [path.read_text().count("\n") for path in [log, source]] == [3, 2]


def test_help_has_only_a_commands_own_flags_and_the_others_are_still_accepted(tmp_path):
    text = run("batch", "--help").stdout
    assert all(flag in text for flag in ["--prompt", "--seed", "--dtype", "--revision"])
    assert not any(flag in text for flag in ["--port", "--api-key", "--max-body-bytes"])
    assert "--chat-template" not in run("count", "--help").stdout
    assert not any("--pooler-config" in run(command, "--help").stdout for command in ["run", "count", "pull"])
    source = write(tmp_path / "in.jsonl", [line("a")])
    assert run("batch", TINY, "-i", source, "-o", "-", "--port", 1, "--max-body-bytes", "1G").returncode == 0


def test_bash_completes_commands_flags_and_cached_models(tmp_path):
    (tmp_path / "hub/models--some--tiny").mkdir(parents=True)
    (tmp_path / "tapetum").symlink_to(BINARY)
    script = """
        PATH=$0:$PATH
        source <(tapetum completions bash)
        read -ra spec < <(complete -p tapetum)
        COMP_WORDS=(tapetum "$@")
        COMP_CWORD=$#
        "${spec[-2]}" tapetum "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[@]}"
    """

    def offered(*words):
        return run("-c", script, tmp_path, *words, program="bash", env={"HF_HOME": tmp_path}).stdout.split()

    assert offered("pu") == ["pull"]
    assert offered("run", "so") == offered("rm", "") == ["some/tiny"]
    assert offered("serve", "--por") == ["--port"] and offered("batch", "--por") == []
    # With no words, the shell offers paths.
    assert offered("run", "some/tiny", "") == []


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_have_scripts_too(shell):
    script = run("completions", shell).stdout
    assert "json-schema" in script and "tapetum list --names" in script
