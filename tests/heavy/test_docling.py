"""The request of Docling's `granite_docling` preset, as docling 2.155 sends it to an OpenAI-compatible server."""

import re

import pypdfium2

from bench.report_pages import report
from reference.pictures import data_url
from reference.server import serve
from tests.support.launch import CHAT, ok

MODEL = "ibm-granite/granite-docling-258M"


def test_a_table_comes_back_in_the_tags_that_docling_reads():
    page = pypdfium2.PdfDocument(report(1))[0]
    image = page.render(scale=2).to_pil()
    content = [
        {"type": "image_url", "image_url": {"url": data_url(image.convert("RGBA"))}},
        {"type": "text", "text": "Convert this page to docling."},
    ]
    request = {
        "messages": [{"role": "user", "content": content}],
        "model": MODEL,
        "temperature": 0.0,
        "max_tokens": 8192,  # It is the whole context, so the prompt leaves no room for it.
        "stop": ["</doctag>", "<|end_of_text|>"],
    }
    with serve(MODEL) as server:
        reply = ok(server.http.post(CHAT, json=request))

    [choice] = reply["choices"]
    doctags = choice["message"]["content"]
    assert choice["finish_reason"] == "stop" and doctags.startswith("<doctag>")
    [table] = re.findall(r"<otsl>(?:<loc_\d+>){4}(.*)<nl></otsl>", doctags)
    rows = [re.split("<ched>|<fcel>|<rhed>", row)[1:] for row in table.split("<nl>")]
    assert [len(row) for row in rows] == [4] * 5
    assert "\r\n".join(map(" ".join, rows)) in page.get_textpage().get_text_range()
    assert reply["id"] and reply["created"] and reply["usage"]["total_tokens"]
