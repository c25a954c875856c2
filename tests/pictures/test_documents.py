"""Each page of a document reaches the model as PDFium shows it, or the file is refused with the reason."""

import hashlib
import zlib

import numpy as np
import pypdfium2
import pytest
from PIL import Image

from reference import tiff
from reference.decode import save, shown
from reference.pictures import picture
from tests.support import fonts
from tests.support.checkpoints import FAMILIES
from tests.support.documents import (
    FIRST,
    HELVETICA,
    INVOICE,
    by_pdfium,
    drawing,
    pdf,
    preview_of_image,
    previews,
    refusal_of,
    stream,
)
from tests.support.launch import launch

ON_THE_MACHINE = "Жя日本語"
PHOTO = picture(1, 60, 50).resize((480, 400), Image.Resampling.BICUBIC)
# Renderers smooth edges differently, so pages are compared in squares of 8 pixels. A missing letter changes one of them
# by over 100 levels.
MOST_LEVELS = 48


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its model sees pictures at their own size, and its machine has one font."""
    folder = tmp_path_factory.mktemp("fonts")
    (folder / "wedges.ttf").write_bytes(fonts.wedges(ON_THE_MACHINE))
    (folder / "fonts.conf").write_text(f"<fontconfig><dir>{folder}</dir></fontconfig>")
    flags = ["--threads", "1", "--max-model-len", "16384", "--mm-processor-kwargs", '{"max_pixels": 262144}']
    with launch(
        "serve", FAMILIES / "qwen2_vl/checkpoint", *flags, env={"FONTCONFIG_FILE": folder / "fonts.conf"}
    ) as server:
        yield server


def difference(first, second):
    squares = [np.asarray(Image.fromarray(pixels).reduce(8), int) for pixels in [first, second]]
    return np.abs(squares[0] - squares[1]).max()


def assert_shows(server, data, images, **options):
    pages = previews(server, data, **options)
    assert [size for size, _ in pages] == [image.size for image in images]
    for (_, pixels), image in zip(pages, images, strict=True):
        assert np.asarray(image.convert("L")).std() > 5
        assert difference(pixels, preview_of_image(server, image)[1]) <= MOST_LEVELS


def image(data, entries, colours="DeviceRGB", bits=8, deflate=False):
    return stream(
        data, f"/Subtype/Image/Width 480/Height 400/ColorSpace/{colours}/BitsPerComponent {bits}{entries}", deflate
    )


def annotated(entries, *objects, area="120 20 230 60"):
    fields = f"/AcroForm<</Fields[{FIRST} 0 R]/DA(/Helv 0 Tf 0 g)/DR<</Font<</Helv {HELVETICA}>>>>>>"
    annotation = f"<</Type/Annot/Rect[{area}]{entries}>>"
    return pdf(INVOICE, page=f"/Annots[{FIRST} 0 R]", catalog=fields, objects=[annotation, *objects])


def composite(text, name, encoding, descendant="", objects=()):
    """One page in a font of two-byte codes."""
    collection = "Identity" if encoding == "Identity-H" else "Japan1"
    descendant = (
        f"<</Type/Font/Subtype/CIDFontType2/BaseFont/{name}/CIDToGIDMap/Identity"
        f"/CIDSystemInfo<</Registry(Adobe)/Ordering({collection})/Supplement 0>>"
        f"/FontDescriptor<</Type/FontDescriptor/FontName/{name}/Flags 4{descendant}>>>>"
    )
    font = f"<</Type/Font/Subtype/Type0/BaseFont/{name}/Encoding/{encoding}/DescendantFonts[{descendant}]>>"
    return pdf(f"BT /F 50 Tf 20 90 Td <{text.encode('utf-16-be').hex()}> Tj ET", font=font, objects=objects)


def embedded(glyphs):
    return composite(glyphs, "Wedges", "Identity-H", f"/FontFile2 {FIRST} 0 R", [stream(fonts.wedges(ON_THE_MACHINE))])


def rc4(key, data):
    state = list(range(256))
    j = 0
    for i in range(256):
        j = (j + state[i] + key[i % len(key)]) % 256
        state[i], state[j] = state[j], state[i]
    output = bytearray()
    j = 0
    for count, byte in enumerate(data, 1):
        i = count % 256
        j = (j + state[i]) % 256
        state[i], state[j] = state[j], state[i]
        output.append(byte ^ state[(state[i] + state[j]) % 256])
    return bytes(output)


def encrypted(password):
    """The invoice under revision 2 of the standard security handler (ISO 32000-1, 7.6.3)."""
    padding = bytes.fromhex("28bf4e5e4e758a4164004e56fffa01082e2e00b6d0683e802f0ca9fe6453697a")
    padded = (password + padding)[:32]
    owner_entry = rc4(hashlib.md5((b"owner" + padding)[:32]).digest()[:5], padded)
    key = hashlib.md5(padded + owner_entry + (-64).to_bytes(4, "little", signed=True) + b"id").digest()[:5]
    contents_key = hashlib.md5(key + (FIRST + 2).to_bytes(3, "little") + bytes(2)).digest()[:10]
    handler = f"<</Filter/Standard/V 1/R 2/P -64/O<{owner_entry.hex()}>/U<{rc4(key, padding).hex()}>>>"
    contents = stream(rc4(contents_key, INVOICE.encode()))
    return pdf(contents, objects=[handler], trailer=f"/Encrypt {FIRST} 0 R/ID[(id)(id)]")


STAMP = stream("0 0 1 rg 0 0 50 20 re f", "/Subtype/Form/BBox[0 0 55 20]")
EMPTY_FIELD = stream("/Tx BMC EMC", "/Subtype/Form/BBox[0 0 110 40]")
TEXT_FIELD = "/Subtype/Widget/FT/Tx/T(sum)/DA(/Helv 20 Tf 0 g)"
LINE = "/QuadPoints[20 170 140 170 20 145 140 145]"
JPEG = save(PHOTO, "JPEG")
SOUND = {
    "typeset": pdf(INVOICE),
    "compressed": pdf(stream(INVOICE, deflate=True)),
    "turned right": pdf(INVOICE, page="/Rotate 90"),
    "upside down": pdf(INVOICE, page="/Rotate 180"),
    "turned left and cropped": pdf(INVOICE, page="/Rotate -90/CropBox[10 30 200 180]"),
    "a crop box past the paper": pdf(INVOICE, page="/CropBox[-50 -50 900 900]"),
    "paper away from the origin": pdf(INVOICE, box="-30 10 209.3 190.1"),
    "see-through": pdf(INVOICE + " /G gs 0 0 1 rg 60 40 150 120 re f", resources="/ExtGState<</G<</ca 0.4>>>>"),
    "a JPEG scan": drawing(image(JPEG, "/Filter/DCTDecode")),
    "a JPEG 2000 scan": drawing(image(save(PHOTO, "JPEG2000"), "/Filter/JPXDecode")),
    "a lossless scan": drawing(image(PHOTO.tobytes(), "", deflate=True)),
    "a fax": save(PHOTO.convert("L").convert("1", dither=Image.Dither.NONE), "PDF", resolution=144),
    "an embedded font": embedded("\1\2\3"),
    "a stamp": annotated(f"/Subtype/Stamp/AP<</N {FIRST + 1} 0 R>>", STAMP),
    "a hidden stamp": annotated(f"/Subtype/Stamp/AP<</N {FIRST + 1} 0 R>>/F 2", STAMP),
    "a ticked box": annotated(f"/Subtype/Widget/FT/Btn/T(a)/V/On/AS/On/AP<</N<</On {FIRST + 1} 0 R>>>>", STAMP),
    "a highlight with no appearance": annotated(f"/Subtype/Highlight/C[1 1 0]{LINE}", area="20 145 140 170"),
    "ink with no appearance": annotated("/Subtype/Ink/C[0 0 1]/BS<</W 3>>/InkList[[130 25 170 55 220 25]]"),
    "a square with no appearance": annotated("/Subtype/Square/C[0 0 0]/IC[0 0 0]/Border[0 0 0]"),
    "a field with only its value": annotated(f"{TEXT_FIELD}/V(1,250)"),
    "an empty password": encrypted(b""),
    "lines before its header": b"Content-Type: application/pdf\r\n\r\n" + pdf(INVOICE),
    "padding after its end": pdf(INVOICE) + bytes(5000),
    "a wrong table": pdf(INVOICE).replace(b"%PDF-1.7\n", b"%PDF-1.7\n% moved\n"),
    "a name that stands for nothing": pdf(INVOICE + " /Nothing Do nonsense"),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_page_looks_as_it_does_in_pdfium(server, name):
    assert_shows(server, SOUND[name], by_pdfium(SOUND[name]))


def test_the_comparison_sees_one_missing_letter(server):
    with pytest.raises(AssertionError):
        assert_shows(server, pdf(INVOICE.replace("2041", "204")), by_pdfium(pdf(INVOICE)))


def test_a_value_is_drawn_over_the_appearance_of_an_empty_field(server):
    stale = annotated(f"{TEXT_FIELD}/V(1,250)/AP<</N {FIRST + 1} 0 R>>", EMPTY_FIELD)
    assert_shows(server, stale, by_pdfium(SOUND["a field with only its value"]))


def test_a_value_beyond_latin_is_drawn_and_a_password_is_not(server):
    def pixels(entries):
        return previews(server, annotated(TEXT_FIELD + entries))[0][1]

    assert difference(pixels(f"/V<feff{'日本'.encode('utf-16-be').hex()}>"), pixels("")) > MOST_LEVELS
    assert difference(pixels("/V(secret)/Ff 8192"), pixels("")) == 0


def test_a_user_unit_scales_the_page(server):
    """PDFium leaves that to its caller."""
    assert_shows(server, pdf(INVOICE, page="/UserUnit 0.5"), by_pdfium(pdf(INVOICE), dpi=72))


def test_pages_and_resolution_can_be_chosen(server):
    data = pdf(*(INVOICE.replace("20 20 90", f"{20 + 40 * index} 20 50") for index in range(4)))
    first, _, third, fourth = by_pdfium(data, dpi=108)
    assert_shows(server, data, [first, third, fourth], pages="3-,1", dpi=108)
    assert "no page 5" in refusal_of(server, data, pages="2,5")


def test_a_page_that_is_meant_to_be_blank_is_white(server):
    for _, pixels in previews(server, pdf("", "% nothing", "q Q"), dpi=36):
        assert pixels.min() == 255


CYRILLIC = (
    "<</Type/Font/Subtype/Type1/BaseFont/Any/Encoding<</Differences[1/afii10024/afii10097/afii10017]>>"
    "/FirstChar 1/LastChar 3/Widths[1000 1000 1000]>>"
)
NOT_EMBEDDED = {
    "by its characters": (composite("日本語", "MS-Mincho", "UniJIS-UCS2-H"), "\3\4\5"),
    "by its name": (composite("\2\5", "Wedges", "Identity-H"), "\2\5"),
    "by the names of its glyphs": (pdf("BT /F 50 Tf 20 90 Td <0102> Tj ET", font=CYRILLIC), "\1\2"),
}


@pytest.mark.parametrize("name", NOT_EMBEDDED)
def test_a_font_that_is_not_embedded_is_found_on_the_machine(server, name):
    data, glyphs = NOT_EMBEDDED[name]
    assert_shows(server, data, by_pdfium(embedded(glyphs)))


def test_invisible_text_needs_no_font(server):
    data = composite("東京", "MS-Mincho", "UniJIS-UCS2-H").replace(b"20 90 Td", b"    3 Tr")
    assert len(previews(server, data)) == 1


def scrambled(data):
    """Its first block has a type that deflate does not have."""
    return zlib.compress(data)[:2] + b"\x07" + zlib.compress(data)[3:]


TWO_PAGES = pdf(INVOICE, INVOICE)
BROKEN = {
    "a password": (encrypted(b"secret"), "encrypted"),
    "only a header": (b"%PDF-1.4\n", "cut short"),
    "half of it": (TWO_PAGES[: len(TWO_PAGES) // 2], "cut short"),
    "an edit that is cut short": (TWO_PAGES + b"4 0 obj\n<</Length 90>>\nstream\nBT", "cut short"),
    "no structure": (b"%PDF-1.4\n" + bytes(range(256)) + b"\n%%EOF", "damaged"),
    "no pages": (pdf(), "no pages"),
    "a lost page": (TWO_PAGES.replace(b"[3 0 R", b"[9 0 R"), "1 of its 2 pages"),
    "lost contents": (TWO_PAGES.replace(b"/Contents 6", b"/Contents 9"), "page 2 of document 1 is damaged"),
    "scrambled contents": (pdf(stream(scrambled(INVOICE.encode()), "/Filter/FlateDecode")), "cannot be decoded"),
    "noise for contents": (pdf(stream(bytes(range(128, 256)))), "cannot be decoded"),
    "an unknown filter": (pdf(stream(INVOICE, "/Filter/Unknown")), "cannot be decoded"),
    "a lost image": (pdf(INVOICE + " /X Do", resources="/XObject<</X 9 0 R>>"), "missing"),
    "only a name that stands for nothing": (pdf("/Nothing Do"), "missing"),
    "no JPEG": (drawing(image(b"\xff\xd8" + bytes(99) + b"\xff\xd9", "/Filter/DCTDecode")), "an image"),
    "half a JPEG": (drawing(image(JPEG[: len(JPEG) // 2], "/Filter/DCTDecode")), "an image"),
    "half the samples": (drawing(image(PHOTO.tobytes()[:288_000], "", deflate=True)), "an image"),
    "a lost font": (pdf("BT /F 9 Tf <00010002> Tj ET", font="9 0 R"), "a font"),
    "characters that no font has": (composite("日本東京", "MS-Mincho", "UniJIS-UCS2-H"), '"MS-Mincho"'),
    "a letter that no font has": (pdf("BT /F 9 Tf <0103> Tj ET", font=CYRILLIC), '"Any"'),
    "glyphs of a font that is not here": (composite("\1\2", "Calibri", "Identity-H"), '"Calibri"'),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_file_that_cannot_be_shown_is_refused_with_the_reason(server, name):
    data, reason = BROKEN[name]
    assert reason in refusal_of(server, data, dpi=36)


def test_the_encrypted_file_is_sound():
    assert pypdfium2.PdfDocument(encrypted(b"secret"), password="secret")[0].get_textpage().count_chars() > 20


def test_a_broken_page_does_not_spoil_the_others(server):
    assert_shows(server, BROKEN["lost contents"][0], by_pdfium(pdf(INVOICE)), pages="1")


@pytest.mark.parametrize("options", [{"compression": "tiff_lzw"}, {"big_tiff": True}])
def test_each_page_of_a_tiff_is_a_picture_of_its_own_size_and_kind(server, options):
    pages = [picture(1, 64, 48), picture(2, 40, 56).convert("L"), picture(3, 32, 32).convert("1")]
    data = save(pages[0], "TIFF", save_all=True, append_images=pages[1:], **options)
    for (size, pixels), page in zip(previews(server, data), pages, strict=True):
        assert size == page.size
        assert np.array_equal(pixels, preview_of_image(server, page)[1])
    assert [size for size, _ in previews(server, data, pages="2-")] == [(40, 56), (32, 32)]


def test_a_thumbnail_has_no_page_number(server):
    first, second = (np.asarray(picture(seed, 32, 24).convert("L")) for seed in [1, 2])
    thumbnail = tiff.page(first[:8, :8], tiff.BLACK_IS_ZERO, {254: [1]})
    last = tiff.page(second, tiff.BLACK_IS_ZERO)
    data = tiff.write(tiff.page(first, tiff.BLACK_IS_ZERO), *[thumbnail] * 200, last)
    [(_, pixels)] = previews(server, data, pages="2-")
    assert np.array_equal(pixels, preview_of_image(server, shown(tiff.write(last)))[1])
