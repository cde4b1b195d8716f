"""A constant mask is dropped from calls that need gradients."""

import contextlib
import functools
import re

import pytest
import torch
import torch.nn.functional as F
from helpers.gpu_attention import as_on_a_gpu
from helpers.support import DEVICE, INF, bf16, f16, f32, f64, forced, rewrites
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.utils import run_and_get_code
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from inductor_ext import _optimisations, config
from inductor_ext.autotune.benchmark import standalone
from inductor_ext.autotune.benchmark.timer import Timing
from inductor_ext.lowering.fx_passes.pre_grad import sdpa as sdpa_pass

sdpa = F.scaled_dot_product_attention
checkpointed = functools.partial(checkpoint, use_reentrant=False)
TOKENS = 16

pytestmark = pytest.mark.filterwarnings("error:inductor_ext", "ignore:Your compiler for AOTAutograd")


@pytest.fixture(autouse=True)
def the_gpus_ops():
    with as_on_a_gpu():
        yield


def operands(dtype=f16):
    return [torch.randn(2, 2, TOKENS, 16, device=DEVICE).to(dtype).requires_grad_() for _ in range(3)]


def causal(ahead=0):
    steps = torch.arange(TOKENS, device=DEVICE)
    return steps[:, None] + ahead >= steps


def spread():
    """Hides nothing, and is not contiguous along the keys, so that stock runs the plain kernel."""
    return causal()[:, :1].expand(TOKENS, TOKENS)


def with_gradients(fn, args):
    result = fn(*args)
    weights = torch.arange(result.numel(), device=DEVICE).sin().view(result.shape).to(bf16).to(result.dtype)
    return result, *torch.autograd.grad(result, [x for x in args if x.requires_grad], weights)


def assert_right(got, fn, args):
    """The result and each gradient are within one rounding of float64's."""
    wide = [x.detach().to(f64).requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in args]
    for ours, true in zip(got, with_gradients(fn, wide), strict=True):
        assert (ours - true).norm() <= torch.finfo(got[0].dtype).eps * true.norm()


def forms(fn, *args):
    """For each call, "causal" or "open" if it lost its mask and otherwise "masked". Checks the gradients."""
    found = []

    def backend(module, inputs):
        sdpa_pass.rewrite(module.graph)
        module.recompile()
        for part in module.modules():
            for node in part.graph.find_nodes(op="call_function", target=sdpa):
                is_causal = node.kwargs.get("is_causal")
                assert is_causal is None or (node.kwargs["attn_mask"] is None and "is_causal" in part.code)
                found.append({None: "masked", True: "causal", False: "open"}[is_causal])
        return aot_autograd(fw_compiler=lambda graph, _: graph)(module, inputs)

    with forced():
        got = with_gradients(torch.compile(fn, backend=backend, fullgraph=True), args)
    assert_right(got, fn, args)
    return found


MASKS = {
    "causal": (lambda q: causal(), "causal"),
    "causal, to be added": (lambda q: torch.where(causal(), 0.0, -INF).to(q.dtype), "causal"),
    "open": (lambda q: causal(TOKENS), "open"),
    "one key ahead": (lambda q: causal(1), "masked"),
    "from an input": (lambda q: causal() & (q[0, 0, 0, 0] < 9), "masked"),
    "learned": (lambda q: torch.where(causal(), q[0, 0], -INF), "masked"),
    "padding": (lambda q: (q[:, :1, :1] < 9).expand(2, 1, TOKENS, TOKENS), "masked"),
}


@pytest.mark.parametrize("name", MASKS)
def test_only_a_constant_mask_that_is_causal_or_open_is_dropped(name):
    make, form = MASKS[name]
    assert forms(lambda q, k, v: sdpa(q, k, v, make(q)), *operands()) == [form]


def layer(x, mask):
    return x + sdpa(x * 0.5, x, x, mask[:, :TOKENS])


def three_layers(x):
    mask = causal()
    return checkpointed(layer, x, mask) + checkpointed(layer, x.flip(1), mask) + layer(x.flip(2), mask)


def filled_outside(x):
    mask = causal()
    mask.data[-1].logical_and_(torch.arange(TOKENS, device=DEVICE) > x[0, 0, 0, 0].abs())
    return checkpointed(layer, x, mask)


def filled_through_a_result(x):
    mask = causal()
    x, row = checkpointed(lambda x, mask: (x * 0.5, mask[-1]), x, mask)
    row.data.logical_and_(torch.arange(TOKENS, device=DEVICE) > x[0, 0, 0, 0].abs())
    return layer(x, mask)


KEEP_CUDNNS = functools.partial(
    create_selective_checkpoint_contexts, [torch.ops.aten._scaled_dot_product_cudnn_attention.default]
)
CHECKPOINTS = {
    "a shared mask": (three_layers, ["causal"] * 3),
    "made inside": (lambda x: checkpointed(lambda x: layer(x, causal()), x), ["causal"]),
    "nested": (lambda x: checkpointed(lambda mask: checkpointed(layer, x, mask), causal()), ["causal"]),
    "filled outside": (filled_outside, ["masked"]),
    "filled through a result": (filled_through_a_result, ["masked"]),
    "selective": (lambda x: checkpointed(layer, x, causal(), context_fn=KEEP_CUDNNS), ["masked"]),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_mask_is_followed_into_checkpoints(name):
    fn, wanted = CHECKPOINTS[name]
    assert forms(fn, operands()[0]) == wanted


def query_updated_later(q, k, v):
    q = q * 0.5
    return sdpa(q, k, v, spread()) + q.mul_(2)


@pytest.mark.parametrize(
    ("fn", "form"),
    [
        (lambda q, k, v: sdpa(q, k, v, spread()) * 2, "open"),
        (lambda q, k, v: sdpa(q, k, v, spread()).mul_(2) + 1, "masked"),
        (query_updated_later, "masked"),
        (lambda q, k, v: sdpa(q, k, v, spread()).flatten(2), "masked"),
    ],
    ids=["left as it is", "result updated", "query updated", "result returned"],
)
def test_a_fused_kernel_is_brought_only_if_nothing_can_write_what_it_saves(fn, form):
    assert forms(fn, *operands()) == [form]


@torch._dynamo.config.patch(trace_autograd_ops=True)
def test_a_second_derivative_keeps_the_plain_kernel():
    def fn(x):
        y = x * 0.5
        energy = sdpa(y * 1, y * 2, y * 3, spread()).square().sum()
        (slope,) = torch.autograd.grad(energy, y, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), y)[0]

    def backend(module, inputs):
        sdpa_pass.rewrite(module.graph)
        module.recompile()
        return module

    x = operands(bf16)[0]
    with forced():
        got = torch.compile(fn, fullgraph=True, backend=backend)(x)
    assert torch.equal(got, fn(x))


def test_the_result_keeps_its_strides_under_another_kernel():
    def fn(q, k, v):
        return sdpa(q, k, v, causal()[None]).transpose(1, 2).view(2, TOKENS, -1) * 2

    def exact(q, k, v):  # in float64 the plain kernel runs, whose result cannot be viewed so
        return sdpa(q, k, v, causal()).transpose(1, 2).flatten(2) * 2

    assert forms(lambda *args: (exact if args[0].dtype == f64 else fn)(*args), *operands()) == ["causal"]


def test_a_chosen_kernel_stays():
    def fn(q, k, v):
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return sdpa(q, k, v, causal()) * 2

    args = operands()
    with forced(), rewrites() as made:
        got, codes = run_and_get_code(with_gradients, torch.compile(fn, fullgraph=True), args)
    assert_right(got, fn, args)
    assert [row.winner for row in made if row.ours] == ["sdpa_mask"]
    assert [name for name, _ in kernels(codes)] == ["efficient_attention", "efficient_attention_backward"]


def kernels(codes):
    """The name of each attention op in the code, and whether it is told to be causal."""
    calls = re.findall(r"= torch\.ops\.aten\._scaled_dot_product_(\w+)\.default\((.*)", "".join(codes))
    return [(name, bool(re.search(r"0\.0, True", arguments))) for name, arguments in calls]


@pytest.fixture
def tuned(clock):
    """Compiles with scripted times. Gives the row, and the attention ops of the graph."""

    def run(fn, args, ours=50, around=contextlib.nullcontext):
        def call(*args):
            with around():
                return torch.compile(fn, fullgraph=True)(*args)

        clock.times = lambda name: Timing(*[ours if name == "sdpa_mask" else 100] * 2, 10)
        others = tuple(name for name in _optimisations.NAMES if name != "sdpa_mask")
        with config.patch(mode="auto", effort="quick", disable=others), rewrites() as made:
            got, codes = run_and_get_code(with_gradients, call, args)
        assert_right(got, fn, args)
        (row,) = made
        return row, kernels(codes)

    return run


@pytest.mark.parametrize("ours", [50, 160])
def test_both_passes_are_timed_and_the_mask_is_dropped_only_if_that_is_no_slower(tuned, monkeypatch, ours):
    timed, load = [], standalone.load
    monkeypatch.setattr(standalone, "load", lambda it: load(timed.append(kernels([it.code])) or it))
    q, k, v = operands()
    row, ran = tuned(lambda q, k, v: sdpa(q, k, v, causal()), [q, k.detach(), v], ours)
    masked, dropped = ([("cudnn_attention", it), ("cudnn_attention_backward", it)] for it in (False, True))
    assert sorted(timed) == [masked, dropped]
    assert row.times == {"stock": 100, "sdpa_mask": ours}
    assert (row.ours, ran) == ((True, dropped) if ours == 50 else (False, masked))


def test_the_timed_passes_leave_no_cudnn_plan_for_the_models_own_strides(tuned, monkeypatch):
    seen, trace = [], standalone.trace
    monkeypatch.setattr(standalone, "trace", lambda fn, its: seen.append(its[0].stride) or trace(fn, its))
    q, k, v = operands()
    row, _ = tuned(lambda q, k, v: sdpa(q, k, v, causal()), [q, k, v])
    assert row.ours and seen and q.stride() not in seen


def test_a_wrong_gradient_keeps_the_mask(tuned, monkeypatch):
    def wrong_only_in_the_gradient(change, call, tensors, dtype):
        return {"key": tensors["key"] * 2 - tensors["key"].detach()} if change.arguments else {}

    monkeypatch.setattr(sdpa_pass.Change, "operands", wrong_only_in_the_gradient)
    with pytest.warns(UserWarning, match="dropped sdpa_mask"):
        row, ran = tuned(lambda q, k, v: sdpa(q, k, v, causal()), operands())
    assert not row.ours and not any(is_causal for _, is_causal in ran)


def test_a_checkpoint_is_tuned_under_the_autocast_round_it(tuned):
    """Stock runs the plain kernel, so the float32 gradients of the two sides differ by 16-bit roundings."""

    def fn(q, k, v):
        with torch.autocast(DEVICE, bf16):
            return checkpointed(lambda *args: sdpa(*args) * 2, q, k, v, spread())

    row, ran = tuned(fn, operands(f32))
    assert row.margin == 2 and ran[-1] == ("cudnn_attention_backward", False)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_tuning_is_not_seen_by_the_users_hooks_or_by_anomaly_mode(tuned):
    saved = []
    hooks = functools.partial(
        torch.autograd.graph.saved_tensors_hooks, lambda x: saved.append(type(x)) or x, lambda x: x
    )
    with torch.autograd.detect_anomaly():
        row, _ = tuned(lambda q, k, v: sdpa(q, k, v, causal()), operands(), around=hooks)
    assert row.ours and set(saved) == {torch.Tensor}


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_llama_of_transformers_is_trained_without_its_mask(checkpoints):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    settings = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, use_cache=False, **sizes)
    model, tokens = transformers.LlamaModel(settings).to(DEVICE).train(), torch.randint(50, (2, TOKENS))
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def backend(module, inputs):
        sdpa_pass.rewrite(module.graph)
        module.recompile()
        code = "".join(part.code for part in module.modules())
        dropped.append(code.count("attn_mask = None"))
        return aot_autograd(fw_compiler=lambda graph, _: graph)(module, inputs)

    def gradients(fn, half):
        def hidden(*_):
            with torch.autocast(DEVICE, bf16, enabled=half):
                return fn(tokens.to(DEVICE)).last_hidden_state

        return torch.cat([x.flatten() for x in with_gradients(hidden, list(model.parameters()))[1:]])

    dropped = []
    # Some releases of transformers set a global in each layer, which would break the graph at a checkpoint.
    with forced(), torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        ours = gradients(torch.compile(model, backend=backend, fullgraph=True), True)
    eager, exact = gradients(model, True), gradients(model, False)
    assert dropped == [2]
    assert (ours - exact).norm() <= 2 * (eager - exact).norm()
