"""With dynamic sizes a prologue fuses, in those branches of the wrapper in which it wins."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers.convolutions import channels_last
from helpers.dynamic import exact_at_each_size
from helpers.support import assert_same, decisions, forced
from helpers.support import quarters as q

from inductor_ext.autotune import dispatch, task
from inductor_ext.autotune.choices import rank

SIZES = [(3, 5, 7), (2, 2, 3), (9, 11, 6)]


def excited(x, gate, w):
    return F.conv2d(x * gate, w).relu()


def operands(images, height, width):
    return tuple(map(channels_last, (q(images, 40, height, width), q(images, 40, 1, 1), q(24, 40, 1, 1))))


def test_one_kernel_for_all_sizes():
    with decisions() as made:
        exact_at_each_size(excited, operands, SIZES, only="with prologue")
    assert "with prologue" in made[0].winner and "mul" in made[0].fused


@pytest.mark.parametrize(
    "kinds", [("stock", "fused", "apart"), ("fused", "apart", "stock"), ("apart", "stock", "apart")]
)
def test_each_branch_runs_the_producer_once(kinds):
    conclude = task.TuningTask.conclude

    def with_these_branches(self):
        conclude(self)
        offered = rank(self.group)[0]
        choices = iter(offered)
        of_kind = {
            "stock": lambda: None,
            "fused": lambda: next(choice for choice in offered if choice.with_prologue),
            "apart": lambda: next(choice for choice in choices if not choice.with_prologue),
        }
        self.branches = [(least, of_kind[kind]()) for least, kind in zip((0, 50, 200), kinds, strict=True)]
        self.choice = dispatch.Dispatch(self.own.requests, self.branches, self.code_at)

    calls = [operands(*size) for size in SIZES]
    torch._dynamo.mark_dynamic(calls[0][0], [0, 2, 3])
    torch._dynamo.mark_dynamic(calls[0][1], 0)
    compiled = torch.compile(excited, fullgraph=True)
    with (
        forced("implicit_gemm") as made,
        mock.patch.object(task.TuningTask, "conclude", with_these_branches),
        torch._dynamo.config.patch(error_on_recompile=True),
    ):
        got = [compiled(*args) for args in calls]
    assert len(made[0].by_size) == 3
    assert_same(got, [excited(*args) for args in calls])
