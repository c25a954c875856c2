"""`tapetum pull`, `list` and `rm`, on a cache that `huggingface_hub` must still understand."""

import fcntl
import json
import re
import shutil

import pytest
from huggingface_hub import scan_cache_dir, try_to_load_from_cache

from reference.pooling.checkpoints import embedder
from tests.support.adapters import copy_of_adapter
from tests.support.checkpoints import TINY
from tests.support.launch import PICTURE, failure, run
from tests.support.mock_hub import COMMIT, NAME, WEIGHTS, Status, mock_hub, tiny_answer

NEWER = "decade" + "1" * 34


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path / "home") as server:
        yield server


def output(hub, *arguments):
    result = run(*arguments, env=hub.env)
    assert result.returncode == 0, result.stderr
    return result.stdout


def listed(hub):
    header, *rows = (re.split("  +", line) for line in output(hub, "list").splitlines())
    assert header == ["NAME", "FAMILY", "SIZE", "COMMIT", "RUNS"]
    return {name: cells for name, *cells in rows}


def revisions(hub):
    """The names of each commit, as `huggingface_hub` reads them."""
    scan = scan_cache_dir(hub.cache)
    assert not scan.warnings
    return {revision.commit_hash: set(revision.refs) for model in scan.repos for revision in model.revisions}


def cache_by_hand(hub, name, files, kind="models"):
    """Lays a repository out as `huggingface_hub` does where a file system has no links."""
    folder = hub.cache / f"{kind}--{name.replace('/', '--')}"
    (snapshot := folder / "snapshots" / COMMIT).mkdir(parents=True)
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text(COMMIT)
    for file, content in files.items():
        (snapshot / file).parent.mkdir(exist_ok=True)
        (snapshot / file).write_bytes(content)
    return folder


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_model_that_is_pulled_runs_without_the_hub(hub, is_mirror):
    hub.has_error_codes = hub.has_listing = not is_mirror
    assert output(hub, "pull", NAME) == f"{NAME} is downloaded, at {COMMIT[:7]}\n"
    assert hub.fetched() == {path.name for path in TINY.iterdir()}
    assert hub.ask(HF_HUB_OFFLINE="1").stdout == tiny_answer()
    assert revisions(hub) == {COMMIT: {"main"}}
    hub.requests.clear()
    assert "up to date" in output(hub, "pull", NAME)
    assert all(method == "HEAD" for _, method, _ in hub.requests)


def test_pull_moves_a_model_to_its_newest_commit_and_fetches_only_what_changed(hub):
    hub.ask()
    hub.commit = NEWER
    hub.files["config.json"] += b"\n"
    hub.requests.clear()
    assert f"from {COMMIT[:7]} to {NEWER[:7]}" in output(hub, "pull", NAME)
    assert {file for file, method, _ in hub.requests if method == "GET"} == {"config.json"}
    assert revisions(hub) == {COMMIT: set(), NEWER: {"main"}}
    assert NEWER in try_to_load_from_cache(NAME, WEIGHTS, cache_dir=hub.cache)
    hub.requests.clear()
    assert hub.ask().stdout == tiny_answer() and hub.requests == []


def test_pull_keeps_the_files_that_other_programs_have_fetched(hub):
    others = {"modeling_tiny.py": b"pass", "original/params.txt": b"graph"}
    cache_by_hand(hub, NAME, hub.files | others | {"gone.txt": b""})
    hub.files |= others | {"unwanted.bin": b""}
    hub.commit = NEWER
    hub.fail("modeling_tiny.py", Status(403), times=1)
    assert "modeling_tiny.py" in failure(run("pull", NAME, env=hub.env))
    assert revisions(hub)[COMMIT] == {"main"}
    output(hub, "pull", NAME)
    assert all(NEWER in try_to_load_from_cache(NAME, file, cache_dir=hub.cache) for file in others)
    assert "unwanted.bin" not in hub.fetched()


@pytest.mark.parametrize("fault", ["download", "family", "shapes"])
def test_an_update_that_fails_leaves_the_model_as_it_was(hub, fault):
    output(hub, "pull", NAME)
    hub.commit = NEWER
    config = json.loads(hub.files["config.json"])
    if fault == "download":
        hub.files[WEIGHTS] += b" "
        hub.fail(WEIGHTS, Status(500), "GET")
    elif fault == "family":
        config["model_type"] = "whisper"
    else:
        config["text_config"]["intermediate_size"] *= 2
    hub.files["config.json"] = json.dumps(config).encode()
    failure(run("pull", NAME, env=hub.env))
    assert revisions(hub)[COMMIT] == {"main"}
    assert hub.ask(HF_HUB_OFFLINE="1").stdout == tiny_answer()


def test_pull_takes_a_revision_and_a_cache(hub, tmp_path):
    output(hub, "pull", NAME, "--revision", COMMIT)
    assert revisions(hub) == {COMMIT: set()} and listed(hub)[NAME][-1] == "yes"
    output(hub, "pull", NAME, "--revision", "v2")
    assert revisions(hub) == {COMMIT: {"v2"}}
    elsewhere = ["--download-dir", tmp_path / "elsewhere"]
    output(hub, "pull", NAME, *elsewhere)
    assert output(hub, "list", "--names", *elsewhere) == f"{NAME}\n"
    output(hub, "rm", NAME, *elsewhere)
    assert output(hub, "list", "--names", *elsewhere) == "" and NAME in listed(hub)


def publish(hub, folder):
    hub.files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_adapter_that_is_pulled_runs_without_the_hub(hub, tmp_path):
    publish(hub, adapter := copy_of_adapter(tmp_path, base_model_name_or_path=str(TINY)))
    output(hub, "pull", NAME)
    assert listed(hub)[NAME][-1] == "on its base model"
    assert hub.ask(HF_HUB_OFFLINE="1").stdout == hub.ask(name=adapter).stdout != tiny_answer()


def test_an_adapter_that_no_longer_fits_its_base_is_not_moved_to(hub, tmp_path):
    publish(hub, copy_of_adapter(tmp_path, base_model_name_or_path=str(TINY)))
    output(hub, "pull", NAME)
    hub.commit = NEWER
    publish(hub, copy_of_adapter(tmp_path, base="qwen2_5_vl", base_model_name_or_path=str(TINY)))
    assert "adapter" in failure(run("pull", NAME, env=hub.env))
    assert revisions(hub)[COMMIT] == {"main"}


def test_an_embedding_model_is_pulled_with_its_subfolders(hub, tmp_path):
    publish(hub, embedder(tmp_path / "embedder"))
    output(hub, "pull", NAME)
    assert (hub.snapshot / "1_Pooling/config.json").is_file() and listed(hub)[NAME][-1] == "yes"


def test_what_cannot_be_pulled_is_named(hub):
    assert "HF_HUB_OFFLINE" in failure(run("pull", NAME, env=hub.env | {"HF_HUB_OFFLINE": 1}))
    assert "needs no download" in failure(run("pull", TINY, env=hub.env))
    assert "secret" not in failure(run("pull", f"http://me:secret@127.0.0.1:{hub.server_port}/a", env=hub.env))
    assert hub.requests == []
    assert "some/other" in failure(run("pull", "some/other", env=hub.env))
    assert "v3" in failure(run("pull", NAME, "--revision", "v3", env=hub.env))
    assert listed(hub) == {}


def test_list_says_what_each_model_is_and_whether_it_runs(hub, tmp_path):
    PICTURE.save(photo := tmp_path / "a.png")
    output(hub, "count", NAME, photo)
    assert listed(hub)[NAME][-1] == "after a pull"
    output(hub, "pull", NAME)
    cache_by_hand(hub, "other/speech", {"config.json": b'{"model_type": "whisper"}', WEIGHTS: bytes(2_000_000)})
    cache_by_hand(hub, "other/hostile", {"config.json": rb'{"model_type": "\u001b[2J\n"}'})
    cache_by_hand(hub, "other/broken", {"config.json": b"{"})
    cache_by_hand(hub, "other/pictures", {}, kind="datasets")
    before = tree(hub.cache)
    hub.requests.clear()

    models = listed(hub)
    assert list(models) == ["other/broken", "other/hostile", "other/speech", NAME]
    assert models["other/speech"] == ["whisper", "2.00 MB", COMMIT[:7], "no"]
    assert "\x1b" not in models["other/hostile"][0]
    family, size, commit, runs = models[NAME]
    assert (family, commit, runs) == ("idefics3", COMMIT[:7], "yes")
    number, unit = size.split()
    expected = sum(path.stat().st_size for path in TINY.iterdir())
    assert float(number) * {"kB": 1e3, "MB": 1e6}[unit] == pytest.approx(expected, rel=0.02)
    assert hub.requests == [] and tree(hub.cache) == before


def test_rm_removes_the_named_model_and_follows_no_link(hub, tmp_path):
    output(hub, "pull", NAME)
    cache_by_hand(hub, f"{NAME}-2", {WEIGHTS: b"kept"})
    cache_by_hand(hub, NAME, {"rows.csv": b"kept"}, kind="datasets")
    (shared := hub.cache / "blobs/ab").mkdir(parents=True)
    (shared / "abcd").write_bytes(bytes(3000))
    (hub.folder / "blobs/1234").symlink_to("../../blobs/ab/abcd")
    (hub.snapshot / "linked folder").symlink_to(shared)
    others = {path: content for path, content in tree(tmp_path).items() if not path.is_relative_to(hub.folder)}
    assert "3.00 kB in shared files stay" in output(hub, "rm", NAME)
    assert tree(tmp_path) == others
    assert hub.ask().stdout == tiny_answer()


def test_rm_of_a_model_that_is_a_link_leaves_its_files(hub, tmp_path):
    output(hub, "pull", NAME)
    moved = shutil.move(hub.folder, tmp_path / "other disk")
    hub.folder.symlink_to(moved)
    before = tree(moved)
    assert "link" in output(hub, "rm", NAME)
    assert not hub.folder.is_symlink() and tree(moved) == before


def test_rm_takes_only_whole_names_and_then_all_or_none(hub, tmp_path):
    output(hub, "pull", NAME)
    before = tree(tmp_path)
    for name in ["", ".", "..", "*", "some", "tiny", "some--tiny", f"{NAME}/../..", hub.folder, hub.folder.name]:
        assert "nothing was removed" in failure(run("rm", NAME, name, env=hub.env))
    assert tree(tmp_path) == before


def test_rm_refuses_a_model_that_is_being_downloaded(hub):
    output(hub, "pull", NAME)
    with open(next((hub.cache / ".locks" / hub.folder.name).iterdir())) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "downloading" in failure(run("rm", NAME, env=hub.env))
    assert listed(hub)[NAME][-1] == "yes"


def test_a_name_that_is_nearly_a_cached_models_gets_a_suggestion(hub):
    output(hub, "pull", NAME)
    suggestion = f"did you mean {NAME}"
    for name in ["some/tniy", "Some/Tiny", "smoe/tiny", "tiny", "tiny:2"]:
        assert suggestion in failure(hub.ask(name=name))
    for command in [["pull"], ["rm"], ["serve", "--port", 0]]:
        assert suggestion in failure(run(*command, "some/tini", env=hub.env))
    assert suggestion in failure(hub.ask(name="some/tini", HF_HUB_OFFLINE="1"))
    assert "did you mean" not in failure(hub.ask(name="some/enormous"))
    assert "did you mean" not in failure(hub.ask("--revision", "v3"))
