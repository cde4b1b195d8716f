"""The programs from which commit 3e3b26b made the files in `format_1/`, on torch 2.11."""

import torch
import torch.nn.functional as F


def small(x, w, bias, image, filters):
    """`interpreter_module.txt`"""
    return F.hardshrink(F.linear(x, w, bias)), F.conv2d(image, filters, padding=1).relu()


SMALL = [(40, 32), (24, 32), (24,), (2, 16, 6, 6), (16, 16, 3, 3)]


def wide(x, w, row, long_w, experts, tokens, ends, tall, narrow):
    """`sm_90_module.txt`. Its kernels import every module of `templates.parts`."""
    y = F.linear(x, w)
    return (
        y - y.sum(-1, keepdim=True, dtype=torch.float32),
        F.linear(row, long_w).relu(),
        torch._grouped_mm(tokens, experts.mT, ends).relu(),
        F.linear(tall, narrow).sum(0, dtype=torch.float32),
    )


WIDE = [(4096, 256), (512, 256), (5, 4112), (40, 4112), (4, 64, 64), (256, 64), (4,), (21000, 72), (136, 72)]


def product(x, w, bias):
    """`cache_artifacts.bin.xz` and `report.json`"""
    return F.linear(x, w, bias).relu()


PRODUCT = [(256, 256), (256, 256), (256,)]


def operands(sizes, device="cpu"):
    """Small integers, so that sums are exact. The one tensor of size 4 holds the ends of the groups."""
    return [
        torch.tensor([10, 100, 200, 256], dtype=torch.int32, device=device)
        if size == (4,)
        else torch.randint(-1, 2, size, device=device).bfloat16()
        for size in sizes
    ]
