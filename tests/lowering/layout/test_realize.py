import pytest
import torch
import torch.nn.functional as F
from helpers.convolutions import channels_last
from helpers.dynamic import exact_at_each_size
from helpers.support import decisions, kernel_sources, launches, matches_eager, meta, quarters, rewrites

from inductor_ext import config, testing
from inductor_ext.lowering.layout import realize


def excite(x, squeezed, w):
    return x * F.conv2d(squeezed, w).relu()


@pytest.mark.parametrize(("side", "stored"), [(28, True), (2, False)])
def test_a_factor_that_many_pixels_share_is_the_epilogue_of_its_product(side, stored):
    with config.patch(mode="force"), decisions() as made:
        testing.generated_code(
            excite, channels_last(meta(64, 64, side, side)), meta(64, 16, 1, 1), meta(64, 16, 1, 1)
        )
    assert ("relu" in made[0].fused) == stored


def test_matches_eager(monkeypatch):
    monkeypatch.setattr(realize, "_LARGE", 1)
    (made,) = matches_eager(
        excite, lambda: (quarters(2, 8, 4, 4), quarters(2, 8, 1, 1), quarters(8, 8, 1, 1))
    )
    assert made.fused == ("relu",)


def normalized_and_padded(x):
    return F.pad(F.normalize(x.float()).to(x.dtype) * 8, (1, 1))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_norms_root_is_taken_in_the_kernel_that_sums(dynamic):
    code = testing.generated_code(normalized_and_padded, meta(8, 96, 64, 60), dynamic=dynamic)
    assert launches(code) == ["reduction", "pointwise"]
    assert "sqrt" not in kernel_sources(code, "poi")[0].partition("def triton")[2]


def test_a_row_is_still_normalized_by_one_kernel():
    assert launches(testing.generated_code(lambda x: F.normalize(x), meta(4096, 768))) == ["reduction"]


def test_a_stored_norm_matches_eager(monkeypatch):
    monkeypatch.setattr(realize, "_LARGE", 1)
    matches_eager(normalized_and_padded, lambda: (quarters(2, 24, 3, 5),), by="lowering")


def test_dynamic_sizes_are_judged_by_the_first_call(monkeypatch):
    monkeypatch.setattr(realize, "_LARGE", 1)
    with decisions() as made:
        exact_at_each_size(
            excite,
            lambda images, *sides: (
                quarters(images, 8, *sides),
                quarters(images, 8, 1, 1),
                quarters(8, 8, 1, 1),
            ),
            [(3, 4, 5), (2, 2, 2), (9, 11, 7)],
        )
    assert [decision.fused for decision in made] == [("relu",)]


@pytest.mark.parametrize(
    ("table", "size", "uses", "stored"),
    [
        (lambda angles: angles.cos().bfloat16(), (64,), 4, "bfloat16"),
        (lambda angles: (angles.sin() * 0.5).bfloat16(), (64,), 4, "bfloat16"),
        (torch.cos, (64,), 4, "float32"),
        (lambda angles: angles.sin() * 0.5, (64,), 4, "float32"),
        (torch.cos, (64,), 3, None),
        (torch.cos, (8, 64), 4, None),
    ],
)
def test_a_table_that_layers_share_is_stored_once(table, size, uses, stored):
    def fn(x, angles):
        shared = table(angles)
        return [(x[layer] * shared).cumsum(0) for layer in range(uses)]

    with rewrites() as rows:
        testing.generated_code(fn, meta(4, 8, 64), meta(*size, dtype=torch.float32))
    assert [row.problem for row in rows if row.winner == "rotary_table"] == [f"64 {stored}"] * bool(stored)
