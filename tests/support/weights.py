"""Reads and rewrites safetensors files, which are a header's length in 8 bytes, that JSON header, and the data."""

import contextlib
import json

LENGTH_BYTES = 8


def split_weights(content):
    """A file's header, and the data to which the header's offsets refer."""
    data_start = LENGTH_BYTES + int.from_bytes(content[:LENGTH_BYTES], "little")
    return json.loads(content[LENGTH_BYTES:data_start]), content[data_start:]


def join_weights(header, data):
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # The data then starts at a multiple of 8, as in published files.
    return len(text).to_bytes(LENGTH_BYTES, "little") + text + data


@contextlib.contextmanager
def tensors_of(checkpoint, file_name="model.safetensors"):
    """Yields each tensor's type, shape and bytes by its name, and then saves any changes."""
    file = checkpoint / file_name
    header, data = split_weights(file.read_bytes())
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        tensors[name] = (entry["dtype"], entry["shape"], data[start:end])

    yield tensors

    header = {}
    data = b""
    for name, (dtype, shape, values) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(values)]}
        data += values
    file.write_bytes(join_weights(header, data))
