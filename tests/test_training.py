"""Forward and backward passes, as training loops run them."""

import contextvars
import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from harness import blocks
from helpers.convolutions import channels_last
from helpers.support import DEVICE, bf16, f16, f64, forced, launches
from helpers.support import quarters as q
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(8, 16, 3, 2, 1, bias=False),
            nn.BatchNorm2d(16),
            nn.SiLU(),
            nn.Conv2d(16, 16, 3, 1, 1, groups=16),
        )
        self.head = nn.Sequential(nn.Linear(16, 48), nn.GELU(), nn.Linear(48, 24))
        self.checkpointed = checkpointed
        self.to(DEVICE, memory_format=torch.channels_last)

    def forward(self, x):
        y = self.features(x).permute(0, 2, 3, 1)
        return checkpoint(self.head, y, use_reentrant=False) if self.checkpointed else self.head(y)


def accumulated(net, wrap, dtype, batches):
    """The parameters' gradients and the running statistics after a step over these batches."""
    net = copy.deepcopy(net).to(f64 if dtype == f64 else torch.float32)
    model, optimiser = wrap(net), torch.optim.SGD(net.parameters())
    scaler = torch.amp.GradScaler(DEVICE, init_scale=256, enabled=dtype == f16)
    for x in batches:
        with torch.autocast(DEVICE, bf16 if dtype == f64 else dtype, enabled=dtype != f64):
            y = model(x.to(net.head[0].weight.dtype))
        scaler.scale(y.double().square().mean()).backward()
    scaler.unscale_(optimiser)
    return [*(parameter.grad for parameter in net.parameters()), *list(net.buffers())[:2]]


@pytest.mark.parametrize(("dtype", "checkpointed"), [(bf16, False), (f16, False), (bf16, True)])
def test_autocast_with_accumulation_keeps_the_contract(dtype, checkpointed):
    net, batches = (
        Net(checkpointed),
        [channels_last(torch.randn(2, 8, 8, 8, device=DEVICE)) for _ in range(2)],
    )
    exact, eager = (accumulated(net, lambda net: net, it, batches) for it in (f64, dtype))
    with forced() as made:
        got = accumulated(net, torch.compile, dtype, batches)
    for ours, theirs, true in zip(got, eager, exact, strict=True):
        assert (ours - true).norm() <= 2 * (theirs - true).norm()
    assert len(made) == 11 + checkpointed
    assert [decision for decision in made if not decision.ours] == []


def test_an_overflow_reaches_the_gradient_scaler():
    net, scaler = Net(), torch.amp.GradScaler(DEVICE, init_scale=2.0**40)
    before = copy.deepcopy(list(net.parameters()))
    with forced() as made:
        with torch.autocast(DEVICE, f16):
            y = torch.compile(net)(channels_last(torch.randn(2, 8, 8, 8, device=DEVICE)))
        scaler.scale(y.float().square().mean()).backward()
    assert any(decision.ours and "gradient" in decision.op for decision in made)
    assert not any(parameter.grad.isfinite().all() for parameter in net.parameters())
    scaler.step(torch.optim.SGD(net.parameters()))
    scaler.update()
    assert scaler.get_scale() == 2.0**39
    assert all(map(torch.equal, net.parameters(), before))


def test_an_mlp_trains_with_no_pointwise_kernel():
    """The first product is a second output of the forward kernel. The slope is applied in a backward one."""
    leaves = [tensor.requires_grad_() for tensor in (q(40, 32), q(32, 64), q(64, 32))]
    compiled, grad = torch.compile(lambda x, up, down: F.gelu(x @ up) @ down), q(40, 32)
    with forced():
        _, codes = run_and_get_code(lambda: compiled(*leaves).backward(grad))
    assert list(map(launches, codes)) == [["template"] * 2, ["template"] * 4]


def test_a_gradient_is_not_copied_to_become_a_matrix():
    x, weight, scale = q(2, 6, 6, 32), q(32, 32).requires_grad_(), q(32, 1, 1)

    def block(x, weight):
        return (x @ weight).permute(0, 3, 1, 2) * scale

    with forced():
        _, (_, code) = run_and_get_code(lambda: torch.compile(block)(x, weight).backward(q(2, 32, 6, 6)))
    assert launches(code) == ["pointwise", "template"]


def test_backward_uses_the_mask_of_a_dropout_in_an_epilogue():
    x, bias = q(72, 32).abs() + 1, torch.zeros(72, 80, device=DEVICE, dtype=f16, requires_grad=True)
    compiled = torch.compile(lambda x, weight, bias: F.dropout(torch.addmm(bias, x, weight), 0.5))
    with forced() as made:
        first, second = (compiled(x, torch.ones(32, 80, device=DEVICE, dtype=f16), bias) for _ in range(2))
        first.backward(torch.ones_like(first))
    assert any("dropout" in name for name in made[0].fused), made[0]
    assert torch.equal(bias.grad, 2 * (first != 0).to(f16))
    assert torch.equal(first, bias.grad * x.sum(1, keepdim=True))
    shares = [(first != 0), (first != 0) != (second != 0), (first[1:] != 0) != (first[:-1] != 0)]
    assert all(0.45 < share.float().mean() < 0.55 for share in shares)


def test_the_backward_pass_is_compiled_with_our_kernels_on_another_thread():
    x, weight = q(40, 32).requires_grad_(), q(32, 64).requires_grad_()
    with forced() as made:
        loss = torch.compile(torch.mm)(x, weight).sum()
        # Autograd's own threads inherit the context too. Later versions keep Inductor's settings in it.
        thread = threading.Thread(target=contextvars.copy_context().run, args=[loss.backward])
        thread.start()
        thread.join()
    assert [decision.ours for decision in made] == [True] * 3
    assert torch.equal(x.grad, weight.sum(1).expand(40, -1))


def test_a_dirichlet_head_trains_with_no_call_to_aten():
    head, x = blocks.DirichletHead(32, 10).to(DEVICE), torch.randn(48, 32, device=DEVICE)

    def gradient(head, dtype, wrap=lambda head: head):
        head = copy.deepcopy(head).to(f64 if dtype == f64 else torch.float32)
        with torch.autocast(DEVICE, bf16, enabled=dtype == bf16):
            loss = wrap(head)(x.to(head.evidence.weight.dtype))
        return torch.autograd.grad(loss.sum(), head.evidence.weight)[0]

    with forced():
        got, codes = run_and_get_code(gradient, head, bf16, torch.compile)
    assert {kind for code in codes for kind in launches(code)} == {"template", "pointwise", "reduction"}
    assert (got - gradient(head, f64)).norm() <= 2 * (gradient(head, bf16) - gradient(head, f64)).norm()
