"""A float32 convolution or one of its gradients, through matmul's `bf16x6` templates."""

import contextlib
import dataclasses

from inductor_ext._failure import Unsupported
from inductor_ext.problem.epilogue import Epilogue

from ..base import Config
from ..matmul import bf16x6
from .boxes import in_boxes
from .im2col import Im2col
from .problem import Problem
from .transposed import StridedDgrad
from .weight_gradient import WeightGradient

NAME = bf16x6.NAME


def configs(problem: Problem | StridedDgrad | WeightGradient, epilogue: Epilogue) -> list[Config]:
    bf16x6.require(problem, epilogue)
    if (problem if isinstance(problem, Problem) else problem.conv).depthwise:
        raise Unsupported("a depthwise convolution would leave its tiles almost empty")
    if isinstance(problem, WeightGradient):
        return bf16x6.by_pointers(problem, epilogue)
    if isinstance(problem, StridedDgrad):  # each phase has a K of its own, which cannot be split ahead
        found = bf16x6.by_pointers(problem, epilogue, split_k=False)
        return [
            _recast(c, problem, {"rows": "row_exists"} | problem.masks(c.constants["BLOCK_N"])) for c in found
        ]
    if product := problem.as_matmul():
        return [_recast(config, product, {}) for config in bf16x6.configs(product, epilogue)]
    unfolded = Im2col.folding_patch_rows(problem)
    found = [
        _recast(c, unfolded, unfolded.masks(c.constants["BLOCK_N"]))
        for c in bf16x6.by_pointers(unfolded, epilogue)
    ]
    with contextlib.suppress(Unsupported):  # it asks more of the GPU and of the layouts
        boxed = in_boxes(problem, bf16x6.BLOCK_K)
        if boxed.a.other_phases:
            raise Unsupported("a sum that is computed again reads through one descriptor only")
        sides = "x".join(map(str, boxed.sides))
        found += [
            _recast(
                dataclasses.replace(config, name=f"{config.name} by {sides}"), boxed, {"rows": "row_exists"}
            )
            for config in bf16x6.by_tma(boxed, epilogue)
        ]
    return found


def _recast(config: Config, problem: object, masks: dict[str, str]) -> Config:
    return dataclasses.replace(config, problem=problem, masks=masks)
