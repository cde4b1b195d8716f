import pytest
import torch
import torch.nn.functional as F
from helpers.support import assert_within_contract, decisions, forced, launches, matches_eager, meta, quarters

import inductor_ext
from inductor_ext import testing
from inductor_ext.lowering.fx_passes.pre_grad import conv1d


@pytest.mark.parametrize("options", [{"stride": 2}, {"padding": (2,), "dilation": 2, "groups": 2}])
def test_the_result_and_its_strides_are_eagers(options, monkeypatch):
    monkeypatch.setattr(conv1d, "_LEAST_PIXELS", 1)

    def fn(x, w, bias):
        y = F.conv1d(x, w, bias, **options)
        return y.relu(), y.as_strided((5,), (3,), 1).clone()

    channels = 32 * options.get("groups", 1)
    (made,) = matches_eager(fn, lambda: (quarters(2, channels, 21), quarters(64, 32, 3), quarters(64)))
    assert made.problem.startswith(f"2x{channels}x1x21")


@pytest.mark.parametrize(
    ("weight", "options", "rewritten"),
    [
        ((64, 64, 3), {}, True),
        ((64, 1, 3), {"groups": 64}, False),
        ((64, 64, 1), {}, False),
        ((64, 64, 3), {"padding": "same"}, False),
    ],
)
def test_which_ones_become_a_row(weight, options, rewritten):
    def fn(x, w):
        return F.conv1d(x, w, **options)

    with inductor_ext.config.patch(mode="force"):
        testing.generated_code(fn, meta(8, 64, 500), meta(*weight))
    assert inductor_ext.report()[-1].problem.startswith("8x64x1x500") == rewritten


def test_a_norm_along_the_row_does_not_store_it_transposed():
    def fn(x, w):
        return F.conv1d(F.gelu(F.group_norm(x, 512)), w)

    code = testing.generated_code(fn, meta(8, 512, 3999), meta(512, 512, 3))
    assert launches(code)[:3] == ["reduction", "pointwise", "pointwise"]


@pytest.mark.parametrize(
    "then",
    [lambda y: (y + 0.5).view(torch.uint8), lambda y: y.float().view(torch.complex64) * 2, torch.relu_],
    ids=["bytes", "complex", "in place"],
)
def test_the_result_can_be_read_as_it_would_lie_in_eager(then, monkeypatch):
    monkeypatch.setattr(conv1d, "_LEAST_PIXELS", 1)
    (made,) = matches_eager(
        lambda x, w: then(F.conv1d(x, w)), lambda: (quarters(2, 32, 22), quarters(32, 32, 3))
    )
    assert made.problem.startswith("2x32x1x22")


def test_a_result_whose_form_changes_in_place_is_left_alone(monkeypatch):
    monkeypatch.setattr(conv1d, "_LEAST_PIXELS", 1)
    (made,) = matches_eager(
        lambda x, w: F.conv1d(x, w).transpose_(0, 1), lambda: (quarters(1, 32, 22), quarters(32, 32, 3))
    )
    assert made.problem.startswith("1x32x22")


def test_a_result_of_length_one_has_eagers_strides(monkeypatch):
    monkeypatch.setattr(conv1d, "_LEAST_PIXELS", 1)
    matches_eager(
        lambda x, w: F.conv1d(x, w).view(torch.uint8), lambda: (quarters(2, 32, 3), quarters(32, 32, 3))
    )


def two_layers(x, w):
    return F.conv1d(F.conv1d(x, w, stride=2).relu(), w, stride=2)


def test_the_batch_and_the_length_may_change(monkeypatch):
    monkeypatch.setattr(conv1d, "_LEAST_PIXELS", 16)
    fn, w = torch.compile(two_layers), quarters(32, 32, 3)
    first, *others = (quarters(batch, 32, length) for batch, length in ((2, 40), (3, 41), (2, 11)))
    torch._dynamo.mark_dynamic(first, [0, 2])
    with forced() as made:
        results = [fn(first, w)]
        with torch.compiler.set_stance("fail_on_recompile"):
            results += [fn(x, w) for x in others]
    assert ["x32x1x" in decision.problem for decision in made] == [True, True]
    for x, got in zip((first, *others), results, strict=True):
        assert_within_contract(two_layers, (x, w), got)
        assert got.is_contiguous()


@pytest.mark.parametrize(("length", "rewritten"), [(4001, True), (101, False)])
def test_the_first_call_decides_for_a_dynamic_length(length, rewritten):
    x = meta(8, 128, length)
    torch._dynamo.maybe_mark_dynamic(x, 2)
    with inductor_ext.config.patch(mode="force"), decisions() as made:
        testing.generated_code(two_layers, x, meta(128, 128, 3))
    assert [decision.problem.startswith("8x128x1x") for decision in made] == [rewritten] * 2
