"""A convolution with one tap, through matmul's TMA strategies."""

import contextlib
import dataclasses

from inductor_ext._failure import Unsupported
from inductor_ext.problem.epilogue import Epilogue

from .. import matmul
from ..base import Config
from ..matmul import persistent, pingpong
from .problem import Problem

NAME = "conv1x1"


def product_of(problem: Problem) -> matmul.Problem:
    if (product := problem.as_matmul()) is None:
        raise Unsupported("needs one tap, one group and evenly spaced pixels")
    return product


def configs(problem: Problem, epilogue: Epilogue) -> list[Config]:
    product = product_of(problem)
    found = persistent.configs(product, epilogue)
    with contextlib.suppress(Unsupported):  # it asks more of the GPU and the dtype
        found += pingpong.configs(product, epilogue)
    return [dataclasses.replace(config, name=f"{NAME} {config.name}", problem=product) for config in found]
