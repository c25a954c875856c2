"""The routes behind the playground: Markdown as a tree, the slider's budgets, and counting without pixels."""

import base64
import random
from itertools import pairwise

import pytest

from reference.pictures import data_url, picture
from tests.support.attachments import asking
from tests.support.checkpoints import FAMILIES
from tests.support.launch import launch, ok

BLOCK_TAGS = {"p", "h3", "h4", "h5", "h6", "blockquote", "pre", "hr", "ol", "ul", "li", "table", "tr", "th", "td"}
TAGS = BLOCK_TAGS | {"em", "strong", "del", "code", "a", "span"}
ATTRIBUTES = {"class", "start", "href", "title", "target", "rel"}
MARKS = [
    *["*", "**", "_", "~~", "`", "```", "$", "$$", "5", "é", "\\", "[", "](", ")", "![", "<", ">", "|", "#"],
    *["&lt;", "<script>", "<!--", "https://a.example", "javascript:a"],
    *[" ", "\n", "\n\n", "\r\n", "\t", "\0", "\n- ", "\n1. ", "\n> ", "[x] ", "\n|-|-:|\n", "\n[a]: "],
]


def formatted(server, text):
    return ok(server.http.post("/ui/markdown", json={"text": text}))["blocks"]


def elements(nodes):
    for node in nodes:
        if isinstance(node, dict):
            yield node
            yield from elements(node["children"])


def text_of(nodes):
    return "".join(node if isinstance(node, str) else text_of(node["children"]) for node in nodes)


def test_any_text_gives_only_known_elements_and_links_to_the_web(tiny):
    draw = random.Random(0)
    for _ in range(200):
        text = "".join(draw.choices(MARKS, k=60))
        for element in elements(formatted(tiny, text)):
            assert element["tag"] in TAGS and set(element["attributes"]) <= ATTRIBUTES, text
            assert element["attributes"].get("href", "https:").startswith("https:"), text


def test_prices_keep_their_emphasis_and_formulas_their_stars(tiny):
    blocks = formatted(tiny, r"**$5**, **$10** or **$15** is $a*b*\{c\}$, and `$1-$2`")
    assert text_of(blocks) == r"$5, $10 or $15 is $a*b*\{c\}$, and $1-$2"
    assert [text_of([node]) for node in elements(blocks) if node["tag"] == "strong"] == ["$5", "$10", "$15"]


def test_what_markdown_would_drop_is_shown(tiny):
    table = formatted(tiny, "| Item | Total |\n|-|-|\n| Tea | 2 | 9.00 |\n| Bun |\n| Jam | 1 |")
    cells = [text_of([node]) for node in elements(table) if node["tag"] == "td"]
    assert cells == ["Tea", "2", "9.00", "Bun", "", "Jam", "1"]
    lines = "[Ann]: Yes\n[Ann]: No\n[Total]: 45.00"
    assert text_of(formatted(tiny, lines)) == lines
    assert text_of(formatted(tiny, "- [Total]: 45.00\n\n`a[0]: int`")) == "[Total]: 45.00a[0]: int"


@pytest.mark.parametrize(
    ("text", "words"),
    [(None, "`text`"), ("a" * (256 * 1024 + 1), "limit is 262144"), (">" * 100_000, "more than 64 levels")],
    ids=["missing", "long", "deep"],
)
def test_text_past_a_limit_is_refused(tiny, text, words):
    reply = tiny.http.post("/ui/markdown", json={"text": text})
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "llava_next", "internvl"])
def test_each_budget_costs_more_than_the_last_and_a_header_costs_what_its_picture_does(family):
    header = "data:image/x-portable-bitmap;base64," + base64.b64encode(b"P4 300 200\n").decode()
    with launch("serve", FAMILIES / family / "checkpoint") as server:

        def preview(url, **fields):
            body = {"messages": asking({"type": "image_url", "image_url": {"url": url}})} | fields
            return ok(server.http.post("/ui/preview", json=body))

        photo = data_url(picture(1, 300, 200))
        whole = preview(photo)
        counts = [preview(photo, max_image_tokens=budget)["count"] for budget in whole["budgets"]]
        assert len(counts) > 1 and counts[-1] == whole["count"]
        assert all(lower < higher for lower, higher in pairwise(counts))
        assert whole["budgets"][0] == whole["pictures"][0]["min_tokens"]
        assert whole["locates_in_pixels"] == (family == "qwen2_5_vl")

        for budget, count in zip(whole["budgets"], counts, strict=True):
            counted = preview(header, max_image_tokens=budget, count_only=True)
            assert counted["count"] == count and counted["pictures"][0]["views"] == []
