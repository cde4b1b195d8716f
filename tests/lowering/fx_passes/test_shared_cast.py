"""One cast for all the matmuls that read a float32 tensor."""

import pytest
import torch
import torch.nn.functional as F
from helpers.support import DEVICE, bf16, decisions, f32, matches_eager, meta, rewrites
from helpers.support import quarters as q
from torch.fx import traceback
from torch.fx.experimental.proxy_tensor import make_fx

from inductor_ext import _compat, config, testing
from inductor_ext.lowering.fx_passes.post_grad import shared_cast


def projections(x, *weights):
    with torch.autocast(x.device.type, bf16):
        x = F.rms_norm(x, x.shape[-1:])
        return [F.linear(x, w) for w in weights]


def gated(x, gate, up):
    with torch.autocast(x.device.type, bf16):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)


def count(rows):
    return sum(row.winner == "shared_cast" for row in rows)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("fn", "weights", "pattern"), [(projections, 3, "shared_input"), (gated, 2, "gated_mlp")]
)
def test_the_patterns_apply_under_autocast(fn, weights, pattern, dynamic):
    x = meta(4, 512, 1024, dtype=f32)
    if dynamic:
        torch._dynamo.mark_dynamic(x, 1)
    with torch.no_grad(), config.patch(mode="force"), decisions() as made, rewrites() as rows:
        testing.generated_code(fn, x, *(meta(1024, 1024, dtype=f32) for _ in range(weights)))
    assert count(rows) == (0 if _compat.stock_shares_casts() else weights - 1)
    assert [pattern in decision.winner for decision in made] == [True] * weights


def operands():
    return q(19, 32, dtype=f32), q(32, 32), q(32, 32)


def updated_between(x, w, v):
    first = x.half() @ w
    return first, x.mul_(2).half() @ v


def both_returned(x, w, v):
    one, other = x.half(), x.half()
    return one @ w, other @ v, one, other.view(-1)


def one_updated(x, w, v):
    one, other = x.half(), x.half()
    first = one @ w
    one[torch.arange(2, device=DEVICE)] = 1
    return first, other @ v, one


def far_apart(x, w, v):
    return (y := x.half() @ w @ w @ w @ w), torch.addmm(y, x.half(), v)


@pytest.mark.skipif(_compat.stock_shares_casts(), reason="stock does it by itself")
@pytest.mark.parametrize(
    ("fn", "merges"),
    [
        (lambda x, w, v: (x.half() @ w, x.half().T.T @ v), 1),
        (lambda x, w, v: (x.half() @ w @ w @ w, x.half() @ v), 1),
        (lambda x, w, v: (x.half() @ w, x.bfloat16() @ v.bfloat16()), 0),
        (updated_between, 0),
        (both_returned, 0),
        (one_updated, 0),
        (far_apart, 0),
    ],
)
@torch._inductor.config.patch(reorder_for_locality=False)
def test_only_equal_casts_that_are_near_and_private_merge(fn, merges):
    def make():
        x, w, v = operands()
        return x, torch.eye(32, dtype=w.dtype, device=DEVICE).roll(1, 0), v

    with rewrites() as rows:
        matches_eager(fn, make)
    assert count(rows) == merges


def on_two_streams(x, w, v):
    first = to_half(x) @ w
    with traceback.annotate({"stream": 1}):
        return first, to_half(x) @ v


def written_through_a_view(x, w, v):
    first = to_half(x) @ w
    x[0].mul_(2)
    return first, to_half(x) @ v


def to_half(x):
    return torch.ops.prims.convert_element_type(x, torch.float16)


@pytest.mark.parametrize(
    ("fn", "merges"),
    [
        (lambda x, w, v: (to_half(x) @ w, to_half(x) @ v), True),
        (on_two_streams, False),
        (written_through_a_view, False),
    ],
)
def test_no_cast_is_shared_across_streams_or_writes(fn, merges):
    with traceback.preserve_node_meta():
        graph = make_fx(fn)(*operands()).graph
    first, second = graph.find_nodes(op="call_function", target=shared_cast._CAST)
    assert shared_cast._earlier(second) is (first if merges else None)
