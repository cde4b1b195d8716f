"""The workers, launchers, timer, verification and cache artifacts, with only the driver's calls stubbed."""

import inspect
import json
import subprocess
from pathlib import Path

import pytest
import torch
import triton
from helpers.support import python
from torch._inductor.codegen import cpp_wrapper_gpu

SCRIPT = Path(__file__).with_name("dry_run.py")

pytestmark = [pytest.mark.slow, pytest.mark.interpreter]  # with a GPU, the real thing is tested


def dry_run(cache, *arguments):
    environment = {"TRITON_INTERPRET": "0", "TORCHINDUCTOR_COMPILE_THREADS": "2"}
    environment |= {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache / "triton")}
    return json.loads(python(SCRIPT, *arguments, **environment).splitlines()[-1])


def assert_runs_on_any_thread(calls, launcher):
    """The first kernel builds descriptors, of 128 bytes each."""
    for first, *_ in calls:
        assert first["launcher"] == launcher
        assert first["scratch"] >= 3 * 128 * first["programs"]


def test_tuning_and_its_cache_artifacts(tmp_path):
    tuning = dry_run(tmp_path / "cold", "tuning", tmp_path / "artifacts")["tuning"]
    assert tuning["workers"]
    assert [decision["winner"].split()[0] for decision in tuning["report"]] == ["pingpong", "skinny"]
    assert all(decision["times"]["cuBLAS"] > 0 for decision in tuning["report"])
    assert tuning["bundled"] == tuning["built"] and len(tuning["built"]) >= 6
    assert_runs_on_any_thread(tuning["calls"], "static")

    loaded = dry_run(tmp_path / "elsewhere", "load", tmp_path / "artifacts")["load"]
    assert (loaded["hits"], loaded["launches while compiling"]) == (1, 0)
    assert loaded["report"] == [decision | {"tuning_seconds": 0.0} for decision in tuning["report"]]
    assert loaded["calls"] == tuning["calls"]


def test_a_region_and_the_other_launchers(tmp_path):
    scenarios = "region", "stacked", "tritons_launcher", "recorded", "cpp_wrapper", "profiling", "hashes"
    seen = dry_run(tmp_path, *scenarios, "spills", tmp_path / "unused")
    assert seen["spills"] == [[False, ["it spills 100 registers, and was not timed"]]] * 2
    assert set(map(tuple, seen["stacked"])) == {(True, 2), (False, 1)}
    assert list(seen["region"]["row"]["times"]) == ["stock", "upsample"]
    assert seen["region"]["row"]["ours"] and seen["region"]["kernels"] >= 2
    assert seen["region"]["built outside the workers"] == 0
    assert_runs_on_any_thread(seen["tritons_launcher"], "triton")
    assert [call for call in seen["recorded"] if call[0] == "ours"] == [
        ["ours", 2 * 256**3, 512 * (3 * 256 + 1)]
    ]
    assert seen["profiling"] and all(seen["profiling"])
    assert len(set(seen["hashes"])) == 1

    lazy = getattr(cpp_wrapper_gpu.DeferredTritonCallWrapper, "_generate_lazy_scratch", None)
    cpp = seen["cpp_wrapper"]
    times = cpp["programs"] if lazy and "grid" in inspect.getsource(lazy) else 1
    assert cpp["told"] * times >= cpp["scratch"] > 0


def test_attention(tmp_path):
    seen = dry_run(tmp_path, "attention", tmp_path / "unused")["attention"]
    flash, decode = "attention 64x64 w4 s3", "attention_decode 16x64 s3 split 5"
    assert seen["times"] == [["stock", flash], ["stock", flash], ["stock", decode, flash]]
    assert seen["launches"] >= 3 and seen["built twice"] == 0


def test_binaries_can_be_recorded_for_another_machine(tmp_path):
    script = SCRIPT.with_name("binaries.py")
    printed = python(script, "build", tmp_path / "file", "--only", "matmul split_k", TRITON_INTERPRET="0")
    assert printed.endswith(": 1 launches\n")
    assert (tmp_path / "file").stat().st_size > 5000


def test_an_older_gpus_kernels_are_assembled_for_hopper(tmp_path):
    script, file, cubin = SCRIPT.with_name("binaries.py"), tmp_path / "file", tmp_path / "cubin"
    printed = python(script, "build", file, "--arch", "sm_89", "--only", "float8 on", TRITON_INTERPRET="0")
    assert printed.endswith("float8 on pingpong: not offered\nfloat8 on tensor_core: 1 launches\n")
    (case,) = torch.load(file)["cases"].values()
    cubin.write_bytes(case["launches"][0]["cubin"].numpy().tobytes())
    sass = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", cubin], text=True)
    assert "code for sm_90" in sass
    assert "HMMA" in sass and "GMMA" not in sass  # the MMAs of a warp, not those of Hopper's warpgroups
