"""Cheaper divisions for Inductor's kernels, where they split a flat index by dynamic sizes."""

import math
import re
from typing import Any

from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.select_algorithm import TritonTemplateKernel
from torch._inductor.virtualized import V

from inductor_ext import _record, _target
from inductor_ext._sizes import plain

# An index of the kernel's own loops, which is never negative.
_DIVISION = re.compile(r"^( +x\d+ = \(*xindex) // (ks\d+)\b", re.MULTILINE)
# A line that splits such an index, and the sizes in it.
_SPLIT = re.compile(
    r"^( +(?:[xyz]|r\d_)\d+ = )(\(*(?:[xyz]|r\d_)index (?://|%) (?:ks\d+|[\d ()/%])+)$", re.MULTILINE
)
_SIZE = re.compile(r"ks\d+")
_MOST_PER_THREAD = 64  # neighbouring elements


def shortened(source: str, kernel: Any) -> str:
    """Divides the channels of a channels-last pixel out first.

    before:  x2 = xindex // ks0, where ks0 is 64 channels times a width
    after:   x2 = xindex // 64 // (ks0 // 64)

    The compiler then sees that a thread's neighbouring channels have one quotient, and divides once for all.
    """
    if not (
        _DIVISION.search(source)
        and V.graph.layout_opt
        and _target.may_rewrite("channels_last", V.graph.get_current_device_or_throw())
    ):
        return source
    sizes = {name: plain(size) for size, name in kernel.args.sizevars.items()}

    def in_two_steps(division: re.Match[str]) -> str:
        start, name = division.groups()
        factor = math.gcd(sizes[name].as_content_primitive()[0].p, _MOST_PER_THREAD)
        return f"{start} // {factor} // ({name} // {factor})" if factor > 1 else division[0]

    return _DIVISION.sub(in_two_steps, source)


def narrowed(source: str, kernel: Any) -> str:
    """Divides in 32 bits. Inductor passes sizes in 64 bits, and that division takes far more instructions.

    before:  x2 = xindex // ks0
    after:   x2 = (xindex // tl.cast(ks0, tl.int32)).to(tl.int64)

    Each divisor is a product of some of the loop's sizes, so it fits wherever the loop's index does.
    """

    def in_32_bits(line: re.Match[str]) -> str:
        start, value = line.groups()
        narrow = _SIZE.sub(r"tl.cast(\g<0>, tl.int32)", value)
        return line[0] if narrow == value else f"{start}({narrow}).to(tl.int64)"

    # A template must stay as it was timed, and a combo kernel has no single index dtype.
    is_plain = isinstance(kernel, TritonKernel) and not isinstance(kernel, TritonTemplateKernel)
    amended = _SPLIT.sub(in_32_bits, source) if is_plain else source
    if amended == source or kernel.index_dtype != "tl.int32":
        return source
    if not (_target.enabled("index_division") and _target.serves(V.graph.get_current_device_or_throw())):
        return source
    _record.rule_in_kernel("index_division")
    return amended
