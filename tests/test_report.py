import dataclasses
import json
import os
import subprocess
import sys

import pytest
import torch
from expecttest import assert_expected_inline
from helpers.support import decisions, f32, meta

from inductor_ext import config, testing
from inductor_ext.report import Decision, Report

WON = Decision(
    "addmm",
    "64x48x32 bfloat16",
    "simple 8x8x16",
    True,
    "1.50x cuBLAS",
    ("gelu",),
    {"cuBLAS": 3, "simple 8x8x16": 2},
    {"pingpong": "needs sm_90"},
    "fc at net.py:3",
    margin=1.5,
    tuning_seconds=0.7,
)
LOST = Decision("mm", "8x8x8 float64", "stock", False, "no template takes torch.float64")
REPORT = Report([WON, LOST, dataclasses.replace(WON, source="head at net.py:4")])


@pytest.fixture(autouse=True)
def narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


@pytest.mark.parametrize("columns", [60, 80, 200])
def test_the_table_fits_the_terminal_and_has_the_largest_savings_first(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    long = {"op": "convolution", "fused": ("sub", "mul", "add", "relu"), "source": "layer " * 20}
    won = [
        dataclasses.replace(WON, **long, problem=f"{n}x256x56x56 * 64x256x1x1 bfloat16", margin=1 + n)
        for n in range(1, 41)
    ]
    report = Report([*won, *won[:1] * 99, dataclasses.replace(LOST, reason="because " * 40)])
    lines = str(report).splitlines()
    assert max(map(len, lines)) <= columns
    assert [line.split()[:3] for line in lines[1:3]] == [["200.0", "2.00x", "100"], ["80.0", "41.00x", "1"]]
    assert lines[16].strip() == "and 25 more"
    assert (won[-1].problem in lines[2]) == (columns == 200)
    assert all(row.problem in report.details() and row.reason.strip() in report.details() for row in report)


def test_the_table_counts_equal_rows():
    assert_expected_inline(
        str(REPORT),
        """\
saved us  margin  count  op          problem            winner
     2.0   1.50x      2  addmm+gelu  64x48x32 bfloat16  simple
Left to stock:
    1 mm: no template takes torch.float64
2 of 3 ops run our kernels, saving 2.0 us a call. Tuning took 1.4 s. details()
has the rest.""",
    )


def test_the_details_have_every_time_and_refusal():
    assert_expected_inline(
        REPORT.details(),
        """\
count  op     problem            winner         fused  us   margin  source          why
2      addmm  64x48x32 bfloat16  simple 8x8x16  gelu   2.0  1.50x   fc at net.py:3  1.50x cuBLAS
       also from head at net.py:4
       2.0 us: simple 8x8x16
       3.0 us: cuBLAS
       no pingpong: needs sm_90
1      mm     8x8x8 float64      stock          -      -    -       -               no template takes torch.float64
2 of 3 ops run our kernels, saving 2.0 us a call. Tuning took 1.4 s.""",
    )


def test_json():
    exported = json.loads(REPORT.to_json())
    assert (exported["saved_us"], exported["tuning_seconds"]) == (2.0, 1.4)
    assert exported["decisions"][0] == {**vars(WON), "fused": ["gelu"], "optimisations": []}


def test_a_report_made_from_its_json_prints_as_it_did():
    again = Report(Decision(**fields) for fields in json.loads(REPORT.to_json())["decisions"])
    assert again == REPORT and str(again) == str(REPORT)


def test_rewrites_are_in_the_table_and_the_totals_but_not_among_the_decisions():
    timed = Decision("mean", "8x8 float16", "pooling", True, "4.00x stock", times={"pooling": 1}, margin=4)
    report = Report([WON], [timed, Decision("cat", "8x16 float16", "cat", True, "by rule")])
    assert list(report) == [WON]
    assert [row["winner"] for row in json.loads(report.to_json())["rewrites"]] == ["pooling", "cat"]
    assert_expected_inline(
        str(report),
        """\
saved us  margin  count  op          problem            winner
     3.0   4.00x      1  mean        8x8 float16        pooling
     1.0   1.50x      1  addmm+gelu  64x48x32 bfloat16  simple
Applied without timing: cat (1).
1 of 1 ops run our kernels, with 2 rewrites (1 not timed), saving 4.0 us a call.
Tuning took 0.7 s. details() has the rest.""",
    )


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.ReLU(), torch.nn.Linear(6, 32))

    def forward(self, x):
        y = self.body(x).relu()
        return y @ y.mT


@torch.no_grad()
def test_each_op_has_its_module_and_line():
    with decisions() as made:
        testing.generated_code(Net().half(), meta(2, 8, 8, 8, dtype=torch.half))
    line = Net.forward.__code__.co_firstlineno
    assert [decision.source for decision in made] == [
        f"body.0 at test_report.py:{line + 1}",
        f"body.2 at test_report.py:{line + 1}",
        f"test_report.py:{line + 2}",
    ]


COMPILE = """
import sys, torch
from inductor_ext import testing
testing.generated_code(lambda a: (a @ a).relu(), torch.empty(512, 512, device="meta").half(), arch="sm_80")
"""


@pytest.mark.slow
def test_the_log_and_the_trace_carry_the_report(tmp_path):
    environment = {**os.environ, "TORCH_LOGS": "+inductor_ext", "TORCH_TRACE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True)
    trace = "".join(file.read_text() for file in tmp_path.iterdir())
    for text in (done.stdout + done.stderr, trace):
        assert "512x512x512 float16" in text
        assert "needs the warp-group MMAs of sm_90" in text


def test_nothing_is_printed_by_default(clock, capfd):
    clock.run()
    assert capfd.readouterr() == ("", "")


def test_an_empty_report_says_so():
    assert str(Report()) == "inductor_ext has made no decisions yet."


def test_a_bias_that_stock_takes_out_is_named_as_an_add():
    args = meta(64, 72, dtype=f32), meta(24, 72, dtype=f32), meta(24, dtype=f32)
    with config.patch(mode="force"), decisions() as made:
        testing.generated_code(lambda *args: torch.nn.functional.linear(*args).relu(), *args)
    assert made[0].fused == ("add", "relu")


def test_a_library_call_is_not_named_as_fused():
    def fn(image, kernel, bias, x, w):
        return torch.nn.functional.conv_transpose2d(image, kernel, bias)[0] + x @ w

    args = meta(1, 8, 64, 64), meta(8, 1, 1, 1), meta(1), meta(64, 72), meta(72, 64)
    with config.patch(mode="force"), decisions() as made:
        testing.generated_code(fn, *args)
    assert [decision.fused for decision in made] == [(), ("add",)]
