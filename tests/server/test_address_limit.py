"""The default sizes fit the process's own limits."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from reference.server import BINARY
from tests.support.checkpoints import TINY
from tests.support.launch import launch, ok


@pytest.mark.parametrize("gigabytes", [2, 4])
def test_it_starts_and_serves_many_under_a_limit_on_addresses(gigabytes):
    limited = f'ulimit -v {gigabytes << 20} && exec "$0" "$@"'
    with launch("-c", limited, BINARY, "serve", TINY, program="sh") as server, ThreadPoolExecutor(64) as pool:
        for reply in pool.map(lambda _: server.chat(), range(128)):
            ok(reply)
