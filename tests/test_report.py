import torch
from expecttest import assert_expected_inline
from support import decisions, f32, meta

from inductor_ext import config, testing
from inductor_ext.report import Decision, Report


def test_the_table_counts_equal_rows():
    won = Decision(
        "addmm", "64x48x32 bfloat16", "simple 8x8x16", True, "1.50x cuBLAS", ("gelu",), {"simple 8x8x16": 2}
    )
    lost = Decision("mm", "8x8x8 float64", "stock", False, "no template takes torch.float64")
    assert_expected_inline(
        str(Report([won, lost, won])),
        """\
count  op     problem            winner         fused  us   why
2      addmm  64x48x32 bfloat16  simple 8x8x16  gelu   2.0  1.50x cuBLAS
1      mm     8x8x8 float64      stock          -      -    no template takes torch.float64""",
    )


def test_an_empty_report_says_so():
    assert str(Report()) == "inductor_ext has made no decisions yet."


def test_a_bias_that_stock_takes_out_is_named_as_an_add():
    args = meta(64, 72, dtype=f32), meta(24, 72, dtype=f32), meta(24, dtype=f32)
    with config.patch(mode="force"), decisions() as made:
        testing.generated_code(lambda *args: torch.nn.functional.linear(*args).relu(), *args)
    assert made[0].fused == ("add", "relu")


def test_a_library_call_is_not_named_as_fused():
    def fn(image, kernel, bias, x, w):
        return torch.nn.functional.conv2d(image, kernel, bias)[0] + x @ w

    args = meta(1, 8, 64, 64), meta(1, 8, 1, 1), meta(1), meta(64, 72), meta(72, 64)
    with config.patch(mode="force"), decisions() as made:
        testing.generated_code(fn, *args)
    assert made[0].fused == ("add",)
