"""A hub that fails, and a cache that other programs have left in a bad state."""

import shutil
import threading
import time
from email.utils import formatdate

import pytest
from huggingface_hub import hf_hub_download

from tests.support.checkpoints import TINY
from tests.support.launch import failure, run
from tests.support.mock_hub import (
    ANY_FILE,
    ASK,
    COMMIT,
    NAME,
    SIGNATURE,
    WEIGHTS,
    Body,
    Cut,
    HangUp,
    Status,
    dead_endpoint,
    mock_hub,
    tiny_answer,
)

OPTIONAL = "generation_config.json"
# Whether the hub has error codes, and whether it lists a commit's files.
KINDS_OF_HUB = [(True, True), (True, False), (False, True), (False, False)]


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path / "home") as server:
        yield server


@pytest.fixture
def answer():
    return tiny_answer()


def label(fault):
    return str(fault.code) if isinstance(fault, Status) else type(fault).__name__


def damaged(content):
    """Of the same length, with one bit changed near the end."""
    return content[:-20] + bytes([content[-20] ^ 1]) + content[-19:]


def fill_with_huggingface_hub(hub, without=()):
    for path in TINY.iterdir():
        if path.name not in without:
            hf_hub_download(NAME, path.name, cache_dir=hub.cache, endpoint=hub.url, token=False)
    hub.requests.clear()


# Hashes


@pytest.mark.parametrize("file", [WEIGHTS, "tokenizer.json"])
def test_a_damaged_download_never_enters_the_cache(hub, answer, file):
    hub.fail(file, Body(damaged(hub.files[file])), method="GET")
    message = failure(hub.ask())
    assert file in message and "hash" in message
    assert list(hub.folder.glob(f"blobs/{hub.blob(file).name}*")) == []
    hub.heal()
    assert hub.ask().stdout == answer


def test_a_download_that_is_damaged_once_is_repeated(hub, answer):
    hub.fail(WEIGHTS, Body(damaged(hub.files[WEIGHTS])), method="GET", times=1)
    assert hub.ask().stdout == answer
    assert hub.blob(WEIGHTS).read_bytes() == hub.files[WEIGHTS]


@pytest.mark.parametrize("change", [lambda data: data[:-100], lambda data: data + b"more"], ids=["short", "long"])
def test_a_body_of_the_wrong_length_is_refused(hub, answer, change):
    hub.fail(WEIGHTS, Body(change(hub.files[WEIGHTS])), method="GET")
    assert WEIGHTS in failure(hub.ask())
    hub.heal()
    assert hub.ask().stdout == answer


def test_another_program_s_partial_file_is_left_alone(hub, answer):
    partial = hub.blob(WEIGHTS).with_suffix(".incomplete")
    partial.parent.mkdir(parents=True)
    partial.write_bytes(bytes(5000))
    assert hub.ask().stdout == answer
    assert {start for _, _, start in hub.requests} == {0}
    assert partial.read_bytes() == bytes(5000)


@pytest.mark.parametrize("filler", ["tapetum", "huggingface_hub"])
def test_damaged_weights_in_the_cache_are_refused_offline_and_replaced_online(hub, answer, filler):
    if filler == "tapetum":
        hub.ask()
    else:
        fill_with_huggingface_hub(hub)
    hub.blob(WEIGHTS).write_bytes(damaged(hub.files[WEIGHTS]))
    message = failure(hub.ask(HF_HUB_OFFLINE="1"))
    assert WEIGHTS in message and "hash" in message
    assert hub.ask().stdout == answer
    assert hub.blob(WEIGHTS).read_bytes() == hub.files[WEIGHTS]


def test_settings_that_were_edited_in_the_cache_are_not_lost(hub, answer):
    hub.ask()
    (hub.snapshot / OPTIONAL).write_text('{"temperature": 2}')
    result = hub.ask()
    kept = hub.blob(OPTIONAL).with_suffix(".changed")
    assert result.stdout == answer and str(kept) in result.stderr
    assert kept.read_text() == '{"temperature": 2}'


# Waiting


@pytest.mark.parametrize("fault", [Status(429), Status(500), Status(503), Status(404), HangUp()], ids=label)
@pytest.mark.parametrize(("file", "method"), [(OPTIONAL, "HEAD"), (WEIGHTS, "GET")])
def test_a_passing_failure_is_waited_out(hub, answer, fault, file, method):
    hub.fail(file, fault, method, times=1)
    assert hub.ask().stdout == answer
    assert (hub.snapshot / file).read_bytes() == hub.files[file]


def test_the_default_outlasts_several_failures_with_growing_waits(hub, answer):
    del hub.env["TAPETUM_HUB_RETRIES"]
    hub.fail("config.json", Status(503), times=3)
    started = time.monotonic()
    assert hub.ask().stdout == answer
    assert time.monotonic() - started >= 0.25 + 0.5 + 1


@pytest.mark.parametrize("header", ["seconds", "date", "RateLimit"])
def test_the_wait_that_the_hub_asks_for_is_kept(hub, answer, header):
    started = time.monotonic()
    headers = {
        "seconds": {"Retry-After": 1},
        "date": {"Retry-After": formatdate(time.time() + 2, usegmt=True)},
        "RateLimit": {"RateLimit": '"resolvers";r=0;t=1'},
    }
    hub.fail("config.json", Status(429, headers[header]), times=1)
    assert hub.ask().stdout == answer
    assert time.monotonic() - started >= 1


def test_a_wait_of_an_hour_is_reported_at_once(hub):
    hub.fail(ANY_FILE, Status(429, {"Retry-After": 3600}))
    assert "3600 seconds" in failure(hub.ask())
    assert len(hub.requests) == 1


def test_a_download_goes_on_for_as_long_as_it_gets_further(hub, answer):
    hub.fail(WEIGHTS, Cut(len(hub.files[WEIGHTS]) // 4 + 1), method="GET")
    assert hub.ask().stdout == answer


def test_a_download_that_never_gets_further_ends(hub):
    hub.has_ranges = False
    hub.fail(WEIGHTS, Cut(1000), method="GET")
    assert WEIGHTS in failure(hub.ask())


def test_a_stalled_download_is_resumed(hub, answer):
    release = threading.Event()
    hub.fail(WEIGHTS, Cut(1000, then=release.wait), method="GET", times=1)
    assert hub.ask(HF_HUB_DOWNLOAD_TIMEOUT=5).stdout == answer
    release.set()
    assert hub.requests[-1] == (WEIGHTS, "GET", 1000)


# Absent files


@pytest.mark.parametrize(("has_error_codes", "has_listing"), KINDS_OF_HUB)
def test_one_stray_404_does_not_hide_an_optional_file(hub, answer, has_error_codes, has_listing):
    hub.has_error_codes = has_error_codes
    hub.has_listing = has_listing
    hub.fail(OPTIONAL, Status(404), times=1)
    assert hub.ask().stdout == answer
    assert (hub.snapshot / OPTIONAL).exists()


@pytest.mark.parametrize(("has_error_codes", "has_listing"), KINDS_OF_HUB)
def test_a_404_that_lasts_a_whole_start_is_not_remembered(hub, answer, has_error_codes, has_listing):
    hub.has_error_codes = has_error_codes
    hub.has_listing = has_listing
    hub.fail(OPTIONAL, Status(404))
    first = hub.ask()
    if has_error_codes or has_listing:
        assert OPTIONAL in failure(first)
    hub.heal()
    assert hub.ask().stdout == answer
    assert (hub.snapshot / OPTIONAL).exists()


def test_a_mirror_s_listing_saves_the_requests_of_later_starts(hub, answer):
    hub.has_error_codes = False
    hub.ask()
    hub.requests.clear()
    assert hub.ask().stdout == answer
    assert hub.requests == []


def test_the_hub_s_own_mistake_about_a_needed_file_is_not_remembered(hub, answer):
    hub.fail("tokenizer.json", Status(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}))
    assert "tokenizer.json" in failure(hub.ask())
    hub.heal()
    assert hub.ask().stdout == answer


@pytest.mark.parametrize("file", [OPTIONAL, WEIGHTS])
def test_a_false_mark_of_an_earlier_version_is_corrected(hub, answer, file):
    fill_with_huggingface_hub(hub, without=[file])
    mark = hub.folder / ".no_exist" / COMMIT / file
    mark.parent.mkdir(parents=True)
    mark.touch()
    assert hub.ask().stdout == answer
    assert (hub.snapshot / file).exists() and not mark.exists()


@pytest.mark.parametrize("fault", [Status(503), Status(403), HangUp()], ids=label)
def test_a_failure_for_one_optional_file_is_not_its_absence(hub, fault):
    fill_with_huggingface_hub(hub, without=[OPTIONAL])
    hub.fail(OPTIONAL, fault)
    assert OPTIONAL in failure(hub.ask())


def test_an_optional_file_whose_download_failed_is_not_absent_offline(hub):
    fill_with_huggingface_hub(hub, without=[OPTIONAL])
    hub.fail(OPTIONAL, Status(503), method="GET")
    assert OPTIONAL in failure(hub.ask())
    assert OPTIONAL in failure(hub.ask(HF_HUB_OFFLINE="1"))


# Starting from the cache


@pytest.mark.parametrize(
    "fault",
    [Status(401), Status(403), Status(404), Status(429, {"Retry-After": 3600}), Status(503), Status(200), HangUp()],
    ids=label,
)
def test_a_complete_cache_starts_whatever_the_hub_says(hub, answer, fault):
    fill_with_huggingface_hub(hub)
    hub.has_listing = False
    hub.fail(ANY_FILE, fault)
    assert hub.ask().stdout == answer
    assert not (hub.folder / ".no_exist").exists()


def test_a_complete_cache_starts_without_a_network(hub, answer):
    fill_with_huggingface_hub(hub)
    with dead_endpoint() as endpoint:
        assert hub.ask(HF_ENDPOINT=endpoint).stdout == answer


def test_a_cache_of_copies_in_place_of_links_starts(hub, answer):
    shutil.copytree(TINY, hub.snapshot)
    assert hub.ask("--revision", COMMIT, HF_HUB_OFFLINE="1").stdout == answer


def test_a_cache_without_the_weights_reports_the_refusal(hub):
    fill_with_huggingface_hub(hub, without=[WEIGHTS])
    hub.fail(ANY_FILE, Status(401))
    assert "HF_TOKEN" in failure(hub.ask())


# Secrets


@pytest.mark.parametrize(
    "fault",
    [Status(400), Status(403), Status(503), Status(302, {"Location": f"?Signature={SIGNATURE}"}), HangUp(), Cut(0)],
    ids=label,
)
def test_a_signed_url_reaches_neither_the_error_nor_the_log(hub, fault):
    hub.token = "hf_right"
    hub.fail(WEIGHTS, fault, method="GET")
    result = hub.ask(HF_TOKEN=hub.token, RUST_LOG="trace")
    assert result.returncode == 1 and WEIGHTS in result.stderr.splitlines()[-1]
    assert SIGNATURE not in result.stderr and hub.token not in result.stderr


def test_the_password_of_a_mirror_is_not_shown(hub):
    hub.fail(ANY_FILE, Status(503))
    result = hub.ask(HF_ENDPOINT=hub.url.replace("//", "//user:passw0rd@") + "?key=passw0rd", RUST_LOG="trace")
    assert result.returncode == 1 and "503" in result.stderr and "passw0rd" not in result.stderr


def test_a_url_in_place_of_the_model_is_not_repeated(hub):
    message = failure(run("run", f"{hub.url}/model?Signature={SIGNATURE}", *ASK))
    assert "URL" in message and SIGNATURE not in message
