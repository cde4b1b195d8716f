"""Adds readers to a program's intermediate values, which a fusion must then still compute correctly."""

import dataclasses

import torch
import torch.nn.functional as F


def _overwritten(y):
    copy = y.clone()
    copy[..., :1] = 2
    return copy


READERS = (
    lambda y: y,
    lambda y: y * 2,
    lambda y: y[..., 1:] + 1,
    lambda y: y[::2] + 1,
    lambda y: y[-1] + 1,
    lambda y: y.flip(-1),
    lambda y: y.roll(1, 0),
    lambda y: y.transpose(0, -1).contiguous(),
    lambda y: y.flatten()[1:] + 1,
    lambda y: y.float().mean(-1),
    lambda y: y.float().mean(0),
    lambda y: y.amax(),
    lambda y: y - y.amax(-1, keepdim=True),
    lambda y: y.float().cumsum(-1),
    lambda y: y + y[..., :1],
    lambda y: y.expand(2, *y.shape) + 1,
    lambda y: y[torch.arange(len(y), device=y.device) // 2],
    lambda y: torch.cat([y, y + 1], -1),
    lambda y: torch.cat([y[:-1], y[:1]]),
    lambda y: F.pad(y[..., :-1], (0, 1)),
    lambda y: F.pad(y[:-1], (0, 0) * (y.ndim - 1) + (0, 1), value=1),
    lambda y: F.pad(y, (1, 2)),
    _overwritten,
)


def _captured(fn, args):
    """Dynamo's graph, and its inputs: `args`, and the tensors that `fn` holds."""
    found = []

    def keep(module, inputs):
        found.append((module, inputs))
        return module

    torch.compile(fn, backend=keep, fullgraph=True, dynamic=False)(*args)
    torch._dynamo.reset()
    return found[0]


def _is_readable(node):
    value = node.meta.get("example_value")
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize > 1
    return node.op.startswith("call") and is_float and value.ndim > 0 and value.numel() > 0


def _add_readers(draw, module):
    """Adds one to three readers as outputs of the graph, and returns a description of them.

    Each is placed either right after the value that it reads, or after all other ops.
    """
    graph, names = module.graph, []
    output, values = graph.output_node(), [node for node in graph.nodes if _is_readable(node)]
    for value in draw.sample(values, min(len(values), draw.randint(1, 3))):
        number = draw.randrange(len(READERS))
        with graph.inserting_before(draw.choice([value.next, output])):
            reader = graph.call_function(read, (number, value))
        output.args = ((*output.args[0], reader),)
        names.append(f"{value.name} by {number}")
    module.recompile()
    return ", ".join(names)


def read(number, y):
    """FX's generated code calls a function by its name, which a lambda lacks."""
    return READERS[number](y)


def with_readers(draw, program, name):
    """The program with readers added. Its sizes are static, since the graph is captured at one size."""
    backward = program.differentiable and draw.chance(0.25)
    operands = (lambda: program.calls()[0]) if program.calls else (lambda: program.operands(0))
    args = operands()
    module, inputs = _captured(program.fn, args)
    name += " backward" * backward + f" reading {_add_readers(draw, module)}"
    positions = {id(x): position for position, x in enumerate(args)}
    sources = [(positions.get(id(x)), x) for x in inputs]

    def fn(*args):
        results = module.forward(*(held if at is None else args[at] for at, held in sources))
        return torch.cat([y.float().flatten() for y in results]) if backward else results

    modes = () if backward else (torch.no_grad,)
    return dataclasses.replace(
        program, fn=fn, name=name, calls=lambda: [operands()], backward=backward, dynamic=False, modes=modes
    )
