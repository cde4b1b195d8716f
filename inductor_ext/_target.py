"""Where the code being compiled will run: on a GPU, in Triton's interpreter, or nowhere."""

import contextlib
import enum
from collections.abc import Iterator

import torch
from torch._inductor import config as inductor_config

from . import config


class Target(enum.Enum):
    GPU = enum.auto()
    INTERPRETER = enum.auto()  # CPU tensors, inside testing.interpreter()
    TEXT = enum.auto()  # fake CUDA tensors, inside testing.generated_code()


current = Target.GPU


@contextlib.contextmanager
def compiling_for(target: Target) -> Iterator[None]:
    global current
    previous, current = current, target
    try:
        yield
    finally:
        current = previous


def serves(device: torch.device) -> bool:
    """Whether ops on this device get our lowerings. Everything else compiles as in stock."""
    if config.mode == "off":
        return False
    if device.type == "cpu":
        return current is Target.INTERPRETER
    return device.type == "cuda" and torch.version.hip is None and inductor_config.cuda_backend == "triton"


def forced() -> bool:
    """Whether the vendor's kernel is out of the running. The interpreter exists to run ours."""
    return config.mode == "force" or current is Target.INTERPRETER


def may_time() -> bool:
    """A timed choice can differ from one compile to the next, and with it the last bits of the result."""
    repeatable = (
        inductor_config.deterministic
        or torch.are_deterministic_algorithms_enabled()
        or torch.backends.cudnn.deterministic
    )
    return current is Target.GPU and config.effort != "none" and not repeatable
