"""The mean over a channels-last image, as pointwise kernels that each add up a short run of pixels.

Stock's reduction across such pixels keeps few loads in flight. It also takes batch norm and the activation
from the convolution before it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import config as inductor_config
from torch._inductor import ir
from torch._inductor.lowering import div, permute, range_mask_high, sum_, to_dtype, view
from torch._inductor.virtualized import V, ops
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import CeilDiv

from inductor_ext._sizes import hint
from inductor_ext.autotune import region_tuner
from inductor_ext.autotune.region import Candidate, Region
from inductor_ext.fusion import pending
from inductor_ext.problem.dtypes import HALVES
from inductor_ext.problem.partial_sums import IMAGE_SUMS

from . import _users

_MEAN = torch.ops.aten.mean.dim

_LARGE = 1 << 21  # elements. With fewer, a launch more could cost what this gains.
_LONGEST_RUN = 64  # loads of one thread
# Times stock's time for the mean alone. Ours also lets the convolution before it keep its epilogue, which
# saves a pass that reads and writes the whole image.
_LIMIT = 1.5


def _runs(pixels: int) -> list[int] | None:
    """Splits a count into short factors, the largest first. None if it has too large a prime factor."""
    run = max(run for run in range(1, _LONGEST_RUN + 1) if pixels % run == 0)
    if run in (1, pixels):
        return [run] if run == pixels else None
    rest = _runs(pixels // run)
    return rest and [run, *rest]


def _even_run(pixels: int) -> int:
    """The length of the fewest runs that cover this count, with the least left over."""
    return math.ceil(pixels / math.ceil(pixels / _LONGEST_RUN))


def _suits(x: ir.TensorBox, axes: Any) -> bool:
    size = x.get_size()
    return (
        V.graph.is_inference
        and V.graph.layout_opt
        and x.get_dtype() in (*HALVES, torch.float32)
        and len(size) == 4
        and sorted(axis % 4 for axis in axes or ()) == [2, 3]
        and size[1].is_Integer
        and not free_unbacked_symbols(size[2:])
        and hint(x.get_numel()) >= _LARGE
        and (not (pixels := size[2] * size[3]).is_Integer or bool(_runs(int(pixels))))
        and pending.follows_a_pending_op(x)
    )


def _lower(
    stock: Callable[..., Any], x: ir.TensorBox, axes: Any = None, keepdim: bool = False, **named: Any
) -> Any:
    node = _users.node_for("pooling", _MEAN, x)
    if node and not named.get("dtype") and _suits(x, axes):
        pixels = sympy.prod(x.get_size()[2:])
        run = None if pixels.is_Integer else _even_run(hint(pixels))
        if region_tuner.choose(_region(node, run)):
            return view(_mean(run, x), [*x.get_size()[:2], *[1, 1] * keepdim])
    return stock(x, axes, keepdim, **named)


def _region(node: Node, run: int | None) -> Region:
    return Region(
        node,
        [_users.example_in(torch.channels_last, node.all_input_nodes[0].meta["val"])],
        lambda x: x.mean((2, 3)),
        [Candidate("pooling", functools.partial(_mean, run), is_lowering=True)],
        arguments=run is None,
        limit=_LIMIT,
        needs_timing=run is not None,
    )


def _mean(run: int | None, x: ir.TensorBox) -> ir.TensorBox:
    """`run` is the length of the runs of a dynamic image. Those of a static one are factors of its size."""
    images, channels, height, width = x.get_size()
    x.realize()
    last = permute(ir.ExternKernel.require_channels_last(x), [0, 2, 3, 1])
    pixels = view(last, [images, count := height * width, channels])
    if run is None:
        means = div(_sum_by_factors(pixels), int(count))
    else:
        divisor = ir.IndexingConstant(index=count, dtype=torch.float32, device=x.get_device())
        means = div(_sum_by_masked_runs(pixels, run), ir.ExpandView.create(divisor, [images, channels]))
    return view(to_dtype(means, x.get_dtype()), [images, channels])


def _sum_by_factors(sums: ir.TensorBox) -> ir.TensorBox:
    images, left, channels = sums.get_size()
    with inductor_config.patch(unroll_reductions_threshold=_LONGEST_RUN + 1):
        for stage, run in enumerate(_runs(int(left)) or ()):
            left //= run
            sums = sum_(to_dtype(view(sums, [images, run, left, channels]), torch.float32), [1])
            name = sums.realize()
            if stage == 0 and run > 1:
                V.graph.get_buffer(name).annotations[IMAGE_SUMS] = True
    return sums


def _sum_by_masked_runs(x: ir.TensorBox, run: int) -> ir.TensorBox:
    """One pass of runs that may reach past the last pixel. A reduction adds up the few sums that are left."""
    (images, pixels, channels), load = x.get_size(), x.make_loader()
    left = CeilDiv(pixels, run)

    def add_up(index: Sequence[sympy.Expr]) -> Any:
        image, first, channel = index

        def value(pixel: sympy.Expr) -> Any:
            stored = ops.masked(range_mask_high(pixel, pixels), lambda: load([image, pixel, channel]), 0.0)
            return ops.to_dtype(stored, torch.float32)

        return functools.reduce(ops.add, (value(first + step * left) for step in range(run)))

    sums = ir.Pointwise.create(
        device=x.get_device(), dtype=torch.float32, inner_fn=add_up, ranges=[images, left, channels]
    )
    sums.realize()
    return sum_(sums, [1])


LOWERINGS = {_MEAN: _lower}
