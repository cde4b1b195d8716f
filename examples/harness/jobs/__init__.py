"""Whole jobs, in the form in which people run them: real masks, losses, caches, autocast and changing sizes.

Weights are random and depth is cut, but widths and resolutions are real. With no GPU the sizes shrink, so
that a job can be debugged. `language` needs transformers and peft, and `diffusion` needs diffusers.
"""

from collections.abc import Callable

import torch

from . import diffusion, language, small_models
from .common import DEVICE, Options, Run

__all__ = ["DEVICE", "JOBS", "NOT_FREEZABLE", "USUAL", "Run", "build", "label"]

JOBS: dict[str, Callable[[Options], Run]] = {
    job.__name__: job for module in (language, diffusion, small_models) for job in module.JOBS
}

#: Those that run unless some are named. The one left out is only there for a comparison.
USUAL = tuple(name for name in JOBS if name != "vae_static_size")

#: Inductor's freezing is for inference.
NOT_FREEZABLE = ("finetune", "lora")


def label(name: str) -> str:
    """The name of the job's task in a benchmark."""
    return f"job {name}"


def build(name: str, options: Options) -> Run:
    """The job from seed 0, compiled with these options of Inductor's, or eager for None."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return JOBS[name](options)
