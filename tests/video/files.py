"""Writes video files with FFmpeg, and gives the frames that it decodes from them."""

import io
import os
import struct
from fractions import Fraction

import av
import numpy as np

TICK = Fraction(1, 600)
# Short groups of pictures with B-frames, so that a few frames hold several keyframes and need reordering.
CODECS = {
    "h264": ("libx264", {"x264-params": "keyint=8:min-keyint=8:scenecut=0:bframes=3:b-adapt=0"}),
    "h265": (
        "libx265",
        {"x265-params": "keyint=8:min-keyint=8:scenecut=0:bframes=3:b-adapt=0:log-level=none:pools=none"},
    ),
    "vp9": ("libvpx-vp9", {"g": "8", "cpu-used": "5", "crf": "20", "b": "0"}),
    "av1": ("libsvtav1", {"g": "8", "preset": "12", "svtav1-params": "lp=1"}),
}


def drawing(step, width, height):
    """Coloured waves that drift, and a square that crosses them. No two steps look alike."""
    y, x = np.mgrid[:height, :width]
    waves = [np.sin((x + 2 * step) / 7), np.sin((y - step) / 5), np.sin((x + y + 3 * step) / 11)]
    pixels = (128 + 100 * np.stack(waves, -1)).astype(np.uint8)
    left = 3 * step % (width - 12)
    pixels[8:20, left : left + 12] = (250, 20, 20)
    return pixels


class Pipe(io.RawIOBase):
    """A muxer cannot seek in this, just as it cannot in a browser's recording."""

    def __init__(self, buffer):
        self.write = buffer.write

    def writable(self):
        return True


def write(
    codec="h264",
    container="mp4",
    *,
    count=20,
    size=(96, 64),
    rate=10,
    times=None,
    pixels="yuv420p",
    colours=None,
    rotation=0,
    mirrored=False,
    options=None,
    muxing=None,
    live=False,
    sound=None,
    path=None,
):
    """`times` are in ticks, `colours` are FFmpeg's matrix and range. `rotation` is anticlockwise."""
    encoder, usual = CODECS.get(codec, (codec, {}))
    buffer = io.BytesIO()
    # To move the index to the front, FFmpeg opens the file again.
    target = Pipe(buffer) if live else path or buffer
    with av.open(target, "w", container, options=muxing or {}) as file:
        audio = sound and file.add_stream(sound, rate=48000, layout="mono")
        video = file.add_stream(encoder, rate=rate, options=usual | (options or {}))
        video.width, video.height = size
        video.pix_fmt = pixels
        if times:
            video.codec_context.time_base = TICK
        if colours:
            video.codec_context.colorspace, video.codec_context.color_range = colours
            # MP4's muxer writes no colours unless these are known too.
            video.codec_context.color_primaries = video.codec_context.color_trc = 1
        if rotation or mirrored:
            video.set_display_rotation(rotation, hflip=mirrored)
        for step, time in enumerate(times or range(count)):
            frame = av.VideoFrame.from_ndarray(drawing(step, *size), "rgb24").reformat(format=pixels)
            frame.pts = time
            frame.time_base = TICK if times else 1 / Fraction(rate)
            file.mux(video.encode(frame))
            if audio:
                file.mux(audio.encode(noise(step)))
        file.mux(video.encode())
        if audio:
            file.mux(audio.encode())
    # As root, SVT-AV1 leaves its caller with a real-time priority, under which later processes starve each other.
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return path.read_bytes() if path and not live else buffer.getvalue()


def noise(step):
    """A tenth of a second."""
    samples = np.random.default_rng(step).integers(-9000, 9000, (1, 4800), np.int16)
    frame = av.AudioFrame.from_ndarray(samples, "s16", "mono")
    frame.sample_rate = 48000
    frame.pts = 4800 * step
    return frame


def only_sound(container, codec):
    buffer = io.BytesIO()
    with av.open(buffer, "w", container) as file:
        audio = file.add_stream(codec, rate=48000, layout="mono")
        file.mux(audio.encode(noise(0)) + audio.encode())
    return buffer.getvalue()


def decode(data):
    """Gives FFmpeg's frames as they are stored, their times from the first one on, and the average rate."""
    with av.open(io.BytesIO(data)) as file:
        frames = list(file.decode(video=0))
        rate = file.streams.video[0].average_rate
    return [frame.to_ndarray(format="rgb24") for frame in frames], [f.time - frames[0].time for f in frames], rate


def packets(data):
    with av.open(io.BytesIO(data)) as file:
        return [bytes(packet) for packet in file.demux(video=0) if packet.size]


def repeat(data, times, path):
    """Writes an MP4 file that plays a short one many times."""
    with av.open(io.BytesIO(data)) as source, av.open(path, "w", "mp4") as file:
        video = file.add_stream_from_template(source.streams.video[0])
        originals = [packet for packet in source.demux(video=0) if packet.size]
        length = sum(packet.duration for packet in originals)
        for start in range(0, times * length, length):
            for original in originals:
                packet = av.Packet(bytes(original))
                packet.stream = video
                packet.time_base = original.time_base
                packet.pts = start + original.pts
                packet.dts = start + original.dts
                packet.duration = original.duration
                packet.is_keyframe = original.is_keyframe
                file.mux(packet)


def with_edits(data, *edits):
    """Replaces the edit list of a file that has its index last. An edit is (milliseconds, first tick)."""
    entries = b"".join(struct.pack(">IiI", duration, first, 1 << 16) for duration, first in edits)
    contents = struct.pack(">II", 0, len(edits)) + entries
    result = bytearray(data)
    movie = data.rindex(b"moov")
    start = data.index(b"elst", movie) + 4
    old_length = int.from_bytes(data[start - 8 : start - 4]) - 8
    result[start : start + old_length] = contents
    for kind in [b"moov", b"trak", b"edts", b"elst"]:
        place = data.index(kind, movie) - 4
        length = int.from_bytes(data[place : place + 4]) + len(contents) - old_length
        result[place : place + 4] = length.to_bytes(4)
    return bytes(result)


def element(identifier, *contents):
    """A Matroska element."""
    body = b"".join(contents)
    return bytes.fromhex(identifier) + (1 << 56 | len(body)).to_bytes(8) + body


def recording(codec_id, frames, size=(96, 64)):
    """A WebM file as a browser writes it: no lengths, duration, cues or configuration. `frames` are (bytes, is key)."""
    unknown = bytes.fromhex("01ffffffffffffff")
    video = element("e0", element("b0", size[0].to_bytes(2)), element("ba", size[1].to_bytes(2)))
    track = element("ae", element("d7", b"\1"), element("83", b"\1"), element("86", codec_id.encode()), video)
    data = element("1a45dfa3", element("4282", b"webm")) + bytes.fromhex("18538067") + unknown
    data += element("1549a966", element("2ad7b1", (10**6).to_bytes(3))) + element("1654ae6b", track)
    for index, (frame, is_key) in enumerate(frames):
        if is_key or index % 100 == 0:
            cluster_time = 40 * index
            data += bytes.fromhex("1f43b675") + unknown + element("e7", cluster_time.to_bytes(4))
        data += element("a3", struct.pack(">BhB", 0x81, 40 * index - cluster_time, 0x80 * is_key), frame)
    return data
