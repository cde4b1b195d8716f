"""K and V are stored into a static cache by the kernel that makes them."""

import re
import tempfile

import pytest
import torch
import torch.nn.functional as F
from helpers import offline
from helpers import transformers_parts as parts
from helpers.clock import resize_l2, sabotage
from helpers.support import (
    DEVICE,
    assert_same,
    decisions,
    forced,
    kernel_sources,
    launches,
    matches_eager,
    meta,
)
from helpers.support import quarters as q

from inductor_ext import config, testing
from inductor_ext.autotune.benchmark.timer import Timing


class Projections(torch.nn.Module):
    def __init__(self, make, batch, width, heads, size, length, norm=False):
        super().__init__()
        for name, count in ("q", 2 * heads), ("k", heads), ("v", heads):
            self.register_buffer(f"w{name}", make(count * size, width))
        for name in "keys", "values":
            self.register_buffer(name, make(batch, heads, length, size))
        self.register_buffer("scale", make(size) if norm else None)

    def forward(self, x, cos, sin, start):
        q, k, v = (parts.heads(x, w, cos.shape[-1]) for w in (self.wq, self.wk, self.wv))
        if self.scale is not None:
            q, k = parts.rms_norm(q, self.scale), parts.rms_norm(k, self.scale)
        positions = start + torch.arange(x.shape[1], device=x.device)
        self.keys.index_copy_(2, positions, parts.rotate(k, cos, sin))
        self.values.index_copy_(2, positions, v)
        return parts.rotate(q, cos, sin)


def owned(*tensors):
    """As a model's buffers are: none of them shares memory with another input."""
    for tensor in tensors:
        torch._dynamo.mark_static_address(tensor)
    return tensors


def numbers(values):
    return torch.tensor(values, device=DEVICE)


@pytest.mark.parametrize("only", ["tensor_core", pytest.param("skinny", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("batch", "tokens", "norm"), [(1, 1, False), (3, 2, True)])
def test_a_layer_of_a_decoder(batch, tokens, norm, only):
    def run(compile):
        torch.manual_seed(0)
        layer = Projections(q, batch, 48, 2, 32, 7, norm)
        step, args = compile(layer), owned(q(batch, tokens, 48), q(tokens, 32), q(tokens, 32))
        results = [step(*args, numbers(start)) for start in (0, 5)]
        return results, layer.keys, layer.values

    with forced(only) as made:
        got = run(lambda layer: torch.compile(layer, fullgraph=True, options=parts.AS_ON_A_GPU))
    torch.testing.assert_close(got, run(lambda layer: layer), rtol=0, atol=2**-7 * norm)
    assert len(made) == 3
    assert all({"cache_write", "shared_input"} <= {*decision.optimisations} for decision in made)


def write(x, w, cache, positions):
    cache[torch.arange(len(x), device=x.device), positions] = F.linear(x, w)


def test_each_sequence_has_its_own_position_which_may_count_from_the_end():
    def make():
        return *owned(q(3, 40), q(24, 40), q(3, 5, 24)), numbers([4, -2, 0])

    (decision,) = matches_eager(write, make)
    assert "cache_write" in decision.winner


def test_one_weight_for_all_three_and_tables_that_are_read_at_the_position():
    def fn(x, w, cos, sin, keys, values, position):
        q, k, v = (it.unflatten(-1, (2, 32)) for it in F.linear(x, w).chunk(3, -1))
        keys[:, position % 6] = parts.rotate(k, cos[position], sin[position])
        values[:, position % 6] = v
        return parts.rotate(q, cos[position], sin[position])

    def make():
        tensors = q(2, 1, 40), q(192, 40), q(9, 32), q(9, 32), q(2, 6, 2, 32), q(2, 6, 2, 32)
        return *owned(*tensors), numbers([8])

    (decision,) = matches_eager(fn, make, options=parts.AS_ON_A_GPU)
    assert "cache_write" in decision.winner


def tuned(**settings):
    def make():
        torch.manual_seed(0)
        return *owned(q(3, 40), q(24, 40), q(3, 5, 24)), numbers([4, 2, 0])

    got, wanted = make(), make()
    with config.patch(mode="auto", _only="tensor_core", **settings), decisions() as made:
        torch.compile(write)(*got)
    write(*wanted)
    assert_same(got, wanted)
    return made[0]


def test_it_is_timed_and_verified(clock, monkeypatch, tmp_path):
    clock.times = lambda name: Timing(*[10 if "with" in name else 50] * 2, 5)
    assert "cache_write" in tuned(effort="quick").winner
    torch._dynamo.reset()
    assert tuned(effort="none").refusals["cache_write"] == "it is kept only if it is timed"

    torch._dynamo.reset()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    sabotage(monkeypatch, ".* with", "(cols < 24)", "(cols < 23)")
    with pytest.warns(UserWarning, match="dropped .* with cache_write"):
        assert "cache_write" not in tuned(effort="quick").winner


def test_the_weights_are_timed_cold_however_long_the_cache_is(clock, monkeypatch):
    clock.times = lambda name: Timing(*[10 if "with" in name else 50] * 2, 5)
    resize_l2(monkeypatch, 1 << 14)
    with config.patch(mode="auto", effort="quick", _only="tensor_core"), decisions() as made:
        torch.compile(write)(*owned(q(3, 40), q(24, 40), q(3, 512, 24)), numbers([4, 2, 0]))
    assert "cache_write" in made[0].winner
    assert all(clock.evictions)


def by_slots(x, w, cache, positions):
    cache.view(-1, 24)[positions] = F.linear(x, w)


def far_in(x, w, cache, positions):
    write(x, w, cache, positions - 3)


def by_the_result(x, w, cache, positions):
    write(x, w, cache, (F.linear(x, w) > 0).long()[:, 0])


def accumulating(x, w, cache, positions):
    cache.index_put_((torch.arange(3, device=x.device), positions), F.linear(x, w), accumulate=True)


def from_the_cache(x, w, cache, positions):
    write(cache.flatten(1)[:, :40], w, cache, positions)


@pytest.mark.parametrize("fn", [by_slots, far_in, by_the_result, accumulating, from_the_cache])
def test_writes_that_cannot_be_timed_or_that_race_stay_apart(fn):
    made = matches_eager(fn, lambda: (*owned(q(3, 40), q(24, 40), q(3, 5, 24)), numbers([4, 3, 1])))
    assert not [decision for decision in made if "cache_write" in decision.winner]


def test_a_cache_may_share_memory_with_an_input_in_a_later_call():
    def run(fn):
        torch.manual_seed(0)
        w, cache = q(24, 40), q(3, 5, 24)
        for x in q(3, 40), cache.flatten()[:120].view(3, 40):
            fn(x, w, cache, numbers([0, 1, 2]))
        return cache

    with forced() as made:
        assert_same(run(torch.compile(write)), run(write))
    assert "may share memory" in made[0].refusals["cache_write"]


def test_dynamic_sizes_stay_apart():
    with decisions() as made, config.patch(mode="force"):
        args = meta(3, 64), meta(32, 64), meta(3, 5, 32), meta(3, dtype=torch.int64)
        torch._dynamo.mark_dynamic(args[0], 0)
        torch._dynamo.maybe_mark_dynamic(args[2], 0)
        torch._dynamo.maybe_mark_dynamic(args[3], 0)
        testing.generated_code(write, *args)
    assert "dynamic" in made[0].refusals["cache_write"]


@pytest.mark.interpreter
def test_positions_of_32_bits_in_a_pool_that_needs_64(tmp_path):
    """The pool is a sparse file. The cache starts in its middle, so that a wrapped offset stays inside."""
    with (tmp_path / "pool").open("wb") as file:
        file.truncate(2 * (size := 2**32 + 2**24))
    pool = torch.from_file(str(tmp_path / "pool"), shared=True, size=size, dtype=torch.float16)
    cache = pool.as_strided((3, 4100, 24), (24, 2**19, 1), 2**31)
    x, w, positions = q(3, 40), q(24, 40), numbers([1, 4097, 4099]).int()
    with forced() as made:
        torch.compile(write)(*owned(x, w, cache), positions)
    assert "cache_write" in made[0].winner
    assert torch.equal(cache[torch.arange(3), positions], F.linear(x, w))


def test_a_huge_cache_is_not_copied():
    with decisions() as made, config.patch(mode="force"):
        testing.generated_code(
            write, meta(3, 64), meta(32, 64), meta(3, 2**21, 32), meta(3, dtype=torch.int64)
        )
    assert "too large" in made[0].refusals["cache_write"]


@pytest.mark.slow
def test_at_full_size_it_is_one_kernel_that_checks_the_position():
    layer = Projections(meta, 16, 2048, 8, 128, 512, norm=True)
    with config.patch(mode="force", effort="none", _only="skinny"):
        code = testing.generated_code(
            layer, *owned(meta(16, 1, 2048), meta(1, 128), meta(1, 128)), meta(dtype=torch.int64)
        )
    assert launches(code) == ["template"]
    assert len(re.findall(r'device_assert.*"index out of bounds: 0 <= \w+ < 512"', code)) == 2
    (build,) = offline.build_all("sm_90", kernel_sources(code))
    assert "error" not in build
    assert build["spilled"] <= offline.SPILL_LIMIT
    assert "__assertfail" in build["ptx"]
