"""Inductor's caches keep our settings apart, and a hit is still reported."""

import json

import pytest
import torch
from helpers.support import decisions, forced
from helpers.support import quarters as q
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch._inductor.utils import clear_caches

from inductor_ext import _cache, config
from inductor_ext.report import restore


@pytest.fixture
def compile_again(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    args = q(48, 48), q(48, 48)

    def run(**settings):
        """As a new process would. Gives whether the cache served it, and the decisions."""
        torch._dynamo.reset()
        clear_caches()
        counters.clear()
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


def test_a_hit_names_the_source_and_took_no_tuning(compile_again):
    (_, (first,)), (_, (again,)) = compile_again(), compile_again()
    assert again.source == first.source != ""
    assert again.tuning_seconds == 0 < first.tuning_seconds


def test_code_that_was_saved_with_its_decisions_beside_it_still_loads(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    fields = {"op": "mm", "problem": "8x8x8", "winner": "stock", "ours": False, "reason": "", "fused": []}
    (tmp_path / "inductor_ext/reports").mkdir(parents=True)
    (tmp_path / "inductor_ext/reports/key.json").write_text(json.dumps([fields]))
    with decisions() as made:
        restore("key")
        restore("gone")
    assert [decision.problem for decision in made] == ["8x8x8"]
