"""Every private name of torch or Triton that we replace or add to, and why no public hook will do.

Compile workers import this module, so a name is looked up only when it is used. The stand-ins for a GPU in
`inductor_ext.testing` are apart from these: they act only inside its functions.
"""

import contextlib
import dataclasses
import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any


@dataclasses.dataclass(frozen=True)
class Patch:
    owner: str
    """The module or class that holds the name."""
    name: str
    reason: str
    since: tuple[int, int] = (2, 11)
    """The first release of torch that has it."""

    @property
    def stock(self) -> Any:
        return getattr(pkgutil.resolve_name(self.owner), self.name)

    def require(self) -> None:
        if not hasattr(pkgutil.resolve_name(self.owner), self.name):
            raise ImportError(f"{self.owner} has no {self.name}")

    def wrap(self, ours: Callable[..., Any]) -> None:
        """Replaces the function until the process ends. `ours` gets the original as its first argument."""
        stock = self.stock

        @functools.wraps(stock, updated=())
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return ours(stock, *args, **kwargs)

        owner = pkgutil.resolve_name(self.owner)
        static = isinstance(inspect.getattr_static(owner, self.name), staticmethod)
        setattr(owner, self.name, staticmethod(wrapped) if static else wrapped)

    def set_on(self, instance: Any, value: Any) -> None:
        setattr(instance, self.name, value)

    def during(self, value: Any, instance: Any = None) -> contextlib.AbstractContextManager[None]:
        """Sets the name for a `with` block, on the owner or on one instance of it."""
        return attributes(instance or pkgutil.resolve_name(self.owner), **{self.name: value})


@contextlib.contextmanager
def attributes(target: Any, **values: Any) -> Iterator[None]:
    """Sets attributes of `target` for a `with` block. Those that it did not hold itself are removed again."""
    with contextlib.ExitStack() as undo:
        for name, value in values.items():
            if name in vars(target):
                undo.callback(setattr, target, name, vars(target)[name])
            else:
                undo.callback(delattr, target, name)
            setattr(target, name, value)
        yield


_INDUCTOR = "torch._inductor"

# Tables that `_register` and the lowerings add to.
LOWERINGS = Patch(
    f"{_INDUCTOR}.lowering", "lowerings", "`user_lowerings` cannot call the lowering that it replaces."
)
DECOMPOSITIONS = Patch(
    f"{_INDUCTOR}.decomposition", "decompositions", "A decomposed op never reaches a lowering."
)
PYTHON_KERNELS = Patch(
    "torch._ops:OperatorBase", "py_kernels", "Some ops are decomposed earlier still, as they are dispatched."
)
PATTERNS = Patch(
    f"{_INDUCTOR}.fx_passes.post_grad", "pass_patterns", "A custom pass is one slot, which users overwrite."
)
BACKEND_PASSES = Patch(
    f"{_INDUCTOR}.codegen.common", "custom_backend_passes", "Their uuids enter every cache key."
)
EXTERN_KERNELS = Patch(
    f"{_INDUCTOR}.select_algorithm",
    "extern_kernels",
    "Generated code calls cuDNN for one gradient through it.",
)

# Functions that `_register` wraps.
BACKEND = Patch(
    "torch:_TorchCompileInductorWrapper",
    "__call__",
    "Only here is it known that the compiled graph is run as it is returned, and not saved.",
)
COMPILE = Patch(
    f"{_INDUCTOR}.compile_fx", "_compile_fx_main", "Nothing tells a decomposition who is tracing it."
)
BEFORE_TRACING = Patch(
    f"{_INDUCTOR}.compile_fx",
    "_recursive_pre_grad_passes",
    "`pre_grad_custom_pass` is one slot, which users overwrite, and cannot tell a graph from a subgraph.",
)
COMPILE_GRAPH = Patch(
    f"{_INDUCTOR}.compile_fx",
    "fx_codegen_and_compile",
    "Nothing marks where the work on one graph starts and ends.",
)
AFTER_TRACING = Patch(
    f"{_INDUCTOR}.compile_fx", "_recursive_post_grad_passes", "A pattern cannot tell a graph from a subgraph."
)
LAYOUT = Patch(
    f"{_INDUCTOR}.graph:GraphLowering",
    "decide_layout_opt",
    "`force_layout_optimization` would also override Inductor's good reasons against channels last.",
)
AFTER_FUSION = Patch(
    f"{_INDUCTOR}.scheduler:Scheduler",
    "finalize_multi_template_buffers",
    "A choice that loses this late leaves exactly stock's code. The post-fusion pass runs too early.",
)
KERNEL_TEXT = Patch(
    f"{_INDUCTOR}.codegen.triton:TritonScheduling",
    "define_kernel",
    "Nothing else sees the text of stock's kernels.",
)
LOAD = Patch(
    f"{_INDUCTOR}.codegen.common:CSEProxy",
    "load",
    "Before 2.14 it drops the mask of a load that it serves from registers.",
)
REDUCTION_HINT = Patch(
    f"{_INDUCTOR}.codegen.simd_kernel_features:SIMDKernelFeatures",
    "reduction_hint",
    "`InductorChoices` could correct what follows from it, but is one slot, which users overwrite.",
)
MEMORY_PLAN = Patch(
    f"{_INDUCTOR}.codegen.wrapper:PythonWrapperCodegen",
    "run_wrapper_ir_passes",
    "Its estimate of the peak counts buffers that our kernels have removed, and it decides each allocation.",
)
GRAPH_MADE = Patch(
    f"{_INDUCTOR}.output_code:CompiledFxGraph", "__init__", "The decisions go into the cache entry."
)
GRAPH_LOADED = Patch(
    f"{_INDUCTOR}.output_code:CompiledFxGraph", "after_deserialization", "A cache hit must fill the report."
)

# Functions that are wrapped wherever a kernel of ours is built, so in compile workers too.
SOURCE = Patch(
    f"{_INDUCTOR}.runtime.triton_heuristics",
    "ASTSource",
    "Inductor would compile a Gluon function as plain Triton.",
)
GLUON_FULL = Patch(
    "triton.experimental.gluon.language._semantic:GluonSemantic",
    "full",
    "Inductor's code calls `tl.full`, which has no layout to give and fails in Gluon.",
)
CALLEE_HASH = Patch(
    "triton.runtime.jit:DependenciesFinder",
    "_update_hash",
    "In Triton 3.6 a kernel's cache key depends on what the process has built before, so workers disagree.",
)
PTX = Patch(
    "triton.backends.nvidia.compiler:CUDABackend",
    "make_ptx",
    "ptxas miscompiles an instruction that LLVM emits, and Triton cannot have TMA round to TF32.",
)

# State that is set aside while a candidate is generated or built, so that it leaves no trace in the graph.
CURRENT_DEVICE = Patch(
    f"{_INDUCTOR}.graph:GraphLowering", "current_device", "It is set only once code is generated."
)
NEVER_REUSED = Patch(
    f"{_INDUCTOR}.graph:GraphLowering", "never_reuse_buffers", "A branch must not overwrite its inputs."
)
COMPUTE_SIZE = Patch(
    f"{_INDUCTOR}.codegen.wrapper:PythonWrapperCodegen", "ensure_size_computed", "It writes to the wrapper."
)
REMOVED_OPS = Patch(
    f"{_INDUCTOR}.scheduler:Scheduler", "removed_ops", "A reduction's code generator adds to it."
)
KERNEL_COUNT = Patch(
    f"{_INDUCTOR}.metrics", "generated_kernel_count", "Candidates are not kernels of the graph."
)
BUNDLED_BINARIES = Patch(
    f"{_INDUCTOR}.triton_bundler:TritonBundler", "_entries", "Candidates would swell the cache entry."
)
BUNDLED_TUNERS = Patch(
    f"{_INDUCTOR}.triton_bundler:TritonBundler",
    "_static_autotuners",
    "Candidates would swell the cache entry.",
)
BUNDLED_WINNERS = Patch(
    f"{_INDUCTOR}.triton_bundler:TritonBundler",
    "_winners",
    "Once any kernel has run, the cache entry keeps only those that have.",
    since=(2, 12),
)

DYNAMIC_LAYOUT_TEST = Patch(
    f"{_INDUCTOR}.graph",
    "has_free_symbols",
    "It is the one test in `decide_layout_opt` that rules out dynamic sizes.",
)
PREPROCESSING = Patch(
    f"{_INDUCTOR}.select_algorithm:AlgorithmSelectorCache",
    "preprocessing_fns",
    "A filter that keeps only our choices would leave stock's lowering with none.",
)

# What `compare` changes while it runs.
SEEN_SIZES = Patch(
    "torch._dynamo.pgo", "_CODE_STATE", "Its sizes would make those of the user's next compile dynamic."
)
LAUNCH = Patch(
    f"{_INDUCTOR}.runtime.triton_heuristics:CachingAutotuner",
    "run",
    "Triton's launch hook sees neither a kernel's tensors nor the launches of Inductor's own launcher.",
)

# State of single objects that we hand to Inductor.
TEMPLATE_INPUTS = Patch(
    f"{_INDUCTOR}.select_algorithm:TritonTemplateKernel",
    "input_nodes",
    "A merged kernel has more operands than its op.",
)
TEMPLATE_WORKSPACE = Patch(
    f"{_INDUCTOR}.select_algorithm:TritonTemplateKernel", "workspace_arg", "Branches allocate it beforehand."
)
LAUNCHER_SCRATCH = Patch(
    f"{_INDUCTOR}.runtime.triton_heuristics",
    "global_scratch",
    "The C++ wrapper of 2.11 and 2.12 allocates one program's for the whole grid.",
)
ALLOCATES = Patch(
    f"{_INDUCTOR}.ir:ExternKernelAlloc", "should_allocate", "Its library no longer makes the buffer."
)
