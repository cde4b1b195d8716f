"""The self-check's problems for the attention kernels."""

import contextlib
import dataclasses
import math

import torch

from . import config
from ._failure import describe
from .report import report

_HEADS, _SIZE, _KEYS = 2, 24, 200
_TOLERANCES = {torch.float16: 4 * torch.finfo(torch.float16).eps, torch.float32: 2**-16}


@dataclasses.dataclass(frozen=True)
class AttentionCheck:
    label: str
    """The strategy."""
    queries: int
    dtype: torch.dtype = torch.float16

    @property
    def op(self) -> str:
        return "attention" if self.dtype == torch.float16 else "float32 attention"

    @property
    def _is_backward(self) -> bool:
        return self.label.endswith("backward")

    def compute(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
        """Calls the op that a GPU would, so that the graph is the same on the CPU."""
        bias = torch.where(seen, 0.0, -math.inf).to(q.dtype).expand(-1, _HEADS, -1, -1)
        return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, bias, self._is_backward)[0]

    def operands(self, device: str) -> list[torch.Tensor]:
        """The mask is causal, and hides the first 70 keys too."""
        sizes = [(1, _HEADS, length, _SIZE) for length in (self.queries, _KEYS, _KEYS)]
        floats = [torch.randn(size).to(device, self.dtype) for size in sizes]
        seen = torch.ones(1, 1, self.queries, _KEYS, dtype=torch.bool).tril(_KEYS - self.queries)
        seen[..., :70] = False
        return [*(x.requires_grad_(self._is_backward) for x in floats), seen.to(device)]

    def selected(self) -> contextlib.AbstractContextManager[None]:
        """A context in which a compile takes this strategy. A backward pass follows any forward pass."""
        only = "^attention" if self._is_backward else f"^{self.label} "
        return config.patch(mode="force", effort="none", _only=only)

    def run(self, device: str) -> tuple[bool, str]:
        """Whether it passed, and a verdict to print. A strategy that the device lacks passes."""
        # Here, since this module must load even under a torch that the templates do not support.
        from .problem.device import Device
        from .templates.attention import persistent

        if self.label in config.disable:
            return True, "not supported: it is switched off"
        if self.label == persistent.NAME and not persistent.runs_on(Device.of(torch.device(device))):
            return True, "not supported: it is in Gluon, and needs a GPU of sm_90"
        *floats, seen = self.operands(device)
        wide = [x.detach().cpu().double().requires_grad_(x.requires_grad) for x in floats]
        exact = self._results(torch.nn.functional.scaled_dot_product_attention(*wide, seen.cpu()), wide)
        torch.compiler.reset()
        try:
            with self.selected():
                got = self._results(torch.compile(self.compute)(*floats, seen), floats)
        except Exception as error:
            return False, f"FAILED: {describe(error)}"
        row = [row for row in report().rewrites if "attention" in row.op][-1]
        tolerance = _TOLERANCES[self.dtype]
        right = all(
            (x.cpu() - y).abs().max() <= tolerance * y.abs().max() for x, y in zip(got, exact, strict=True)
        )
        if not right or row.reason == "no candidate is left":
            return False, "FAILED: the result is wrong"
        return True, "ok" if row.ours else f"not supported: {row.reason}"

    def _results(self, output: torch.Tensor, operands: list[torch.Tensor]) -> list[torch.Tensor]:
        gradients = torch.autograd.grad(output, operands, output.detach()) if self._is_backward else ()
        return [output.detach(), *gradients]


CHECKS = (
    AttentionCheck("attention", queries=100),
    AttentionCheck("attention", queries=100, dtype=torch.float32),
    AttentionCheck("attention_persistent", queries=100),
    AttentionCheck("attention_short", queries=100),
    AttentionCheck("attention_decode", queries=2),
    AttentionCheck("attention_backward", queries=100),
)
