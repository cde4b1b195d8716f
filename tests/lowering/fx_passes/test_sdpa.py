import operator
import re

import pytest
import torch
import torch.nn.functional as F
from helpers.attention import ATTENTION
from helpers.gpu_attention import as_on_a_gpu
from helpers.support import (
    DEVICE,
    INF,
    assert_same,
    bf16,
    compiled,
    f16,
    f32,
    forced,
    launches,
    meta,
    rewrites,
)

from inductor_ext import _target, config, testing
from inductor_ext.lowering.fx_passes.pre_grad import constants, masks
from inductor_ext.lowering.fx_passes.pre_grad import sdpa as sdpa_pass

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
    (call,) = all_rewritten(fn, *args)
    return call


def all_rewritten(fn, *args):
    """The arguments of each call of attention, once the rewritten graph has given eager's result."""
    calls = []

    def backend(module, inputs):
        sdpa_pass.rewrite(module.graph)
        module.recompile()
        calls.extend(node.kwargs for node in module.graph.find_nodes(op="call_function", target=sdpa))
        return module

    with forced():
        torch.manual_seed(0)
        got = torch.compile(fn, backend=backend, fullgraph=True)(*args)
    torch.manual_seed(0)
    assert_same(got, fn(*args), atol=2e-2, rtol=2e-2)
    return calls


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


@pytest.mark.parametrize("training", [False, True])
def test_float32_is_left_alone(training):
    q = heads(f32).requires_grad_(training)
    assert rewritten(lambda q: sdpa(q, q, q, attn_mask=distance(q) >= 0), q)["attn_mask"] is not None


def test_a_bias_is_made_contiguous_along_the_keys_and_keeps_its_broadcast():
    def fn(q, bias):
        return sdpa(q, q, q, attn_mask=bias.permute(2, 0, 1).expand(2, -1, -1, -1)).view(8, TOKENS, 64)

    mask = rewritten(fn, heads(), torch.randn(TOKENS, TOKENS, 4, device=DEVICE, dtype=bf16))["attn_mask"]
    assert mask.target == "clone"
    assert [
        node.args[1][0] for node in mask.graph.find_nodes(op="call_function", target=operator.getitem)
    ] == [slice(1)]


@pytest.mark.parametrize(
    ("then", "reordered"),
    [(lambda y, w: F.linear(y.view(2, TOKENS, -1), w), True), (lambda y, w: y * 2, False)],
)
def test_the_query_is_laid_out_by_token_only_where_that_spares_a_kernel(then, reordered):
    def fn(q, w):
        return then(sdpa(q * 2, q, q).transpose(1, 2).contiguous(), w)

    call = rewritten(fn, heads(), torch.eye(256, device=DEVICE, dtype=bf16))
    assert ("query" in call and call["query"].target == "permute") == reordered


@torch.library.custom_op("test_attention::hide", mutates_args=["mask"])
def hide(mask: torch.Tensor, padding: torch.Tensor) -> None:
    mask.masked_fill_(padding, -INF)


FILLS = {
    "not at all": lambda mask, padding: mask + padding,
    "through data": lambda mask, padding: mask.data.masked_fill_(padding, -INF),
    "through a view of it": lambda mask, padding: mask.detach().T.masked_fill_(padding[:, None], -INF),
    "as out": lambda mask, padding: torch.add(mask, padding * -30.0, out=mask),
    "by foreach": lambda mask, padding: torch._foreach_add_([mask], [padding * -30.0]),
    "by a custom op": hide,
    "as running statistics": lambda mask, padding: F.batch_norm(
        padding.expand(2, -1).to(mask.dtype) * -99, mask[0], torch.ones_like(mask[0]), training=True
    ),
}


@pytest.mark.parametrize("how", FILLS)
def test_a_mask_that_is_filled_in_place_is_no_constant(how):
    def fn(q, padding):
        mask = torch.zeros(TOKENS, TOKENS, dtype=q.dtype, device=q.device)
        FILLS[how](mask, padding)
        return sdpa(q, q * 0.25, q, attn_mask=mask)

    call = rewritten(fn, heads(), torch.arange(TOKENS, device=DEVICE) >= 5)
    assert (call["attn_mask"] is None) == (how == "not at all")


def test_positions_that_other_ops_read_still_make_a_constant():
    def fn(q, table, cache):
        steps = torch.arange(TOKENS, device=q.device)
        cache.index_copy_(2, steps, q + F.embedding(steps, table))
        return sdpa(q, cache, cache, attn_mask=steps[:, None] >= steps)

    assert rewritten(fn, heads(), heads()[0, 0], heads())["is_causal"]


@pytest.mark.parametrize(("scale", "dropped"), [(0.3, True), (0.0, False), (-0.2, False), (1e-60, False)])
def test_a_causal_mask_is_dropped_only_with_a_positive_scale(scale, dropped):
    call = rewritten(lambda q: sdpa(q, q, q, attn_mask=distance(q) >= 0, scale=scale), heads())
    assert (call["attn_mask"] is None) == dropped


@pytest.mark.parametrize(
    ("change", "dropped"),
    [
        (lambda q, y: y.relu_(), True),
        (lambda q, y: y[:1].squeeze_(0), False),
        (lambda q, y: y.transpose_(1, 2), False),
        (lambda q, y: y + q.unsqueeze_(0), False),
    ],
)
def test_an_example_whose_form_changes_later_is_not_trusted(change, dropped):
    def fn(x):
        q = x * 0.5
        return change(q, sdpa(q, x, x, attn_mask=distance(x) >= 0))

    assert (rewritten(fn, heads())["attn_mask"] is None) == dropped


def test_a_constant_mask_is_computed_on_the_cpu_whatever_device_it_names():
    def fn(q):
        return sdpa(q, q, q, attn_mask=torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril().to(DEVICE))

    assert rewritten(fn, heads())["is_causal"]


@pytest.mark.parametrize(
    ("size", "dtype", "start", "copied"),
    [
        ((TOKENS, TOKENS), bf16, 0, True),
        ((TOKENS, TOKENS), torch.bool, 8, True),
        ((TOKENS, TOKENS), f32, 0, False),
        ((1, TOKENS), bf16, 0, False),
        ((TOKENS, TOKENS), bf16, 4, False),
    ],
    ids=["2-D", "boolean", "wider than the query", "one column", "unaligned heads"],
)
def test_a_mask_is_copied_only_for_a_kernel_that_can_read_all(size, dtype, start, copied):
    def fn(wide, mask):
        q = wide[..., start : start + 32]
        return sdpa(q, q, q, attn_mask=mask[..., 0].T)

    args = heads(), torch.randn(*size, 2, device=DEVICE).sub(1).relu().to(dtype)
    assert (rewritten(fn, *args)["attn_mask"].target == "clone") == copied
    if copied:
        assert_same(compiled(fn, *args), fn(*args), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize(("between", "copies"), [(torch.neg, 1), (torch.neg_, 2)])
def test_layers_share_the_copy_of_a_mask_that_stays_as_it_is(between, copies):
    def fn(q, bias):
        mask = (bias * 2).T
        y = sdpa(q, q, q, attn_mask=mask)
        between(mask)
        return sdpa(y, q, q, attn_mask=mask)

    calls = all_rewritten(fn, heads(), torch.randn(TOKENS, TOKENS, device=DEVICE, dtype=bf16))
    assert len({call["attn_mask"] for call in calls}) == copies


def masked(bias, low=-9.0):
    places = torch.arange(TOKENS, device=DEVICE)
    seen = (places[:, None] >= places[None, :]).view(1, 1, TOKENS, TOKENS)
    return torch.where(seen, bias, low).transpose(2, 3)


@pytest.mark.parametrize(
    ("second_mask", "copies"),
    [
        (masked, 1),
        (lambda bias: masked(bias, -1.0), 2),
        (lambda bias: masked(bias.neg_()), 2),
        (lambda bias: masked(bias).neg_(), 2),
    ],
    ids=["equal", "another number", "its input is updated", "it is updated"],
)
def test_layers_that_each_make_the_same_mask_share_its_copy(second_mask, copies):
    """As T5's do. Inductor would store the copies of several layers at once."""

    def fn(q, table):
        bias = table * 2
        y = sdpa(q, q, q, attn_mask=masked(bias))
        return sdpa(y, q, q, attn_mask=second_mask(bias))

    calls = all_rewritten(fn, heads(), torch.randn(TOKENS, TOKENS, device=DEVICE, dtype=bf16))
    assert [call["attn_mask"].target for call in calls] == ["clone", "clone"]
    assert len({call["attn_mask"] for call in calls}) == copies


def test_very_low_numbers_in_a_mask_keep_their_order():
    def fn(q, mask):
        return sdpa(q, q, q, attn_mask=mask.T)

    mask = torch.finfo(bf16).min / torch.randint(2, 4, (TOKENS, TOKENS), device=DEVICE).to(bf16)
    assert rewritten(fn, heads(), mask)["attn_mask"].target == "clone"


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

    with config.patch(disable=ATTENTION):
        code = testing.generated_code(fn, meta(2, 8, 128, 64), meta(2, 2, 128, 64), meta(2, 2, 128, 64))
    assert ("pointwise" in launches(code)) == copies


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_key_that_is_cast_after_its_repeat_is_cast_once(dynamic):
    def fn(q, k, v):
        torch._check(k.shape[0] == v.shape[0])
        k, v = repeated(k, 4).to(q.dtype), repeated(v, 4)
        return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, False)[0]

    args = meta(3, 8, 128, 64), meta(3, 2, 128, 64, dtype=f32), meta(3, 2, 128, 64)
    for x in args if dynamic else ():
        torch._dynamo.mark_dynamic(x, 0)
    with config.patch(disable=ATTENTION):
        code = testing.generated_code(fn, *args)
    assert launches(code).count("pointwise") == 1
    assert re.findall(r"empty_strided_cuda\(\(\w+, (\d+), 128, 64\).*torch\.(\w+)", code) == [
        ("2", "bfloat16")
    ]


@pytest.mark.parametrize(("start", "width", "copies"), [(8, 80, False), (4, 80, True), (8, 76, True)])
def test_unaligned_heads_keep_their_copy(start, width, copies):
    def fn(q, wide):
        kv = repeated(wide[..., start : start + 64], 4)
        return torch.ops.aten._scaled_dot_product_cudnn_attention(q, kv, kv, None, False)[0]

    with config.patch(disable=ATTENTION):
        code = testing.generated_code(fn, meta(2, 8, 128, 64), meta(2, 2, 128, width))
    assert ("pointwise" in launches(code)) == copies


@torch._inductor.config.patch(reorder_for_locality=False)
def test_heads_that_a_concatenation_holds_at_an_odd_offset_are_copied():
    def fn(q, k, edge):
        k = k.cumsum(-1) / 4
        whole, kv = torch.cat([edge.cumsum(-1), k, edge.cumsum(-2)], -1), repeated(k, 4)
        return whole, torch.ops.aten._scaled_dot_product_cudnn_attention(q, kv, kv, None, False)[0]

    # With these sizes Inductor would pad the copy's strides.
    code = testing.generated_code(fn, meta(2, 8, 33, 32), meta(2, 2, 33, 32), meta(2, 2, 33, 4))
    (inside,) = re.findall(r"(buf\d+) = reinterpret_tensor.*, 4\)  # alias", code)
    assert not re.search(rf"cudnn_attention\.default.*\b{inside}\b", code)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [bf16, f16])
@pytest.mark.parametrize("hidden", ["-inf", "least", "false"])
@pytest.mark.parametrize("disable", [(), ATTENTION], ids=["our kernel", "stock's"])
def test_a_query_that_sees_no_key_gets_what_eager_gives(disable, hidden, dtype):
    def fn(q, k, v, seen):
        least = -INF if hidden == "-inf" else torch.finfo(dtype).min
        mask = seen if hidden == "false" else torch.where(seen, 0.0, least).to(dtype)
        return sdpa(q, k, v, attn_mask=mask.mT)

    seen = torch.rand(2, 1, TOKENS, TOKENS, device=DEVICE) < 0.7
    seen[..., :3] = False
    args = heads(dtype), heads(dtype), heads(dtype), seen
    with as_on_a_gpu(), forced(), config.patch(disable=disable), rewrites() as made:
        got = torch.compile(fn)(*args)
    assert any(row.winner.startswith("sdpa_mask" if disable else "attention") for row in made)
    assert_same(got, fn(*args), atol=2e-2, rtol=2e-2)


def test_a_query_that_sees_no_key_of_a_mask_that_is_computed_in_the_graph():
    def fn(q, k, v, bias, seen):
        return sdpa(q, k, v, bias.permute(2, 0, 1)[None] + (~seen).to(bias.dtype) * -1e10)

    seen = torch.ones(2, 1, 24, 24, dtype=torch.bool, device=DEVICE).tril()
    seen[0, ..., :5] = False
    args = (
        *torch.randn(3, 2, 4, 24, 32, device=DEVICE).to(bf16),
        torch.randn(24, 24, 4, device=DEVICE).to(bf16),
    )
    with forced(), config.patch(disable=ATTENTION), rewrites() as made:
        got = torch.compile(fn)(*args, seen)
    assert any("sdpa_mask" in row.winner for row in made)
    assert_same(got, fn(*args, seen), atol=2e-2, rtol=2e-2)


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
        for x, dims in zip(args, ([2], [2, 3]) if dynamic else (), strict=False):
            torch._dynamo.maybe_mark_dynamic(x, dims)
        assert_same(compiled(fn, *args, dynamic=None), fn(*args), atol=2e-2, rtol=2e-2)


def test_a_rewrite_that_fails_leaves_the_call_as_it_was(monkeypatch):
    def fn(q):
        return sdpa(q, q, q, distance(q) >= 0)

    monkeypatch.setattr(sdpa_pass, "laid_out", lambda *_: 1 / 0)
    monkeypatch.setattr(_target, "forced", lambda: False)
    with forced(), pytest.warns(UserWarning, match="rewriting the graph failed: ZeroDivisionError"):
        assert_same(torch.compile(fn)(q := heads()), fn(q))


def test_two_copies_of_the_result_stay_apart():
    def fn(q):
        joined = sdpa(q, q, q, distance(q) >= 0).transpose(1, 2)
        return joined.contiguous().mul_(2), joined.contiguous()

    assert rewritten(fn, heads())["is_causal"]


def test_a_constant_mask_is_computed_once_for_each_program(monkeypatch, tmp_path):
    computed, evaluate = [], constants._evaluate
    monkeypatch.setattr(constants, "_evaluate", lambda nodes: computed.append(1) or evaluate(nodes))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    seen = []
    for least in (0, 0, -1):
        torch._dynamo.reset()
        call = rewritten(lambda q, least=least: sdpa(q, q, q, distance(q) >= least), heads())
        seen.append((call.get("is_causal", False), len(computed)))
    assert seen == [(True, 1), (True, 1), (False, 2)]


def test_a_mask_from_a_function_that_dynamo_does_not_trace_is_not_cached():
    least = [0]

    @torch._dynamo.allow_in_graph
    def visible(steps):
        return steps >= least[0]

    for least[0], causal in ((0, True), (-1, False)):
        torch._dynamo.reset()
        assert (
            rewritten(lambda q: sdpa(q, q, q, visible(distance(q))), heads()).get("is_causal", False)
            == causal
        )


@pytest.mark.parametrize("additive", [False, True])
def test_each_block_of_a_long_mask_is_checked(additive):
    def form(seen):
        return masks._form(torch.where(seen, 0, -INF) if additive else seen, 300, 300)

    causal, every = torch.ones(2, 1, 300, 300).bool().tril(), torch.ones(300, 300).bool()
    assert (form(causal), form(every), form(every[0]), form(causal[0, 0, 0])) == (
        "causal",
        "open",
        "open",
        "other",
    )
    for row, key in [(200, 127), (127, 128), (3, 299), (299, 0)]:  # on either side of the diagonal's blocks
        flipped = causal.clone()
        flipped[1, 0, row, key] = key > row
        assert form(flipped) == "other"
    causal[1, 0, 298, 299], every[299, 0] = True, False
    assert (form(causal), form(every)) == ("other", "other")
