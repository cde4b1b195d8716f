"""The cost model's constants for each GPU, and what it may decide where it has not been fitted."""

import dataclasses
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers.convolutions import channels_last
from helpers.support import decisions, f16, f32, matches_eager, meta, quarters
from torch._inductor import config as inductor_config

from inductor_ext import _target, config, testing
from inductor_ext.autotune import extrapolation, tuning
from inductor_ext.problem.device import MODELS, Clocks, Device
from inductor_ext.templates.heuristics import arch
from inductor_ext.templates.matmul import tensor_core
from inductor_ext.testing._fake_gpu import fake_gpu

T4 = Device("Tesla T4", (7, 5), 40, 65536, 65536, 4 << 20, Clocks(1590000, 5001000, 256))
H200 = dataclasses.replace(MODELS["sm_90"], name="NVIDIA H200", clocks=Clocks(1980000, 3201000, 6016))


@pytest.fixture(autouse=True)
def more_gpus(monkeypatch):
    monkeypatch.setitem(MODELS, "T4", T4)
    monkeypatch.setitem(MODELS, "H200", H200)
    arch.of.cache_clear()
    yield
    arch.of.cache_clear()


def change(monkeypatch, capability, **fields):
    changed = dataclasses.replace(arch._BY_CAPABILITY[capability], **fields)
    monkeypatch.setitem(arch._BY_CAPABILITY, capability, changed)


def constants_of(gpu):
    with fake_gpu(gpu):
        device = Device.of(torch.device("cuda", 0))
    return device, arch.of(device)


@pytest.mark.parametrize(("gpu", "follows"), [("sm_80", True), ("sm_90", False)])
def test_an_architecture_is_fitted_without_changing_another(monkeypatch, gpu, follows):
    change(monkeypatch, (8, 0), pointers=arch.Pointers(tensor_core=(((16, 16, 16), 2, 2, 0.5),)))
    with config.patch(mode="force", _only="^tensor_core"), decisions() as made:
        testing.generated_code(torch.mm, meta(512, 512), meta(512, 512), arch=gpu)
    assert (made[0].winner == "tensor_core 16x16x16") == follows


@pytest.mark.parametrize(
    ("gpu", "data_sheet"),
    [
        ("T4", (320, 65, 8.1)),
        ("sm_80", (2039, 312, 19.5)),
        ("sm_86", (600, 125, 31.2)),
        ("sm_89", (864, 362, 91.6)),
        ("sm_120", (1792, 209.5, 104.8)),
    ],
)
def test_rates_are_those_of_the_data_sheet(gpu, data_sheet):
    """It gives GB/s, and TFLOP/s for 16 bits with float32 sums and for float32."""
    device, constants = constants_of(gpu)
    giga = device.sms * device.clocks.sm / 1e6
    rates = constants.memory_bytes * giga, constants.mma_rate * giga / 500, constants.lanes * giga / 500
    assert rates == pytest.approx(data_sheet, rel=0.02)


@pytest.mark.parametrize("gpu", ["sm_90", "H200"])
def test_hopper_keeps_its_fitted_constants(gpu):
    assert constants_of(gpu)[1] == arch.Arch()


@pytest.mark.parametrize("clocks", [Clocks(0, 5001000, 256), Clocks(1590000, 0, 0)])
def test_a_driver_that_reports_no_clock_leaves_the_fitted_bandwidth(clocks):
    assert arch.of(dataclasses.replace(T4, clocks=clocks)).memory_bytes == arch.Arch().memory_bytes


def activation(x, w):
    return F.gelu(F.linear(x, w))


def would_time(gpu, fn, *args, **settings):
    """The estimates of the choices that would be built and timed, over stock's, and the decision."""
    estimates = []

    def note(entry, built, replay):
        estimates.extend(choice.config.cycles / entry.baseline for choice in entry.timed)
        return []

    with (
        mock.patch.object(_target, "may_time", lambda: True),
        mock.patch.object(tuning, "_prepare", note),
        mock.patch.object(tuning, "start"),
        mock.patch.object(extrapolation, "decide"),
        config.patch({"budget": math.inf} | settings),
        decisions() as made,
    ):
        testing.generated_code(fn, *args, arch=gpu)
    return estimates, made[0]


def test_nothing_hopeless_is_built():
    args = meta(4096, 1024, dtype=f16), meta(1024, 1024, dtype=f16)  # only cuBLAS has a T4's tensor cores
    estimates, decision = would_time("T4", activation, *args)
    assert (estimates, decision.reason) == ([], "not tuned: estimated far slower than cuBLAS + pointwise")
    for settings in ({"mode": "force"}, {"effort": "full"}):
        estimates, _ = would_time("T4", activation, *args, **settings)
        assert len(estimates) > 1 and min(estimates) > 10


def test_hopeless_choices_are_left_out_beside_good_ones():
    args = meta(16, 4096, dtype=f32), meta(11008, 4096, dtype=f32)
    forced, auto = (would_time("sm_80", activation, *args, mode=mode)[0] for mode in ("force", "auto"))
    assert auto and max(auto) <= 3 < max(forced)


@pytest.mark.parametrize(("gpu", "timed"), [("sm_80", True), ("sm_90", False)])
def test_cublas_is_known_to_be_unbeaten_only_on_hopper(gpu, timed):
    assert bool(would_time(gpu, torch.mm, meta(4096, 4096), meta(4096, 4096))[0]) == timed


@pytest.mark.parametrize(
    ("gpu", "dynamic", "count"),
    [("sm_89", False, 9), ("sm_89", True, 6), ("sm_90", False, 6), ("sm_90", True, 4)],
)
def test_more_choices_are_timed_where_nothing_was_fitted(gpu, dynamic, count):
    x = meta(8192, 768)
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    assert len(would_time(gpu, activation, x, meta(3072, 768))[0]) == count


def test_a_convolution_in_tf32_is_timed_on_sm_80():
    args = (channels_last(meta(*size, dtype=f32)) for size in ((64, 2048, 7, 7), (512, 2048, 1, 1)))
    assert would_time("sm_80", lambda x, w: F.conv2d(x, w).relu(), *args)[0]


@pytest.mark.parametrize(
    ("gpu", "estimate", "ours"), [("sm_90", 0.9, True), ("sm_80", 0.9, False), ("sm_80", 0.7, True)]
)
def test_an_untimed_kernel_must_promise_more_where_nothing_was_fitted(monkeypatch, gpu, estimate, ours):
    def scripted(problem, epilogue, configs=tensor_core.configs):
        cycles = estimate * problem.stock_cycles(epilogue)
        return [dataclasses.replace(it, cycles=cycles) for it in configs(problem, epilogue)]

    monkeypatch.setattr(tensor_core, "configs", scripted)
    with config.patch(_only="^tensor_core"), decisions() as made:
        testing.generated_code(activation, meta(512, 512), meta(512, 512), arch=gpu)
    assert made[0].ours == ours


@pytest.mark.parametrize("tile", ["128x256x32", "128x128x32", "64x128x32"])
def test_the_persistent_tiles_of_sm_120_give_the_right_results(monkeypatch, tile):
    for capability in arch._BY_CAPABILITY:
        change(monkeypatch, capability, persistent=arch._SMALL_PERSISTENT)
    args = quarters(264, 72), quarters(264, 72)
    matches_eager(lambda x, w: F.linear(x, w).relu(), lambda: args, f"^persistent {tile}")


def test_the_weight_gradient_of_a_large_filter_on_rgb_is_not_left_to_cudnn():
    """cuDNN takes 279 us here on an H200, since it pads the three channels to eight."""

    def gradient(incoming, x, w):
        geometry = [2, 2], [3, 3], [1, 1], False, [0, 0], 1
        return torch.ops.aten.convolution_backward(incoming, x, w, None, *geometry, [False, True, False])[1]

    sizes = (64, 64, 112, 112), (64, 3, 224, 224), (64, 3, 7, 7)
    args = [torch.empty(size, dtype=torch.bfloat16, memory_format=torch.channels_last) for size in sizes]
    assert "triton_tem_fused_wgrad" in testing.generated_code(gradient, *args)


@pytest.mark.parametrize(
    ("image", "filters", "stride"),
    [
        pytest.param((8, 768, 1, 626), (768, 48, 1, 128), 1, id="48 channels in a group"),
        pytest.param((64, 72, 32, 28), (72, 1, 5, 1), 1, id="an oblong depthwise filter"),
        pytest.param((64, 48, 70, 70), (96, 1, 7, 7), 2, id="a channel multiplier"),
    ],
)
def test_a_layer_for_which_cudnn_has_only_a_generic_kernel_is_not_left_to_it(image, filters, stride):
    def layer(x, w):
        return F.conv2d(x, w, stride=stride, groups=image[1] // filters[1])

    with inductor_config.patch(force_layout_optimization=True), _target.over_budget(), decisions() as made:
        testing.generated_code(layer, channels_last(meta(*image)), channels_last(meta(*filters)))
    assert [decision.ours for decision in made] == [True]


@pytest.mark.parametrize("dtype", [f16, f32])
def test_a_patch_embedding_is_not_left_to_cudnn(dtype):
    """In TF32, cuDNN takes 777 us for this one on an H200, where its products alone need 40."""
    with inductor_config.patch(layout_optimization=False), _target.over_budget(), decisions() as made:
        image, filters = meta(64, 3, 224, 224, dtype=dtype), meta(768, 3, 32, 32, dtype=dtype)
        testing.generated_code(lambda x, w: F.conv2d(x, w, stride=32), image, filters)
    assert [decision.ours for decision in made] == [True]
