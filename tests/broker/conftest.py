import subprocess
import tempfile
from contextlib import suppress

import pytest
import redis

from broker.ledger import Ledger
from tests.waiting import wait_until


@pytest.fixture(scope="session")
def private_redis():
    """The URL of a redis-server that nothing else uses."""
    with tempfile.TemporaryDirectory(prefix="labq-") as folder:  # a socket's path must be short
        path = f"{folder}/redis.sock"
        argv = ["redis-server", "--port", "0", "--unixsocket", path, "--save", "", "--dir", folder]

        def answers():
            with suppress(redis.ConnectionError), redis.Redis(unix_socket_path=path, retry=None) as client:
                return client.ping()

        with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as server:
            try:
                wait_until(answers, "redis-server")
                yield f"redis+socket://{path}"
            finally:
                server.terminate()


@pytest.fixture
def ledger(private_redis):
    """An empty ledger. Its lease is so long that only a test can age it."""
    ledger = Ledger(private_redis, lease_s=1000)
    with ledger.redis:
        ledger.redis.flushall()
        yield ledger
