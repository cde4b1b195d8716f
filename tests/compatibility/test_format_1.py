"""What users stored under commit 3e3b26b still runs or loads. `programs.py` has what it was made from."""

import importlib
import inspect
import json
import lzma
from pathlib import Path

import pytest
import torch
from compatibility import programs
from helpers.support import DEVICE, python
from torch._inductor.codecache import PyCodeCache
from torch._inductor.select_algorithm import extern_kernels

from inductor_ext import _cache, _compat, testing
from inductor_ext.report import Decision, Report

STORED = Path(__file__).with_name("format_1")

made_by_torch_2_11 = pytest.mark.skipif(
    _compat.TORCH != (2, 11), reason="generated code runs only on the torch that made it"
)


def module(name):
    return PyCodeCache.load((STORED / name).read_text())


@made_by_torch_2_11
@pytest.mark.interpreter
def test_a_generated_module_gives_eagers_results():
    args = [arg.half() for arg in programs.operands(programs.SMALL)]
    with testing.interpreter():
        got = module("interpreter_module.txt").call(list(args))
    torch.testing.assert_close(got, programs.small(*args))


@made_by_torch_2_11
@pytest.mark.interpreter
@pytest.mark.slow
def test_a_module_for_sm_90_builds_and_launches():
    printed = python(
        Path(__file__).parents[1] / "dry_run.py",
        "saved_module",
        STORED / "sm_90_module.txt",
        TRITON_INTERPRET="0",
    )
    assert len(json.loads(printed.splitlines()[-1])["saved_module"]) == 4


@made_by_torch_2_11
@pytest.mark.gpu
def test_a_module_for_sm_90_gives_eagers_results():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    args = programs.operands(programs.WIDE, DEVICE)
    torch.testing.assert_close(module("sm_90_module.txt").call(list(args)), programs.wide(*args))


def test_cache_artifacts_load_and_their_outcome_is_tuned_again(clock, tmp_path):
    loaded = torch.compiler.load_cache_artifacts(
        lzma.decompress((STORED / "cache_artifacts.bin.xz").read_bytes())
    )
    (outcome,) = tmp_path.glob("inductor_ext/races/*.json")
    assert loaded.inductor_artifacts
    assert _cache.read("races", outcome.stem)["winner"] == "pingpong 128x128x64 2 unrolled"
    assert [decision.ours for decision in clock.run()] == [True]
    assert clock.measurements == 2


def test_a_report_keeps_its_json():
    stored = json.loads((STORED / "report.json").read_text())
    now = json.loads(Report(Decision(**fields) for fields in stored["decisions"]).to_json())
    for old, new in zip(stored.pop("decisions"), now["decisions"], strict=True):
        assert old.items() <= new.items()
    assert stored.items() <= now.items()


def test_what_generated_code_may_call_keeps_its_parameters():
    def parameters(path):
        owner, name = path.rsplit(".", 1)
        function = getattr(importlib.import_module(f"inductor_ext.{owner}"), name)
        return list(inspect.signature(getattr(function, "fn", function)).parameters)

    stored = json.loads((STORED / "called_by_generated_code.json").read_text())
    assert {path: parameters(path)[: len(names)] for path, names in stored.items()} == stored
    assert all(hasattr(extern_kernels, f"convolution_{side}_gradient") for side in ("data", "weight"))
