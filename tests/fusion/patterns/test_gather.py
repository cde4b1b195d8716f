"""The gather of the experts' tokens, in the grouped product."""

import pytest
import torch
import torch.nn.functional as F
from helpers import offline
from helpers.clock import verified
from helpers.support import (
    DEVICE,
    NAN,
    assert_same,
    bf16,
    decisions,
    forced,
    kernel_sources,
    launches,
    meta,
    verify_every_config,
)
from helpers.support import quarters as q

from inductor_ext import config, testing
from inductor_ext.codegen.template_kernel import TemplateKernel

ONLY = ["tensor_core", pytest.param("pingpong", marks=pytest.mark.gpu)]

GATHERS = {
    "plain": lambda x, order, experts: x[order // 4],
    "as in transformers": lambda x, order, experts: x[order // 4].masked_fill((experts >= 3)[:, None], 0),
    "undivided": lambda x, order, experts: x[experts],
    "some columns": lambda x, order, experts: x[:, 8:][order[:, None][:, 0] // 4],
}


def operands(tokens=50, depth=40, width=24):
    order = torch.randperm(4 * tokens, device=DEVICE) - 4 * tokens * torch.randint(
        2, (4 * tokens,), device=DEVICE
    )
    ends = torch.tensor([0, tokens + 3, 3 * tokens, 4 * tokens], dtype=torch.int32, device=DEVICE)
    experts = torch.randint(5, (4 * tokens,), device=DEVICE)
    return q(tokens, depth, dtype=bf16), order, experts, q(4, width, depth, dtype=bf16), ends


def layer(gather, grouped=torch._grouped_mm, then=torch.relu):
    def fn(x, order, experts, w, ends):
        rows = gather(x, order, experts)
        return then(grouped(rows, w[..., : rows.shape[1]].mT, ends))

    return fn


def one_by_one(rows, w, ends):
    return torch.cat(list(map(torch.mm, rows.tensor_split(ends[:-1].tolist()), w)))


def run(gather, args, only="", **options):
    with forced(only) as made:
        got = torch.compile(layer(gather, **options), fullgraph=True, dynamic=False)(*args)
    assert_same(got, layer(gather, one_by_one, **options)(*args))
    return made[-1].winner


@pytest.mark.parametrize("only", ONLY)
@pytest.mark.parametrize("name", GATHERS)
def test_matches_eager(name, only):
    x, *others = operands()
    x[3, 11] = NAN
    assert "gather" in run(GATHERS[name], (x, *others), only)


@pytest.mark.parametrize("only", ONLY)
def test_with_a_gate(only):
    def gate(both):
        return both.chunk(2, 1)[0].relu() * both.chunk(2, 1)[1]

    x, order, experts, w, ends = operands(width=128)
    args = x.sign(), order, experts, w.sign() * (w.abs() > 0.4), ends
    assert "gated_mlp, gather" in run(GATHERS["as in transformers"], args, only, then=gate)


@pytest.mark.parametrize(
    "gather",
    [
        lambda x, order, experts: x[order // 4] * 2,
        lambda x, order, experts: x[order % 50],
        lambda x, order, experts: x[order // 4].flip(1),
        lambda x, order, experts: x[order // 4].masked_fill((experts >= 3)[:, None], 1),
        lambda x, order, experts: x[order // 4].masked_fill(x[0] > 0, 0),
    ],
    ids=["scaled", "other arithmetic", "flipped", "filled with ones", "masked by column"],
)
def test_lookalikes_are_not_merged(gather):
    assert "gather" not in run(gather, operands())


def test_a_dynamic_count_of_tokens():
    fn = layer(GATHERS["as in transformers"])
    compiled, calls = torch.compile(fn), [operands(tokens) for tokens in (50, 7, 90)]
    for rows in calls[0][:3]:
        torch._dynamo.mark_dynamic(rows, 0)
    with forced() as made, torch._dynamo.config.patch(error_on_recompile=True):
        for args in calls:
            assert_same(compiled(*args), layer(GATHERS["as in transformers"], one_by_one)(*args))
    assert "gather" in made[-1].winner


@pytest.mark.interpreter
@pytest.mark.parametrize("pick", [200, -201])
def test_an_index_out_of_range_stops_the_kernel(pick):
    args = operands()
    args[1][70] = pick
    with forced(), pytest.raises(Exception, match="stopped on bad input"):
        torch.compile(layer(GATHERS["plain"]))(*args)


@pytest.mark.gpu
def test_wrong_rows_fail_verification(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    completed = TemplateKernel.completed
    monkeypatch.setattr(
        TemplateKernel, "completed", lambda *args: completed(*args).replace("rows(picks,", "rows(picks % 8,")
    )
    with pytest.warns(UserWarning, match="dropped .* with gather"), config.patch(mode="force"):
        torch.compile(layer(GATHERS["plain"]))(*operands())


@pytest.mark.gpu
def test_every_config_agrees_with_stock():
    fn = layer(GATHERS["as in transformers"])
    assert verify_every_config(fn, *operands(5000, 712, 512), only="gather")


@pytest.mark.slow
def test_at_full_size_pingpong_builds_without_spills():
    args = (
        meta(4096, 2048, dtype=bf16),
        *[meta(16384, dtype=torch.int64)] * 2,
        meta(64, 1536, 2048, dtype=bf16),
        meta(64, dtype=torch.int32),
    )
    fn = layer(GATHERS["as in transformers"], then=lambda both: F.silu(both[:, :768]) * both[:, 768:])
    with config.patch(mode="force", effort="none", _only="pingpong"), decisions() as made:
        code = testing.generated_code(fn, args[0], args[1], args[2].clone(), *args[3:])
    assert launches(code) == ["template"] and "gather" in made[-1].winner
    (build,) = offline.build_all("sm_90", kernel_sources(code))
    assert build["spilled"] <= offline.SPILL_LIMIT and not build["warnings"]


def test_it_passes_verification(clock):
    assert verified("gather", layer(GATHERS["as in transformers"]), *operands(), only="tensor_core 64x")
