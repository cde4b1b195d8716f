"""Creates the buffers and the template kernels of one plan for a call."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor import lowering as stock
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.utils._pytree import tree_map_only

from inductor_ext.codegen.attention_kernel import AttentionKernel
from inductor_ext.codegen.inductor_kernels import pdl
from inductor_ext.problem.tensor import Tensor, ceil_div
from inductor_ext.templates.attention import decode
from inductor_ext.templates.attention.problem import MaskForm, Matrices, Plan, Storage
from inductor_ext.templates.base import Config

from . import terms, views
from .call import Call, Source

_READ_BY_TMA = ("query", "key", "value")
_MOST_TMA_DIMENSIONS = 5


def at_sizes(value: Any, sizes: Mapping[sympy.Symbol, int]) -> Any:
    """A copy of a call or a plan with numbers in place of its symbols."""

    def fixed(part: Any) -> Any:
        if isinstance(part, sympy.Expr):
            return part.xreplace({symbol: sympy.Integer(n) for symbol, n in sizes.items()})
        if not dataclasses.is_dataclass(part) or isinstance(part, type):
            return part
        return dataclasses.replace(part, **{name: at_sizes(it, sizes) for name, it in vars(part).items()})

    return tree_map_only(object, fixed, value)


def lower(
    call: Call, plan: Plan, *inputs: ir.TensorBox, same: Mapping[Node, Node] | None = None
) -> tuple[ir.TensorBox, ...]:
    """Takes the values of `call.inputs`, and gives those of `call.results`.

    `same` gives the first node that has the values of a term's node. Calls share what is made of those.
    """
    kernels = _Kernels(call, plan, inputs, same or {})
    first, *rest = plan.kernels
    if call.is_backward:
        tile = first.constants["BLOCK_M"]
        kernels.plan_for("by_query", [call.shape.heads, ceil_div(call.shape.queries, tile) * tile, 2])
        kernels.launch(first, "grad_query", ["by_query", *{"grad_bias"} & call.results.keys()])
        unread = ["output", "logsumexp", "grad_query", "grad_bias"]
        kernels.launch(rest[0], "grad_key", ["grad_value"], without=unread)
    elif rest:
        rows, columns = call.shape.queries * first.options["splits"], call.shape.value_size
        kernels.plan_for("partial", [call.shape.heads, rows, columns + decode.EXTRA_COLUMNS])
        kernels.launch(first, "partial")
        kernels.launch(rest[0], "output", without=kernels.made.keys() - {"partial"})
    else:
        kernels.launch(first, "output", {"logsumexp"} & call.results.keys())
    return tuple(map(kernels.result, call.results))


def mask_alone(call: Call, plan: Plan, *inputs: ir.TensorBox) -> tuple[ir.TensorBox, ...]:
    """The part of `lower` that all calls with the same mask share."""
    assert call.mask
    x = inputs[call.inputs.index(call.mask.node)]
    storage = terms.storage_for(x, call.mask, call, plan)
    return tuple(terms.forms(x, call.mask, call, plan.mask_form, storage, is_mask=True))


class _Kernels:
    def __init__(
        self, call: Call, plan: Plan, inputs: Sequence[ir.TensorBox], same: Mapping[Node, Node]
    ) -> None:
        self._call, self._device = call, inputs[0].get_device()
        self.made: dict[str, tuple[ir.IRNode, Matrices]] = {}
        self._results: dict[str, ir.TensorBox] = {}
        self._layouts = {
            name: self._layout([it.size[d] for d in it.order], [it.stride[d] for d in it.order], it.dtype)
            for name, it in call.results.items()
        }
        values = dict(zip(call.inputs, inputs, strict=True))
        for name, source in call.operands.items():
            x = values[source.node]
            x = stock.unsqueeze(x, -1) if name == "logsumexp" and len(x.get_size()) == 3 else x
            x.realize()
            x = terms.as_matrices(x, source)
            self._add(name, x, source)
            if plan.needs_tma and name in _READ_BY_TMA and not _tma_can_read(self.made[name][1]):
                # Inductor has laid it out otherwise than the graph says.
                self._add(name, ir.ExternKernel.require_contiguous(stock.clone(x)), source)
        for number, term in enumerate(call.terms):
            storage = terms.storage_for(values[term.node], term, call, plan)
            first = dataclasses.replace(term, node=same.get(term.node, term.node))
            forms = terms.forms(values[term.node], first, call, plan.mask_form, storage, term is call.mask)
            is_apart = term is call.mask and plan.mask_form is not MaskForm.ADDED
            for name, x in zip(("mask", "blocks") if is_apart else (f"bias{number}",), forms, strict=False):
                self._add(name, x, term, storage)

    def _layout(self, size: Sequence[Any], stride: Sequence[Any], dtype: torch.dtype) -> ir.FixedLayout:
        return ir.FixedLayout(self._device, dtype, *map(ir.convert_shape_to_inductor, (size, stride)))

    def _add(
        self, name: str, x: ir.IRNode, source: Source | None = None, storage: Storage = Storage.PLAIN
    ) -> None:
        stored = views.stored(x)
        ir.as_storage_and_layout(stored, freeze=True)
        tensor = Tensor.of(stored)
        if name == "logsumexp" and len(tensor.size) == 3:
            tensor = dataclasses.replace(tensor, size=(*tensor.size, 1), stride=(*tensor.stride, 0))
        reading = (source.broadcasts, source.factor, source.is_boolean, storage) if source else ()
        self.made[name] = stored, Matrices(tensor, *reading)

    def plan_for(self, name: str, size: Sequence[Any]) -> None:
        """Notes the size of a float32 buffer that one kernel leaves for the next."""
        self._layouts[name] = self._layout(size, ir.FlexibleLayout.contiguous_strides(size), torch.float32)

    def launch(self, config: Config, output: str, also: Any = (), without: Any = ()) -> None:
        """Adds a kernel that makes `output` and `also`, and reads all that there is but `without`."""
        for name in also:
            layout = self._layouts[name]
            self._results[name] = stock.empty_strided(
                layout.size, layout.stride, dtype=layout.dtype, device=self._device
            )
            self._add(name, self._results[name])
        used = {name: it for name, it in self.made.items() if name not in without}
        inputs, tensors = [node for node, _ in used.values()], {name: it for name, (_, it) in used.items()}

        def render(buffer: ir.Buffer, hint_override: Any = None) -> tuple[AttentionKernel, Any]:
            kernel = AttentionKernel(self._call.shape, config, tensors, inputs, buffer, output)
            return kernel, kernel.render_config

        written = [self.made[name][0] for name in also]
        template = ir.TritonTemplateBuffer(self._layouts[output], inputs, render, written or None)
        V.graph.no_fuse_buffer_names.add(template.get_name())  # the templates have no place for an epilogue
        if config.pdl:
            pdl.note([template.get_name()])
        self._results[output] = ir.TensorBox.create(template)
        self._add(output, self._results[output])

    def result(self, name: str) -> ir.TensorBox:
        order = self._call.results[name].order
        return stock.permute(self._results[name], [order.index(d) for d in range(len(order))])


def _tma_can_read(matrices: Matrices) -> bool:
    tensor = matrices.tensor
    strides = [*(stride for _, stride in matrices.batch), tensor.stride[-2]]
    fits = len(strides) < _MOST_TMA_DIMENSIONS and 0 not in strides and tensor.stride[-1] == 1
    return fits and not tensor.why_not_described(strides)
