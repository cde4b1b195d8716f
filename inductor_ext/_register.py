"""Every hook into Inductor. (What a generated kernel needs in compile workers is in `templates.launch`.)"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey
from torch._inductor import compile_fx, decomposition
from torch._inductor import lowering as stock_lowering
from torch._inductor.codegen import common
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch._inductor.fx_passes import post_grad
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.pattern_matcher import register_graph_pattern, register_lowering_pattern
from torch._inductor.scheduler import Scheduler

from . import _cache, lowering, select
from .lowering.fallback import guarded, guarded_rewrite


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
        register_lowering_pattern(pattern, applies, pass_dict=post_grad.pass_patterns[1])(lower)
    for pattern, applies, change in lowering.GRAPH_REWRITES:
        register_graph_pattern(pattern, applies, pass_dict=post_grad.pass_patterns[1])(change)
    _rewrite_before_tracing()
    _select_after_stock_fusion()
    _amend_stocks_kernels()
    _correct_the_peak_estimate()
    _cache_the_decisions()
    _stamp_cache_keys()


def _put_lowering_first(op: Any, lower: Callable[..., Any]) -> None:
    """`lower` gets the lowering that it replaces as its first argument."""
    table = stock_lowering.lowerings
    stock = table.get(op) or stock_lowering.fallback_handler(op, add_to_fallback_set=False)
    lower = functools.partial(guarded, op.overloadpacket.__name__, lower)
    table[op] = functools.partial(lower, stock)
    # Graph nodes look up the overload. Other lowerings, such as 1x1 convolution, look up the packet.
    if op._overloadname == "default" and op.overloadpacket in table:
        table[op.overloadpacket] = functools.partial(lower, table[op.overloadpacket])


def _skip_decomposition(op: Any, keep: Callable[..., bool]) -> None:
    """A decomposed op never reaches a lowering, so leave it whole where `keep` says so."""
    decompose = decomposition.decompositions.get(op, lambda *_, **__: NotImplemented)

    def unless_kept(*args: Any, **kwargs: Any) -> Any:
        return NotImplemented if keep(*args, **kwargs) else decompose(*args, **kwargs)

    decomposition.decompositions[op] = unless_kept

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
    def rerouted(*args: Any) -> Any:
        return stock(*args) if (result := route(*args)) is NotImplemented else result


def _rewrite_before_tracing() -> None:
    """`pre_grad_custom_pass` would do, but it is one slot that users overwrite."""
    stock = compile_fx.pre_grad_passes

    @functools.wraps(stock)
    def passes(module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> torch.fx.GraphModule:
        for rewrite in lowering.EARLY_REWRITES:
            guarded_rewrite(rewrite, module.graph)
        return stock(module, *args, **kwargs)

    compile_fx.pre_grad_passes = passes


def _select_after_stock_fusion() -> None:
    """Race once stock has fused and chosen everything, so that a lost race leaves exactly stock's code.

    The post-fusion pass would do, but it is one slot that users overwrite, and it runs too early.
    """
    stock = Scheduler.finalize_multi_template_buffers

    @functools.wraps(stock)
    def finalize(scheduler: Scheduler) -> None:
        stock(scheduler)
        select.settle(scheduler, lowering.MERGERS)

    Scheduler.finalize_multi_template_buffers = finalize


def _amend_stocks_kernels() -> None:
    stock = TritonScheduling.define_kernel

    @functools.wraps(stock)
    def define(scheduling: TritonScheduling, src_code: str, *args: Any, **kwargs: Any) -> str:
        return stock(scheduling, select.chained(lowering.special.over_more_warps(src_code)), *args, **kwargs)

    TritonScheduling.define_kernel = define


def _correct_the_peak_estimate() -> None:
    stock = PythonWrapperCodegen.run_wrapper_ir_passes

    @functools.wraps(stock)
    def plan_memory(wrapper: PythonWrapperCodegen, *args: Any, **kwargs: Any) -> None:
        select.correct_estimate(wrapper)
        stock(wrapper, *args, **kwargs)

    PythonWrapperCodegen.run_wrapper_ir_passes = plan_memory


def _cache_the_decisions() -> None:
    create, load = CompiledFxGraph.__init__, CompiledFxGraph.after_deserialization

    @functools.wraps(create)
    def create_with_decisions(
        self: CompiledFxGraph, call: Any, graph: Any, *args: Any, **kwargs: Any
    ) -> None:
        create(self, call, graph, *args, **kwargs)
        select.attach(self, graph)

    @functools.wraps(load)
    def load_with_decisions(self: CompiledFxGraph, *args: Any, **kwargs: Any) -> str:
        path = load(self, *args, **kwargs)
        select.republish(self)
        return path

    CompiledFxGraph.__init__ = create_with_decisions
    CompiledFxGraph.after_deserialization = load_with_decisions


class _Stamp(CustomGraphModulePass):
    """Registered for a device that does not exist: it never runs, but its uuid enters every cache key."""

    def __call__(self, gm: torch.fx.GraphModule) -> None:
        raise AssertionError("no device is named inductor_ext")

    def uuid(self) -> str:
        return _cache.stamp()


def _stamp_cache_keys() -> None:
    common.init_backend_registration()
    common.custom_backend_passes["inductor_ext"] = _Stamp()
