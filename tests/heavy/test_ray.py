"""Runs tests/ray_cluster/ in a network namespace that has only loopback, since Ray probes cloud metadata addresses."""

import subprocess
import sys

from reference.server import ROOT
from tests.support.launch import LIMIT_SECONDS

# In its own PID namespace too, every process of the cluster ends with the tests.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


def test_both_adapters_on_a_cluster_of_two_nodes():
    probe = subprocess.run([*ISOLATED, "true"], capture_output=True, text=True)
    assert probe.returncode == 0, f"Ray's tests need unprivileged user namespaces, and got none: {probe.stderr}"
    command = [*ISOLATED, sys.executable, "-m", "pytest", "--quiet", "--disable-warnings", "tests/ray_cluster"]
    result = subprocess.run(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=6 * LIMIT_SECONDS
    )
    assert result.returncode == 0, result.stdout[-20_000:]
