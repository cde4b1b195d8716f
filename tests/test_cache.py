"""Inductor's caches keep our settings apart, and a hit is still reported."""

import sys

import pytest
import torch
from support import decisions, forced
from support import quarters as q
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch._inductor.utils import clear_caches

from inductor_ext import _cache, config


@pytest.fixture
def compile_again(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    args = q(48, 48), q(48, 48)

    def run(**settings):
        """As a new process would. Gives whether the cache served it, and the decisions."""
        torch._dynamo.reset()
        clear_caches()
        counters.clear()
        monkeypatch.setattr(sys.modules["inductor_ext.report"], "_published", set())
        with (
            forced(),
            config.patch(settings),
            inductor_config.patch(fx_graph_cache=True),
            decisions() as made,
        ):
            torch.compile(lambda a, b: (a @ b).relu())(*args)
        return bool(counters["inductor"]["fxgraph_cache_hit"]), made

    return run


def test_each_mode_has_its_own_entry(compile_again):
    assert compile_again(mode="off") == (False, [])
    hit, made = compile_again()
    assert (hit, [decision.ours for decision in made]) == (False, [True])
    assert compile_again(mode="off") == (True, [])
    assert compile_again() == (True, made)


def test_a_change_to_our_source_misses(compile_again, monkeypatch):
    compile_again()
    monkeypatch.setattr(_cache, "source_hash", lambda: "edited")
    assert not compile_again()[0]
