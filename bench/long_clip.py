"""Writes the long 720p clip of the document benchmark, by encoding a few seconds and repeating their packets."""

import io
from pathlib import Path

import av
import numpy as np

from reference.pictures import picture

SIZE = (1280, 720)
FRAME_RATE = 30
SCENE_SECONDS = 10
BITS_A_SECOND = 1_000_000


def scene(seconds: int, size: tuple[int, int]) -> bytes:
    """A pan across a picture, in H.264 with a key frame every two seconds."""
    pixels = np.asarray(picture(0, *size))
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", FRAME_RATE, {"preset": "superfast", "g": str(2 * FRAME_RATE)})
        stream.width, stream.height = size
        stream.bit_rate = BITS_A_SECOND
        for index in range(seconds * FRAME_RATE):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(pixels, 4 * index, axis=1), "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def write_clip(path: Path, seconds: int, size: tuple[int, int] = SIZE) -> None:
    encoded = scene(min(seconds, SCENE_SECONDS), size)
    with av.open(io.BytesIO(encoded), "r") as template, av.open(path, "w") as container:
        stream = container.add_stream_from_template(template.streams.video[0])
        for start in range(0, seconds, SCENE_SECONDS):
            with av.open(io.BytesIO(encoded), "r") as source:
                for packet in source.demux(video=0):
                    if packet.pts is None or packet.dts is None:  # This empty one only ends the stream.
                        continue
                    shift = int(start / packet.time_base)
                    packet.pts += shift
                    packet.dts += shift
                    packet.stream = stream
                    container.mux(packet)
