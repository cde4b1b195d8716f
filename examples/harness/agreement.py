"""Whether a compiled classifier ranks first what eager does."""

import collections
import dataclasses

import torch

import inductor_ext


@dataclasses.dataclass(frozen=True)
class Top:
    clear: int
    """Rows in which eager's top class leads by more than eager's largest error there."""
    differing: int
    """Those of them in which we rank another above it."""
    tied: int
    """Those in which we rank another level with it. Logits have 16 bits."""

    @staticmethod
    def of(ours: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor) -> "Top":
        first, second = eager.float().topk(2).values.unbind(-1)
        clear = first - second > (eager - exact).abs().amax(-1)
        best, runner_up = ours.topk(2).values.unbind(-1)
        agrees = ours.gather(-1, eager.argmax(-1, keepdim=True)).squeeze(-1) == best
        return Top(
            int(clear.sum()), int((clear & ~agrees).sum()), int((clear & agrees & (best == runner_up)).sum())
        )

    def __str__(self) -> str:
        return f"Of {self.clear} clear rows, {self.differing} have another top class, and {self.tied} a tie."


def print_winners() -> None:
    for winner, ops in collections.Counter(d.winner for d in inductor_ext.report()).most_common():
        print(f"{ops:5} ops: {winner}")
