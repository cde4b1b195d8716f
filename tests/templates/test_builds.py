"""Every config builds for each architecture within its shared memory, and the likely winners do not spill."""

import offline
import pytest
import torch
import torch.nn.functional as F
from convolutions import channels_last
from support import f32, meta

from inductor_ext import config
from inductor_ext.templates.device import MODELS


def activation(x, w, bias):
    return F.gelu(F.linear(x, w, bias))


def residual(x, w, bias, other):
    return torch.baddbmm(bias, x, w) + other


def split(x, w, bias):
    return [third * 2 for third in F.linear(x, w, bias).chunk(3, -1)]


def convolution(image, filters, stride=1):
    def block(x, w, mean, variance):
        y = F.conv2d(x, w, None, stride, filters[-1] // 2, 1, image[1] // filters[1])
        return F.batch_norm(y, mean, variance).relu()

    return (
        block,
        channels_last(meta(*image)),
        channels_last(meta(*filters)),
        *[meta(filters[0]) for _ in "mv"],
    )


CONVOLUTIONS = {
    "3x3": convolution((64, 128, 56, 56), (128, 128, 3, 3), stride=2),
    "small map": convolution((1, 512, 7, 7), (512, 512, 3, 3)),
    "stem": convolution((64, 3, 224, 224), (64, 3, 7, 7), stride=2),
    "groups": convolution((64, 128, 56, 56), (128, 4, 3, 3)),
    "depthwise": convolution((64, 240, 28, 28), (240, 1, 5, 5)),
}
PROBLEMS = CONVOLUTIONS | {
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
    [
        ("activation", "full"),
        *((problem, "none") for problem in ("split", "residual", "float32", "thin", *CONVOLUTIONS)),
    ],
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
