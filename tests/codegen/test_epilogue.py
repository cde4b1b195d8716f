"""What fuses, what does not, and that both give eager's result."""

import pytest
import torch
import torch.nn.functional as F
from helpers.support import DEVICE, f32, forced, launches, matches_eager, meta
from helpers.support import quarters as q
from torch._inductor import config as inductor_config

from inductor_ext import config, testing

T, P, R = "template", "pointwise", "reduction"


def reused(x, w, other):
    left, right = x @ w, torch.relu(other @ w.t())
    return torch.cat([left, right], -1), torch.cat([right, left], -1) * 2, left + 1


def skip_connection(x, w, other):
    first = x @ w
    return first + first.relu() @ w.t() @ w


# x is [4, 10, 32], w is [32, 48] and other is [4, 10, 48].
CASES = {
    "behind a view": (lambda x, w, other: (x @ w).relu() + other, [T]),
    "two outputs": (lambda x, w, other: (y := (x @ w).relu(), y * other), [T]),
    "a cast": (lambda x, w, other: (x @ w).float() / 3, [T]),
    "split heads": (lambda x, w, other: (x @ w).view(4, 10, 6, 8).transpose(1, 2).contiguous(), [T]),
    "a transposed operand": (lambda x, w, other: (x @ w) * other.view(48, 10, 4).permute(2, 1, 0), [T]),
    "a padded operand": (lambda x, w, other: (x @ w) + F.pad(other[..., :40], (3, 5), value=2), [T]),
    "a gate": (lambda x, w, other: (x @ w).relu() * (x.flip(0) @ w), [T, P, T]),
    "halves": (lambda x, w, other: torch.mul(*(x @ w).chunk(2, -1)), [T]),
    "two orders": (lambda x, w, other: (y := x @ w) + y.flip(-1), [T, P]),
    "a broadcast result": (lambda x, w, other: (x @ w)[:, None] + other, [T, P]),
    "a reduction": (lambda x, w, other: (x @ w).amax(-1), [T, R]),
    "a gather": (lambda x, w, other: x @ w + other.flatten()[(other > 0).long()], [T, P]),
    "a skip connection": (skip_connection, [T, T, T]),
    "a concatenation": (reused, None),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name):
    made = matches_eager(CASES[name][0], lambda: (q(4, 10, 32), q(32, 48), q(4, 10, 48)))
    assert all(decision.ours for decision in made)


@pytest.mark.parametrize("name", [name for name, (_, kernels) in CASES.items() if kernels])
def test_kernels_launched(name):
    fn, kernels = CASES[name]
    with config.patch(mode="force", disable="two_products"):  # which would make the gate one template
        code = testing.generated_code(fn, meta(4, 10, 32), meta(32, 48), meta(4, 10, 48))
    assert sorted(launches(code)) == sorted(kernels)


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: y + torch.arange(4, device=y.device)[:, None, None],
        lambda y: F.pad(y[:-1], (0, 0, 0, 0, 0, 1), value=2),
    ],
    ids=["arange", "padding"],
)
def test_the_index_in_the_batch_as_a_value(finish):
    (decision,) = matches_eager(lambda a, b: finish(a @ b), lambda: (q(4, 10, 32), q(4, 32, 48)))
    assert decision.fused


def test_a_refused_fusion_is_on_record():
    (decision,) = matches_eager(CASES["two orders"][0], lambda: (q(4, 10, 32), q(32, 48), q(4, 10, 48)))
    assert decision.fused == ()
    assert "it reads the result in more than one order" in decision.refusals.values()


def test_inductors_switch_is_honoured():
    with config.patch(mode="force"), inductor_config.patch(epilogue_fusion=False):
        assert launches(testing.generated_code(lambda a, b: (a @ b).relu(), meta(40, 32), meta(32, 48))) == [
            T,
            P,
        ]


def test_dropout_draws_the_mask_that_an_unfused_kernel_draws():
    a, b = q(40, 32, dtype=f32), q(32, 48, dtype=f32)
    results = []
    for fusing in (True, False):
        torch._dynamo.reset()
        with forced() as made, inductor_config.patch(epilogue_fusion=fusing):
            fn = torch.compile(lambda a, b: torch.where(torch.rand(40, 48, device=DEVICE) < 0.5, a @ b, 7))
            torch.manual_seed(1)
            results.append(fn(a, b))
        assert bool(made[0].fused) == fusing
    assert torch.equal(*results)
    assert 0.4 < (results[0] == 7).float().mean() < 0.6


def test_a_result_that_is_modified_later():
    def fn(a, b, rows):
        product = a @ b
        before = product.relu()
        product[rows] = 5
        return before, product

    matches_eager(fn, lambda: (q(40, 32), q(32, 48), torch.tensor([1, 7], device=DEVICE)))


def test_an_operand_that_is_modified_later():
    def fn(a, b):
        product = (a @ b).relu()
        a.add_(1)
        return product + a

    matches_eager(fn, lambda: (q(48, 48), q(48, 48)))
