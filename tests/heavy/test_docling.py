"""The request of Docling's `granite_docling` preset, as docling 2.155 sends it to an OpenAI-compatible server."""

import re

import pypdfium2

from bench.report_pages import Page, pdf_of
from reference.pictures import data_url
from reference.server import serve
from tests.support.launch import CHAT, ok

MODEL = "ibm-granite/granite-docling-258M"
TABLE = [
    ["Item", "Quantity", "Unit price", "Total"],
    ["Hammer", "2", "12.50", "25.00"],
    ["Screwdriver", "5", "4.00", "20.00"],
    ["Tape measure", "1", "7.50", "7.50"],
    ["Saw", "3", "15.00", "45.00"],
]


def invoice():
    page = Page()
    page.heading("Invoice 2041", size=18)
    page.paragraph("Acme Tools Ltd, 12 Harbour Road, Dover")
    page.commands.append(f"0.8 g 72 {page.baseline - 12} 468 20 re f 0 g")  # It shades the table's header.
    page.table(TABLE)
    page.paragraph("Please pay within 30 days.")
    return pdf_of([page])


def test_a_table_comes_back_in_the_tags_that_docling_reads():
    image = pypdfium2.PdfDocument(invoice())[0].render(scale=2).to_pil()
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
    assert rows == TABLE
    assert reply["id"] and reply["created"] and reply["usage"]["total_tokens"]
