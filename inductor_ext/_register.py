"""Hooks our lowerings and our selection into Inductor, at the places that `_patches` lists."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey
from torch._inductor import decomposition
from torch._inductor import lowering as stock_lowering
from torch._inductor.codegen import common
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch._inductor.pattern_matcher import register_graph_pattern, register_lowering_pattern

from . import _cache, _patches, lowering, select
from .lowering import stock_kernels
from .lowering.fallback import guarded, guarded_rewrite

Stock = Callable[..., Any]


@functools.cache
def register() -> None:
    for op, lower in lowering.LOWERINGS.items():
        _put_lowering_first(op, lower)
    for op, keep in lowering.KEPT_WHOLE.items():
        _skip_decomposition(op, keep)
    for op, route in lowering.REROUTED.items():
        _reroute(op, route)
    decomposition.fast_random_decomps.cache_clear()
    for pattern, applies, lower in lowering.REWRITES:
        register_lowering_pattern(pattern, applies, pass_dict=_patches.PATTERNS.stock[1])(lower)
    for pattern, applies, change in lowering.GRAPH_REWRITES:
        register_graph_pattern(pattern, applies, pass_dict=_patches.PATTERNS.stock[1])(change)
    _patches.BEFORE_TRACING.wrap(_rewrite_before_tracing)
    _patches.AFTER_FUSION.wrap(_select_after_fusion)
    _patches.KERNEL_TEXT.wrap(_amend_stocks_kernel)
    _patches.REDUCTION_HINT.wrap(lambda stock, node: stock_kernels.hint_by_reads(node, stock(node)))
    _patches.MEMORY_PLAN.wrap(_correct_the_peak_estimate)
    _patches.GRAPH_MADE.wrap(_attach_the_decisions)
    _patches.GRAPH_LOADED.wrap(_republish_the_decisions)
    _stamp_cache_keys()


def _put_lowering_first(op: Any, lower: Callable[..., Any]) -> None:
    """`lower` gets the lowering that it replaces as its first argument."""
    table = _patches.LOWERINGS.stock
    stock = table.get(op) or stock_lowering.fallback_handler(op, add_to_fallback_set=False)
    lower = functools.partial(guarded, op.overloadpacket.__name__, lower)
    table[op] = functools.partial(lower, stock)
    # Graph nodes look up the overload. Other lowerings, such as 1x1 convolution, look up the packet.
    if op._overloadname == "default" and op.overloadpacket in table:
        table[op.overloadpacket] = functools.partial(lower, table[op.overloadpacket])


def _skip_decomposition(op: Any, keep: Callable[..., bool]) -> None:
    """A decomposed op never reaches a lowering, so leave it whole where `keep` says so."""
    decompose = _patches.DECOMPOSITIONS.stock.get(op, lambda *_, **__: NotImplemented)

    def unless_kept(*args: Any, **kwargs: Any) -> Any:
        return NotImplemented if keep(*args, **kwargs) else decompose(*args, **kwargs)

    _patches.DECOMPOSITIONS.stock[op] = unless_kept

    # Some ops are decomposed earlier still, in place of their autograd formula.
    if early := op.py_kernels.pop(DispatchKey.Autograd, None):

        @op.py_impl(DispatchKey.Autograd)
        def autograd_unless_kept(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if not keep(x, *args, **kwargs):
                return early(x, *args, **kwargs)
            return op._op_dk(DispatchKey.Autograd, x, *args, **kwargs)


def _reroute(op: Any, route: Callable[..., Any]) -> None:
    stock = op.py_kernels.pop(DispatchKey.CompositeImplicitAutograd)

    @op.py_impl(DispatchKey.CompositeImplicitAutograd)
    def rerouted(*args: Any, **kwargs: Any) -> Any:
        result = NotImplemented if kwargs else route(*args)
        return stock(*args, **kwargs) if result is NotImplemented else result


def _rewrite_before_tracing(stock: Stock, module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    for rewrite in lowering.EARLY_REWRITES:
        guarded_rewrite(rewrite, module.graph)
    return stock(module, *args, **kwargs)


def _select_after_fusion(stock: Stock, scheduler: Any) -> None:
    stock(scheduler)
    select.settle(scheduler, lowering.MERGERS)


def _amend_stocks_kernel(stock: Stock, scheduling: Any, src_code: str, *args: Any, **kwargs: Any) -> Any:
    for amend in (lowering.special.over_more_warps, stock_kernels.with_all_tiles, select.chained):
        src_code = amend(src_code)
    return stock(scheduling, src_code, *args, **kwargs)


def _correct_the_peak_estimate(stock: Stock, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    select.correct_estimate(wrapper)
    stock(wrapper, *args, **kwargs)


def _attach_the_decisions(
    stock: Stock, compiled: Any, call: Any, graph: Any, *args: Any, **kwargs: Any
) -> None:
    stock(compiled, call, graph, *args, **kwargs)
    select.attach(compiled, graph)


def _republish_the_decisions(stock: Stock, compiled: Any, *args: Any, **kwargs: Any) -> Any:
    path = stock(compiled, *args, **kwargs)
    select.republish(compiled)
    return path


class _Stamp(CustomGraphModulePass):
    """Registered for a device that does not exist: it never runs, but its uuid enters every cache key."""

    def __call__(self, gm: torch.fx.GraphModule) -> None:
        raise AssertionError("no device is named inductor_ext")

    def uuid(self) -> str:
        return _cache.stamp()


def _stamp_cache_keys() -> None:
    common.init_backend_registration()
    _patches.BACKEND_PASSES.stock["inductor_ext"] = _Stamp()
