"""Clips of any length that take no time to make, for tests of what a header alone decides."""

import functools
import io
from fractions import Fraction

import av
import numpy as np


@functools.cache
def _one_frame(width, height):
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as container:
        stream = container.add_stream("libx264", rate=1, width=width, height=height, options={"preset": "ultrafast"})
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((height, width, 3), 90, np.uint8), "rgb24")))
        container.mux(stream.encode())
    return buffer.getvalue()


def blank_clip(width, height, frames, rate):
    """An MP4 file that has one grey key frame again and again. `rate` is a number, or a fraction as text."""
    buffer = io.BytesIO()
    rate = Fraction(rate)
    with av.open(io.BytesIO(_one_frame(width, height))) as source, av.open(buffer, "w", "mp4") as container:
        stream = container.add_stream_from_template(source.streams.video[0])
        stream.time_base = Fraction(1, rate.numerator)
        data = bytes(next(source.demux()))
        for index in range(frames):
            packet = av.Packet(data)
            packet.stream = stream
            packet.time_base = Fraction(1, rate.numerator)
            packet.pts = packet.dts = index * rate.denominator
            packet.duration = rate.denominator
            packet.is_keyframe = True
            container.mux(packet)
    return buffer.getvalue()
