"""Outcomes last, travel, and survive what happens to a cache."""

import errno
import os
import pathlib
import shutil
import signal

import pytest
import torch

from inductor_ext import _cache, _version
from inductor_ext.autotune.benchmark.timer import Timing


@pytest.fixture
def stored(tmp_path):
    return lambda: list(tmp_path.glob("inductor_ext/races/*.json"))


def test_a_damaged_entry_is_tuned_again(clock, stored):
    first = clock.run()
    (file,) = stored()
    whole = file.read_bytes()
    damages = [
        b"",
        whole[:40],
        b"[]",
        b"\xff\x00",
        whole.replace(b"50", b"58"),
        b'{"value": 3, "checksum": 4}',
    ]
    for damage in damages:
        file.write_bytes(damage)
        assert clock.run() == first
        assert file.read_bytes() == whole
    assert clock.measurements == 2 * (1 + len(damages))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_loses_nothing(clock, monkeypatch, stored, code):
    def refuse(path, mode="r", *args, **kwargs):
        file = real_open(path, mode, *args, **kwargs)
        if "w" in mode and path.parent.name == "races":
            file.close()
            raise OSError(code, os.strerror(code))
        return file

    first, real_open = clock.run(), pathlib.Path.open
    monkeypatch.setattr(pathlib.Path, "open", refuse)
    assert [decision.ours for decision in clock.run(lambda a, b: (a @ b).abs())] == [True]
    assert (clock.run(), clock.measurements, len(stored())) == (first, 4, 1)


def test_a_file_in_the_place_of_our_folder(clock, tmp_path):
    (tmp_path / "inductor_ext").write_text("")
    assert [decision.ours for decision in clock.run()] == [True]


def test_another_triton_tunes_again(clock, monkeypatch):
    clock.run()
    versions = _version.libraries()
    monkeypatch.setattr(_version, "libraries", lambda: {**versions, "Triton": "99"})
    clock.run()
    assert clock.measurements == 4


@pytest.mark.parametrize("recalled", [False, True])
def test_outcomes_travel_with_the_cache_artifacts(clock, tmp_path, recalled):
    if recalled:
        clock.run()
    torch.compiler._cache.CacheArtifactManager.clear()
    first = clock.run()
    artifacts, _ = torch.compiler.save_cache_artifacts()
    shutil.rmtree(tmp_path / "inductor_ext")
    torch.compiler.load_cache_artifacts(artifacts)
    clock.times = lambda name: Timing(1, 1, 1)
    assert (clock.run(), clock.measurements) == (first, 2)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_eight_writers_that_are_killed_lose_nothing(monkeypatch, tmp_path):
    def keep_writing(number, ready):
        _cache.write("races", f"own{number}", number)
        os.write(ready, b".")
        while True:
            _cache.write("races", "shared", [number] * 20000)

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    _cache.write("races", "shared", [0] * 20000)
    (wait, ready), writers = os.pipe(), []
    try:
        for number in range(8):
            if (pid := os.fork()) == 0:
                try:
                    keep_writing(number, ready)
                finally:
                    os._exit(1)
            writers.append(pid)
            os.read(wait, 1)
        seen = [_cache.read("races", "shared") for _ in range(20)]
    finally:
        for pid in writers:
            os.kill(pid, signal.SIGKILL)
        ends = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in writers]
    assert ends == [-signal.SIGKILL] * 8
    assert all(value == value[:1] * 20000 for value in [*seen, _cache.read("races", "shared")])
    assert [_cache.read("races", f"own{number}") for number in range(8)] == list(range(8))
