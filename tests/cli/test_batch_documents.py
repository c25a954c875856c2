"""`tapetum batch` on documents and clips, and on answers that loop."""

import base64
import json
import shutil

import pytest

from bench.long_clip import write_clip
from reference.pictures import picture
from reference.server import ROOT
from tests.support.batch import CHAT, attempt, batch, choice, ids, line, message, read, write
from tests.support.checkpoints import copy_of_tiny
from tests.support.documents import pdf
from tests.support.launch import PICTURE, QUESTION, failure, ok, run
from tests.support.openai_api import user
from tests.support.weights import tensors_of

ASK = ["--prompt", QUESTION, "--max-tokens", 4]
RELEASED = ROOT / "tests/fixtures/batch"
ENCRYPTION = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'11' * 32}>/U<{'22' * 32}>>>/ID[<33><33>]"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "papers").mkdir()
    return tmp_path / "papers"


def coloured(pages, blue=0):
    """Each page has a colour of its own."""
    return pdf(*(f"{page / pages} {page % 2} {blue} rg 0 0 200 150 re f" for page in range(pages)))


def save_tiff(path):
    picture(1, 50, 40).save(path, save_all=True, append_images=[picture(2, 50, 40)])


def pages(name, count):
    return [f"{name}#page={number}" for number in range(1, count + 1)]


def served(server, path, **fields):
    """What the server answers about a file, and the length of its prompt."""
    url = "data:;base64," + base64.b64encode(path.read_bytes()).decode()
    content = [{"type": "file", "file": {"file_data": url}}, {"type": "text", "text": QUESTION}]
    body = {"messages": user(content), "temperature": 0, "max_tokens": 4} | fields
    return gist(ok(server.http.post(CHAT, json=body)))


def gist(reply):
    return reply["choices"][0]["message"], reply["usage"]["prompt_tokens"]


def test_each_page_is_a_record_with_the_answer_to_that_page(folder, output, tiny):
    (folder / "Report.PDF").write_bytes(coloured(11))
    save_tiff(folder / "fax.tif")
    PICTURE.save(folder / "photo.tif")
    (folder / "single.pdf").write_bytes(coloured(1))
    records = batch(folder, output, *ASK)
    assert ids(records) == [*pages("Report.PDF", 11), *pages("fax.tif", 2), "photo.tif", "single.pdf#page=1"]
    for record in records[:13]:
        name, number = record["custom_id"].split("#page=")
        expected = served(tiny, folder / name, media_io_kwargs={"pdf": {"pages": number}})
        assert gist(record["response"]["body"]) == expected
    assert len({choice(record)["message"]["content"] for record in records}) > 1


def test_a_whole_document_and_a_clip_are_one_record_each(folder, output, tiny):
    (folder / "a.pdf").write_bytes(coloured(3))
    save_tiff(folder / "b.tif")
    write_clip(folder / "c.mp4", seconds=1, size=(64, 48))
    records = batch(folder, output, *ASK, "--per", "document")
    assert ids(records) == ["a.pdf", "b.tif", "c.mp4"]
    for record in records:
        assert gist(record["response"]["body"]) == served(tiny, folder / record["custom_id"])
    assert "--per was document" in failure(attempt(folder, output, *ASK))


def test_one_file_may_be_the_input(folder, output):
    (source := folder / "report.pdf").write_bytes(coloured(2))
    assert "--prompt" in failure(attempt(source, output))
    assert ids(batch(source, output, *ASK)) == pages("report.pdf", 2)


def test_a_bad_file_or_page_is_an_error_record_and_the_rest_go_on(folder, output):
    (folder / "a.pdf").write_bytes(pdf("", trailer=ENCRYPTION))
    (folder / "b.pdf").write_bytes(coloured(2)[:60])
    (folder / "c.pdf").write_bytes(pdf("", b"<</Length 4/Filter/FlateDecode>>\nstream\njunk\nendstream", ""))
    (folder / "d.mp4").write_bytes(b"")
    (folder / "letter.docx").write_bytes(b"PK")
    locked, cut, first, damaged, third, empty = records = batch(folder, output, *ASK)
    assert ids(records) == ["a.pdf", "b.pdf", *pages("c.pdf", 3), "d.mp4"]
    assert "encrypted" in message(locked) and "damaged" in message(cut) and "empty" in message(empty)
    assert choice(first) and "page 2" in message(damaged) and choice(third)

    (folder / "b.pdf").write_bytes(coloured(2))
    assert '"letter.docx"' in attempt(folder, output, *ASK).stderr
    assert ids(read(output)) == ["a.pdf", *pages("c.pdf", 3), "d.mp4", *pages("b.pdf", 2)]


def test_a_document_resumes_page_by_page(folder, output):
    (folder / "a.pdf").write_bytes(coloured(5))
    chosen = batch(folder, output, *ASK, "--media-io-kwargs", '{"pdf": {"pages": "1-3"}}')
    assert ids(chosen) == pages("a.pdf", 3)
    output.write_bytes(output.read_bytes()[:-50])
    records = batch(folder, output, *ASK)
    assert ids(records) == pages("a.pdf", 5) and records[:2] == chosen[:2]
    assert batch(folder, output, *ASK, "--media-io-kwargs", '{"pdf": {"pages": "2", "dpi": 144}}') == records
    assert "dpi" in failure(attempt(folder, output, *ASK, "--media-io-kwargs", '{"pdf": {"dpi": 72}}'))


def test_an_edited_document_is_answered_again_and_a_damaged_one_keeps_its_answers(folder, output):
    (folder / "a.pdf").write_bytes(coloured(3))
    before = batch(folder, output, *ASK)
    (folder / "a.pdf").write_bytes(b"%PDF-1.7 and nothing more")
    *kept, error = batch(folder, output, *ASK)
    assert kept == before and message(error)
    (folder / "a.pdf").write_bytes(coloured(2, blue=1))
    after = batch(folder, output, *ASK)
    assert ids(after) == pages("a.pdf", 2) and not any(record in before for record in after)


def test_a_scan_that_becomes_one_page_loses_the_records_of_its_pages(folder, output):
    save_tiff(folder / "a.tif")
    assert ids(batch(folder, output, *ASK)) == pages("a.tif", 2)
    PICTURE.save(folder / "a.tif")
    assert ids(batch(folder, output, *ASK)) == ["a.tif"]


def test_a_tiff_that_an_earlier_release_refused_is_answered(folder, output):
    shutil.copy(RELEASED / "fax.tif", folder)
    shutil.copy(RELEASED / "fax.out.jsonl", output)
    records = batch(folder, output, *ASK)
    assert ids(records) == pages("fax.tif", 2) and all(map(choice, records))


def test_the_first_releases_answer_to_a_tiffs_first_page_passes_for_no_more(folder, output, monkeypatch):
    monkeypatch.chdir(ROOT)  # The released record names its model by its path from there.
    shutil.copy(RELEASED / "fax.tif", folder)
    released = json.loads((RELEASED / "photos.out.jsonl").read_bytes().splitlines()[0])
    # Its id began with the BLAKE3 hash of the file's length and content.
    earlier = released | {"id": "batch_req_7c816a442827d5d4" + "0" * 16, "custom_id": "fax.tif"}
    kept, *added = batch(folder, write(output, [json.dumps(earlier)]), *ASK)
    assert kept == earlier and ids(added) == pages("fax.tif", 2)
    [whole] = batch(folder, write(output, [json.dumps(earlier)]), *ASK, "--per", "document")
    assert choice(whole) and whole != earlier


def test_a_page_that_loops_is_an_error_record(tmp_path, folder, output):
    model = copy_of_tiny(tmp_path)
    with tensors_of(model) as tensors:
        # With no logit above another, the same token is drawn for ever.
        [name] = [name for name in tensors if name.endswith("text_model.norm.weight")]
        dtype, shape, values = tensors[name]
        tensors[name] = (dtype, shape, bytes(len(values)))
    (folder / "a.pdf").write_bytes(coloured(1))
    command = ["batch", model, "-i", folder, "-o", output, "--prompt", QUESTION, "--max-tokens", 1400]
    assert run(*command).returncode == 1
    [record] = read(output)
    assert "loop" in message(record) and record["response"]["body"]["usage"]["completion_tokens"] == 1280
    assert run(*command, "--no-repetition-detection").returncode == 0
    assert choice(read(output)[0])["finish_reason"] == "length"


def test_a_line_that_loops_is_an_error_record_unless_it_has_its_own_rule(tmp_path, output):
    stuck = {"logit_bias": {"100": 100}, "ignore_eos": False}
    lines = [
        line("long", max_tokens=1400, **stuck),
        line("at the limit", max_tokens=200, **stuck),
        line("own rule", repetition_detection={"max_pattern_size": 1, "min_count": 3}, **stuck),
        line("off", max_tokens=200, repetition_detection={"max_pattern_size": 0}, **stuck),
        line("endless", max_tokens=200, **stuck | {"ignore_eos": True}),
    ]
    *loops, off, endless = batch(write(tmp_path / "in.jsonl", lines), output)
    assert all("loop" in message(record) for record in loops)
    assert [record["response"]["body"]["usage"]["completion_tokens"] for record in loops] == [1280, 200, 3]
    assert choice(off) and choice(endless)

    rule = {"max_pattern_size": 1, "min_count": 3}
    lines = [line("a", "/v1/responses", input="Hi", max_output_tokens=9, repetition_detection=rule, **stuck)]
    [response] = batch(write(tmp_path / "in.jsonl", lines), output, "--overwrite")
    assert "loop" in message(response)


def test_a_file_that_a_line_names_by_its_path_is_part_of_its_input(tmp_path, folder, output):
    PICTURE.save(path := folder / "a.png")
    source = write(tmp_path / "in.jsonl", [line("a", messages=user([{"type": "image", "path": str(path)}]))])
    records = batch(source, output)
    assert choice(records[0]) and batch(source, output) == records
    picture(9, 30, 30).save(path)
    assert batch(source, output) != records
