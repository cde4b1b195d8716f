"""Times single ops in eager, default torch.compile, max-autotune and inductor_ext.

An op is OP:SIZES[:DTYPE]. OP is mm, linear (with a bias), bmm, digamma or copy; a matmul may be followed by
+EPILOGUE. SIZES is MxNxK, BxMxNxK for bmm, or a count of elements. A suite's name stands for its ops.

  python examples/op_speedup.py activations digamma
  python examples/op_speedup.py linear+gelu:4096x3072x768 bmm:96x197x197x64:float16
"""

import math
import re
from collections.abc import Callable, Sequence

import benchmark
import torch
import torch.nn.functional as F
from measure import Workload

EPILOGUES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "": lambda y: y,
    "gelu": F.gelu,
    "silu": F.silu,
    "relu": F.relu,
    "hardshrink": F.hardshrink,
    "digamma": torch.digamma,
}
SUITES = {
    "activations": """linear+hardshrink:16384x3072x768 linear+gelu:16384x3072x768 linear+gelu:8192x8192x2048
        linear+gelu:200704x384x96""",
    "digamma": """linear+digamma:16384x3072x768 digamma:67108864:float32 digamma:67108864
        copy:67108864:float32 copy:67108864""",
    "plain": "mm:4096x4096x4096 mm:16384x768x3072 linear:16384x3072x768",
    "tiny": "mm:8x8x8 linear+relu:32x32x32 mm:64x64x64 linear+gelu:128x128x128 linear:256x256x256:float16",
    "skinny": """mm:1x4096x4096 linear+silu:1x8192x2048 mm:16x2048x2048 linear+gelu:16x8192x2048
        mm:64x4096x4096 linear:16384x16x1024 mm:4096x4096x16 mm:128x128x16384 linear:64x1000x768""",
    "ragged": """mm:1000x1000x1000 linear+gelu:197x3072x768 linear+relu:1023x1025x1027 mm:4097x4095x520
        linear:333x77x555:float16 linear+gelu:1576x3072x768 mm:2048x50257x768""",
    "batched": """bmm:96x197x197x64 bmm:96x197x64x197 bmm+relu:32x512x512x64 bmm:8x1024x1024x1024:float16
        bmm:4096x16x16x16 bmm:64x1x128x2048""",
    "float32": """mm:2048x2048x2048:float32 linear+gelu:4096x1024x256:float32 linear+relu:64x256x128:float32
        mm:1x2048x2048:float32 bmm:128x64x64x64:float32 linear:1000x63x101:float32""",
}

_SPEC = re.compile(
    r"(?P<op>mm|linear|bmm|digamma|copy)(?:\+(?P<epilogue>\w+))?:(?P<sizes>[1-9]\d*(?:x[1-9]\d*)*)"
    r"(?::(?P<dtype>bfloat16|float16|float32))?"
)
_RANKS = {"mm": 3, "linear": 3, "bmm": 4, "digamma": 1, "copy": 1}


def workload(spec: str, device: str = "cuda") -> Workload:
    """Raises ValueError if `spec` is not an op."""
    match = _SPEC.fullmatch(spec)
    if not match or match["sizes"].count("x") + 1 != _RANKS[match["op"]]:
        raise ValueError(f"{spec!r} is neither an op nor one of the suites {', '.join(SUITES)}")
    if (match["epilogue"] or "") not in EPILOGUES:
        raise ValueError(f"the epilogue must be one of {', '.join(filter(None, EPILOGUES))}")
    op, finish = match["op"], EPILOGUES[match["epilogue"] or ""]
    sizes = [int(size) for size in match["sizes"].split("x")]
    torch.manual_seed(0)

    def normal(*shape: int, spread: float = 1) -> torch.Tensor:
        return (torch.randn(shape, device=device) * spread).to(getattr(torch, match["dtype"] or "bfloat16"))

    if len(sizes) == 1:
        alone = torch.digamma if op == "digamma" else torch.neg  # a clone would compile to nothing
        return Workload(spec, lambda x: finish(alone(x)), (normal(*sizes, spread=4),))
    *batch, m, n, k = sizes
    weights = [normal(*batch, *((k, n) if batch else (n, k)), spread=k**-0.5)]
    weights += [normal(n)] if op == "linear" else []
    product = torch.bmm if batch else F.linear
    flops = 2 * math.prod(sizes)
    return Workload(
        spec, lambda *args: finish(product(*args)), (normal(*batch, m, k),), tuple(weights), flops
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = benchmark.parser(__doc__)
    parser.add_argument(
        "ops", nargs="*", metavar="OP", help=f"or a suite: {', '.join(SUITES)} (default: all)"
    )
    options = parser.parse_args(arguments)
    specs = [spec for name in options.ops or SUITES for spec in SUITES.get(name, name).split()]
    try:
        for spec in specs:
            workload(spec, device="meta")
    except ValueError as error:
        parser.error(str(error))
    benchmark.require_gpu()
    benchmark.run(map(workload, specs), len(specs), options)


if __name__ == "__main__":
    main()
