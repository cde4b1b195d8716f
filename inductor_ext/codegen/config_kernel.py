"""What all our template kernels share: how a `Config` is named, decorated and launched."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.codegen.common import WorkspaceArg, WorkspaceZeroMode
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.select_algorithm import PartialRender, SymbolicGridFn, TritonTemplateKernel
from torch._inductor.utils import Placeholder

from inductor_ext import _compat
from inductor_ext.templates.base import Config

from . import jinja

_IMPORTS = """
from inductor_ext.templates import launch
from inductor_ext.templates.parts import columns, groups, overlap, split_k, tiles
"""
_GLUON_IMPORTS = """
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from inductor_ext.templates.parts import team
"""


@SymbolicGridFn
def _grid(programs: Any, meta: Any) -> tuple[Any, int, int]:
    return programs, 1, 1  # the other two axes end at 65,535


def _workspace(config: Config, output: ir.Buffer) -> WorkspaceArg:
    return WorkspaceArg(
        count=config.workspace,
        zero_mode=WorkspaceZeroMode.UNINITIALIZED,
        device=output.get_device(),
        outer_name=f"workspace_{output.get_name()}",
        dtype=torch.float32,
    )


def _arithmetic() -> dict[str, bool]:
    """The options with which an epilogue contracts multiply-adds and flushes subnormals as stock would."""
    stock = TritonKernel.triton_meta_common()
    return {name: stock[name] for name in ("enable_fp_fusion", "disable_ftz")}


class _Render(PartialRender):
    def __init__(self, partial: PartialRender, kernel: "ConfigKernel") -> None:
        super().__init__(partial._code, partial.replacement_hooks)
        self.kernel = kernel

    def finalize_remaining(self) -> str:
        text = _compat.with_this_gluons_names(self.kernel.completed(super().finalize_remaining()))
        # Inductor starts a build from this text, and asks for it again with the wrapper's, which has its
        # blank lines tidied like this. If the two differed, the kernel would be built twice.
        text = textwrap.dedent(text).strip()
        return f"\n{text}\n\n\n{Placeholder.KERNEL_NAME!s} = {self.kernel.kernel_name}\n"


class ConfigKernel(TritonTemplateKernel):
    def __init__(
        self, config: Config, wide: bool, inputs: Sequence[ir.IRNode], output: ir.Buffer, **stock: Any
    ) -> None:
        """`wide` says that offsets need 64 bits."""
        self.config, self._wide = config, wide
        constants = {**config.constants, "INDEX": self.index_dtype}
        options = {"launch_pdl": config.pdl, "maxnreg": config.registers}
        super().__init__(
            # Inductor's name would differ from that in the benchmark, and Triton would compile it again.
            kernel_name="triton_tem_fused_" + re.sub(r"\W+", "_", config.name),
            input_nodes=tuple(inputs),
            output_node=output,
            defines="".join(f"{name}: tl.constexpr = {value}\n" for name, value in constants.items()),
            num_stages=config.stages,
            num_warps=config.warps,
            grid_fn=_grid,
            meta=dict(config.constants),
            call_sizes=[config.programs],
            workspace_arg=_workspace(config, output) if config.workspace != 0 else None,
            triton_meta={name: value for name, value in options.items() if value} | _arithmetic(),
            **stock,
        )
        if wide:  # torch 2.16 casts a loaded index to this dtype, and not to `index_dtype`
            self._index_dtype = torch.int64

    @property
    def index_dtype(self) -> str:
        return "tl.int64" if self._wide else "tl.int32"

    def rendered(self, variables: Mapping[str, Any]) -> PartialRender:
        """The config's template, which sees the config's constants and options beside `variables`."""
        variables = {**variables, **self.config.constants, **self.config.options}
        return _Render(self.render(jinja.JINJA.get_template(self.config.template), variables), self)

    def completed(self, text: str) -> str:
        """The last step on the kernel's text, after Inductor has filled in its parts."""
        return text

    def gen_common_triton_imports(self) -> str:
        return super().gen_common_triton_imports() + _IMPORTS + _GLUON_IMPORTS * self.config.gluon

    def jit_lines(self) -> str:
        # Inductor names a kernel after the decorator that it finds in the text, so a comment keeps that.
        stock = "@triton_heuristics.template"
        lines = super().jit_lines().replace(f"{stock}(", f"@launch.template(  # in place of {stock}")
        return lines.replace("@triton.jit", "@gluon.jit") if self.config.gluon else lines
