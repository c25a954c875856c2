"""`tapetum batch --table`."""

import csv
import json

import pytest

from tests.support.batch import attempt, batch, choice, line, read, start, wait_for_records, write
from tests.support.documents import INVOICE, pdf
from tests.support.launch import PICTURE, QUESTION, failure


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def table(tmp_path):
    return tmp_path / "out.csv"


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "invoices").mkdir()
    PICTURE.save(folder / "b.png")
    return folder


def rows(table):
    assert table.read_bytes().startswith(b"\xef\xbb\xbf")
    with open(table, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def says(custom_id, answer):
    return line(custom_id, guided_choice=[answer], max_tokens=1000, ignore_eos=False)


def with_schema(tmp_path, schema):
    (file := tmp_path / "schema.json").write_text(json.dumps(schema))
    return ["--prompt", QUESTION, "--json-schema", file]


def test_each_field_of_the_schema_is_a_column_and_rows_follow_the_input(tmp_path, folder, output, table):
    vendor = {"type": "object", "properties": {"name": {"const": "Café Ø"}}, "required": ["name"]}
    properties = {
        "total": {"const": -97.5},
        "vendor": {"$ref": "#/$defs/vendor"},
        "buyer": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/vendor"}]},
        "items": {"const": [{"count": 2}]},
        "taxes": {"const": {"VAT": 20}},
        "error": {"const": False},
    }
    schema = {"type": "object", "properties": properties, "required": list(properties), "$defs": {"vendor": vendor}}
    flags = [*with_schema(tmp_path, schema), "--table", table]
    batch(folder, output, *flags)
    header = ["custom_id", "total", "vendor.name", "buyer.name", "items", "taxes", "error"]
    assert rows(table)[0] == header

    (folder / "a.pdf").write_bytes(pdf(INVOICE, INVOICE))
    (folder / "=broken.pdf").write_bytes(b"")
    batch(folder, output, *flags)
    names, broken, *answers = rows(table)
    assert names == [*header, "error_2"]
    assert broken == ["'=broken.pdf", *[""] * 6, "the file is empty"]
    assert [row[0] for row in answers] == ["a.pdf#page=1", "a.pdf#page=2", "b.png"]
    for _, total, vendor_name, buyer_name, items, taxes, error, failed in answers:
        assert (total, vendor_name, error, failed) == ("-97.5", "Café Ø", "false", "")
        assert buyer_name in ["", "Café Ø"]
        assert (json.loads(items), json.loads(taxes)) == ([{"count": 2}], {"VAT": 20})


def test_without_fields_the_answer_is_one_column(tmp_path, folder, output, table):
    batch(folder, output, *with_schema(tmp_path, {"enum": ["paid"]}), "--table", table)
    assert rows(table) == [["custom_id", "answer"], ["b.png", "paid"]]
    [record] = batch(folder, output, "--prompt", QUESTION, "--max-tokens", 3, "--table", table, "--overwrite")
    header, (_, answer) = rows(table)
    assert header == ["custom_id", "answer"] and answer.endswith(choice(record)["message"]["content"])


def test_a_spreadsheet_is_given_no_formula_and_loses_no_digit(tmp_path, output, table):
    guarded = ["=1+1", "+49 30 1234", "-2+3", "@SUM(A1)", " =1", "\t1", "＝1", "00123", "4111111111111111", "12E4"]
    plain = ["-12.50", "-1,250.00", "0", "0.5", "2041", 'a;=1,"b"\r\n=2', "2026-12-30"]
    numbers = {"-7": "-7", "1.50": "1.50", "12345678901234567890": "'12345678901234567890", "null": ""}
    lines = [
        says(index, json.dumps({"=value": text}, ensure_ascii=False)) for index, text in enumerate(guarded + plain)
    ]
    lines += [says(number, f'{{"=value": {number}}}') for number in numbers]
    batch(write(tmp_path / "in.jsonl", lines), output, "--table", table)
    header, *cells = (row[1] for row in rows(table))
    assert header == "'=value"
    assert cells == [*(f"'{text}" for text in guarded), *plain, *numbers.values()]


def test_a_files_answers_give_their_own_columns(tmp_path, output, table):
    lines = [says("a", '{"x": {"y": 1}}'), says("b", "=no JSON"), says("c", '{"z": true, "x": null}'), "not a request"]
    batch(write(tmp_path / "in.jsonl", lines), output, "--table", table)
    *answers, failed = rows(table)
    assert answers == [
        ["custom_id", "answer", "x.y", "z", "error"],
        ["a", "", "1", "", ""],
        ["b", "'=no JSON", "", "", ""],
        ["c", "", "", "true", ""],
    ]
    assert failed[:4] == [""] * 4 and "line 4" in failed[4]


def test_a_cell_that_excel_cannot_hold_is_cut_with_a_warning(tmp_path, output, table):
    source = write(tmp_path / "in.jsonl", [line("a")])
    [record] = batch(source, output)
    choice(record)["message"]["content"] = "🦉" * 20_000
    write(output, [json.dumps(record)])
    assert "1 cell(s)" in attempt(source, output, "--table", table).stderr
    cell = rows(table)[1][1]
    assert 32_000 < len(cell.encode("utf-16-le")) // 2 <= 32_767 and read(output) == [record]


def test_a_killed_run_leaves_the_last_table_whole_and_the_next_completes_it(tmp_path, output, table):
    names = [f"row {index}" for index in range(200)]
    lines = [line(name, max_tokens=40) for name in names]
    source = write(tmp_path / "in.jsonl", lines[:1])
    batch(source, output, "--table", table)
    before = table.read_bytes()
    with start(write(source, lines), output, "--table", table, "--max-num-seqs", "1") as process:
        wait_for_records(process, output, 2)
        process.kill()
    assert table.read_bytes() == before
    batch(source, output, "--table", table)
    assert [row[0] for row in rows(table)[1:]] == names
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.csv", "out.jsonl"]


def test_a_table_that_would_harm_a_file_or_cannot_be_written_is_refused_before_the_work(tmp_path, output):
    source = write(tmp_path / "in.jsonl", [line("a")])
    accounts = write(tmp_path / "accounts.csv", ["name,balance"])
    for path, flags, cause in [
        (source, ["--overwrite"], "other files"),
        (output, [], "other files"),
        (accounts, [], "no table of a batch"),
        (tmp_path / "out.xlsx", [], "CSV"),
        (tmp_path / "missing/out.csv", [], "could not write"),
    ]:
        assert cause in failure(attempt(source, output, "--table", path, *flags))
    assert "regular file" in failure(attempt(source, "/dev/null", "--table", tmp_path / "out.csv"))
    assert read(output) == [] and accounts.read_text() == "name,balance\n"
