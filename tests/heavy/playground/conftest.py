"""The browsers that are on PATH, and the servers whose page they open."""

import contextlib
import functools
import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.heavy.playground.page import DESKTOP, KEY, MARKUP, PAGE_LIMIT_SECONDS, Playground
from tests.heavy.playground.proxy import proxy_to
from tests.support.checkpoints import FAMILIES, TINY
from tests.support.launch import launch

OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# "tiling" is the first, and so the page's default. MARKUP takes no pictures.
MODELS = {"tiling": "idefics3", "fixed": "llava", "qwen2.5": "qwen2_5_vl", "qwen3": "qwen3_vl", MARKUP: "llama"}


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for family in MODELS.values():
        shutil.copytree(FAMILIES / family / "checkpoint", folder / family)
    models = [{"name": name, "parameters": {"model": family}} for name, family in MODELS.items()]
    (folder / "models.yaml").write_text(json.dumps(models))
    with launch("serve", "--models-path", folder, "--dtype", "float32") as server:
        yield server


@pytest.fixture(scope="package")
def guarded_tgi():
    with launch("serve", TINY, "--dialect", "tgi", "--host", "127.0.0.1", "--api-key", KEY) as server:
        yield server


def program(*names):
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, f"these tests need one of {names} on PATH"
    return path


def open_chromium(playwright):
    path = program("chromium-headless-shell", "chromium")  # The first is lighter.
    browser = playwright.chromium.launch(executable_path=path, args=OFFLINE_FLAGS)
    return browser.new_page(permissions=["clipboard-read", "clipboard-write"], reduced_motion="reduce", has_touch=True)


def open_firefox(playwright):
    """This channel speaks WebDriver BiDi, and so needs no patched build of the browser."""
    path = program("firefox-esr", "firefox")
    # Back must load the page anew, as it does in Playwright's Chromium. Playwright loses track of a cached one.
    no_page_cache = {"browser.sessionhistory.max_total_viewers": 0}
    browser = playwright.firefox.launch(channel="moz-firefox", executable_path=path, firefox_user_prefs=no_page_cache)
    return browser.new_page()


@pytest.fixture(scope="package")
def tab_of():
    """Gives a browser's one tab, since a new one costs more than most tests."""
    expect.set_options(timeout=1000 * PAGE_LIMIT_SECONDS)
    with sync_playwright() as playwright:

        @functools.cache
        def tab_of(browser_name):
            page = {"chromium": open_chromium, "firefox": open_firefox}[browser_name](playwright)
            page.set_default_timeout(1000 * PAGE_LIMIT_SECONDS)
            return page

        yield tab_of


@pytest.fixture
def browser_name():
    return "chromium"


@pytest.fixture
def page_for(tab_of, browser_name):
    """Gives a server's playground, not yet opened. The test fails if the page throws, or breaks its own CSP."""
    tab = tab_of(browser_name)
    tab.set_viewport_size(DESKTOP)
    with contextlib.ExitStack() as proxies:
        yield lambda server: Playground(tab, proxies.enter_context(proxy_to(server)))
        errors = tab.page_errors()
        violations = [line.text for line in tab.console_messages() if "Content Security Policy" in line.text]
        tab.goto("about:blank")
    assert errors == []
    assert violations == []


@pytest.fixture
def ui(page_for, server):
    return page_for(server).open()
