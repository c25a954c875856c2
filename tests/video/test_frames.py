"""Frames, times and rates are FFmpeg's. The media crate's example `frames` writes ours."""

import json
import subprocess
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from reference.server import BINARY
from tests.video.files import CODECS, decode, only_sound, packets, recording, repeat, with_edits, write

PROGRAM = Path(BINARY).parent / "examples/frames"
# Where FFmpeg interpolates chroma, its tables are this far from exact arithmetic. Elsewhere the values are equal.
INTERPOLATED = 4
LIMITED, FULL = 1, 2
RGB, BT709, BT601, BT2020 = 0, 1, 6, 9


@pytest.fixture
def run(tmp_path):
    def run(data, indices=()):
        (tmp_path / "clip").write_bytes(data)
        return subprocess.run([PROGRAM, tmp_path / "clip", *map(str, indices)], capture_output=True, timeout=60)

    return run


@pytest.fixture
def read(run):
    def read(data, indices=()):
        done = run(data, indices)
        assert done.returncode == 0, done.stderr.decode()
        line, _, values = done.stdout.partition(b"\n")
        facts = json.loads(line)
        return np.frombuffer(values, np.uint8).reshape(-1, facts["height"], facts["width"], 3), facts

    return read


@pytest.fixture
def check(read):
    def check(data, levels=0, turn=lambda frame: frame):
        """Reads all frames, and then lists of them that need seeking."""
        frames, times, rate = decode(data)
        expected = np.array([turn(frame) for frame in frames], int)
        count = len(frames)
        for indices in [[*range(count)], [*range(1, count, 3)], [0, 0, count - 1, count - 1], [*range(count)][::-1]]:
            got, facts = read(data, indices)
            assert got.shape == expected[indices].shape
            assert np.abs(got - expected[indices]).max() <= levels, indices
        assert facts["times"] == pytest.approx(times, abs=1e-9)
        return facts["frame_rate"], rate

    return check


@pytest.fixture
def refusal(run):
    def refusal(data):
        done = run(data)
        assert done.returncode == 1
        return done.stderr.decode()

    return refusal


@pytest.mark.parametrize(
    ("codec", "container"),
    [(codec, container) for codec in CODECS for container in ["mp4", "matroska"]]
    + [("h264", "mov"), ("h265", "mov"), ("vp9", "webm"), ("av1", "webm")],
)
def test_each_codec_in_each_container_beside_sound(check, codec, container):
    sound = {"webm": "libopus", "mov": "pcm_s16le"}.get(container, "aac")
    assert check(write(codec, container, sound=sound)) == (10, 10)


@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize("rate", [Fraction(30), Fraction(30000, 1001)], ids=str)
def test_a_rate_is_exact(check, container, rate):
    assert check(write("h264", container, rate=rate)) == (float(rate), rate)


@pytest.mark.parametrize(
    "flags",
    [
        "faststart",
        "negative_cts_offsets",
        "frag_keyframe",
        "frag_keyframe+empty_moov",
        "frag_keyframe+empty_moov+omit_tfhd_offset",
        "frag_every_frame+empty_moov+default_base_moof+negative_cts_offsets",
    ],
)
def test_layouts_of_mp4(check, tmp_path, flags):
    check(write(muxing={"movflags": flags}, sound="aac", path=tmp_path / "written"))


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("h264", {"x264-params": "keyint=8:min-keyint=8:scenecut=0:bframes=5:b-adapt=0:open-gop=1:ref=4"}),
        ("h264", {"x264-params": "keyint=8:intra-refresh=1:bframes=0:ref=1"}),
        ("h264", {"x264-params": "keyint=8:cabac=0:slices=3"}),
        ("h265", {"x265-params": "keyint=8:bframes=5:b-adapt=0:open-gop=1:log-level=none:pools=none"}),
        ("h265", {"x265-params": "keyint=8:min-keyint=8:open-gop=0:radl=2:scenecut=0:log-level=none:pools=none"}),
        ("h265", {"x265-params": "keyint=8:temporal-layers=3:scaling-list=default:log-level=none:pools=none"}),
        ("vp9", {"g": "30", "auto-alt-ref": "6", "lag-in-frames": "16"}),
        ("av1", {"svtav1-params": "lp=1:film-grain=8"}),
    ],
    ids=["open", "refresh", "slices", "H.265 open", "leading", "layers", "hidden", "grain"],
)
def test_structures_of_frames(check, codec, options):
    check(write(codec, options=options, count=40))


@pytest.mark.parametrize(
    ("codec", "pixels", "size", "levels"),
    [
        *[(codec, "yuv420p", (90, 70), 0) for codec in CODECS],
        *[(codec, "yuv420p10le", (90, 70), INTERPOLATED) for codec in ["h264", "h265", "av1"]],
        ("vp9", "yuv420p", (91, 70), 0),
        ("vp9", "yuv420p", (90, 71), INTERPOLATED),
        ("vp9", "yuv420p", (91, 71), INTERPOLATED),
        ("h264", "yuv422p", (90, 70), 0),
        ("h265", "yuv444p", (91, 71), 1),
        ("vp9", "gbrp", (90, 70), 0),
    ],
    ids=str,
)
def test_sizes_and_depths(check, codec, pixels, size, levels):
    colours = (RGB, FULL) if pixels == "gbrp" else None
    check(write(codec, pixels=pixels, size=size, count=5, colours=colours), levels)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("colours", [(BT709, LIMITED), (BT709, FULL), (BT601, FULL), (BT2020, LIMITED)], ids=str)
def test_colours_of_the_bitstream(check, codec, colours):
    check(write(codec, colours=colours, count=3).replace(b"colr", b"free"))


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_colours_of_the_container(check, container):
    """The encoder is told to write none."""
    options = {"x264-params": "colormatrix=undef:colorprim=undef:transfer=undef:fullrange=off"}
    data = write("h264", container, colours=(BT709, LIMITED), options=options, count=3)
    assert np.abs(decode(data)[0][0].astype(int) - decode(write(options=options, count=3))[0][0]).max() > 10
    check(data)


@pytest.mark.parametrize("container", ["mov", "matroska"])
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_rotation(check, container, rotation, mirrored):
    data = write("h264", container, rotation=rotation, mirrored=mirrored, count=2)
    check(data, turn=lambda frame: np.rot90(frame, rotation // 90)[:, :: -1 if mirrored else 1])


@pytest.mark.parametrize("codec", ["h264", "h265"])
@pytest.mark.parametrize(
    ("edits", "count"),
    [([(900, 7168)], 9), ([(500, -1), (1000, 2048)], 10)],
    ids=["trimmed", "late"],
)
def test_edit_lists(check, codec, edits, count):
    """A frame is 1,024 ticks, and the first is shown at 2,048."""
    data = with_edits(write(codec), *edits)
    assert len(decode(data)[0]) == count
    assert check(data) == (10, 10)


@pytest.mark.parametrize("codec", ["h264", "h265"])
def test_edits_that_cut_out_the_middle_and_go_back(read, codec):
    """FFmpeg loses frames and times with several edits, so these are the ones that ISO 14496-12 gives."""
    data = write(codec)
    frames, facts = read(with_edits(data, (400, 3072), (300, 16384), (200, 3072)))
    assert np.array_equal(frames, np.array(decode(data)[0])[[1, 2, 3, 4, 14, 15, 16, 1, 2]])
    assert facts["times"] == pytest.approx(np.arange(9) / 10)


def test_variable_rates(check):
    times = [0, 18, 36, 60, 600, 618, 1200, 1800, 1818, 1836, 1860, 1878]
    ours, ffmpegs = check(write(times=times))
    assert ours == float(ffmpegs)
    # Matroska states no average, and FFmpeg repeats the nominal rate.
    ours, _ = check(write("vp9", "webm", times=times, live=True, sound="libopus"))
    assert ours == pytest.approx(11 / (1878 / 600))


def test_a_browsers_recording_that_changes_its_size(read):
    small, large = (packets(write("vp9", "webm", size=size, count=8)) for size in [(96, 64), (192, 128)])
    data = recording("V_VP9", [(frame, index % 8 == 0) for index, frame in enumerate(small + large)])
    frames, times, _ = decode(data)
    got, facts = read(data)
    assert (facts["times"], facts["frame_rate"]) == (pytest.approx(times), 25)
    assert np.array_equal(got[:8], frames[:8])
    halved = np.array(frames[8:]).reshape(8, 64, 2, 96, 2, 3).mean((2, 4))
    assert np.abs(got[8:] - halved).mean() < 1


def test_a_browsers_h264_with_start_codes_and_its_parameter_sets_once(check):
    frames = packets(write("h264", "h264", options={"x264-params": "keyint=8:scenecut=0:bframes=0"}))
    frames[8], frames[16] = (b"\0" + frame[frame.index(b"\0\0\1\x65") :] for frame in [frames[8], frames[16]])
    check(recording("V_MPEG4/ISO/AVC", [(frame, index % 8 == 0) for index, frame in enumerate(frames)]))


def test_samples_without_a_slice_are_not_frames(read):
    data = write("h264", "h264", options={"x264-params": "bframes=0"}, count=6)
    first, *rest = packets(data)
    sets, marker, keyframe = first.partition(b"\0\0\1\x65")
    delimiter = b"\0\0\0\1\x09\xf0"
    samples = [sets, b"\0" + marker + keyframe, *rest[:2], delimiter, *rest[2:], b""]
    frames, _ = read(recording("V_MPEG4/ISO/AVC", [(sample, index == 1) for index, sample in enumerate(samples)]))
    assert np.array_equal(frames, decode(recording("V_MPEG4/ISO/AVC", [(sample, True) for sample in packets(data)]))[0])


def test_frames_before_the_first_keyframe_are_left_out(check):
    frames = packets(write("h264", "h264", options={"x264-params": "keyint=8:scenecut=0:bframes=0"}))
    check(recording("V_MPEG4/ISO/AVC", [(frame, index % 8 == 0) for index, frame in enumerate(frames)][3:]))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: write("libvpx", "webm", count=1), "VP8"),
        (lambda: write("prores", "mov", pixels="yuv422p10le", count=1), "ProRes"),
        (lambda: write("mpeg4", count=1), "MPEG-4 Part 2"),
        (lambda: write("mpeg4", "avi", count=1), "AVI"),
        (lambda: write("h264", "mpegts"), "transport stream"),
        (lambda: write("h264", "flv", count=1), "FLV"),
        (lambda: write(pixels="yuv444p", count=1), "4:4:4"),
        (lambda: only_sound("mp4", "aac"), "no video track"),
        (lambda: only_sound("webm", "libopus"), "no video track"),
    ],
)
def test_what_is_not_read_is_named(refusal, make, name):
    assert name in refusal(make())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"muxing": {"movflags": "faststart"}},
        {"muxing": {"movflags": "frag_keyframe+empty_moov"}},
        {"container": "matroska"},
        {"container": "matroska", "live": True},
    ],
    ids=str,
)
def test_a_file_that_is_cut_short_is_refused(refusal, tmp_path, settings):
    data = write(**settings, path=tmp_path / "written")
    for tenths in range(1, 9):
        assert "damaged or cut short" in refusal(data[: len(data) * tenths // 10])


@pytest.mark.parametrize("codec", CODECS)
def test_a_wiped_frame_fails_only_the_frames_that_need_it(read, refusal, codec):
    data = write(codec)
    second = packets(data)[1]
    wiped = data.replace(second, bytes(len(second)))
    assert "damaged" in refusal(wiped)
    assert np.array_equal(read(wiped, [0, 19])[0], np.array(decode(data)[0])[[0, 19]])


@pytest.mark.parametrize("codec", ["h264", "h265"])
def test_a_hole_in_a_frame_is_not_painted_over(refusal, codec):
    data = write(codec)
    end = packets(data)[0][-100:]
    assert "a part of a frame is missing" in refusal(data.replace(end, bytes(50) + end[50:]))


def test_a_clip_that_needs_too_much_decoding_is_refused_before_any(run):
    """Its keyframe claims 8K, and its other frames are only a header that repeats that one."""
    keyframe = bytes.fromhex("82498342") + (7679 << 20 | 4319 << 4).to_bytes(5)
    done = run(recording("V_VP9", [(keyframe, True)] + [(b"\x88", False)] * 4000), [4000])
    assert "needs 4001 frames decoded, over the limit of 3014" in done.stderr.decode()


def test_a_long_clip_takes_little_more_memory_than_its_file(tmp_path):
    """Ten minutes of 720p at 30 frames a second, of which 32 frames are read. Each takes 1.4 MB even as YUV."""
    path = tmp_path / "long.mp4"
    options = {"preset": "superfast", "crf": "51", "x264-params": "keyint=12:bframes=3"}
    repeat(write(size=(1280, 720), count=12, rate=30, options=options), 1500, path)
    command = [PROGRAM, path, *map(str, range(281, 18000, 563))]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert len(json.loads(process.stdout.readline())["times"]) == 18000
        # The program waits for this reader, with its child, before it has written the last frame but one.
        for _ in range(30):
            assert len(process.stdout.read(3 * 1280 * 720)) == 3 * 1280 * 720
        tasks = Path(f"/proc/{process.pid}/task").glob("*/children")
        [child] = [number for task in tasks for number in task.read_text().split()]
        peak = peak_bytes(process.pid) + peak_bytes(child)
        process.stdout.read()
    assert process.returncode == 0
    assert peak < path.stat().st_size + 70e6


def peak_bytes(process):
    return 1024 * int(Path(f"/proc/{process}/status").read_text().partition("VmHWM:")[2].split()[0])
