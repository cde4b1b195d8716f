"""Times single ops in eager, default torch.compile, max-autotune and inductor_ext.

An op is OP[+STEP...]:SIZES[:DTYPE], or the name of a suite.

  OP             SIZES
  mm, linear     MxNxK (linear has a bias)
  bmm            BxMxNxK
  conv           INPUT,WEIGHT[,STRIDE], such as 64x3x224x224,64x3x7x7,2. The groups follow from the two
                 shapes. Padded to keep the size, unless the stride is the filter's side.
  wgrad          As conv: the gradient of its weight
  digamma, copy  a count of elements
  pool           NxCxHxW: a 3x3 max pool of stride 2, forward and backward
  normed         MxNxK: a LayerNorm, an MLP from K to N and back with the steps between, and a residual
  gated          MxNxK: a gated MLP from K to N and back, with the steps on its gate
  chain          LxMxNxK: L linear layers, from K to N and back by turns, with the steps after each
  fp8, int8      MxNxK: a linear layer with a scale for each row of both operands. exactfp8 has no fast_accum.
  int8weights    MxNxK
  experts        GxMxNxK: _grouped_mm, with M rows in G uneven groups
  routed         GxCxMxNxK: the same for M tokens, each gathered for C of the G experts
  chosen         GxCxMxNxK: each of M tokens by the weights of C of G experts, as in decoding
  head           MxNxK: the logits of M tokens over N words and their cross-entropy, forward and backward.
                 Its three products alone are a further side.

Channels are last; plainconv has them first.
A STEP is relu, gelu, silu, hardshrink or digamma; after a conv also bn (batch norm), scale (and shift, for
each channel), add (a residual), pool (as above), norm (group norm) or toN (a 1x1 convolution to N channels).

  python examples/op_speedup.py activations depthwise
  python examples/op_speedup.py linear+gelu:4096x3072x768 conv+bn+relu:32x64x56x56,64x64x3x3:float16
"""

import functools
from collections.abc import Sequence

from harness import benchmark, ops

SUITES = {
    "activations": """linear+hardshrink:16384x3072x768 linear+gelu:16384x3072x768 linear+gelu:8192x8192x2048
        linear+gelu:200704x384x96""",
    "digamma": """linear+digamma:16384x3072x768 digamma:67108864:float32 digamma:67108864
        copy:67108864:float32 copy:67108864""",
    "plain": "mm:4096x4096x4096 mm:16384x768x3072 linear:16384x3072x768",
    "bare": """linear:12608x768x3072 linear:12608x3072x768 linear:12608x2304x768 linear:12608x768x768
        linear:2048x1280x1280 linear:2048x1280x5120 linear:8192x640x2560 linear:4608x3072x3072
        mm:8192x2048x8192 linear:50176x192x768 conv:64x64x56x56,64x64x3x3 conv:64x128x28x28,128x128x3x3
        conv:64x256x14x14,256x256x3x3 conv:64x512x7x7,512x512x3x3 conv:2x320x128x128,320x320x3x3
        conv:2x640x64x64,640x640x3x3 conv:2x1280x32x32,1280x1280x3x3 conv:1x512x128x128,512x512x3x3
        conv:1x128x512x512,128x128x3x3 conv:1x160x256x256,32x160x3x3""",
    "tiny": "mm:8x8x8 linear+relu:32x32x32 mm:64x64x64 linear+gelu:128x128x128 linear:256x256x256:float16",
    "skinny": """mm:1x4096x4096 linear+silu:1x8192x2048 mm:16x2048x2048 linear+gelu:16x8192x2048
        mm:64x4096x4096 linear:16384x16x1024 mm:4096x4096x16 mm:128x128x16384 linear:64x1000x768""",
    "ragged": """mm:1000x1000x1000 linear+gelu:197x3072x768 linear+relu:1023x1025x1027 mm:4097x4095x520
        linear:333x77x555:float16 linear+gelu:1576x3072x768 mm:2048x50257x768""",
    "batched": """bmm:96x197x197x64 bmm:96x197x64x197 bmm+relu:32x512x512x64 bmm:8x1024x1024x1024:float16
        bmm:4096x16x16x16 bmm:64x1x128x2048""",
    "float32": """mm:2048x2048x2048:float32 linear+gelu:4096x1024x256:float32 linear+relu:64x256x128:float32
        mm:1x2048x2048:float32 bmm:128x64x64x64:float32 linear:1000x63x101:float32""",
    "transformers": """gated+silu:8192x8192x2048 chain+relu:12x16x2048x2048 chain+relu:6x16x8192x2048
        fp8+gelu:16384x3072x768 exactfp8+gelu:16384x3072x768 int8+gelu:16384x3072x768 int8weights:16x8192x8192
        mm:16x8192x8192 experts+silu:8x16384x4096x2048""",
    "language": """head:4096x128256x2048 chosen:64x8x1x1536x2048 chosen:64x8x1x2048x768
        chosen:64x8x16x1536x2048 routed+silu:64x8x4096x1536x2048 experts:64x16x1536x2048""",
    "dense": """conv+scale+relu:64x64x56x56,64x64x3x3 conv+scale+relu:64x128x28x28,128x128x3x3
        conv+scale+relu:64x256x14x14,256x256x3x3 conv+scale+relu:64x512x7x7,512x512x3x3
        conv+scale+add+relu:64x64x56x56,256x64x1x1 conv+scale+add+relu:64x256x14x14,1024x256x1x1
        conv+scale+relu:64x1024x14x14,256x1024x1x1 conv+scale+relu:64x3x224x224,64x3x7x7,2""",
    "depthwise": """conv+scale+relu:64x32x112x112,32x1x3x3 conv+scale+relu:64x144x56x56,144x1x3x3
        conv+scale+relu:64x384x14x14,384x1x3x3 conv+scale+relu:64x96x56x56,96x1x7x7
        conv+scale+relu:64x384x14x14,384x1x7x7""",
    "layers": """conv+bn+relu+to16:64x32x112x112,32x1x3x3 conv+bn+relu+to24:64x96x112x112,96x1x3x3,2
        conv+bn+relu+to24+add:64x144x56x56,144x1x3x3 conv+bn+relu+to32+add:64x192x28x28,192x1x3x3
        conv+bn+relu+to64+add:64x384x14x14,384x1x3x3 conv+bn+silu+to48+add:64x48x56x56,192x48x3x3
        conv+bn+relu+to256+add+relu:64x64x56x56,64x64x3x3 conv+bn+silu+to64:16x32x320x320,64x32x3x3,2
        conv+bn+relu+pool:64x3x224x224,64x3x7x7,2 conv+norm+silu+to8:1x128x1024x1024,128x128x3x3
        conv+add+norm+silu+to8:1x512x256x256,512x512x3x3 normed+gelu:200704x384x96 normed+gelu:50176x768x192
        pool:64x64x112x112""",
    "gradients": """wgrad:64x3x224x224,64x3x7x7,2 wgrad:64x64x56x56,64x64x3x3 wgrad:64x128x28x28,128x128x3x3
        wgrad:64x256x14x14,256x256x3x3 wgrad:64x256x14x14,1024x256x1x1 wgrad:64x512x7x7,512x512x3x3""",
    "convs": """conv:8x320x64x64,320x320x3x3 conv+bn+relu:1x512x7x7,512x512x3x3
        conv:64x3x224x224,768x3x16x16,16 conv:64x3x224x224,96x3x4x4,4
        conv+bn+relu:64x128x56x56,128x4x3x3 conv+bn+relu:32x336x14x14,336x24x3x3
        conv+bn+silu:16x48x81x81,96x48x3x3,2:float16 conv+relu:8x35x29x38,70x35x3x3
        conv+bn:64x512x28x28,1024x512x1x1,2 conv+bn+silu:64x240x28x28,240x1x5x5 conv:8x128x56x56,128x1x31x31
        conv+bn+relu:32x64x56x56,64x64x3x3:float32 conv+bn+relu:4x64x16x28x28,64x64x3x3x3
        plainconv+gelu:16x512x1500,512x512x3,2 plainconv+silu:8x2048x2048,2048x1x4
        plainconv+relu:2x32x16x32x32,32x32x3x3x3 conv+relu:1x8x8x8,8x8x3x3""",
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = benchmark.parser(__doc__)
    parser.add_argument(
        "ops", nargs="*", metavar="OP", help=f"or a suite: {', '.join(SUITES)} (default: all)"
    )
    options = parser.parse_args(arguments)
    specs = [spec for name in options.ops or SUITES for spec in SUITES.get(name, name).split()]
    try:
        for spec in specs:
            ops.workload(spec, device="meta")
    except ValueError as error:
        parser.error(str(error))
    benchmark.require_gpu()
    benchmark.run({spec: functools.partial(ops.workload, spec) for spec in specs}, options)


if __name__ == "__main__":
    main()
