"""Every config builds for each architecture within its shared memory, and the likely winners do not spill."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import triton
from helpers import offline, transformers_parts
from helpers.convolutions import Conv, channels_last
from helpers.support import bf16, f32, kernel_sources, meta, slow
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.wrapper import PythonWrapperCodegen

from inductor_ext import config, testing
from inductor_ext.autotune import task
from inductor_ext.autotune.benchmark import generate
from inductor_ext.problem.device import MODELS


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


@pytest.mark.parametrize("arch", ["sm_90", *slow("sm_80", "sm_100")])
@pytest.mark.parametrize(
    ("problem", "effort"),
    [
        pytest.param("activation", "full", marks=pytest.mark.slow),
        *((problem, "none") for problem in ("split", "residual", "float32", "thin", *CONVOLUTIONS)),
    ],
)
def test_builds(problem, effort, arch):
    with config.patch(effort=effort):
        builds = offline.build_choices(arch, *PROBLEMS[problem], most=None if effort == "full" else 2)

    assert len(builds) >= 2
    assert {name: build["error"] for name, build in builds.items() if "error" in build} == {}
    assert [name for name, build in builds.items() if build["shared"] > MODELS[arch].shared_per_program] == []
    assert {
        name: build["spilled"] for name, build in builds.items() if build["spilled"] > offline.SPILL_LIMIT
    } == {}
    assert {name: build["warnings"] for name, build in builds.items() if build["warnings"]} == {}
    if problem == "activation":
        instruction = {"sm_80": "mma.sync", "sm_90": "wgmma.mma_async", "sm_100": "tcgen05.mma"}[arch]
        assert instruction in next(iter(builds.values()))["ptx"]


@pytest.mark.parametrize(("problem", "count"), [("activation", 4), ("residual", 2)])
@pytest.mark.slow
def test_persistent_tiles_fit_sm_120(problem, count):
    with config.patch(effort="full", _only="^persistent"):
        builds = offline.build_choices("sm_120", *PROBLEMS[problem])
    assert len(builds) == count
    for name, build in builds.items():
        assert build.get("error") is None
        assert MODELS["sm_120"].programs_per_sm(build["shared"]) >= (2 if " 64x" in name else 1), name
        assert (build["spilled"], build["warnings"]) == (0, [])
        assert "cp.async.bulk.tensor" in build["ptx"]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        *((name, 5) for name in ("plain", "gated", "rotary", "int8 gated")),
        *((name, 9000) for name in ("gated", "rotary", "layer norm", "mlp", "int8", "float8", "experts")),
    ],
)
@pytest.mark.slow
def test_the_parts_of_transformers_build(name, rows):
    _, fn, *args = transformers_parts.catalogue(meta, rows)[name]
    with config.patch(mode="force", effort="none"):
        code = testing.generated_code(fn, *args)
    (build,) = offline.build_all("sm_90", kernel_sources(code, "tem"))
    assert "error" not in build
    assert build["shared"] <= MODELS["sm_90"].shared_per_program
    assert (build["spilled"] <= offline.SPILL_LIMIT, build["warnings"]) == (True, [])


DENSE = Conv((64, 128, 56, 56), (128, 128, 3, 3), 2, 1, dtype=bf16)
DEPTHWISE = Conv((64, 128, 56, 56), (128, 1, 3, 3), 1, 1, dtype=bf16)


def training_step(grad, x, weight, depthwise, hidden, linear):
    y, inner = DENSE(x, weight), torch.ops.aten.gelu_backward(hidden @ linear, hidden)
    gradients = [DENSE.gradient(which, grad, x, weight) for which in (0, 1)]
    gradients += [grad.sum((0, 2, 3)), DEPTHWISE.gradient(1, x, x, depthwise), inner, inner.sum(0)]
    return y, torch.var_mean(y.float(), (0, 2, 3)), gradients


@pytest.mark.parametrize(
    ("arch", "only"),
    [
        ("sm_80", ""),
        ("sm_90", "implicit_gemm_tma 128x128x64 2 unrolled|2 looped|dgrad_strided|wgrad|depthwise_nhwc"),
    ],
)
@pytest.mark.slow
def test_the_kernels_of_a_training_step_build(arch, only):
    sizes = (64, 128, 28, 28), DENSE.x, DENSE.weight, DEPTHWISE.weight
    args = *(channels_last(meta(*size)) for size in sizes), meta(16384, 768), meta(768, 768)
    with config.patch(mode="force", effort="none", _only=only):
        code = testing.generated_code(training_step, *args, arch=arch)
    sources = kernel_sources(code, "tem")
    words = "with_column_reduction", "with_bias_grad", ""
    assert [sum(word in source for source in sources) for word in words] == [2, 1, 5]
    for build in offline.build_all(arch, sources):
        assert build.get("error") is None
        assert build["shared"] <= MODELS[arch].shared_per_program


@pytest.mark.parametrize("problem", ["groups", "stem"])
def test_resident_programs_fit_on_an_sm_together(problem):
    """The grid counts on it. One that did not fit would run after the others, and take half as long again."""
    with config.patch(effort="full", _only="in registers"):
        builds = offline.build_choices("sm_90", *CONVOLUTIONS[problem], most=1)
    ((name, build),) = builds.items()
    assert int(name.split()[-1]) * 128 * build["registers"] <= 65536
    assert build["spilled"] == 0


def test_tma_rounds_both_operands_to_tf32():
    fn, *args = CONVOLUTIONS["3x3"]
    with config.patch(effort="none", _only="implicit_gemm_tma"):
        (build,) = offline.build_choices("sm_90", fn, *(arg.float() for arg in args), most=1).values()
    assert re.findall(r"tensormap\.replace\.tile\.elemtype.*, (\w+);", build["ptx"]) == ["0xB"] * 2
    assert (build["spilled"] <= offline.SPILL_LIMIT, build["warnings"]) == (True, [])


def test_indices_are_not_added_two_to_a_register():
    """Triton 3.6 would do that here, and ptxas would get it wrong."""
    with config.patch(effort="full", _only="weight_stationary 64x32x16 in registers 3"):
        (build,) = offline.build_choices("sm_90", *convolution((2, 3, 9, 11), (70, 3, 3, 3))).values()
    assert "add.s16 a1, a1, b1;" in build["ptx"] or not triton.__version__.startswith("3.6")
    assert not re.search(r"\.[su]16x2", build["ptx"])


def test_the_winner_is_not_compiled_again_for_the_graph(monkeypatch):
    """Triton's cache key holds a function's text and the number of its first line."""

    def as_triton_sees_it(source):
        lines = Path(PyCodeCache.write(source)[1]).read_text().splitlines()
        first = next(i for i, line in enumerate(lines) if line.startswith("def "))
        return first, lines[first:-1]

    tuned, conclude = [], task.TuningTask.conclude
    monkeypatch.setattr(
        task.TuningTask,
        "conclude",
        lambda self: (conclude(self), tuned.extend(generate.ours(self.choice).sources)),
    )
    defined, write = [], PythonWrapperCodegen.define_kernel

    def define(wrapper, name, body, *args, **kwargs):
        """Torch 2.16 keeps the source that it builds apart from the one that it prints."""
        kept = getattr(wrapper, "kernel_sources", {}).get(name)
        defined.append(kept[1] if kept else kernel_sources(body)[0])
        write(wrapper, name, body, *args, **kwargs)

    monkeypatch.setattr(PythonWrapperCodegen, "define_kernel", define)
    testing.generated_code(*PROBLEMS["activation"])
    (final,) = defined
    assert as_triton_sees_it(final) == as_triton_sees_it(*tuned)
