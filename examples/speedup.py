"""Times whole models in eager, default torch.compile, max-autotune and inductor_ext.

python examples/speedup.py vit_b_16 convnext_tiny
python examples/speedup.py timm:mixer_b16_224 transformers:bert --batch 8 32 --no-max-autotune
python examples/speedup.py resnet50 --train --no-max-autotune
"""

import itertools
from collections.abc import Sequence

import benchmark
import models
import torch
from workload import Workload


def main(arguments: Sequence[str] | None = None) -> None:
    parser = benchmark.parser(__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL", type=models.known, help=models.HELP)
    parser.add_argument("--batch", type=benchmark.positive, nargs="+", default=[64], help="(default 64)")
    parser.add_argument(
        "--tokens", type=benchmark.positive, default=512, help="for text models (default 512)"
    )
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--channels-first", action="store_true", help="give images as NCHW (default: NHWC)")
    parser.add_argument("--train", action="store_true", help="time forward and backward, under autocast")
    options = parser.parse_args(arguments)
    cases = list(itertools.product(options.models, options.batch))
    dtype = getattr(torch, options.dtype)
    benchmark.require_gpu()

    def make(name: str, batch: int) -> Workload:
        stored = torch.float32 if options.train else dtype
        work = models.workload(name, batch, options.tokens, stored, channels_first=options.channels_first)
        return models.for_training(work, dtype) if options.train else work

    try:
        benchmark.run(itertools.starmap(make, cases), len(cases), options)
    except models.Unknown as unknown:
        parser.error(str(unknown))


if __name__ == "__main__":
    main()
