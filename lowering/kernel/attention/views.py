"""Reads a view in place where Inductor would copy it.

Inductor takes a view for strides only if its index simplifies to a linear one. Torch 2.11 leaves quotients in
it that are always zero, as for the queries, keys and values of `nn.MultiheadAttention`.
"""

import contextlib

import sympy
from torch._inductor import ir
from torch._inductor.dependencies import index_vars_squeeze
from torch._inductor.utils import sympy_dot
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv


def stored(x: ir.IRNode) -> ir.IRNode:
    """As `ExternKernel.realize_input`."""
    view = x.data if isinstance(x, ir.TensorBox) else x
    if isinstance(view, ir.BaseView) and not isinstance(view, ir.ReinterpretView):
        view.realize()
        with contextlib.suppress(NotImplementedError):
            return ir.ExternKernel.convert_to_reinterpret_view(view)
        x = _as_strides(view) or x  # that attempt has fixed the buffer's layout
    return ir.ExternKernel.realize_input(x)


def _as_strides(view: ir.BaseView) -> ir.ReinterpretView | None:
    sizevars, size = V.graph.sizevars, view.get_size()
    (coordinates,), ranges = index_vars_squeeze(size, prefix="r")
    last = {coordinate: length - 1 for coordinate, length in ranges.items()}

    def quotient(number: sympy.Expr, divisor: sympy.Expr) -> sympy.Expr:
        terms = sympy.Add.make_args(sympy.expand(number))
        rises = not number.has(sympy.Function) and all(term.is_nonnegative for term in terms)
        is_zero = rises and sizevars.statically_known_lt(sympy.expand(number.subs(last)), divisor)
        return sympy.S.Zero if is_zero else FloorDiv(number, divisor)

    index = sizevars.simplify_with_ranges(view.make_indexer()(coordinates), ranges).replace(
        FloorDiv, quotient
    )
    strides, offset = sizevars.stride_vars(index, coordinates), sizevars.offset_var(index, coordinates)
    if sympy.expand(index - sympy_dot(coordinates, strides) - offset) != 0:
        return None
    layout = ir.FixedLayout(view.get_device(), view.get_dtype(), size, strides, offset)
    return ir.ReinterpretView(data=view.data, layout=layout)
