"""PyTorch's numeric switches: a test for each row of `docs/numerics.md`."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from helpers import offline
from helpers import transformers_parts as parts
from helpers.convolutions import channels_last
from helpers.support import assert_same, bf16, decisions, f16, f32, forced, kernel_sources, launches, meta
from helpers.support import quarters as q
from torch._inductor import config as inductor_config
from torch._inductor.select_algorithm import extern_kernels

from inductor_ext import _cache, _switches, _target, config, testing
from inductor_ext.autotune.benchmark import tf32
from inductor_ext.lowering.kernel import common

matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn


@contextlib.contextmanager
def set_on(owner, name, value, back=None):
    before = getattr(owner, name) if back is None else back
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def inductor_option(name, value=True):
    if name not in inductor_config._config:
        pytest.skip("it came with a later torch")
    return inductor_config.patch(name, value)


def generated(fn, *args, mode="force", **options):
    with config.patch(mode=mode), decisions() as made, torch.no_grad():
        return testing.generated_code(fn, *args, **options), made


def activated(x, w):
    return F.gelu(F.linear(x, w))


LARGE = meta(8192, 768), meta(3072, 768)
IMAGE = channels_last(meta(16, 64, 28, 28, dtype=f32)), channels_last(meta(64, 64, 3, 3, dtype=f32))


@pytest.mark.parametrize(("setting", "strategy"), [("ieee", "bf16x6"), ("tf32", "pingpong")])
def test_matmuls_precision(setting, strategy):
    with set_on(matmul, "fp32_precision", setting):
        _, (made,) = generated(activated, *(x.float() for x in LARGE))
    assert made.winner.startswith(strategy)


def test_a_precision_that_we_lack_is_left_to_stock(monkeypatch):
    monkeypatch.setattr(_switches, "matmul_precision", lambda: "bfx9")  # setting it takes a GPU that has it
    _, (made,) = generated(activated, *(x.float() for x in LARGE))
    assert (made.ours, made.reason) == (False, "no template computes float32 as 'bfx9'")


@pytest.mark.parametrize(
    ("switch", "rounds"),
    [
        (lambda: set_on(cudnn.conv, "fp32_precision", "tf32"), True),
        (lambda: set_on(cudnn.conv, "fp32_precision", "ieee"), False),
        (lambda: set_on(cudnn, "enabled", False), False),
    ],
)
def test_convolutions_precision(switch, rounds):
    with switch():
        code, _ = generated(F.conv2d, *IMAGE)
    assert (any("tf32" in source for source in kernel_sources(code, "tem")), "if not (" in code) == (
        rounds,
        rounds,
    )


@pytest.fixture
def vendors_calls(monkeypatch):
    """Their names. Ours counts as TF32 on a CPU too, and whether or not the vendor's kernel rounds."""
    monkeypatch.setattr(common, "takes_tf32", lambda output, device, setting: setting == "tf32")
    monkeypatch.setattr(tf32, "_vendor_rounds", lambda group: True)
    called = []

    def counted(name, function):
        return lambda *args, **kwargs: called.append(name) or function(*args, **kwargs)

    for name in ("mm", "convolution", "convolution_data_gradient", "convolution_weight_gradient"):
        monkeypatch.setattr(extern_kernels, name, counted(name, getattr(extern_kernels, name)))
    return called


def with_statistics(x, w):
    y = F.conv2d(x, w).relu()
    return y, y.sum((0, 2, 3))


@pytest.mark.parametrize(
    ("fn", "size", "rewrite"),
    [
        (lambda x, w: F.conv2d(x, w).relu(), (2, 8, 5, 5), ""),
        (lambda x, w: (y := F.conv2d(x, w), y + x.cumsum(1)), (2, 8, 5, 5), ""),
        (with_statistics, (7, 8, 17, 17), "column_reduction"),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_cudnns_tf32_switched_off_after_the_first_call(fn, size, rewrite, dynamic, vendors_calls):
    args = channels_last(q(*size, dtype=f32)), channels_last(q(8, 8, 1, 1, dtype=f32))
    compiled, wanted = torch.compile(fn, dynamic=dynamic), fn(*args)
    with forced("implicit_gemm") as made:
        compiled(*args)
        for setting, calls in (("ieee", ["convolution"]), ("tf32", [])):
            vendors_calls.clear()
            with set_on(cudnn.conv, "fp32_precision", setting):
                assert_same(compiled(*args), wanted)
            assert vendors_calls == calls
    assert len(made) == 1 and (dynamic or rewrite in made[0].winner)


@pytest.mark.parametrize(
    ("owner", "fn", "sizes"),
    [(matmul, torch.mm, [(40, 32), (32, 40)]), (cudnn.conv, F.conv2d, [(2, 8, 5, 5), (8, 8, 3, 3)])],
)
def test_tf32_switched_off_for_a_later_backward_pass(owner, fn, sizes, vendors_calls):
    args = [q(*size, dtype=f32).requires_grad_() for size in sizes]
    compiled, wanted = (
        torch.compile(lambda *args: fn(*args).relu()),
        torch.autograd.grad(fn(*args).relu().sum(), args),
    )
    with forced(), set_on(owner, "fp32_precision", "tf32"):
        torch.autograd.grad(compiled(*args).sum(), args)
        for setting, calls in (("ieee", 2), ("tf32", 0)):
            loss = compiled(*args).sum()
            vendors_calls.clear()
            with set_on(owner, "fp32_precision", setting):
                torch.testing.assert_close(torch.autograd.grad(loss, args), wanted)
            assert len(vendors_calls) == calls


@pytest.mark.gpu
def test_with_tf32_switched_off_later_a_convolution_is_exact():
    x, w = (torch.randn_like(x, device="cuda") for x in IMAGE)
    compiled = torch.compile(lambda x, w: F.conv2d(x, w).relu())
    with forced() as made:
        rounded = compiled(x, w)
        with set_on(cudnn.conv, "fp32_precision", "ieee"):
            exact = compiled(x, w)
    true = F.conv2d(x.double(), w.double()).relu()
    assert made[0].ours and (exact - true).abs().max() < 1e-3 < (rounded - true).abs().max()


@pytest.mark.parametrize(("dtype", "name"), [(bf16, "bf16"), (f16, "fp16")])
def test_split_k(dtype, name):
    args, switch = (
        (meta(8, 8192, dtype=dtype), meta(512, 8192, dtype=dtype)),
        f"allow_{name}_reduced_precision_reduction",
    )
    winners, stamps = [], []
    for setting in (True, False, (False, False)):
        with set_on(matmul, switch, setting, back=True):
            winners.append(generated(activated, *args)[1][0].winner.split()[0])
            stamps.append(_cache.stamp())
    assert winners == ["skinny", "skinny", "simple"]
    assert stamps[0] == stamps[1] != stamps[2]


def test_a_last_wave_is_split_only_where_split_k_is_allowed():
    args, split = (meta(768, 32768), meta(768, 32768)), []
    for setting in (True, (False, False)):
        with set_on(matmul, "allow_bf16_reduced_precision_reduction", setting, back=True):
            split.append(" 2 split" in generated(activated, *args)[1][0].winner)
    assert split == [True, False]


@pytest.mark.parametrize(
    "switch",
    [
        lambda: set_on(matmul, "allow_fp16_accumulation", True),
        lambda: set_on(matmul, "allow_fp16_reduced_precision_reduction", False),
        lambda: set_on(cudnn, "benchmark", True),
    ],
)
def test_a_switch_of_the_vendors_alone_is_tuned_again(switch, clock):
    clock.run()
    before = clock.measurements
    clock.run()
    assert clock.measurements == before
    with switch():
        clock.run()
    assert clock.measurements > before


def test_the_override_of_tf32_is_in_the_cache_key(monkeypatch):
    before = _cache.stamp()
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert _cache.stamp() != before


@pytest.mark.parametrize(
    "switch",
    [
        lambda: inductor_option("deterministic"),
        lambda: set_on(cudnn, "deterministic", True),
        lambda: deterministic_algorithms(),
    ],
)
def test_nothing_is_timed_in_a_deterministic_mode(switch):
    assert _target.may_time()
    with switch():
        assert not _target.may_time()


def with_every_rule(x, w, image):
    return F.linear(x, w).relu(), F.interpolate(image, scale_factor=4, mode="bilinear")


def test_batch_invariant():
    def kernels(**options):
        code, made = generated(with_every_rule, *LARGE, IMAGE[0].half(), **options)
        return [line for line in code.splitlines() if line.startswith("    tmp")], made

    with inductor_option("batch_invariant"):
        (ours, (made,)), (stock, _) = kernels(), kernels(mode="off")
    assert ours == stock != kernels()[0]
    assert "batch_invariant" in made.reason


@pytest.mark.parametrize(
    "option",
    [
        ("emulate_precision_casts",),
        ("numerics", "strict"),
        ("strict_pointwise",),
        ("strict_reduction",),
        ("eager_numerics.division_rounding",),
        ("eager_numerics.disable_ftz",),
        ("eager_numerics.use_pytorch_libdevice",),
        ("strict_signed_zero",),
        ("triton.codegen_upcast_to_fp32", False),
    ],
    ids=lambda option: option[0],
)
def test_pointwise_code_is_stocks(option):
    def fn(x, w):
        return activated(x, w).relu().sigmoid(), x.digamma()

    assert ".approx" in generated(fn, *LARGE)[0]
    with inductor_option(*option):
        code, _ = generated(fn, *LARGE)
    assert sorted(launches(code)) == ["digamma", "template"]
    assert ".approx" not in code


@pytest.mark.parametrize(
    ("option", "meta_data"),
    [
        (("emulate_precision_casts",), "'enable_fp_fusion': False"),
        (("triton.enable_fp_fusion", False), "'enable_fp_fusion': False"),
        (("eager_numerics.disable_ftz",), "'disable_ftz': True"),
    ],
)
def test_an_epilogue_is_built_as_stocks_kernel_would_be(option, meta_data):
    with inductor_option(*option):
        (source,) = kernel_sources(generated(activated, *LARGE)[0])
    assert meta_data in source


def test_an_epilogue_follows_fast_math():
    def code():
        return kernel_sources(generated(lambda x, w: F.linear(x, w).exp(), *LARGE)[0], "tem")[0]

    with inductor_option("use_fast_math"):
        assert "tl_math.exp" in code()
    assert "libdevice.exp" in code()


@pytest.mark.parametrize(
    "option", [("emulate_precision_casts",), ("strict_reduction",), ("numerics", "strict")]
)
def test_eagers_bits_rule_out_other_orders_of_summation(option):
    def fn(x, w, residual, scale, image):
        return parts.then_rms_norm(x, w, residual, scale), F.interpolate(
            image, scale_factor=4, mode="bilinear"
        )

    def changes():
        code, (made,) = generated(
            fn, meta(8192, 768), meta(128, 768), meta(8192, 128), meta(128), IMAGE[0].half()
        )
        return "norm" in made.winner, " >> " in code

    assert changes() == (True, True)
    with inductor_option(*option):
        assert changes() == (False, False)


def test_with_eagers_bits_a_kernel_that_is_one_rounding_off_is_not_kept(clock, monkeypatch):
    def vendor(a, b, out):
        out.copy_(a[:, :24] @ b[:24] + a[:, 24:] @ b[24:])

    monkeypatch.setattr(extern_kernels, "mm", vendor)
    assert clock.run()[0].ours
    with inductor_option("emulate_precision_casts"):
        (made,) = clock.run()
    assert not made.ours and "eager's bits" in made.refusals["tensor_core 64x64x64"]


@pytest.mark.parametrize("arch", ["sm_89", "sm_90"])
def test_float8_sums_leave_the_tensor_cores_unless_they_may_be_fast(arch):
    def float_adds(fast):
        operands = [meta(1024, 4096, dtype=torch.float8_e4m3fn) for _ in "ab"]
        with config.patch(_only="tensor_core 64x64x128"):
            code, _ = generated(
                parts.float8_linear(fast), *operands, meta(dtype=f32), meta(dtype=f32), arch=arch
            )
        (build,) = offline.build_all(arch, kernel_sources(code, "tem"))
        return build["ptx"].count("add.f32") + build["ptx"].count("add.rn.f32")

    assert float_adds(fast=False) >= float_adds(fast=True) + 32  # a thread's share of the tile


@pytest.mark.parametrize(("kind", "left"), [("gemm", "mm"), ("conv", "convolution")])
def test_inductors_lists_of_back_ends(kind, left):
    with inductor_option(f"max_autotune_{kind}_backends", "ATEN"):
        _, made = generated(lambda x, w, *image: (activated(x, w), F.conv2d(*image)), *LARGE, *IMAGE)
    assert [decision.op for decision in made if not decision.ours] == [left]
