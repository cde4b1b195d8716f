"""A convolution with one tap, through matmul's TMA strategies."""

import contextlib
import dataclasses

from inductor_ext._failure import Unsupported
from inductor_ext.problem.epilogue import Epilogue

from ..base import Config
from ..matmul import persistent, pingpong
from .problem import Problem

NAME = "conv1x1"


def configs(problem: Problem, epilogue: Epilogue) -> list[Config]:
    product = problem.as_matmul()
    if product is None:
        raise Unsupported("needs one tap, one group and evenly spaced pixels")
    found = persistent.configs(product, epilogue)
    with contextlib.suppress(Unsupported):  # it asks more of the GPU and the dtype
        found += pingpong.configs(product, epilogue)
    return [dataclasses.replace(config, name=f"{NAME} {config.name}", problem=product) for config in found]
