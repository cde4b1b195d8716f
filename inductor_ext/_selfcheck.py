"""One small, ragged problem for each strategy, and for each form that has a schedule of its own."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from . import _attention_check, config
from ._failure import describe
from .report import report


def _relu(y: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return y.relu()


def _and_back(y: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return y.relu() @ weight


def _and_1x1(y: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.conv2d(y.relu(), weight.flatten(1).T[:8, :, None, None])


def _less_row_sums(y: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return y - y.sum(-1, keepdim=True, dtype=torch.float32)


def _column_sums(y: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return y.movedim(1, -1).sum(list(range(y.dim() - 1)), dtype=torch.float32)


@dataclasses.dataclass(frozen=True)
class Check:
    label: str
    """The strategy, and words from the name of one of its configs."""
    x: tuple[int, ...] = (264, 200)
    weight: tuple[int, ...] = (136, 200)
    dtype: torch.dtype = torch.float16
    then: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = _relu
    """What follows the product."""
    stride: int = 1
    gradient: int | None = None
    """Which gradient of a convolution to compute: the input's (0) or the weight's (1)."""
    tf32: bool = False
    """Whether a float32 convolution may round to TF32."""

    @property
    def op(self) -> str:
        return "matmul" if len(self.x) == 2 else "convolution" if self.gradient is None else "gradient"

    def compute(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        if self.op == "matmul":
            return self.then(F.linear(x, weight), weight)
        steps, groups = [[self.stride] * 2, [self.weight[2] // 2] * 2, [1, 1]], self.x[1] // self.weight[1]
        if self.gradient is None:
            return self.then(F.conv2d(x, weight, None, *steps, groups), weight)
        grad, wanted = x[:, :, :: self.stride, :: self.stride].relu(), [self.gradient == i for i in range(3)]
        both = torch.ops.aten.convolution_backward(
            grad, x, weight, None, *steps, False, [0, 0], groups, wanted
        )
        return self.then(both[self.gradient], weight)

    def operands(self, device: str) -> list[torch.Tensor]:
        """Random operands with which every sum is exact, in any order."""
        args = [torch.randint(-2, 3, size).to(device, self.dtype).mul_(0.5) for size in (self.x, self.weight)]
        return [arg.movedim(1, -1).contiguous().movedim(-1, 1) for arg in args]

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        """A context in which a compile takes this strategy, or none of ours."""
        only = "^" + self.label.replace(" ", " .*") + r"\b"
        exact = self.dtype == torch.float32 and not self.tf32
        with (
            config.patch(mode="force", effort="none", _only=only),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False) if exact else contextlib.nullcontext(),
        ):
            yield

    def run(self, device: str) -> tuple[bool, str]:
        """Whether it passed, and a verdict to print. A strategy that the device lacks passes."""
        args = self.operands(device)
        torch.compiler.reset()
        try:
            with self.selected():
                got = torch.compile(self.compute, options={"shape_padding": False})(*args)
            exact = self.compute(*(arg.cpu().double() for arg in args))
            right = torch.equal(got.cpu(), exact.to(got.dtype))
        except Exception as error:
            return False, f"FAILED: {describe(error)}"
        decision = report()[-1]
        if not right or decision.reason == "no candidate is left":
            return False, "FAILED: the result is wrong"
        refusal = decision.refusals.get(self.label.split()[0], "not offered for this device")
        return True, "ok" if decision.ours else f"not supported: {refusal}"


_IMAGE, _FILTERS = (3, 64, 9, 7), (72, 64, 3, 3)

CHECKS = (
    Check("simple", (5, 33), (7, 33)),
    Check("tiled", dtype=torch.float32),
    Check("tensor_core"),
    Check("split_k", (5, 1040), (24, 1040)),
    Check("skinny", (5, 272), (40, 272)),
    Check("skinny split", (5, 4112), (40, 4112)),
    Check("back_to_back", (264, 40), (136, 40), then=_and_back),
    Check("persistent"),
    Check("pingpong unrolled"),
    Check("pingpong looped"),
    Check("pingpong cooperative"),
    Check("pingpong x160x64", weight=(320, 200)),
    Check("pingpong split", (136, 4104), (136, 4104)),
    Check("pingpong norm", weight=(512, 200), then=_less_row_sums),
    Check("pingpong unrolled column_reduction", (2100, 72), (136, 72), then=_column_sums),
    Check("pingpong looped column_reduction", (2100, 72), (136, 72), then=_column_sums),
    Check("bf16x6", (264, 201), (136, 201), torch.float32),
    Check("bf16x6 tma", dtype=torch.float32),
    Check("bf16x6 tma split", (72, 2052), (40, 2052), torch.float32),
    Check("implicit_gemm", (3, 20, 9, 7), (24, 20, 1, 1)),
    Check("implicit_gemm split", (1, 64, 5, 5), (24, 64, 3, 3)),
    Check("weight_stationary stages", (2, 3, 18, 20), (24, 3, 3, 3)),
    Check("weight_stationary registers", (2, 3, 18, 20), (24, 3, 3, 3)),
    Check("conv1x1", _IMAGE, (72, 64, 1, 1)),
    Check("implicit_gemm_tma", _IMAGE, _FILTERS),
    Check("implicit_gemm_halo", (3, 64, 9, 70), (24, 64, 3, 3)),
    Check("depthwise_nhwc", _IMAGE, (64, 1, 3, 3)),
    Check("depthwise", _IMAGE, (64, 1, 3, 3)),
    Check("conv_pair", (3, 32, 9, 8), (32, 1, 3, 3), then=_and_1x1),
    Check("bf16x6", (2, 12, 9, 7), (24, 12, 3, 3), torch.float32),
    Check("implicit_gemm column_reduction", (7, 8, 17, 17), (24, 8, 1, 1), then=_column_sums),
    Check("depthwise_nhwc column_reduction", (7, 8, 17, 17), (8, 1, 1, 1), then=_column_sums),
    Check("implicit_gemm_tma", _IMAGE, (64, 64, 3, 3), gradient=0),
    Check("dgrad_strided", (2, 24, 9, 7), (24, 24, 3, 3), stride=2, gradient=0),
    Check("dgrad_strided", (2, 24, 9, 7), (24, 1, 3, 3), stride=2, gradient=0),
    Check("dgrad_strided_tma", _IMAGE, (64, 64, 4, 4), stride=2, gradient=0),
    Check("wgrad split", (9, 8, 27, 27), (8, 8, 3, 3), gradient=1),
    Check("wgrad_tma", (3, 128, 6, 8), (128, 128, 3, 3), gradient=1),
    Check("wgrad_depthwise", _IMAGE, (64, 1, 3, 3), gradient=1),
    Check("bf16x6", (2, 8, 9, 7), (8, 8, 3, 3), torch.float32, gradient=1),
)

ALL: tuple[Check | _attention_check.AttentionCheck, ...] = (*CHECKS, *_attention_check.CHECKS)
