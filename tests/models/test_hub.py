"""Downloads from a mock hub, and checkpoints that are damaged or not understood."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import _CACHED_NO_EXIST, scan_cache_dir, try_to_load_from_cache

from reference.server import BINARY
from tests.support.checkpoints import TINY, copy_of_tiny, patched
from tests.support.launch import PICTURE, environment, failure, launch, ok, run, wait_for
from tests.support.mock_hub import ASK, COMMIT, NAME, OLD_NAME, WEIGHTS, Cut, dead_endpoint, mock_hub, tiny_answer
from tests.support.weights import join_weights, split_weights


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path / "home") as server:
        yield server


@pytest.fixture
def answer():
    return tiny_answer()


def test_only_needed_files_are_fetched_and_only_once(hub, answer):
    assert hub.ask().stdout == answer
    assert hub.fetched() == {path.name for path in TINY.iterdir()}
    assert (hub.snapshot / WEIGHTS).read_bytes() == hub.files[WEIGHTS]
    hub.requests.clear()
    assert hub.ask().stdout == answer
    with launch("serve", NAME, env=hub.env) as server:
        assert ok(server.http.get("/info"))["model_sha"] == COMMIT
    assert hub.requests == []


def test_count_fetches_no_weights(hub, tmp_path):
    PICTURE.save(photo := tmp_path / "a.png")
    assert "tokens" in run("count", NAME, photo, env=hub.env).stdout
    assert "config.json" in hub.fetched() and WEIGHTS not in hub.fetched()


def test_an_unsupported_architecture_is_refused_before_the_weights(hub):
    hub.files["config.json"] = b'{"architectures": ["WhisperForConditionalGeneration"], "model_type": "whisper"}'
    message = failure(hub.ask())
    assert "WhisperForConditionalGeneration" in message and "idefics3" in message.lower()
    assert WEIGHTS not in hub.fetched()


def test_offline(hub, answer):
    message = failure(hub.ask(HF_HUB_OFFLINE="1"))
    assert NAME in message and "HF_HUB_OFFLINE" in message and hub.requests == []
    hub.ask()
    assert hub.ask(HF_HUB_OFFLINE="1").stdout == answer


def test_offline_without_the_weights_says_why_they_are_missing(hub, tmp_path):
    PICTURE.save(photo := tmp_path / "a.png")
    run("count", NAME, photo, env=hub.env)
    assert "HF_HUB_OFFLINE" in failure(hub.ask(HF_HUB_OFFLINE="1"))


@pytest.mark.parametrize("way", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "--hf-token"])
def test_a_gated_model(hub, answer, way):
    hub.token = "hf_right"
    message = failure(hub.ask(HF_TOKEN="hf_wrong"))
    assert NAME in message and "HF_TOKEN" in message and "hf_wrong" not in message
    assert (hub.ask(way, hub.token) if way.startswith("--") else hub.ask(**{way: hub.token})).stdout == answer


def test_an_unknown_name(hub):
    assert "some/tyni" in failure(hub.ask(name="some/tyni"))


def test_revisions(hub, answer):
    assert hub.ask("--revision", "v2").stdout == answer
    hub.requests.clear()
    assert hub.ask("--revision", "v2").stdout == answer
    assert hub.requests == []


def test_an_unknown_revision_is_named(hub):
    assert "v9" in failure(hub.ask("--revision", "v9"))


@pytest.mark.parametrize("flag", ["--download-dir", "--huggingface-hub-cache", "--weights-cache-override"])
def test_another_cache_folder(hub, tmp_path, flag):
    with launch("serve", NAME, flag, tmp_path / "other", env=hub.env):
        assert (tmp_path / "other/models--some--tiny/snapshots" / COMMIT / WEIGHTS).exists()
    assert not hub.snapshot.exists()


def test_a_hub_that_is_down_matters_only_without_a_cache(hub, answer):
    with dead_endpoint() as endpoint:
        message = failure(hub.ask(HF_ENDPOINT=endpoint))
        assert NAME in message and "network" in message
        hub.ask()
        assert hub.ask(HF_ENDPOINT=endpoint).stdout == answer


@pytest.mark.parametrize(("how", "has_ranges"), [("dropped", True), ("killed", True), ("killed", False)])
def test_an_interrupted_download_resumes(hub, answer, how, has_ranges):
    def saved_bytes():
        return sum(path.stat().st_size for path in hub.snapshot.parent.parent.glob("blobs/*.incomplete"))

    half = len(hub.files[WEIGHTS]) // 2
    release = threading.Event()
    if how == "dropped":
        hub.fail(WEIGHTS, Cut(half), method="GET")
        assert WEIGHTS in failure(hub.ask(TAPETUM_HUB_RETRIES=0))
    else:
        hub.fail(WEIGHTS, Cut(half, then=release.wait), method="GET")
        with subprocess.Popen([BINARY, "run", NAME, "Hello"], env=environment(hub.env)) as process:
            wait_for(lambda: (WEIGHTS, "GET", 0) in hub.requests and saved_bytes() == half)
            process.kill()
        release.set()
    assert not (hub.snapshot / WEIGHTS).exists()

    hub.heal()
    hub.has_ranges = has_ranges
    saved = saved_bytes()
    assert hub.ask().stdout == answer
    assert (hub.snapshot / WEIGHTS).read_bytes() == hub.files[WEIGHTS]
    assert saved >= half and hub.requests[-1] == (WEIGHTS, "GET", saved if has_ranges else 0)


def test_a_renamed_model_is_followed(hub, answer):
    assert hub.ask(name=OLD_NAME).stdout == answer


def test_a_hash_that_is_a_path_is_refused(hub):
    hub.etag = '"../../outside"'
    assert "etag" in failure(hub.ask())


def test_a_shard_outside_the_checkpoint_is_refused(hub):
    names = split_weights((TINY / WEIGHTS).read_bytes())[0].keys() - {"__metadata__"}
    hub.files[f"{WEIGHTS}.index.json"] = json.dumps({"weight_map": dict.fromkeys(names, "../../x")}).encode()
    assert "outside" in failure(hub.ask())


def test_processes_share_one_download(hub, answer):
    with ThreadPoolExecutor(4) as pool:
        assert [result.stdout for result in pool.map(lambda _: hub.ask(), range(4))] == [answer] * 4
    assert hub.requests.count(("config.json", "GET", 0)) == 1


def test_the_cache_is_that_of_huggingface_hub(hub, tmp_path):
    hub.ask()
    [repository] = scan_cache_dir(tmp_path / "home/hub").repos
    assert (repository.repo_id, repository.refs["main"].commit_hash) == (NAME, COMMIT)
    assert repository.size_on_disk == sum(path.stat().st_size for path in TINY.iterdir())
    assert try_to_load_from_cache(NAME, WEIGHTS, tmp_path / "home/hub") == str(hub.snapshot / WEIGHTS)
    assert try_to_load_from_cache(NAME, "quant_config.json", tmp_path / "home/hub") is _CACHED_NO_EXIST


def test_without_hf_home_the_cache_is_under_xdg_cache_home(hub, tmp_path):
    del hub.env["HF_HOME"]
    hub.ask(XDG_CACHE_HOME=tmp_path, HOME=tmp_path / "user")
    assert [repository.repo_id for repository in scan_cache_dir(tmp_path / "huggingface/hub").repos] == [NAME]


def test_the_saved_token_is_used(hub, answer, tmp_path):
    hub.token = "hf_right"
    (tmp_path / "home").mkdir()
    (tmp_path / "home/token").write_text("hf_right\r\n")
    assert hub.ask().stdout == answer


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_cut_off_weights_file(tmp_path, length):
    weights = copy_of_tiny(tmp_path) / WEIGHTS
    weights.write_bytes(weights.read_bytes()[:length])
    message = failure(run("run", weights.parent, *ASK))
    assert str(weights) in message and "cut short" in message


@pytest.mark.parametrize("fault", ["missing", "misshapen", "unknown"])
def test_a_bad_tensor_is_named(tmp_path, fault):
    header, data = split_weights((TINY / WEIGHTS).read_bytes())
    name = "model.text_model.layers.1.mlp.up_proj.weight"
    if fault == "misshapen":
        header[name]["shape"].reverse()
    elif fault == "unknown":
        name = "model.text_model.layers.1.mlp.surprise.weight"
        header[name] = {"dtype": "F32", "shape": [1], "data_offsets": [len(data), len(data) + 4]}
        data += bytes(4)
    else:
        start, stop = header.pop(name)["data_offsets"]
        data = data[:start] + data[stop:]
        for entry in header.values():
            if entry.get("data_offsets", [0])[0] >= stop:
                entry["data_offsets"] = [offset - (stop - start) for offset in entry["data_offsets"]]
    folder = copy_of_tiny(tmp_path)
    (folder / WEIGHTS).write_bytes(join_weights(header, data))
    assert name in failure(run("run", folder, *ASK))


def test_an_unknown_rope_type_is_named_before_the_weights(hub):
    config = json.loads(hub.files["config.json"])
    config["text_config"]["rope_scaling"] = {"rope_type": "spiral", "factor": 2.0}
    hub.files["config.json"] = json.dumps(config).encode()
    message = failure(hub.ask())
    assert "spiral" in message and "rope" in message
    assert WEIGHTS not in hub.fetched()


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "preprocessor_config.json", WEIGHTS])
def test_a_missing_or_garbled_file_is_named(tmp_path, file):
    folder = copy_of_tiny(tmp_path, without=[file])
    assert file in failure(run("run", folder, *ASK))
    (folder / file).write_text("version 1\noid sha256:0123\nsize 12345\n")
    assert file in failure(run("run", folder, *ASK))


@pytest.mark.parametrize("has_base", [True, False], ids=["beside the weights", "alone"])
@pytest.mark.parametrize("place", ["folder", "hub"])
def test_an_adapter_that_cannot_be_applied_is_refused_before_any_download(hub, tmp_path, place, has_base):
    adapter = json.dumps({"peft_type": "LORA", "base_model_name_or_path": "some/base", "use_dora": True})
    if place == "folder":
        folder = copy_of_tiny(tmp_path, without=[] if has_base else ["*"])
        (folder / "adapter_config.json").write_text(adapter)
        message = failure(run("run", folder, *ASK))
    else:
        hub.files = (hub.files if has_base else {}) | {"adapter_config.json": adapter.encode()}
        message = failure(hub.ask())
    assert "adapter_config.json: use_dora" in message and "merge" in message
    assert WEIGHTS not in hub.fetched()


def test_a_link_to_nothing_is_not_taken_for_an_absent_file(tmp_path):
    folder = copy_of_tiny(tmp_path, without=["generation_config.json"])
    (folder / "generation_config.json").symlink_to("../../blobs/removed")
    assert "generation_config.json" in failure(run("run", folder, *ASK))


def test_added_tokens_that_would_be_split_as_text_are_refused(tmp_path):
    folder = patched("internvl2_qwen2", tmp_path / "model", {"tokenizer_config.json": {"added_tokens_decoder": None}})
    assert "added_tokens.json" in failure(run("run", folder, *ASK))
