"""How an answer is shown: Markdown, DocTags, reasoning and confidence."""

import json
import math

from playwright.sync_api import expect

from tests.heavy.playground.page import KEY, MARKUP, PHONE, TORN, expect_in_sight, in_both_browsers, png
from tests.support.launch import PICTURE, PICTURE_URL, ok

MARKDOWN = """# Receipt
Acme **Tools**
12 Harbour Road

| Item | Total |
| :-- | --: |
| Saw `S-3` | 45.00 |

3. Pay $a*b*c$
4. Keep it

```html
<p>Thanks</p>
```"""
DOCTAGS = (
    "<doctag><section_header_level_1><loc_50><loc_25><loc_250><loc_50>Invoice</section_header_level_1>\n"
    "<otsl><loc_50><loc_100><loc_450><loc_300><ched>Item<ched>Price<lcel><nl><fcel>Saw<fcel>15<fcel>net<nl>"
    "<ucel><fcel>18<ecel><nl><caption><loc_50><loc_310><loc_200><loc_320>Prices</caption></otsl>\n"
    "<unordered_list><list_item><loc_50><loc_400><loc_200><loc_410>Pay if a<b></list_item></unordered_list></doctag>"
)
CELLS = "rows => rows.map(row => [...row.cells].map(cell => [cell.textContent, cell.colSpan, cell.rowSpan]))"


@in_both_browsers
def test_markdown_is_formatted_as_it_streams_and_its_source_is_kept(ui):
    ui.proxy.script = [MARKDOWN[:27], MARKDOWN[27:]]
    ui.proxy.held_after = 1
    ui.send("Read it")
    expect(ui.words.locator("strong")).to_have_text("Tools")
    ui.button("Stop").click()

    ui.proxy.held_after = None
    ui.get(*MARKDOWN.splitlines(keepends=True))
    expect(ui.words.get_by_role("heading")).to_have_text("Receipt")
    assert ui.words.locator("p").inner_text() == "Acme Tools\n12 Harbour Road"
    expect(ui.words.locator("th")).to_have_text(["Item", "Total"])
    expect(ui.words.locator("td")).to_have_text(["Saw S-3", "45.00"])
    expect(ui.words.locator("td").last).to_have_css("text-align", "right")
    expect(ui.words.locator("ol[start='3'] li")).to_have_text(["Pay $a*b*c$", "Keep it"])
    expect(ui.words.locator("pre")).to_have_text("<p>Thanks</p>")
    ui.answer.get_by_role("button", name="Source").click()
    assert ui.words.text_content() == MARKDOWN


def test_an_answer_is_copied_as_it_was_written(ui):
    ui.get(MARKDOWN)
    ui.button("Copy the answer").click()
    assert ui.clipboard() == MARKDOWN


def test_an_answer_that_cannot_be_formatted_is_shown_as_it_is(ui):
    text = ">" * 100 + " deep"
    ui.get(text)
    expect(ui.words).to_have_text(text)


@in_both_browsers
def test_an_answer_loads_nothing_and_links_only_to_the_web(ui):
    # This address is the page's own, so the CSP would not be what keeps it from loading.
    address = ui.proxy.url + "/leak"
    ui.get(f"![shop]({address}) [run](javascript:alert(1)) [here](/leak) <img src={address}>\n\n{MARKUP}")
    links = ui.words.get_by_role("link")
    expect(links).to_have_text(["shop"])
    expect(links).to_have_attribute("href", address)
    expect(links).to_have_attribute("rel", "noopener noreferrer")
    expect(ui.words).to_contain_text(f"run here <img src={address}>")
    expect(ui.words).to_contain_text(MARKUP.removesuffix("amp;"))
    expect(ui.page.locator(".words img, #injected")).to_have_count(0)
    assert [path for path, _ in ui.proxy.requests if "leak" in path] == []


def test_a_picture_in_an_answer_is_not_fetched_by_a_tgi_server_in_the_next_turn(page_for, guarded_tgi):
    ui = page_for(guarded_tgi)
    ui.page.goto(ui.proxy.url + "/ui")
    ui.enter_key(KEY)
    expect(ui.context_text).to_have_text("0 of 2,048 tokens")
    text = f"It is ![]({PICTURE_URL})."
    ui.get(text)
    body = ui.get("Yes")
    assert "".join(part["text"] for part in body["messages"][1]["content"]) == text
    assert ok(guarded_tgi.http.post("/ui/preview", json=body, headers={"x-api-key": KEY}))["pictures"] == []


def test_markup_stays_text_wherever_it_comes_from(ui):
    ui.attach(png(PICTURE, MARKUP))
    ui.get({"reasoning": MARKUP}, json.dumps({"bbox_2d": [0, 0, 9, 9], "label": MARKUP}))
    expect(ui.answer.locator(".reasoning p")).to_have_text(MARKUP)
    expect(ui.answer.locator(".box")).to_have_text(MARKUP)
    ui.get(f"<doctag><text>{MARKUP}</text><otsl><fcel>{MARKUP}<nl></otsl>")
    expect(ui.words.locator("p, td")).to_have_text([MARKUP] * 2)

    ui.proxy.script = None
    ui.force(MARKUP)
    ui.page.get_by_label("Shade tokens").check()
    ui.ask(MARKUP)
    assert json.loads(ui.words.text_content()) == MARKUP
    expect(ui.page.locator(".user").last).to_have_text(MARKUP)
    expect(ui.page.locator(".user .name")).to_have_text(MARKUP)
    expect(ui.model.locator("option").last).to_have_text(MARKUP)

    ui.pick(TORN | {"name": MARKUP})
    expect(ui.problem).to_contain_text(f"{MARKUP} is")
    expect(ui.page.locator("img[src=x], #injected")).to_have_count(0)
    expect(ui.page).to_have_title("tapetum playground")


def test_doctags_become_a_page_and_a_table_keeps_its_merged_cells(ui):
    ui.get(DOCTAGS)
    expect(ui.words.get_by_role("heading")).to_have_text("Invoice")
    assert ui.words.locator("tr").evaluate_all(CELLS) == [
        [["Item", 1, 1], ["Price", 2, 1]],
        [["Saw", 1, 2], ["15", 1, 1], ["net", 1, 1]],
        [["18", 1, 1], ["", 1, 1]],
    ]
    expect(ui.words.locator("p, li")).to_have_text(["Prices", "Pay if a<b>"])

    ui.get("<fcel>a<fcel>b<nl><fcel>c<fcel>d<nl>")
    expect(ui.words.locator("td")).to_have_text(["a", "b", "c", "d"])


@in_both_browsers
def test_reasoning_is_folded_away_and_sent_back(ui):
    ui.get({"reasoning": "The sign "}, {"reasoning": "is brown."}, "BAKERY")
    thoughts = ui.page.get_by_text("The sign is brown.")
    expect(ui.words).to_have_text("BAKERY")
    expect(thoughts).to_be_hidden()
    ui.answer.locator("summary").click()
    expect(thoughts).to_be_visible()

    earlier = ui.get("Yes")["messages"][1]
    assert earlier == {"role": "assistant", "content": "BAKERY", "reasoning": "The sign is brown."}
    expect(ui.answer.locator("summary")).to_be_hidden()


def shaded_answer(ui):
    """Gives the server's score of each token."""
    ui.force("ab☕")
    ui.page.get_by_label("Shade tokens").check()
    return ui.whole_reply(ui.ask("Hello"))["choices"][0]["logprobs"]["content"]


def percent(score):
    return f"{100 * math.exp(score['logprob']):.1f}%"


def test_tokens_are_shaded_by_their_probability_on_request(ui):
    assert "logprobs" not in ui.ask("Hello")
    scores = shaded_answer(ui)
    spans = ui.words.locator("span")
    assert "".join(spans.all_text_contents()) == '"ab☕"'
    assert spans.count() < len(scores) - 1, "the cup takes several tokens, and one span"
    assert f"is {percent(scores[0])} likely" in spans.first.get_attribute("title")
    darkest = ui.page.locator("#legend span").last.evaluate("span => getComputedStyle(span).backgroundColor")
    expect(spans.first).to_have_css("background-color", darkest)
    ui.page.get_by_label("Shade tokens").uncheck()
    expect(spans.first).to_have_css("background-color", "rgba(0, 0, 0, 0)")


@in_both_browsers
def test_a_tokens_confidence_is_read_with_a_finger_or_the_keyboard(ui):
    first, second, *_ = shaded_answer(ui)
    details = ui.answer.locator(".token-details")
    ui.page.set_viewport_size(PHONE)
    ui.tap(ui.words.locator("span").first)
    expect(details).to_contain_text(f"is {percent(first)} likely")
    expect(details).to_contain_text(percent(first["top_logprobs"][0]))
    expect_in_sight(details)

    ui.answer.get_by_role("button", name="Source").focus()
    ui.page.keyboard.press("Shift+Tab")
    ui.page.keyboard.press("ArrowRight")
    expect(details).to_contain_text(f"{json.dumps(second['token'])} is {percent(second)} likely")
