"""Pictures in every form that Python has for them."""

import base64
import functools
import http.server
import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from reference.pictures import picture
from tapetum import LLM, SamplingParams
from tapetum.multimodal.utils import fetch_image
from tests.support.checkpoints import TINY
from tests.support.launch import PICTURE, PICTURE_URL, QUESTION, answer_ids, recorded
from tests.support.loopback import serving


@pytest.fixture(scope="module")
def llm():
    return LLM(TINY, dtype="float32")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("pictures") / "café 1.png"
    PICTURE.save(path)
    return path


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/moved":
            return super().do_GET()
        self.wfile.write("HTTP/1.0 302 Found\r\nLocation: /café 1.png\r\n\r\n".encode())


@pytest.fixture(scope="module")
def host(file):
    handler = functools.partial(Handler, directory=file.parent)
    with serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)) as server:
        yield f"http://127.0.0.1:{server.server_port}"


def answer(llm, image):
    content = [{"type": "image_pil", "image_pil": image}, {"type": "text", "text": QUESTION}]
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
    return llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)[0].outputs[0]


def encoded(image, kind, **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


class Tensor:
    """Like torch's, it is no array but gives one, with its channels first."""

    def __array__(self):
        return np.asarray(PICTURE).transpose(2, 0, 1)


def test_every_form_gives_the_answer_of_transformers(llm, file, host):
    content = file.read_bytes()
    array = np.asarray(PICTURE)
    with Image.open(file) as unread:
        forms = [PICTURE, unread, PICTURE.convert("RGBA"), array, np.asfortranarray(array), Tensor()]
        forms += [content, bytearray(content), memoryview(content), file, str(file)]
        forms += [file.as_uri(), PICTURE_URL, f"{host}/caf%C3%A9%201.png"]
        answers = [answer(llm, form) for form in forms]
    assert answers[0].token_ids == answer_ids(recorded("one picture"))
    assert answers == [answers[0]] * len(forms)


def turned():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encoded(PICTURE, "PNG", exif=exif), PICTURE.transpose(Image.Transpose.ROTATE_270)


def with_a_hole(mode):
    holed = PICTURE.convert("RGBA" if mode == "RGBA" else "RGB")
    shown = PICTURE.copy()
    holed.paste((1, 2, 3, 0), (0, 0, 30, 30))
    shown.paste("white", (0, 0, 30, 30))
    return encoded(holed, "PNG", **({} if mode == "RGBA" else {"transparency": (1, 2, 3)})), shown


def in_16_bits():
    grey = PICTURE.convert("L")
    return encoded(Image.fromarray(np.asarray(grey).astype(np.uint16) * 256 + 9), "PNG"), grey.convert("RGB")


def in_mode(mode, kind):
    return encoded(PICTURE.convert(mode), kind), PICTURE.convert(mode).convert("RGB")


# A file, and what a viewer shows of it.
FILES = {
    "turned": turned(),
    "alpha": with_a_hole("RGBA"),
    "colour key": with_a_hole("RGB"),
    "16 bits": in_16_bits(),
    "palette": in_mode("P", "GIF"),
    "grey": in_mode("L", "PNG"),
    "1 bit": in_mode("1", "PNG"),
    "CMYK": in_mode("CMYK", "TIFF"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_pil_image_is_seen_as_a_viewer_shows_its_file(llm, name):
    content, shown = FILES[name]
    assert answer(llm, Image.open(io.BytesIO(content))) == answer(llm, shown)
    assert fetch_image("data:;base64," + base64.b64encode(content).decode()).tobytes() == shown.tobytes()


def test_deep_grey_images_are_not_clipped(llm):
    grey = picture(5, 40, 30).convert("L")
    levels = np.asarray(grey)
    forms = [
        levels.astype(np.int32) * 257,
        levels.astype(np.int32),
        levels.astype(np.float32),
        levels / np.float32(255),
    ]
    assert [answer(llm, Image.fromarray(form)) for form in forms] == [answer(llm, grey)] * 4
    with pytest.raises(ValueError, match="from -1000 to"):
        answer(llm, Image.fromarray(np.array([[-1000, 400]], np.int32)))


def test_an_opened_fax_is_stretched_as_its_file_is(llm):
    fax = encoded(PICTURE.convert("1"), "TIFF", compression="group4", dpi=(204, 98))
    assert answer(llm, Image.open(io.BytesIO(fax))) == answer(llm, fax) != answer(llm, PICTURE.convert("1"))


def test_the_same_values_in_another_shape_are_another_picture():
    """Both shapes get one layout, so only the picture's hash keeps them apart in the caches."""
    array = np.asarray(PICTURE)
    reshaped = array.reshape(64, 48, 3)
    llm = LLM(TINY, dtype="float32", mm_processor_kwargs={"do_image_splitting": False})
    assert answer(llm, array) != answer(llm, reshaped) == answer(llm, encoded(Image.fromarray(reshaped), "PNG"))


def test_pixels_have_the_limits_of_a_file():
    llm = LLM(TINY, max_image_pixels=1000)
    small = picture(5, 8, 8)
    messages = []
    for large in [PICTURE, encoded(PICTURE, "PNG")]:
        with pytest.raises(ValueError, match="^picture 2 is 64x48, over the limit of 1000 pixels") as raised:
            llm.chat([{"role": "user", "content": QUESTION, "images": [small, large]}])
        messages.append(str(raised.value))
    assert messages[0] == messages[1]


def test_grey_arrays(llm):
    grey = picture(5, 40, 30).convert("L")
    array = np.asarray(grey)
    assert answer(llm, array) == answer(llm, array[..., None]) == answer(llm, array[None]) == answer(llm, grey)


@pytest.mark.parametrize(
    "image, error, words",
    [
        (np.zeros((8, 8, 3), np.float32), ValueError, "uint8"),
        (np.zeros((2, 8, 8, 3), np.uint8), ValueError, r"\(2, 8, 8, 3\)"),
        (Image.new("RGB", (0, 4)), ValueError, "no pixels"),
        (b"not a picture", ValueError, "picture 1"),
        ("no such file.png", FileNotFoundError, "no such file.png"),
        (7, TypeError, "PIL image"),
    ],
)
def test_a_bad_picture_says_what_is_wrong(llm, image, error, words):
    with pytest.raises(error, match=words):
        answer(llm, image)


def test_fetch_image_reads_each_kind_of_url(file, host):
    for url in [f"{host}/caf%C3%A9%201.png", f"{host}/moved", PICTURE_URL, file.as_uri()]:
        image = fetch_image(url)
        assert (image.mode, image.size, image.tobytes()) == ("RGB", PICTURE.size, PICTURE.tobytes())


def test_fetch_image_says_what_went_wrong_in_the_engines_words(llm, host):
    cut, unread = (
        "data:;base64," + base64.b64encode(content).decode()
        for content in [encoded(PICTURE, "PNG")[:500], b"8BPS" + bytes(40)]
    )
    with pytest.raises(ValueError, match="404"):
        fetch_image(f"{host}/missing.png")
    for url, words in [
        (f"{host}/", "is a web page"),
        (cut, "is damaged or cut short"),
        (unread, "is a Photoshop document, which is not read"),
    ]:
        with pytest.raises(ValueError, match=f"^the picture {words}"):
            fetch_image(url)
        with pytest.raises(ValueError, match=f"^picture 1 {words}"):
            answer(llm, url)
