"""A real cluster of two nodes, each with a GPU that only Ray believes in. tests/heavy/test_ray.py runs this."""

import fcntl
import os
import socket
import struct
import tempfile

import pytest

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    raise pytest.UsageError("Ray is started only where there is no network but loopback: run tests/heavy/test_ray.py")

SIOCSIFFLAGS = 0x8914
IFF_UP = 1
with socket.socket() as any_socket:
    fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", IFF_UP))
os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Starting Python processes is most of the time, and on two busy cores it is slow.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "600",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
}


@pytest.fixture(scope="session", autouse=True)
def cluster():
    import ray
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 2, "num_gpus": 1, "object_store_memory": 200 << 20, "node_ip_address": "127.0.0.1"}
    # Not pytest's folder, whose name is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["RAY_TMPDIR"] = folder
        cluster = Cluster(enable_token_auth=False)
        cluster.add_node(**node, include_dashboard=False)
        cluster.add_node(**node)
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
        yield cluster
        ray.shutdown()
        cluster.shutdown()
