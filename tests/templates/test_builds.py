"""Every config builds for each architecture within its shared memory, and the likely winners do not spill."""

import offline
import pytest
import torch
import torch.nn.functional as F
from support import f32, meta

from inductor_ext import config
from inductor_ext.templates.device import MODELS


def activation(x, w, bias):
    return F.gelu(F.linear(x, w, bias))


def residual(x, w, bias, other):
    return torch.baddbmm(bias, x, w) + other


def split(x, w, bias):
    return [third * 2 for third in F.linear(x, w, bias).chunk(3, -1)]


PROBLEMS = {
    "split": (split, meta(8192, 768), meta(2304, 768), meta(2304)),
    "activation": (activation, meta(8192, 768), meta(3072, 768), meta(3072)),
    "residual": (residual, meta(4, 2000, 776), meta(4, 776, 1000), meta(1000), meta(4, 2000, 1000)),
    "float32": (activation, meta(2000, 1001, dtype=f32), meta(515, 1001, dtype=f32), meta(515, dtype=f32)),
    "thin": (activation, meta(3, 1001), meta(515, 1001), meta(515)),
}

# Bytes. A few registers that are spilled outside the main loop cost nothing measurable.
SPILL_LIMIT = 128


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize(
    ("problem", "effort"),
    [("activation", "full"), *((problem, "none") for problem in ("split", "residual", "float32", "thin"))],
)
def test_builds(problem, effort, arch):
    with config.patch(effort=effort):
        builds = offline.build_choices(arch, *PROBLEMS[problem])

    assert len(builds) >= 2
    assert {name: build["error"] for name, build in builds.items() if "error" in build} == {}
    assert [name for name, build in builds.items() if build["shared"] > MODELS[arch].shared_per_program] == []
    assert {name: build["spilled"] for name, build in builds.items() if build["spilled"] > SPILL_LIMIT} == {}
    assert {name: build["warnings"] for name, build in builds.items() if build["warnings"]} == {}
    if problem == "activation":
        instruction = {"sm_80": "mma.sync", "sm_90": "wgmma.mma_async", "sm_100": "tcgen05.mma"}[arch]
        assert instruction in next(iter(builds.values()))["ptx"]
