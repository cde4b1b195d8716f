import operator

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, INF, assert_same, bf16, compiled, f16, f32, forced, launches, meta
from torch._inductor.utils import run_and_get_code

from inductor_ext import _target, testing
from inductor_ext.lowering.rewrites import attention

sdpa = F.scaled_dot_product_attention
TOKENS = 24


def heads(dtype=bf16, tokens=TOKENS):
    return torch.randn(2, 4, tokens, 64, device=DEVICE, dtype=dtype)


def distance(q):
    steps = torch.arange(TOKENS, device=q.device)
    return steps[:, None] - steps


def updated_from_an_input(q):
    mask = distance(q) >= 0
    mask[-1].logical_and_(q[0, 0, :, 0] > -1)
    return mask


def rewritten(fn, *args):
    """The arguments of the one call of attention, once the rewritten graph has given eager's result."""
    calls = []

    def backend(module, inputs):
        attention.rewrite(module.graph)
        module.recompile()
        (node,) = module.graph.find_nodes(op="call_function", target=sdpa)
        calls.append(node.kwargs)
        return module

    with forced():
        torch.manual_seed(0)
        got = torch.compile(fn, backend=backend, fullgraph=True)(*args)
    torch.manual_seed(0)
    assert_same(got, fn(*args), atol=2e-2, rtol=2e-2)
    return calls[0]


MASKS = {
    "causal": (lambda q: distance(q) >= 0, True),
    "causal, to be added": (lambda q: torch.where(distance(q) >= 0, 0.0, -INF).to(q.dtype), True),
    "causal by the least number": (lambda q: (distance(q) < 0).to(q.dtype) * torch.finfo(q.dtype).min, True),
    "open": (lambda q: (distance(q)[:, :1] >= 0).expand(2, 1, TOKENS, TOKENS), False),
    "a window": (lambda q: distance(q).abs() < 5, None),
    "one key ahead": (lambda q: distance(q) >= -1, None),
    "causal with a soft edge": (lambda q: (distance(q) < 0).to(q.dtype) * -3, None),
    "from an input": (lambda q: (distance(q) >= 0) & (q[0, 0, 0, 0] < 9), None),
    "updated in place": (updated_from_an_input, None),
    "random": (lambda q: (distance(q) >= 0) | (torch.randint(999, (1,), device=q.device) == 0), None),
    "from inexact floats": (lambda q: distance(q).float().exp() >= 1, None),
}


@pytest.mark.parametrize("name", MASKS)
def test_only_a_constant_mask_that_is_causal_or_open_is_dropped(name):
    make, flag = MASKS[name]
    call = rewritten(lambda q, k, v: sdpa(q, k, v, attn_mask=make(q)), heads(), heads(), heads())
    assert (call["attn_mask"] is None, call.get("is_causal")) == (flag is not None, flag)


def test_a_mask_that_is_causal_from_the_last_key_stays():
    def fn(q, k):
        return sdpa(q, k, k, attn_mask=distance(q)[-8:] >= 0)

    assert rewritten(fn, heads(tokens=8), heads())["attn_mask"] is not None


@pytest.mark.parametrize("why", ["float32", "gradient"])
def test_other_calls_are_left_alone(why):
    q = heads(f32) if why == "float32" else heads().requires_grad_()
    assert rewritten(lambda q: sdpa(q, q, q, attn_mask=distance(q) >= 0), q)["attn_mask"] is not None


def test_a_bias_is_made_contiguous_along_the_keys_and_keeps_its_broadcast():
    def fn(q, bias):
        return sdpa(q, q, q, attn_mask=bias.permute(2, 0, 1).expand(2, -1, -1, -1)).view(8, TOKENS, 64)

    mask = rewritten(fn, heads(), torch.randn(TOKENS, TOKENS, 4, device=DEVICE, dtype=bf16))["attn_mask"]
    assert mask.target == "clone"
    assert [
        node.args[1][0] for node in mask.graph.find_nodes(op="call_function", target=operator.getitem)
    ] == [slice(1)]


@pytest.mark.parametrize(("least", "narrowed"), [(0, True), (1, False)])
def test_a_padding_mask_is_not_spread_over_the_queries(least, narrowed):
    def fn(q, padding):
        mask = (distance(q)[:, :1] >= least) & padding[:, None, None]
        return sdpa(q, q, q, attn_mask=mask.expand(2, 1, TOKENS, TOKENS))

    call = rewritten(fn, heads(), torch.rand(2, TOKENS, device=DEVICE) < 0.8)
    assert (call.get("attn_mask").target is operator.getitem) == narrowed


def test_the_query_is_laid_out_so_that_the_heads_join_without_a_copy():
    def fn(q):
        return sdpa(q * 2, q, q).transpose(1, 2).contiguous().view(2, TOKENS, -1)

    assert rewritten(fn, heads())["query"].target == "permute"


def repeated(kv, times):
    return kv[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


@pytest.mark.parametrize(
    ("repeat", "copies"), [(repeated, False), (lambda kv, times: kv.repeat(1, times, 1, 1), True)]
)
def test_heads_that_repeat_in_a_row_are_not_copied(repeat, copies):
    def fn(q, k, v):
        return torch.ops.aten._scaled_dot_product_cudnn_attention(q, repeat(k, 4), repeat(v, 4), None, False)[
            0
        ]

    code = testing.generated_code(fn, meta(2, 8, 128, 64), meta(2, 2, 128, 64), meta(2, 2, 128, 64))
    assert ("pointwise" in launches(code)) == copies


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [bf16, f16])
@pytest.mark.parametrize("hidden", ["-inf", "least", "false"])
def test_a_query_that_sees_no_key_gets_what_eager_gives(hidden, dtype):
    def fn(q, k, v, seen):
        least = -INF if hidden == "-inf" else torch.finfo(dtype).min
        mask = seen if hidden == "false" else torch.where(seen, 0.0, least).to(dtype)
        return sdpa(q, k, v, attn_mask=mask.mT)

    seen = torch.rand(2, 1, TOKENS, TOKENS, device=DEVICE) < 0.7
    seen[..., :3] = False
    args = heads(dtype), heads(dtype), heads(dtype), seen
    got, (code,) = run_and_get_code(compiled, fn, *args)
    assert any("attention" in launch for launch in launches(code))
    assert_same(got, fn(*args), atol=2e-2, rtol=2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["causal", "a window"])
def test_grouped_query_attention_matches_eager(name):
    def fn(q, k, v):
        return sdpa(q, repeated(k, 2), repeated(v, 2), MASKS[name][0](q)).transpose(1, 2).contiguous()

    args = heads(), heads()[:, :2], heads()[:, :2]
    assert_same(compiled(fn, *args), fn(*args), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_whole_compile_under_inference_mode_and_autocast(dynamic):
    def fn(q, bias):
        steps = torch.arange(q.shape[2], device=q.device)
        with torch.autocast(q.device.type, bf16):
            return sdpa(q, q, q, steps[:, None] >= steps), sdpa(q, q, q, bias.mT)

    with torch.inference_mode():
        args = heads(f32), torch.randn(1, 4, TOKENS, TOKENS, device=DEVICE)
        assert_same(compiled(fn, *args, dynamic=dynamic), fn(*args), atol=2e-2, rtol=2e-2)


def test_a_rewrite_that_fails_leaves_the_call_as_it_was(monkeypatch):
    def fn(q):
        return sdpa(q, q, q, distance(q) >= 0)

    monkeypatch.setattr(attention, "_laid_out", lambda *_: 1 / 0)
    monkeypatch.setattr(_target, "forced", lambda: False)
    assert_same(compiled(fn, q := heads()), fn(q))


def test_two_copies_of_the_result_stay_apart():
    def fn(q):
        joined = sdpa(q, q, q, distance(q) >= 0).transpose(1, 2)
        return joined.contiguous().mul_(2), joined.contiguous()

    assert rewritten(fn, heads())["is_causal"]
