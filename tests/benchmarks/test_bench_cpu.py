"""The CPU benchmark: a whole run on a tiny checkpoint, and its table and chart from figures worked out beforehand."""

import json
from xml.etree import ElementTree

import pytest

from bench import cpu, report
from bench.chart import chart
from bench.client import longest_pause
from bench.costs import Costs
from bench.figures import Figures, load, save
from bench.limits import Limits
from bench.workload import Engine, Timing
from tests.support.checkpoints import TINY

SVG = "{http://www.w3.org/2000/svg}"
LIMITS = Limits("Some CPU", False, "avx2", 2, peak_gflops=200, bandwidth_gb_per_s=30)
SMOLVLM_256M = {
    "vision_config": {"hidden_size": 768, "image_size": 512, "patch_size": 16},
    "text_config": {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 64,
        "vocab_size": 49280,
    },
}


def photo(first, speed, second=None):
    sample = {"prompt_tokens": 873, "first_token_seconds": first, "tokens_per_second": speed, "peak_resident_bytes": 1}
    return sample | ({"second_question_seconds": second} if second else {})


def streams(speed):
    return {"context_tokens": 80, "alone_tokens_per_second": 100, "tokens_per_second": speed}


@pytest.fixture
def figures():
    samples = {
        "photo": {
            "tapetum": [photo(90, 80, 0.1), photo(20, 80, 0.1), photo(19, 80, 0.1)],
            "int8": [photo(16, 150, 0.1)],
            "transformers": [photo(40, 10, 0.5)],
            "openvino": [photo(18, 40)],
            "before": [photo(26, 80, 0.1)],
        },
        "pause": {"no-drafts": [{"pause_seconds": 0.5, "photo_seconds": 25}]},
        "decode": {"tapetum": [photo(0.1, 77)], "no-drafts": [photo(0.1, 80)], "int8-no-drafts": [photo(0.1, 112)]},
        "prefill": {"tapetum": [{"prompt_tokens": 1024, "seconds": 2}], "before": [{"seconds": 3}]},
        "streams": {"tapetum": [streams(495)], "no-drafts": [streams(500)], "before": [streams(330)]},
        "copy": {
            "tapetum": [{"copied_tokens": 200, "tokens_per_second": 240}],
            "no-drafts": [{"copied_tokens": 200, "tokens_per_second": 80}],
        },
        "launch": {"tapetum": [{"seconds": 0.9}], "transformers": [{"seconds": 4.5}]},
        "gap": {"int8": [{"gap": 0.16, "bf16_gap": 0.05}]},
        "batch": {"tapetum": [{"seconds": 40}], "transformers": [{"seconds": 80}], "openvino": [{"seconds": 50}]},
    }
    shares = {"decode": 1 / 40, "tower": 1 / 50}
    return Figures("a/<model>", Costs(SMOLVLM_256M, 1), 13, 1, [LIMITS], {"openvino": "1.0"}, samples, shares=shares)


def verdicts(text):
    """The ratio and the result of each row."""
    cells = [[cell.strip() for cell in line.split("|")] for line in text.splitlines() if line.startswith("|")]
    return [(row[4], row[6]) for row in cells[2:]]


def test_each_row_is_judged_by_its_target(figures):
    assert verdicts(report.report(figures)) == [
        ("75.1%", "met"),  # 3.003 TFLOP in the median of 20 s.
        ("0.90×", "missed"),  # The best peer counts.
        ("63.4%", "missed"),  # 253.7 GFLOP.
        ("77.5%", "missed"),  # 290.7 MB a token.
        ("2.00×", "met"),
        ("4.95×; 68.0%", "met"),  # Either is enough. A token is 274.6 MFLOP.
        ("1.25×", "met"),
        ("200.00×", "met"),
        ("5.00×", "met"),
        ("1/50.0", "met"),
        ("3.00×", "met"),
        ("0.96×", "missed"),
        ("0.99×", "met"),
        ("1.25×", "met"),
        ("1.40×", "missed"),
        ("3.20×", "missed"),
        ("5.00×", "met"),  # By being under a second.
        ("2.00×", "met"),
        ("1.30×", "missed"),
        ("1.50×", "met"),
        ("1.50×", "met"),
        ("1/40.0", "missed"),
        ("1/50.0", "met"),
    ]


def test_int8_has_a_higher_target_with_vnni(figures):
    figures.limits = [Limits("Some CPU", True, "avx512", 2, 200, 30)]
    assert "| 1.25× | 1.4× with VNNI | missed |" in report.report(figures)


def test_an_answer_that_does_not_copy_misses_its_target(figures):
    figures.samples["copy"]["tapetum"][0]["copied_tokens"] = 12
    assert "copied only 12 | without drafts, 80.0 tokens/s | 3.00× | 2× with drafts | missed" in report.report(figures)


def test_the_table_says_where_it_departs_from_the_full_run(figures):
    text = report.report(figures)
    assert "a photo (1 tile in place of 13)" in text
    assert "photo (tapetum 3, tapetum int8 1, transformers 1, OpenVINO 1, the earlier build 1); pause 1;" in text
    assert "OpenVINO 1.0. It keeps no prompt" in text


def test_a_run_that_was_cut_off_at_once_has_a_table_and_a_chart(figures):
    figures.samples = {}
    figures.shares = {}
    assert set(verdicts(report.report(figures))) == {("", "not measured")}
    assert ElementTree.fromstring(chart([figures])).findall(f"{SVG}g") == []


def test_bars_are_to_scale_and_names_stay_text(figures):
    first_token, *others = ElementTree.fromstring(chart([figures])).findall(f"{SVG}g")
    assert len(others) == 3
    widths = [float(bar.get("width")) for bar in first_token.findall(f"{SVG}rect")]
    assert [40 * width / max(widths) for width in widths] == pytest.approx([20, 16, 40, 18], abs=0.02)
    assert first_token.findall(f"{SVG}text")[1].text.startswith("<model>, 13 tiles")


def test_a_pause_counts_if_it_overlaps_the_photo():
    arrivals = [0, 9, 12, 13, 17, 30]
    assert longest_pause(arrivals, 10, 13) == 3
    assert longest_pause(arrivals, 10, 14) == 4


def test_a_peer_that_reads_another_prompt_is_not_compared(figures):
    figures.samples = {"photo": {"tapetum": [photo(20, 80)]}}
    bench = cpu.Bench(figures, "python", {"openvino": Engine("", lambda requests: Timing(78, 1, 2))})
    bench.take("photo", "openvino", 1)
    assert figures.runs("photo", "openvino") == []
    assert "Failed: photo on OpenVINO in round 1: it read 78 prompt tokens, and tapetum read 873" in report.report(
        figures
    )


def test_the_lowest_cap_sets_the_number_of_runs():
    caps = ["batch=2", "transformers=1", "batch:transformers=0"]
    options = cpu.parse(["--rows", "photo", "gap", "batch", "--at-most", *caps])
    assert cpu.plan(options, cpu.MODELS[0], ["tapetum", "int8", "transformers"]) == {
        ("photo", "tapetum"): 3,
        ("photo", "int8"): 3,
        ("photo", "transformers"): 1,
        ("gap", "int8"): 1,
        ("batch", "tapetum"): 2,
    }


@pytest.mark.parametrize("cap", ["photos=1", "photo", "photo=-1", "pause:openvino=1"])
def test_a_mistyped_cap_is_refused(cap, capsys):
    with pytest.raises(SystemExit):
        cpu.parse(["--at-most", cap])
    assert f"{cap!r} is not MEASUREMENT=N" in capsys.readouterr().err


def test_a_run_saves_each_measurement_and_reports_from_the_file(tmp_path, monkeypatch, capsys):
    output = tmp_path / "cpu.json"
    saved_counts = []

    def save_and_count(path, models):
        save(path, models)
        [raw] = json.loads(path.read_text())
        saved_counts.append(sum(len(runs) for engines in raw["samples"].values() for runs in engines.values()))

    monkeypatch.setattr(cpu, "save", save_and_count)
    monkeypatch.setattr(cpu, "measure_limits", lambda command: LIMITS)  # It takes ten seconds.
    monkeypatch.setattr(cpu.shares, "count_shares", lambda command: {})  # It needs a build of its own.
    arguments = ["--models", str(TINY), "--repeats", "1", "--batch-tiles", "1", "--output", str(output)]
    assert cpu.main([*arguments, "--at-most", "transformers=0", "int8=0", "int8-no-drafts=0"]) == 0
    table = capsys.readouterr().out
    assert saved_counts == list(range(12))
    # The rows that need a peer, int8, an earlier build or the shares.
    unmeasured = [row for row, (_, result) in enumerate(verdicts(table)) if result == "not measured"]
    assert unmeasured == [1, 4, 6, 8, 13, 14, 15, *range(17, 23)]
    [figures] = load(output)
    assert figures.median("batch", "tapetum", "prompt_tokens") < 16 * figures.median(
        "photo", "tapetum", "prompt_tokens"
    )

    assert cpu.main(["--report", str(output), "--chart", str(tmp_path / "again.svg")]) == 0
    assert capsys.readouterr().out == table
    assert (tmp_path / "again.svg").read_text() == (tmp_path / "cpu.svg").read_text()
