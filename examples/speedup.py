"""Times whole models and jobs in eager, in stock torch.compile (default, freezing, max-autotune) and with us.

python examples/speedup.py vit_b_16 convnext_tiny
python examples/speedup.py timm:mixer_b16_224 transformers:bert --batch 8 32 --no-max-autotune
python examples/speedup.py resnet50 --train --no-max-autotune
python examples/speedup.py --suite audio --no-max-autotune --profile
python examples/speedup.py --published --no-max-autotune --profile --json figures.json --resume
python examples/speedup.py --attention --no-max-autotune --no-freezing --processes 22
python examples/speedup.py --json docs/headline.json --chart headline.svg
"""

import functools
import itertools
import json
from collections.abc import Sequence
from pathlib import Path

from harness import attention, benchmark, chart, cudnn_resnet, jobs, models, suite

_ATTENTION = (*attention.CALLS, *suite.ATTENTION_MODELS, *suite.ATTENTION_JOBS)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = benchmark.parser(__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", type=models.known, help=models.HELP)
    parser.add_argument("--batch", type=benchmark.positive, nargs="+", default=[64], help="(default 64)")
    parser.add_argument(
        "--tokens", type=benchmark.positive, default=512, help="for text models (default 512)"
    )
    parser.add_argument("--dtype", choices=list(models.DTYPES), default="bfloat16")
    parser.add_argument("--channels-first", action="store_true", help="give images as NCHW (default: NHWC)")
    parser.add_argument(
        "--dynamic", action="store_true", help="compile for any height and width, or any length"
    )
    parser.add_argument(
        "--autocast", action="store_true", help="keep float32 weights, and autocast to --dtype"
    )
    gradients = parser.add_mutually_exclusive_group()
    gradients.add_argument("--train", action="store_true", help="time forward and backward, under autocast")
    gradients.add_argument("--frozen", action="store_true", help="turn the named models' requires_grad off")
    parser.add_argument(
        "--suite", nargs="*", choices=list(suite.FAMILIES), help="these families of models, or all of them"
    )
    parser.add_argument(
        "--jobs", nargs="*", choices=list(jobs.JOBS), metavar="JOB", help=f"all, or of {', '.join(jobs.JOBS)}"
    )
    parser.add_argument(
        "--attention",
        nargs="*",
        choices=_ATTENTION,
        metavar="ROW",
        help=f"single calls, models and jobs that show attention: all, or of {', '.join(_ATTENTION)}",
    )
    parser.add_argument(
        "--cudnn-fused",
        action="store_true",
        help="also time torchvision's ResNets with batch norm folded into cuDNN's fused convolutions",
    )
    parser.add_argument("--published", action="store_true", help="all that publish.py needs")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the figures in --json's file")
    options = parser.parse_args(arguments)
    if options.autocast and models.DTYPES[options.dtype].itemsize != 2:
        parser.error("--autocast needs a --dtype of 16 bits")
    if options.cudnn_fused and (options.channels_first or options.published or options.suite is not None):
        parser.error("--cudnn-fused is for channels-last models that are given by name")
    if options.published:
        if options.train or options.no_freezing:
            parser.error("--published goes with neither --train nor --no-freezing")
        options.suite = options.jobs = []
    runs = [
        models.Run(
            name,
            batch,
            options.dtype,
            options.tokens,
            options.channels_first,
            options.frozen,
            options.dynamic,
            options.autocast,
        )
        for name, batch in itertools.product(options.models, options.batch)
    ]
    if options.suite is not None:
        runs += [run for family in options.suite or suite.FAMILIES for run in suite.FAMILIES[family]]
    names = [] if options.jobs is None else options.jobs or list(jobs.USUAL)
    rows = () if options.attention is None else options.attention or _ATTENTION
    names = [*names, *(row for row in rows if row in suite.ATTENTION_JOBS)]
    trained = [(run, options.train) for run in runs]
    trained += [(run, True) for run in suite.TRAINING if options.published]
    trained += [suite.ATTENTION_MODELS[row] for row in rows if row in suite.ATTENTION_MODELS]
    workloads = {
        f"attention {row}": functools.partial(attention.workload, row)
        for row in rows
        if row in attention.CALLS
    } | {run.label(train): functools.partial(run.workload, train) for run, train in trained}
    if options.cudnn_fused:
        workloads = {
            label: functools.partial(cudnn_resnet.with_rivals, it) for label, it in workloads.items()
        }
    if options.chart and not (options.json and (workloads or names or options.json.is_file())):
        parser.error("--chart needs --json, with models to time or with a file that exists")
    if not (workloads or names or options.chart):
        parser.error("name a model, or give --suite, --jobs, --attention or --published")
    if workloads or names:
        benchmark.require_gpu()
        benchmark.run(workloads, options, names)
    if options.chart:
        chart.draw(json.loads(options.json.read_text()), options.chart)


if __name__ == "__main__":
    main()
