"""Turns a video in any of vLLM's forms into one that the engine reads: a URL, a file's bytes, or frames."""

import os
from collections.abc import Mapping
from typing import Any

from PIL import Image

from tapetum._pictures import Attachment, Frames, to_attachment

_METADATA_KEYS = ("fps", "frames_indices", "total_num_frames", "duration", "do_sample_frames")
_FILE_TYPES = (str, os.PathLike, bytes, bytearray, memoryview)


def _dimensions(item: Any) -> int | None:
    """Gives `None` for what is no array. A PIL image counts as one of three dimensions."""
    if isinstance(item, Image.Image):
        return 3
    return item.__array__().ndim if hasattr(item, "__array__") else None


def _is_frame(item: Any) -> bool:
    return _dimensions(item) in (2, 3)


def has_metadata(video: Any) -> bool:
    """Whether it is vLLM's pair of frames and their metadata."""
    return isinstance(video, list | tuple) and len(video) == 2 and isinstance(video[1], Mapping | None)


def _in_bytes(frames: Any) -> Any:
    """Gives the frames of an array one by one, as `uint8`. Qwen's tools give floats from 0 to 255."""
    if frames.dtype.kind != "f" or frames.size == 0:
        return frames
    darkest, brightest = frames.min(), frames.max()
    if not 0 <= darkest <= brightest <= 255:
        raise ValueError(f"a video has values from {darkest:g} to {brightest:g}, not 0 to 255")
    # Floats from 0 to 1 are shares of white, as in a picture.
    scale = 255 if brightest <= 1 else 1
    return ((frame * scale).round().astype("uint8") for frame in frames)


def _frames(frames: Any) -> list[Attachment]:
    if isinstance(frames, list | tuple):
        return [to_attachment(frame) for frame in frames]
    dimensions = _dimensions(frames)
    if dimensions is None:
        forms = "a file's bytes, a path, a URL, an array, a list of frames, or frames with their metadata"
        raise TypeError(f"a video is a {type(frames).__name__}, but must be {forms}")
    if dimensions != 4:
        raise ValueError(f"a video has {dimensions} dimensions, but must have frames, a height, a width and channels")
    return [to_attachment(frame) for frame in _in_bytes(frames.__array__())]


def to_video(video: Any) -> Attachment:
    if isinstance(video, _FILE_TYPES):
        return to_attachment(video)
    frames, metadata = video if has_metadata(video) else (video, None)
    given = dict(metadata or {})
    return Frames(_frames(frames), {key: given.get(key) for key in _METADATA_KEYS})


def split_videos(videos: Any) -> list[Any]:
    """Takes none, one or several. A list of images or of their arrays is one video, and a list of files is several."""
    if videos is None:
        return []
    if _dimensions(videos) == 5:
        return list(videos)
    if not isinstance(videos, list | tuple) or has_metadata(videos):
        return [videos]
    return [videos] if videos and _is_frame(videos[0]) else list(videos)
