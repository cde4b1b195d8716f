"""What may stand round any program: subgraphs, ops in place, views, modes, gradients and dynamic sizes."""

import dataclasses
import functools

import torch
from helpers.support import DEVICE, bf16
from torch.utils.checkpoint import checkpoint


def _first_bytes(y):
    """Only its shape is compared, since values that are close differ in their bytes."""
    return y, y.contiguous().view(torch.uint8) * 0


def _scaled_through_data(y):
    y.data.mul_(2)
    return y


ENDINGS = (
    lambda y: y * 2,
    lambda y: y.relu_(),
    lambda y: y.unsqueeze_(0),
    lambda y: y[:1].squeeze_(0) + 1,
    lambda y: y.transpose_(0, -1),
    lambda y: y.flatten()[1:],
    lambda y: (y, y.float().sum(-1)),
    lambda y: y.contiguous().as_strided((2,), (y.numel() - 1,)).clone(),
    lambda y: _first_bytes(y + 0.5),
    _scaled_through_data,
)


def _in_a_cond(fn):
    def branch(factor):
        return lambda *args: (fn(*args) * factor).flatten().clone()

    return lambda *args: torch.cond(args[0].float().abs().sum() > 0, branch(1), branch(2), args)


def _in_a_loop(fn):
    def looped(*args):
        def step(i, total):
            return i + 1, total + fn(*args).float().mean()

        start = torch.zeros((), dtype=torch.int64, device=DEVICE), torch.zeros((), device=DEVICE)
        return torch.while_loop(lambda i, total: i < 2, step, start)[1] + fn(*args)

    return looped


def _in_a_region(fn):
    region = torch.compiler.nested_compile_region(lambda *args: fn(*args) * 1.5)
    return lambda *args: region(*args) - region(*args) / 2


def _checkpointed(fn):
    return lambda *args: checkpoint(fn, *args, use_reentrant=False)


def _under_autocast(fn):
    def cast(*args):
        with torch.autocast(DEVICE, bf16):
            return fn(*args)

    return cast


def _then(fn, ending):
    return lambda *args: ending(fn(*args))


def surround(draw, program, name):
    fn, modes = program.fn, ()
    backward, dynamic = program.differentiable and draw.chance(0.25), draw.chance(0.2)
    if program.calls:
        return dataclasses.replace(program, name=name)
    if draw.chance(0.15):
        wrap = _checkpointed if backward else draw.of(_in_a_cond, _in_a_cond, _in_a_loop, _in_a_region)
        fn, name = wrap(fn), f"{name} {wrap.__name__}"
    if all(x.dtype != torch.float16 for x in program.operands(0)) and draw.chance(0.25):
        if draw.chance(0.5):
            fn = _under_autocast(fn)
        else:
            modes += (functools.partial(torch.autocast, DEVICE, bf16),)
        name += " autocast"
    if not backward:
        modes += (draw.of(torch.no_grad, torch.no_grad, torch.no_grad, torch.inference_mode),)
        fn = _then(fn, draw.of(*ENDINGS)) if draw.chance(0.4) else fn

    def calls():
        return [program.operands(growth) for growth in ((0, 1) if dynamic else (0,))]

    name += " backward" * backward + " dynamic" * dynamic
    return dataclasses.replace(
        program, fn=fn, name=name, calls=calls, backward=backward, dynamic=dynamic, modes=modes
    )
