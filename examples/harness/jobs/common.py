"""What the jobs share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

GPU = torch.cuda.is_available()
DEVICE, HALF = ("cuda", torch.float16) if GPU else ("cpu", torch.bfloat16)

T = TypeVar("T")
#: Inductor's options, or None for eager.
Options = dict[str, Any] | None
#: Does the job once, and gives a tensor to compare.
Run = Callable[[], torch.Tensor]


def size(real: T, tiny: T) -> T:
    return real if GPU else tiny


def compiled(model: Any, options: Options, dynamic: bool | None = None) -> Any:
    return model if options is None else torch.compile(model, options=options, dynamic=dynamic)


def infer(model: Any, *inputs: Any, autocast: bool = False, earlier: Sequence[Any] = (), **named: Any) -> Run:
    """The first call meets the `earlier` inputs too, so that Dynamo makes the sizes that differ dynamic."""
    unseen = list(earlier)

    def run() -> torch.Tensor:
        with torch.inference_mode(), torch.autocast(DEVICE, HALF, enabled=autocast):
            while unseen:
                model(unseen.pop(0))
            result = model(*inputs, **named)
        return result if torch.is_tensor(result) else result[0]

    return run
