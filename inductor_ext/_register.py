"""Hooks our lowerings and our selection into Inductor, at the places that `_patches` lists."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey
from torch._inductor import async_compile, decomposition
from torch._inductor import config as inductor_config
from torch._inductor import lowering as stock_lowering
from torch._inductor.codegen import common
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch._inductor.pattern_matcher import (
    Match,
    PatternMatcherPass,
    register_graph_pattern,
    register_lowering_pattern,
)
from torch.fx import Graph, GraphModule

from . import _cache, _patches, _record, _stage, _switches, config, lowering
from ._failure import falling_back
from .autotune import budget, scheduler_pass
from .codegen.inductor_kernels import divisions, hints, logits_in_place, masked_loads, memory_planning, pdl
from .fusion.patterns import PATTERNS
from .lowering.fallback import guarded
from .lowering.fx_passes.pre_grad import unused_logits
from .lowering.layout import channels_last

Stock = Callable[..., Any]

_EXPANSIONS = PatternMatcherPass()


@functools.cache
def register() -> None:
    for patch in _HOOKS:
        patch.require()  # before anything has changed
    for op, lower in lowering.LOWERINGS.items():
        _put_lowering_first(op, lower)
    for op, keep in lowering.KEPT_WHOLE.items():
        _skip_decomposition(op, keep)
    for op, route in lowering.REROUTED.items():
        _reroute(op, route)
    decomposition.fast_random_decomps.cache_clear()
    patterns = _patches.PATTERNS.stock[1]
    for pattern, applies, lower in lowering.REWRITES:
        register_lowering_pattern(pattern, _in_the_outermost_graph(applies), pass_dict=patterns)(lower)
    for pattern, applies, change in lowering.GRAPH_REWRITES:
        register_graph_pattern(pattern, _in_the_outermost_graph(applies), pass_dict=patterns)(
            _guarded(change)
        )
    for pattern, applies, change in lowering.EXPANSIONS:
        register_graph_pattern(pattern, applies, pass_dict=_EXPANSIONS)(change)
    _patches.PATTERNS.stock.append(_LateRewrites())
    for patch, hook in _HOOKS.items():
        patch.wrap(hook)
    _stamp_cache_keys()
    torch._dynamo.on_compile_start(_start_the_workers)


class _LateRewrites(PatternMatcherPass):
    """Runs our passes where the graph has its last form, but before any op is made to work in place."""

    def apply(self, graph: Graph) -> int:
        for rewrite in lowering.LATE_REWRITES if _stage.is_outermost(graph) else ():
            with falling_back("rewriting the graph"):
                rewrite(graph)
        return 0


# A backward pass is compiled when it first runs, which may be inside a compiled function. Dynamo would then
# trace this callback, and wait for ever for the lock under which it calls its callbacks.
@torch.compiler.disable
def _start_the_workers(_: object) -> None:
    """Starts Inductor's compile workers before Dynamo traces. They take seconds, and we need them early."""
    if config.mode != "off" and torch.cuda.is_initialized():
        with falling_back("starting the compile workers"):
            async_compile.maybe_warm_pool()


def _put_lowering_first(op: Any, lower: Callable[..., Any]) -> None:
    """Registers `lower` for `op`. It gets the lowering that it replaces as its first argument."""
    table = _patches.LOWERINGS.stock
    stock = table.get(op) or stock_lowering.fallback_handler(op, add_to_fallback_set=False)
    lower = functools.partial(guarded, op.overloadpacket.__name__, lower)
    table[op] = functools.partial(lower, stock)
    # Graph nodes look up the overload. Other lowerings, such as 1x1 convolution, look up the packet.
    if op._overloadname == "default" and op.overloadpacket in table:
        table[op.overloadpacket] = functools.partial(lower, table[op.overloadpacket])


def _skip_decomposition(op: Any, keep: Callable[..., bool]) -> None:
    """Keeps `op` from being decomposed wherever `keep` accepts its arguments, so that it can be lowered."""
    decompose = _patches.DECOMPOSITIONS.stock.get(op, lambda *_, **__: NotImplemented)

    def kept(*args: Any, **kwargs: Any) -> bool:
        with falling_back(f"keeping {op} whole"):
            return _stage.in_inductor() and keep(*args, **kwargs)
        return False

    def unless_kept(*args: Any, **kwargs: Any) -> Any:
        return NotImplemented if kept(*args, **kwargs) else decompose(*args, **kwargs)

    _patches.DECOMPOSITIONS.stock[op] = unless_kept

    # Some ops are decomposed earlier still, in place of their autograd formula.
    if early := op.py_kernels.pop(DispatchKey.Autograd, None):

        @op.py_impl(DispatchKey.Autograd)
        def autograd_unless_kept(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if not kept(x, *args, **kwargs):
                return early(x, *args, **kwargs)
            return op._op_dk(DispatchKey.Autograd, x, *args, **kwargs)


def _reroute(op: Any, route: Callable[..., Any]) -> None:
    stock = op.py_kernels.pop(DispatchKey.CompositeImplicitAutograd)

    @op.py_impl(DispatchKey.CompositeImplicitAutograd)
    def rerouted(*args: Any, **kwargs: Any) -> Any:
        result = route(*args) if _stage.in_inductor() and not kwargs else NotImplemented
        return stock(*args, **kwargs) if result is NotImplemented else result


def _in_the_outermost_graph(applies: Callable[[Match], bool]) -> Callable[[Match], bool]:
    """Limits a pattern to the outermost graph. A higher-order op compiles its body by rules of its own."""

    def checked(match: Match) -> bool:
        with falling_back("matching a pattern"):
            return _stage.is_outermost(match.graph) and applies(match)
        return False

    return checked


def _guarded(change: Callable[..., None]) -> Callable[..., None]:
    return falling_back("rewriting the graph")(change)


def _watch_the_logits(stock: Stock, backend: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    gated = None
    with falling_back("rewriting the graph"), inductor_config.patch(backend.config):
        gated = unused_logits.gate(module)
    compiled = stock(backend, module, *args, **kwargs)
    return gated.watching(compiled) if gated else compiled


def _mark_the_compile(
    stock: Stock, module: GraphModule, inputs: Any, inner_compile: Stock, *args: Any, **kwargs: Any
) -> Any:
    chosen = _switches.attention_is_chosen(module)

    # A backward pass is compiled after this function has returned.
    def compile_graph(*args: Any, **kwargs: Any) -> Any:
        with _stage.attention_chosen(chosen):
            return inner_compile(*args, **kwargs)

    with (
        _stage.inductor_compile(),
        _stage.attention_chosen(chosen),
        _record.for_dynamos_graph(),
        budget.for_a_graph(module, before_tracing=True),
    ):
        return stock(module, inputs, compile_graph if chosen else inner_compile, *args, **kwargs)


def _mark_the_graph(stock: Stock, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    # A backward pass is compiled in whatever state `backward()` is called, and rewrites trace new ops.
    with _record.for_a_graph(), budget.for_a_graph(module), torch._C._DisableAutocast():
        return stock(module, *args, **kwargs)


def _rewrite_before_tracing(stock: Stock, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Runs our passes over Dynamo's graph, but not over subgraphs, whose inputs may change outside."""
    with _stage.passes_over(module.graph):
        for rewrite in lowering.EARLY_REWRITES if _stage.is_outermost(module.graph) else ():
            # A rewrite adds its nodes first and uses them last, so the graph is whole wherever it fails.
            with falling_back("rewriting the graph"):
                if rewrite(module.graph):
                    module.recompile()
        return stock(module, *args, **kwargs)


def _expand_after_tracing(stock: Stock, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    with _stage.passes_over(module.graph):
        with falling_back("decomposing an op"):
            _EXPANSIONS.apply(module)
        return stock(module, *args, **kwargs)


def _decide_the_layout(stock: Stock, module: GraphModule, *, is_inference: bool) -> bool:
    chosen = bool(stock(module, is_inference=is_inference))
    with falling_back("choosing a layout"):
        chosen = chosen or (is_inference and channels_last.despite_dynamic_sizes(stock, module))
    return chosen


def _select_after_fusion(stock: Stock, scheduler: Any) -> None:
    stock(scheduler)
    scheduler_pass.run(scheduler, PATTERNS)


def _amend_stocks_kernel(
    stock: Stock, scheduling: Any, src_code: str, node_schedule: Any, kernel: Any
) -> Any:
    for amend in (hints.over_more_warps, hints.with_all_tiles, hints.with_native_maximum, pdl.with_pdl):
        with falling_back("amending one of Inductor's kernels"):
            src_code = amend(src_code)
    for amend_with_kernel in (divisions.shortened, divisions.narrowed, logits_in_place.prepared):
        with falling_back("amending one of Inductor's kernels"):
            src_code = amend_with_kernel(src_code, kernel)
    return stock(scheduling, src_code, node_schedule, kernel)


def _keep_the_mask(stock: Stock, handler: Any, name: str, index: Any) -> Any:
    # This does not fall back, since stock's value would be wrong.
    return masked_loads.corrected(handler, name, stock(handler, name, index))


def _correct_the_reduction_hint(stock: Stock, node: Any) -> Any:
    hint = stock(node)
    with falling_back("correcting a reduction's hint"):
        hint = hints.hint_by_reads(node, hint)
    return hint


def _correct_the_peak_estimate(stock: Stock, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    with falling_back("correcting the estimate of peak memory"):
        memory_planning.correct_estimate(wrapper)
    stock(wrapper, *args, **kwargs)
    with falling_back("planning the memory of a gradient"):
        logits_in_place.change_the_allocations(wrapper)


def _attach_the_decisions(stock: Stock, compiled: Any, *args: Any, **kwargs: Any) -> None:
    stock(compiled, *args, **kwargs)
    with falling_back("storing the report"):
        _record.attach(compiled)


def _republish_the_decisions(stock: Stock, compiled: Any, *args: Any, **kwargs: Any) -> Any:
    path = stock(compiled, *args, **kwargs)
    with falling_back("loading the report"):
        _record.republish(compiled)
    return path


_HOOKS: dict[_patches.Patch, Callable[..., Any]] = {
    _patches.BACKEND: _watch_the_logits,
    _patches.COMPILE: _mark_the_compile,
    _patches.BEFORE_TRACING: _rewrite_before_tracing,
    _patches.COMPILE_GRAPH: _mark_the_graph,
    _patches.AFTER_TRACING: _expand_after_tracing,
    _patches.LAYOUT: _decide_the_layout,
    _patches.AFTER_FUSION: _select_after_fusion,
    _patches.KERNEL_TEXT: _amend_stocks_kernel,
    _patches.LOAD: _keep_the_mask,
    _patches.REDUCTION_HINT: _correct_the_reduction_hint,
    _patches.MEMORY_PLAN: _correct_the_peak_estimate,
    _patches.GRAPH_MADE: _attach_the_decisions,
    _patches.GRAPH_LOADED: _republish_the_decisions,
}


class _Stamp(CustomGraphModulePass):
    """A pass whose uuid puts our stamp into every cache key. Its device does not exist, so it never runs."""

    def __call__(self, gm: torch.fx.GraphModule) -> None:
        raise AssertionError("no device is named inductor_ext")

    def uuid(self) -> str:
        return _cache.graph_stamp()


def _stamp_cache_keys() -> None:
    common.init_backend_registration()
    _patches.BACKEND_PASSES.stock["inductor_ext"] = _Stamp()
