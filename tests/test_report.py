from expecttest import assert_expected_inline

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
