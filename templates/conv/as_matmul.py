"""A convolution with one tap, through matmul's TMA strategies."""

import contextlib
import dataclasses

from ..epilogue import Epilogue
from ..matmul import persistent, pingpong
from ..strategy import Config, Refusal
from .problem import Problem

NAME = "matmul"


def configs(problem: Problem, epilogue: Epilogue) -> list[Config]:
    product = problem.as_matmul()
    if product is None:
        raise Refusal("needs one tap, one group and evenly spaced pixels")
    found = persistent.configs(product, epilogue)
    with contextlib.suppress(Refusal):  # it asks more of the GPU and the dtype
        found += pingpong.configs(product, epilogue)
    return [dataclasses.replace(config, name=f"{NAME} {config.name}", problem=product) for config in found]
