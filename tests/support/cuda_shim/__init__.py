"""Stand-ins for NVIDIA's libraries, under which the released binary runs its CUDA backend on the host."""

import subprocess
from pathlib import Path

SOURCE = Path(__file__).parent
LIBRARIES = ["libcuda.so.1", "libnvrtc.so.13", "libcublasLt.so.13", "libnccl.so.2"]


def build(folder):
    """One library under all four names. Returns the variables that make a process find it."""
    compiler = ["c++", "-std=c++20", "-O1", "-Wall", "-Werror", "-shared", "-fPIC", f'-DSHIM_FOLDER="{SOURCE}"']
    together = "".join(f'#include "{file}"\n' for file in sorted(SOURCE.glob("*.cpp")))
    subprocess.run([*compiler, "-x", "c++", "-", "-o", folder / "shim.so"], input=together, text=True, check=True)
    for name in LIBRARIES:
        (folder / name).symlink_to(folder / "shim.so")
    return {"LD_LIBRARY_PATH": str(folder), "XDG_CACHE_HOME": str(folder)}


class Events:
    """What the shim has been asked to do. Each event has a kind and a number, such as a copy's bytes."""

    def __init__(self, folder):
        self.file = folder / "shim.log"
        self.variables = {"SHIM_LOG": str(self.file)}
        self.skipped = 0

    def all(self):
        lines = self.file.read_text().splitlines()[self.skipped :]
        return [(kind, int(number)) for kind, number in map(str.split, lines)]

    def forget(self):
        self.skipped += len(self.all())

    def __getitem__(self, wanted):
        return [number for kind, number in self.all() if kind == wanted]
