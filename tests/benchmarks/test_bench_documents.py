"""The document benchmark at its tiny size, but for the stage that needs `transformers`."""

import subprocess
import sys

import pypdfium2

from bench.report_pages import report
from reference.server import ROOT


def test_the_reports_pages_differ_and_keep_their_text_on_the_page():
    document = pypdfium2.PdfDocument(report(3))
    texts = [page.get_textpage() for page in document]
    assert len({text.get_text_range() for text in texts}) == 3
    for text in texts:
        assert text.get_text_bounded(36, 18, 576, 756).split() == text.get_text_range().split()


def test_each_stage_gives_its_rows():
    command = [sys.executable, "-m", "bench.documents", "--tiny", "--stages", "speculation", "scaling", "clip"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    _header, _rule, decoding, *others = done.stdout.splitlines()
    assert "×, the same tokens | `--no-speculation`" in decoding
    assert len(others) == 3 and all(row.endswith(("| met |", "| missed |")) for row in others)
