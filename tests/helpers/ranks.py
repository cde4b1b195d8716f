"""One rank, which trains under each kind of parallelism. `test_distributed.py` starts it.

The first runs our kernels and merges what it can. A second runs stock's, as if ours had always been slower.
"""

import copy
import datetime
import os
import re
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import nn
from torch._inductor import config as inductor_config
from torch._inductor.utils import run_and_get_code
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from helpers.support import DEVICE, forced


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (
            nn.Linear(*sizes, bias=False) for sizes in ((32, 128), (32, 128), (128, 32))
        )

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


def ddp(model, mesh):
    return torch.compile(nn.parallel.DistributedDataParallel(model))


def fsdp2(model, mesh):
    for block in model:
        block.compile()
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    for block in model:
        parallelize_module(
            block, mesh, {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
        )
    return torch.compile(model, fullgraph=True)


def compiled_on_this_rank(run):
    """Its result. All ranks must have the same collectives in their code, in the same order."""
    torch._dynamo.reset()
    with forced("" if dist.get_rank() == 0 else "no kernel") as made:
        result, codes = run_and_get_code(run)
    assert {decision.ours for decision in made} == {dist.get_rank() == 0}, made
    each = [None] * dist.get_world_size()
    dist.all_gather_object(
        each, re.findall(r"^ +(?:\w+ = )?torch.ops._c10d_functional.(\w+)\S+ '?(\w*)", "".join(codes), re.M)
    )
    issued = [[call for call in calls if call[0] != "wait_tensor"] for calls in each]
    assert issued[0] == issued[-1], each
    return result, issued[0], made


def train(parallelise, mesh):
    torch.manual_seed(0)
    ranks = mesh.size()
    model, batches = nn.Sequential(Gated(), Gated()).to(DEVICE), torch.randn(ranks, 24, 32, device=DEVICE)
    whole = copy.deepcopy(model).double()
    whole(batches.double()).square().mean().backward()
    x = batches.flatten(0, 1) if parallelise is tensor_parallel else batches[dist.get_rank()]
    parallel = parallelise(model, mesh)
    _, issued, _ = compiled_on_this_rank(lambda: parallel(x).square().mean().backward())
    assert len(issued) >= 3 or parallelise is not tensor_parallel
    for ours, true in zip(model.parameters(), whole.parameters(), strict=True):
        grad, wanted = ours.grad, true.grad.float()
        if isinstance(grad, DTensor):
            grad, wanted = grad.to_local(), wanted.chunk(ranks, grad.placements[0].dim)[dist.get_rank()]
        torch.testing.assert_close(grad, wanted)


def collectives_between_merged_products(mesh):
    """The first rank makes one kernel of three products, and so moves some of them past the collectives."""

    def fn(x, *weights):
        ops = "sum", "max", "min"
        return [
            collectives.all_reduce(F.linear(x, w), op, mesh) + 1 for w, op in zip(weights, ops, strict=True)
        ]

    torch.manual_seed(dist.get_rank())
    args = torch.randint(-4, 5, (4, 64, 64), device=DEVICE).half().unbind()
    got, issued, made = compiled_on_this_rank(lambda: torch.compile(fn, fullgraph=True)(*args))
    assert [op for _, op in issued] == ["sum", "max", "min"], issued
    assert ("shared_input" in made[0].winner) == (dist.get_rank() == 0)
    torch.testing.assert_close(got, fn(*args), rtol=0, atol=0)


def main(backend):
    inductor_config.fx_graph_cache = inductor_config.shape_padding = False
    dist.init_process_group(backend, timeout=datetime.timedelta(minutes=5))
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
        torch.cuda.init()
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for parallelise in (ddp, fsdp2, tensor_parallel) if mesh.size() > 1 else (ddp, fsdp2):
        train(parallelise, mesh)
        print(f"{parallelise.__name__} passed", flush=True)
    collectives_between_merged_products(mesh)
    print("merged products passed", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
    # A device mesh keeps gloo's threads alive. If one frees a tensor while Python shuts down, the process
    # aborts, with or without this package (pytorch/pytorch#190489). So the shutdown is skipped.
    os._exit(0)
