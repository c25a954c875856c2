"""`tapetum batch` on an output that has records already: what is kept, what is redone and what is refused."""

import json
import resource
import shutil
import signal
import subprocess

import pytest

from reference.pictures import picture
from reference.server import BINARY, ROOT
from tests.support.batch import MODEL, attempt, batch, choice, ids, line, message, read, start, wait_for_records, write
from tests.support.checkpoints import FAMILIES, TINY, copy_of_tiny
from tests.support.launch import LIMIT_SECONDS, QUESTION, environment, failure, run, wait_for
from tests.support.openai_api import user
from tests.support.pictures import messages

ASK = ["--prompt", QUESTION, "--max-tokens", "4"]
RELEASED = ROOT / "tests/fixtures/batch"
RELEASED_MODEL = "tests/fixtures/families/idefics3/checkpoint"


@pytest.fixture(autouse=True)
def in_root(monkeypatch):
    """The released records name their model by its path from there."""
    monkeypatch.chdir(ROOT)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for seed, name in enumerate("abc"):
        picture(seed, 160, 160).save(folder / f"{name}.bmp")
    return folder


def change_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def kept(before, after):
    return [record["custom_id"] for record in after if record in before]


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        (["--prompt", "What colour is it?"], "the --prompt differs"),
        (["--max-tokens", 5], "--max-tokens was 4 and is now 5"),
        (["--temperature", 0.5], "--temperature was 0 and is now 0.5"),
        (["--dtype", "bfloat16"], "--dtype"),
        (["--quantization", "int8"], "--quantization"),
        (["--max-model-len", 1000], "--max-model-len"),
        (["--max-image-tokens", 30], "--max-image-tokens"),
        (["--fit-images"], "--fit-images"),
        (["--mm-processor-kwargs", '{"do_image_splitting": false}'], "do_image_splitting"),
        (["--chat-template", "<image>{{ messages[0].role }}"], "--chat-template"),
        (["--generation-config", "vllm"], "--generation-config"),
        (["--tokenizer", TINY], "--tokenizer"),
        (["--default-chat-template-kwargs.enable_thinking", "false"], "--default-chat-template-kwargs"),
        (["--chat-template-content-format", "openai"], "--chat-template-content-format"),
        (["--override-generation-config.presence_penalty", 1], "--override-generation-config"),
    ],
)
def test_another_job_is_refused_with_what_differs(folder, output, flags, difference):
    batch(folder, output, *ASK)
    before = output.read_bytes()
    refusal = failure(attempt(folder, output, *ASK, *flags))
    assert difference in refusal and "--overwrite" in refusal and "remove" not in refusal
    assert output.read_bytes() == before


def test_settings_that_change_no_answer_are_the_same_job(folder, output):
    records = batch(folder, output, *ASK)
    flags = ["--threads", 1, "--log-level", "debug", "--max-num-seqs", 2, "--seed", 3, "--no-enable-prefix-caching"]
    assert batch(folder, output, *ASK, *flags, "--temperature", 0, "--served-model-name", "other") == records


def test_a_model_is_known_by_its_content(tmp_path, output):
    source = write(tmp_path / "in.jsonl", [line("a")])
    model = copy_of_tiny(tmp_path)
    records = batch(source, output)
    (model / "README.md").write_text("It decides no answer.")
    command = ["batch", model, "--dtype", "float32", "-i", source, "-o", output]
    assert run(*command).returncode == 0 and read(output) == records
    change_last_byte(model / "model.safetensors")
    assert "the model differs" in failure(run(*command))
    assert run(*command, "--overwrite").returncode == 0 and kept(records, read(output)) == []


def test_each_line_is_tied_to_the_model_that_it_names(tmp_path, output):
    (models := tmp_path / "models").mkdir()
    for name, checkpoint in [("first", TINY), ("second", FAMILIES / "llama/checkpoint")]:
        (models / f"{name}.yaml").write_text(f"name: {name}\nparameters:\n  model: {checkpoint}\n")
    source = write(tmp_path / "in.jsonl", [line(name, model=name) for name in ["first", "second"]])
    command = ["batch", "--models-path", models, "-i", source, "-o", output]
    assert run(*command).returncode == 0
    records = read(output)
    assert run(*command).returncode == 0 and read(output) == records
    with open(models / "second.yaml", "a") as file:
        file.write("system_prompt: Be brief.\n")
    assert "the model file differs" in failure(run(*command))


def test_a_schema_is_known_by_its_value_and_lets_the_limit_be_raised(tmp_path, folder, output):
    schema = {"enum": [{"word": "a long answer"}]}
    file = tmp_path / "schema.json"
    file.write_text(json.dumps(schema))
    flags = ["--prompt", QUESTION, "--json-schema", file, "--max-tokens"]
    assert all("cut off" in message(record) for record in batch(folder, output, *flags, 2))
    records = batch(folder, output, *flags, 100)
    assert all(map(choice, records))
    file.write_text(json.dumps(schema, indent=2))
    assert batch(folder, output, *flags, 200) == records
    file.write_text('{"type": "boolean"}')
    assert "the --json-schema differs" in failure(attempt(folder, output, *flags, 100))


def test_overwrite_spares_the_input_and_an_output_that_it_cannot_replace(tmp_path, folder, output):
    source = write(tmp_path / "in.jsonl", [line("a")])
    assert "both" in failure(attempt(source, source, "--overwrite")) and source.read_text() == line("a") + "\n"
    records = batch(folder, output, *ASK)
    failure(attempt(folder, output, "--prompt", "x " * 3000, "--overwrite"))
    assert read(output) == records
    assert ids(batch(source, output, "--overwrite")) == ["a"]


def test_failed_and_changed_pictures_are_redone_in_their_places(folder, output):
    (folder / "a.bmp").write_bytes(b"half")
    (folder / "d.bmp").write_bytes(b"half")
    records = batch(folder, output, *ASK)
    picture(7, 20, 20).save(folder / "a.bmp")
    change_last_byte(folder / "b.bmp")
    (folder / "d.bmp").unlink()
    again = batch(folder.rename(folder.with_name("moved")), output, *ASK)
    assert ids(again) == ["a.bmp", "b.bmp", "c.bmp"] and all(map(choice, again))
    assert kept(records, again) == ["c.bmp"]
    assert sorted(path.name for path in output.parent.iterdir()) == ["moved", "out.jsonl"]


@pytest.mark.parametrize("names", ["abc", "a", "xyz"])
def test_another_folder_is_refused_whatever_its_pictures_are_called(tmp_path, folder, output, names):
    records = batch(folder, output, *ASK)
    (other := tmp_path / "other").mkdir()
    for seed, name in enumerate(names, 10):
        picture(seed, 160, 160).save(other / f"{name}.bmp")
    refusal = failure(attempt(other, output, *ASK))
    assert "another folder" in refusal and "--overwrite" in refusal and read(output) == records
    again = batch(other, output, *ASK, "--overwrite")
    assert ids(again) == [f"{name}.bmp" for name in names] and kept(records, again) == []


def test_one_unchanged_picture_shows_that_the_folder_is_the_same(folder, output):
    records = batch(folder, output, *ASK)
    change_last_byte(folder / "a.bmp")
    change_last_byte(folder / "b.bmp")
    assert kept(records, batch(folder, output, *ASK)) == ["c.bmp"]


def test_the_only_answer_is_redone_if_its_picture_is_edited(folder, output):
    (folder / "b.bmp").unlink()
    (folder / "c.bmp").unlink()
    records = batch(folder, output, *ASK)
    change_last_byte(folder / "a.bmp")
    [again] = batch(folder, output, *ASK)
    assert choice(again) and again["fingerprint"]["pictures"] != records[0]["fingerprint"]["pictures"]


def test_a_folder_whose_pictures_cannot_be_read_keeps_its_answers(folder, output):
    records = batch(folder, output, *ASK)
    for path in list(folder.iterdir()):
        path.unlink()
        path.symlink_to("unmounted")
    assert batch(folder, output, *ASK) == records


def test_lines_may_be_changed_added_moved_and_removed(tmp_path, output):
    source = write(tmp_path / "in.jsonl", [line("a"), "{", line("b"), line("c"), line("gone")])
    records = batch(source, output)
    respaced = json.dumps(json.loads(line("c")), separators=(",", ":"))
    write(source, [line("new"), respaced, line("mended"), line("a"), line("b", messages=user("Changed"))])
    again = batch("/dev/stdin", output, stdin=source.read_text())
    assert ids(again) == ["new", "c", "mended", "a", "b", "gone"]
    assert kept(records, again) == ["c", "a", "gone"]


def test_lines_that_share_a_name_keep_their_own_answers(tmp_path, output):
    first, second, third = [line(None, messages=user(text)) for text in ["one", "two", "three"]]
    records = batch(write(tmp_path / "in.jsonl", [second, third, third]), output)
    again = batch(write(tmp_path / "in.jsonl", [first, second, third, third]), output)
    assert again[1:] == records


def test_a_picture_that_a_line_names_is_part_of_its_input(tmp_path, folder, output):
    a, b, c = sorted(folder.iterdir())
    raw = line("b", "/v1/completions", prompt=f"![]({b.as_uri()})What is it?")
    lines = [line("a", messages=messages(a.as_uri())), raw, line("c", messages=messages(c.as_uri()))]
    records = batch(source := write(tmp_path / "in.jsonl", lines), output)
    assert batch(source, output) == records
    change_last_byte(a)
    change_last_byte(b)
    c.unlink()
    assert kept(records, batch(source, output)) == ["c"]


def test_an_output_that_an_editor_or_a_power_cut_touched_keeps_its_whole_records(folder, output):
    records = batch(folder, output, *ASK)
    a, b, c = output.read_bytes().splitlines()
    output.write_bytes(b"\xef\xbb\xbf" + a + b"\r\n\r\n" + bytes(100) + b[100:] + b"\n" + c)
    assert kept(records, again := batch(folder, output, *ASK)) == ["a.bmp", "c.bmp"] and len(again) == 3


def test_a_link_to_the_output_and_its_permissions_survive(tmp_path, folder, output):
    batch(folder, output, *ASK)
    output.chmod(0o600)
    (link := tmp_path / "link.jsonl").symlink_to(output)
    change_last_byte(folder / "a.bmp")
    assert batch(folder, link, *ASK) == read(output)
    assert link.is_symlink() and output.stat().st_mode & 0o777 == 0o600


def slow_lines(count, changed_token):
    """Every second line depends on `changed_token`."""
    prompts = [[1, 3 + index, changed_token if index % 2 else 3] for index in range(count)]
    return [line(str(index), "/v1/completions", prompt=prompt, max_tokens=100) for index, prompt in enumerate(prompts)]


def test_a_rerun_that_is_killed_leaves_one_record_for_each_input(tmp_path, output):
    first = batch(source := write(tmp_path / "in.jsonl", slow_lines(400, 3)), output)
    write(source, slow_lines(400, 4))
    saved = []
    for _ in range(3):
        before = output.read_bytes()
        with start(source, output, "--max-num-seqs", "1") as process:
            wait_for(lambda before=before: output.read_bytes() != before)
            process.send_signal(signal.SIGSTOP)
            assert "another batch" in failure(attempt(source, output, "--overwrite"))
            process.kill()
        records = read(output)
        assert ids(records) == ids(first) and records[::2] == first[::2]
        saved += [record for record in records if record not in first]
    last = batch(source, output)
    assert ids(last) == ids(first) and all(record in last for record in saved)
    assert [choice(record)["prompt_token_ids"][2] for record in last] == [3, 4] * 200


def with_room_for(size, source, output):
    """A limit on the size of files stands for a full disk."""

    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    command = [BINARY, "batch", *MODEL, "-i", source, "-o", output]
    return subprocess.run(
        command, env=environment({}), preexec_fn=limit, capture_output=True, text=True, timeout=LIMIT_SECONDS
    )


def test_a_full_disk_loses_no_answer(tmp_path, output):
    source = write(tmp_path / "in.jsonl", map(line, "abcdef"))
    assert "could not write" in failure(with_room_for(3000, source, output))
    some = read(output)
    records = batch(source, output)
    assert some and records[: len(some)] == some

    write(source, [line("a", max_tokens=2), *map(line, "bcdef")])
    assert "could not write" in failure(with_room_for(3000, source, output))
    assert read(output) == records
    assert "0 record(s) written" in attempt(source, output).stderr, "the new answer was saved beside the output"
    changed, *rest = read(output)
    assert len(choice(changed)["token_ids"]) == 2 and rest == records[1:]


def resume_released(tmp_path, source, *flags, model=TINY):
    """The whole records that the release wrote, the output after a rerun, and that run."""
    output = shutil.copy(RELEASED / f"{source.stem}.out.jsonl", tmp_path / "out.jsonl")
    *whole, _torn = output.read_bytes().split(b"\n")
    result = run("batch", model, "-i", source, "-o", output, *flags)
    return [json.loads(record) for record in whole], read(output), result


def test_a_folders_output_from_before_fingerprints_resumes(tmp_path):
    photos = shutil.copytree(RELEASED / "photos", tmp_path / "photos")
    before, after, result = resume_released(tmp_path, photos, *ASK)
    assert ids(after) == ["a.png", "b.png", "c.png", "d.png"] and kept(before, after) == ["a.png", "c.png"]
    assert result.returncode == 1 and "damaged" in message(after[1])
    assert "--prompt" in failure(run("batch", TINY, "-i", photos, "-o", tmp_path / "out.jsonl", *ASK, "--prompt", "?"))

    for name in ["b.png", "c.png"]:
        shutil.copy(photos / "d.png", photos / name)
    before, after, result = resume_released(tmp_path, photos, *ASK)
    assert result.returncode == 0 and len(after) == 4 and kept(before, after) == ["a.png"]


def test_a_files_output_from_before_fingerprints_resumes(tmp_path):
    before, after, _ = resume_released(tmp_path, RELEASED / "requests.jsonl", "--max-best-of", 1)
    assert ids(after) == ["first", "limited", "cut off", "fourth", "last"]
    assert kept(before, after) == ["first", "fourth"]
    assert "`n`" in message(after[1]) and "cut off" in message(after[2]) and choice(after[4])


@pytest.mark.parametrize(("name", "flags"), [("photos", ASK), ("requests.jsonl", [])])
def test_an_output_from_before_fingerprints_is_tied_to_its_models_name(tmp_path, name, flags):
    source, other = RELEASED / name, FAMILIES / "qwen2_vl/checkpoint"
    released = RELEASED / f"{source.stem}.out.jsonl"
    output = shutil.copy(released, tmp_path / "out.jsonl")
    refusal = failure(run("batch", other, "-i", source, "-o", output, *flags))
    assert f"the model was {RELEASED_MODEL} and is now {other}" in refusal and "--overwrite" in refusal
    assert output.read_bytes() == released.read_bytes()

    before, after, _ = resume_released(tmp_path, source, *flags, model=RELEASED_MODEL)
    assert len(kept(before, after)) == 2
    moved = copy_of_tiny(tmp_path)
    before, after, _ = resume_released(tmp_path, source, *flags, "--served-model-name", RELEASED_MODEL, model=moved)
    assert len(kept(before, after)) == 2


def test_an_output_from_before_fingerprints_is_tied_to_its_folder(tmp_path):
    (other := tmp_path / "other").mkdir()
    for seed, name in enumerate("abcd", 10):
        picture(seed, 30, 30).save(other / f"{name}.png")
    output = shutil.copy(RELEASED / "photos.out.jsonl", tmp_path / "out.jsonl")
    flags = [*ASK, "--served-model-name", RELEASED_MODEL]
    assert "another folder" in failure(run("batch", TINY, "-i", other, "-o", output, *flags))
    assert output.read_bytes() == (RELEASED / "photos.out.jsonl").read_bytes()


def test_records_are_written_while_a_pipe_is_silent(output):
    command = [BINARY, "batch", *MODEL, "-i", "/dev/stdin", "-o", output]
    with subprocess.Popen(command, env=environment({}), stdin=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(f"{line('a')}\n".encode())
        wait_for_records(process, output, 1)
    assert process.returncode == 0


def test_fingerprints_are_made_as_they_were(tmp_path, output):
    """They are stored in users' files. If these values change, every such file is refused or answered again."""
    (schema := tmp_path / "schema.json").write_text(
        '{"type":"object","properties":{"ok":{"enum":["caf\\u00e9","no"]}},"required":["ok"]}'
    )
    first, *_ = batch(RELEASED / "photos", output, "--prompt", "Q", "--json-schema", schema, "--max-tokens", 200)
    assert first["fingerprint"] == {
        "request": None,
        "pictures": ["91875bbbf6de27146f7878aa1950b06e"],
        "job": {
            "--dtype": "float32",
            "--json-schema": "44c2cf4f66e0c318cb05a50e21f4185c",
            "--prompt": "8dd466614c5ce1f11fc5a65d333e82a8",
            "--temperature": "0",
            "model": "41297fbc432c9dba238f703fb44603d2",
        },
    }
    first, *_ = batch(RELEASED / "requests.jsonl", output, "--overwrite")
    assert first["fingerprint"]["request"] == "f11058582bfbd175b4f8f7d9094591ef"
