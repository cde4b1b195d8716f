"""Machines share outcomes through Inductor's remote autotune cache. Needs `redis-server` on the path."""

import itertools
import os
import shutil
import socket
import subprocess

import pytest
import redis
from torch._inductor import config as inductor_config

pytestmark = pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server")


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A client of a server of our own, which Inductor is pointed at."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", tmp_path]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env={"PATH": os.environ["PATH"]}
    ) as process:
        try:
            assert any("Ready to accept connections" in line for line in process.stdout)
            monkeypatch.setenv("TORCHINDUCTOR_REDIS_URL", f"redis://127.0.0.1:{port}")
            client = redis.Redis.from_url(os.environ["TORCHINDUCTOR_REDIS_URL"])
            client.stop = lambda: (process.kill(), process.wait())
            yield client
        finally:
            process.kill()


@pytest.fixture
def on_a_new_machine(clock, monkeypatch, tmp_path):
    numbers = itertools.count()

    def run(remote=True):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / f"machine{next(numbers)}"))
        with inductor_config.patch(autotune_remote_cache=remote):
            return clock.run()

    return run


def test_a_cluster_tunes_a_problem_once(server, clock, on_a_new_machine):
    first = on_a_new_machine()
    assert (on_a_new_machine(), clock.measurements) == (first, 2)
    server.stop()
    with inductor_config.patch(autotune_remote_cache=True):
        assert (clock.run(), clock.measurements) == (first, 2)  # the second machine has kept a copy


def test_the_server_is_left_alone_unless_the_cache_is_on(server, clock, on_a_new_machine):
    on_a_new_machine(remote=False)
    on_a_new_machine(remote=False)
    assert (server.keys(), clock.measurements) == ([], 4)


def test_a_bad_entry_costs_a_retune_and_is_replaced(server, clock, on_a_new_machine):
    first = on_a_new_machine()
    (key,) = server.keys("*inductor_ext*")
    whole = server.get(key)
    damages = [
        lambda: server.set(key, b"\xff not JSON"),
        lambda: server.set(key, b"[3]"),
        lambda: server.set(key, whole.replace(b"50", b"58")),
        lambda: (server.delete(key), server.lpush(key, "of another type")),
    ]
    for damage in damages:
        damage()
        assert on_a_new_machine() == first
        assert server.get(key) == whole
    assert clock.measurements == 2 * (1 + len(damages))


@pytest.mark.parametrize("fault", ["down", "full"])
@pytest.mark.filterwarnings("error:inductor_ext")
def test_a_server_that_fails_costs_a_retune(server, clock, on_a_new_machine, fault):
    if fault == "down":
        server.stop()
    else:
        server.config_set("maxmemory", 1)
    assert [on_a_new_machine()[0].ours for _ in range(2)] == [True, True]
    assert clock.measurements == 4
