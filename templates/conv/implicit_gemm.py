"""Matmul's pointer templates with the im2col operand loader. Takes any convolution, on any GPU."""

import dataclasses

from inductor_ext._failure import Unsupported
from inductor_ext.problem.epilogue import Epilogue

from ..base import Config
from ..matmul import tensor_core, tiled
from ..matmul.gemm import GemmProblem
from .im2col import Im2col
from .problem import Problem

NAME = "implicit_gemm"


def configs(problem: Problem, epilogue: Epilogue) -> list[Config]:
    if problem.depthwise:
        raise Unsupported("a depthwise convolution would leave its tiles almost empty")
    unfolded = Im2col.folding_patch_rows(problem)
    product = problem.as_matmul() or unfolded
    found = whole_tiles(product, epilogue)
    if product.on_tensor_cores:
        found += tensor_core.configs(product, epilogue, problem.arch.pointers.implicit_gemm_split, split=True)
    return [
        dataclasses.replace(
            config,
            name=config.name_under(NAME),
            problem=product,
            takes_prologue="SPLITS" not in config.constants,
            masks=unfolded.masks(config.constants["BLOCK_N"]),
        )
        for config in found
    ]


def whole_tiles(product: GemmProblem, epilogue: Epilogue, deepest: int = 512) -> list[Config]:
    """The configs without split-K, with blocks of K of at most `deepest`."""
    if not product.on_tensor_cores:
        return tiled.configs(product, epilogue)
    deepest = deepest * product.dtype.itemsize // 2  # as the tiles are given, for 16 bits
    tiles = tuple(
        ((m, n, min(k, deepest)), warps, stages, share)
        for (m, n, k), warps, stages, share in product.arch.pointers.implicit_gemm
    )
    return tensor_core.configs(product, epilogue, tiles)
