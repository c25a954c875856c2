"""Every operation against its reference, by `tapetum doctor`."""

import subprocess

from bench.gpu.settings import Settings
from reference.server import BINARY


def report_operations(settings: Settings) -> bool:
    """Each line is passed on as it comes, so a hang shows where it was."""
    command = [BINARY, "doctor", "--device", settings.device]
    settings.report.write("")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as doctor:
        for line in doctor.stdout or []:
            settings.report.write(f"    {line}".rstrip())
    if doctor.returncode:
        settings.report.write(f"\n`tapetum doctor` failed with status {doctor.returncode}.")
    return doctor.returncode == 0
