"""Transposed convolutions, and the gradients of both kinds."""

import pytest
import torch
from convolutions import Conv, channels_last, picking
from support import assert_same, f32, forced
from support import quarters as q

PLAIN = {
    "3x3": Conv((2, 24, 9, 7), (40, 24, 3, 3), padding=1),
    "1x1": Conv((2, 24, 9, 7), (40, 24, 1, 1)),
    "3x3 by 2": Conv((2, 24, 9, 8), (16, 24, 3, 3), 2, 1),
    "1x1 by 2": Conv((2, 16, 8, 7), (32, 16, 1, 1), 2),
    "patches": Conv((2, 3, 16, 16), (24, 3, 4, 4), 4),
    "uneven steps": Conv((1, 5, 11, 13), (7, 5, 2, 5), (3, 1), (1, 3), (1, 2)),
    "dilated": Conv((2, 8, 10, 10), (8, 8, 3, 3), 1, 1, 2),
    "groups": Conv((2, 24, 6, 6), (36, 8, 3, 3), padding=1),
    "groups by 2": Conv((2, 24, 7, 6), (36, 8, 3, 3), 2, 1),
    "one output a group": Conv((2, 12, 6, 6), (4, 3, 3, 3), padding=1),
    "depthwise": Conv((3, 40, 9, 10), (40, 1, 3, 3), padding=1),
    "depthwise 5x5 by 2": Conv((3, 18, 9, 10), (18, 1, 5, 5), 2, 2),
    "depthwise 1x3 by 3": Conv((2, 7, 9, 11), (7, 1, 1, 3), 3),
    "1-D": Conv((3, 16, 21), (24, 16, 4), 2, 1, last=False),
    "3-D": Conv((2, 8, 5, 4, 6), (8, 8, 3, 1, 2), (2, 1, 2), (1, 0, 0), last=False),
    "channels first": Conv((2, 12, 9, 7), (20, 12, 3, 3), 2, 1, last=False),
    "float32": Conv((2, 8, 9, 7), (16, 8, 3, 3), 2, 1, dtype=f32),
}


def gradients(conv, forward, operands, only="", pick=min):
    """Both, through a cast each. Returns the decisions for them."""
    result = forward(*operands)
    grad = q(*result.shape, dtype=conv.dtype)
    grad = channels_last(grad) if conv.last else grad

    def run(fn):
        leaves = [tensor.float().requires_grad_() for tensor in operands]
        return torch.autograd.grad(fn(*leaves), leaves, grad)

    def cast(x, weight):
        return forward(x.to(conv.dtype), weight.to(conv.dtype))

    wanted = run(cast)
    with forced(only) as made, picking(pick):
        assert_same(run(torch.compile(cast, fullgraph=True, dynamic=False)), wanted)
    return {decision.op.removeprefix("convolution_"): decision for decision in made[1:]}


@pytest.mark.parametrize("pick", [min, max], ids=["first", "last"])
@pytest.mark.parametrize("name", PLAIN)
def test_gradients(name, pick):
    conv = PLAIN[name]
    made = gradients(conv, conv, conv.operands(), pick=pick)
    assert made["data_gradient"].ours and made["weight_gradient"].ours, [
        (it.reason, it.refusals) for it in made.values()
    ]
