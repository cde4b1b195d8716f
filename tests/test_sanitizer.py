"""Every strategy under compute-sanitizer. `make sanitize` runs these."""

import linecache
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.support import DEVICE, python

from inductor_ext import _selfcheck

# Racecheck stops with an internal error once cuBLAS has run one of its Hopper kernels. The self-check
# compares with the CPU, so the comparison with the vendor can go.
SCRIPT = """
from inductor_ext import _selfcheck
from inductor_ext.autotune.benchmark import verify

verify.Check.passes = lambda *_: True
print(_selfcheck.ALL[{}].run("cuda"))
"""

# Racecheck objects to two things in Triton's own code. A warp fills in a descriptor and reads it back with no
# barrier, which in one converged warp needs none. And the warps are told their roles through a byte that, in
# the machine code, has a barrier of the whole block before and after each access.
TRITONS_OWN = re.compile(r"^def triton_|gl\.warp_specialize\(|make_tensor_descriptor\(")


def racing_lines(log, cache):
    places = set(re.findall(r"access at \S+ in (\S+):(\d+)", log))
    files = {name: next(Path(cache).rglob(name), name) for name, _ in places}
    return sorted(linecache.getline(str(files[name]), int(line)).strip() or name for name, line in places)


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("index", range(len(_selfcheck.ALL)), ids=[c.label for c in _selfcheck.ALL])
def test_the_sanitizer_finds_nothing(tool, index, request):
    if not request.config.getoption("sanitize"):
        pytest.skip("needs --sanitize")
    command = ["compute-sanitizer", "--tool", tool, "--kernel-name", "kns=triton", sys.executable, "-c"]
    # Without the caching allocator, every tensor has bounds of its own.
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    log = subprocess.check_output([*command, SCRIPT.format(index)], env=os.environ | environment, text=True)
    assert "(True, " in log, log
    assert "Internal Sanitizer Error" not in log
    if tool == "memcheck":
        assert "ERROR SUMMARY: 0 errors" in log, log
    else:
        assert "RACECHECK SUMMARY" in log
        lines = racing_lines(log, os.environ["TORCHINDUCTOR_CACHE_DIR"])
        assert [line for line in lines if not TRITONS_OWN.search(line)] == [], log
        assert lines or "SUMMARY: 0 hazards" in log, log


@pytest.mark.slow
def test_the_script_runs():
    assert python("-c", SCRIPT.format(0).replace("cuda", DEVICE).replace(".run(", ".operands(")).startswith(
        "[tensor"
    )


def test_a_race_is_traced_to_its_lines(tmp_path):
    (tmp_path / "k.py").write_text("def triton_k():\n    ring.store(x)\n")
    log = "Race reported between Read access at k+0x10 in k.py:1\n and Write access at k+0x20 in k.py:2 [4"
    assert racing_lines(log, tmp_path) == ["def triton_k():", "ring.store(x)"]
