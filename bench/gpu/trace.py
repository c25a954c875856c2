"""Build trace.cpp, and read what it records in a server."""

import importlib.util
import os
import shutil
import subprocess
import time
from pathlib import Path

from bench.gpu.timeline import Activity

SOURCE = Path(__file__).with_suffix(".cpp")
LIBRARY = "libtrace.so"
RECORDS = "trace.tsv"
FLUSH_LIMIT_SECONDS = 10
SETTLE_SECONDS = 0.05  # A server may have queued one more step than its clients waited for.


def cuda_folders() -> list[Path]:
    """Those of pip's packages, and then those of toolkits. PyTorch's packages have CUPTI, but lack some headers."""
    packages = importlib.util.find_spec("nvidia")
    roots = (packages.submodule_search_locations or []) if packages else []
    folders = [folder for root in roots for folder in sorted(Path(root).iterdir())]
    toolkits = [Path("/usr/local/cuda")]
    if compiler := shutil.which("nvcc"):
        toolkits.append(Path(compiler).resolve().parent.parent)
    for toolkit in toolkits:
        folders += [toolkit, toolkit / "extras/CUPTI"]
    return folders


def find_cupti(folders: list[Path]) -> tuple[Path, Path]:
    """The folder of CUPTI's headers, and the library that belongs to them."""
    for folder in folders:
        libraries = sorted(folder.glob("lib*/libcupti.so*"))
        if libraries and (folder / "include/cupti_activity.h").is_file():
            return folder / "include", libraries[0]
    raise RuntimeError("CUPTI was not found: install a CUDA toolkit, or nvidia-cuda-cupti with pip")


def build_tracer(folder: Path) -> None:
    folders = cuda_folders()
    headers, cupti = find_cupti(folders)
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-O1", "-shared", "-fPIC", "-pthread"]
    command += [f"-I{path}" for path in [headers, *(other / "include" for other in folders)]]
    command += [str(SOURCE), str(cupti), f"-Wl,-rpath,{cupti.parent}", "-o", str(folder / LIBRARY)]
    compiler = subprocess.run(command, capture_output=True, text=True)
    if compiler.returncode:
        raise RuntimeError(f"{SOURCE.name} did not compile:\n{compiler.stderr}")


def tracer_variables(folder: Path) -> dict[str, str]:
    """A process that has these is traced by the library in `folder`."""
    return {"CUDA_INJECTION64_PATH": str(folder / LIBRARY), "TAPETUM_TRACE": str(folder / RECORDS)}


class TraceReader:
    def __init__(self, folder: Path) -> None:
        self.path = folder / RECORDS
        self.bytes_read = 0
        if not self.path.exists():
            raise RuntimeError("the driver did not load the tracer")

    def flush(self) -> None:
        time.sleep(SETTLE_SECONDS)
        request = Path(f"{self.path}.flush")
        request.touch()
        deadline = time.monotonic() + FLUSH_LIMIT_SECONDS
        while request.exists():
            if time.monotonic() > deadline:
                raise RuntimeError("the tracer does not answer: see the lines of server.log that start with `trace:`")
            time.sleep(0.005)

    def read(self) -> list[Activity]:
        """What has run since the last call. The card must be idle."""
        self.flush()
        with self.path.open("rb") as file:
            file.seek(self.bytes_read)
            *lines, unfinished = file.read().split(b"\n")
            self.bytes_read = file.tell() - len(unfinished)
        records = (line.decode(errors="replace").split("\t") for line in lines)
        return [Activity(name, grid, int(start), int(end)) for start, end, grid, name in records]
