"""Checks a pretrained classifier of timm against eager, on random crops of scikit-learn's two photographs.

The top class must be eager's wherever eager's margin is above its own rounding error, and the error of the
logits at most twice eager's. With no GPU, set TRITON_INTERPRET=1 and ask for one or two crops.

  python examples/vision_model.py resnet50.a1_in1k
"""

import argparse
import contextlib
import copy
import importlib
import sys
from collections.abc import Sequence
from typing import Any

import torch
from harness import agreement, benchmark, measure

from inductor_ext import testing


def crops(count: int, facts: dict[str, Any]) -> torch.Tensor:
    photographs = importlib.import_module("sklearn.datasets").load_sample_images().images
    transforms = importlib.import_module("torchvision.transforms")
    crop = transforms.RandomResizedCrop(facts["input_size"][1:])
    whole = [torch.tensor(photograph).permute(2, 0, 1) / 255 for photograph in photographs]
    torch.manual_seed(0)
    images = torch.stack([crop(whole[i % len(whole)]) for i in range(count)])
    return transforms.Normalize(facts["mean"], facts["std"])(images)


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="its name in timm, or local-dir:FOLDER")
    parser.add_argument("--batch", type=benchmark.positive, default=64, help="(default 64)")
    parser.add_argument("--batches", type=benchmark.positive, default=8, help="(default 8)")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="float16")
    options = parser.parse_args(arguments)
    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", getattr(torch, options.dtype)
    model = (
        importlib.import_module("timm").create_model(options.model, pretrained=True).eval().to(device, dtype)
    )
    images = crops(options.batch * options.batches, model.pretrained_cfg).to(device, dtype)

    def logits(fn: Any, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.cat([fn(batch.to(dtype)) for batch in images.split(options.batch)])

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = logits(copy.deepcopy(model).float(), torch.float32)
    eager = logits(model)
    with testing.interpreter() if device == "cpu" else contextlib.nullcontext():
        ours = logits(torch.compile(model))

    agreement.print_winners()
    top, error, eagers = (
        agreement.Top.of(ours, eager, exact),
        *(measure.error(x, exact) for x in (ours, eager)),
    )
    print(f"{len(images)} crops, in {len(eager.argmax(1).unique())} classes. {top}")
    print(f"The error against float32 is {error:.1e}, and eager's {eagers:.1e}.")
    if top.differing or not error <= 2 * eagers:
        sys.exit("The compiled model does not agree with eager.")


if __name__ == "__main__":
    main()
