"""Writes small PDF files object by object, and shows what PDFium and the server make of them."""

import base64
import io
import zlib

import numpy as np
import pypdfium2
from PIL import Image

from reference.decode import save
from tests.support.launch import ok
from tests.support.pictures import encode, messages, post, refusal

HELVETICA = "<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>"
INVOICE = "BT /F 20 Tf 20 150 Td (Invoice 2041) Tj 0 -40 Td (Total: 97.50) Tj ET 1 0 0 rg 20 20 90 50 re f"
# The objects that a test adds are numbered from this.
FIRST = 3


def stream(data, entries="", deflate=False):
    data = data.encode("latin-1") if isinstance(data, str) else data
    if deflate:
        data = zlib.compress(data)
        entries += "/Filter/FlateDecode"
    return f"<</Length {len(data)}{entries}>>\nstream\n".encode() + data + b"\nendstream"


def pdf(*contents, page="", font=HELVETICA, resources="", objects=(), catalog="", trailer="", box="0 0 240 200"):
    """A page for each of `contents`, which is instructions or a whole stream. `font` is named /F."""
    first_page = FIRST + len(objects)
    numbers = range(first_page, first_page + 2 * len(contents), 2)
    kids = " ".join(f"{number} 0 R" for number in numbers)
    objects = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(numbers)}>>",
        *objects,
    ]
    for number, instructions in zip(numbers, contents, strict=True):
        shared = f"/Type/Page/Parent 2 0 R/MediaBox[{box}]/Resources<</Font<</F {font}>>{resources}>>"
        objects.append(f"<<{shared}/Contents {number + 1} 0 R{page}>>")
        objects.append(stream(instructions) if isinstance(instructions, str) else instructions)
    file = bytearray(b"%PDF-1.7\n")
    table = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, value in enumerate(objects, 1):
        table += f"{len(file):010} 00000 n \n"
        file += b"%d 0 obj\n%s\nendobj\n" % (number, value.encode("latin-1") if isinstance(value, str) else value)
    end = f"trailer\n<</Size {len(objects) + 1}/Root 1 0 R{trailer}>>\nstartxref\n{len(file)}\n%%EOF\n"
    return bytes(file) + (table + end).encode()


def drawing(value, instructions="240 0 0 200 0 0 cm /X Do"):
    """One page that draws one image or form."""
    return pdf(instructions, resources=f"/XObject<</X {FIRST} 0 R>>", objects=[value])


def endless():
    """Each form draws the next one ten times, which would take years."""
    forms = [
        stream("/X Do " * 10, f"/Subtype/Form/BBox[0 0 9 9]/Resources<</XObject<</X {FIRST + depth + 1} 0 R>>>>")
        for depth in range(15)
    ]
    last = stream("", "/Subtype/Form/BBox[0 0 9 9]")
    return pdf("/X Do", INVOICE, resources=f"/XObject<</X {FIRST} 0 R>>", objects=[*forms, last])


def by_pdfium(data, dpi=144):
    document = pypdfium2.PdfDocument(data)
    document.init_forms()
    return [page.render(scale=dpi / 72).to_pil().convert("RGB") for page in document]


def previews(server, data, **options):
    """The size of each page, and the first of the views that the model gets of it."""
    fields = {"media_io_kwargs": {"pdf": options}} if options else {}
    reply = ok(server.http.post("/ui/preview", json={"messages": messages(encode(data))} | fields))
    pages = []
    for picture in reply["pictures"]:
        file = base64.b64decode(picture["views"][0]["image"].partition(",")[2])
        pages.append(((picture["width"], picture["height"]), np.asarray(Image.open(io.BytesIO(file)).convert("RGB"))))
    return pages


def preview_of_image(server, image):
    [preview] = previews(server, save(image, "PNG"))
    return preview


def refusal_of(server, data, **options):
    fields = {"media_io_kwargs": {"pdf": options}} if options else {}
    return refusal(post(server, messages(encode(data)), **fields))
