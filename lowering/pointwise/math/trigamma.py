"""trigamma, the gradient of digamma, without branches or loops.

With a = |x|, the recurrence (x >= 0) and the reflection formula (x < 0) give:

    psi'(x) = 1/r^2 + psi'(1 + a)           r = x                                            for x >= 0
    psi'(x) = 1/r^2 + c(r) - psi'(1 + a)    r = x - round(x), c = (pi / sin(pi r))^2 - 1/r^2   for x < 0

Nothing cancels, since 1/r^2 + c is at least six times psi'(1 + a). With z = a + n + 1/2:

    psi'(1 + a) = 1/z + t(1/z^2) / z^3 + 1/(a + 1)^2 + ... + 1/(a + n)^2

c and t are Chebyshev fits (mpmath's `chebyfit`).
"""

import dataclasses
from typing import Any

import torch
from torch._inductor.virtualized import ops

from inductor_ext.problem.dtypes import HALVES

from .primitives import compute_type, polynomial, round_to


@dataclasses.dataclass(frozen=True)
class _Precision:
    steps: int  # n
    cosecant: tuple[float, ...]  # c in powers of r^2, on [0, 1/4]
    tail: tuple[float, ...]  # t, on [0, 1 / (n + 1/2)^2]


# fmt: off
_HALF = _Precision(
    steps=1,
    cosecant=(
        3.2899638930393773, 6.474898546315982, 10.764214159886597, 7.878421250014378, 42.218930006147446,
    ),
    tail=(-0.08329818078103964, 0.02768473192014496, -0.012024609553579318),
)
_SINGLE = _Precision(
    steps=1,
    cosecant=(
        3.2898680786940093, 6.493967502867137, 10.171096061676657, 14.130205832018124,
        16.909027540012715, 30.932582314499566, -12.128426025942556, 105.98733606191298,
    ),
    tail=(
        -0.08333320291422508, 0.029145117728735837, -0.02244092706148049, 0.02566855187817673,
        -0.026449127190814905, 0.014050078630438468,
    ),
)
_DOUBLE = _Precision(
    steps=4,
    cosecant=(
        3.289868133696453, 6.4939394022668155, 10.173430619849595, 14.05708298599876,
        18.017902413715294, 22.005410948633255, 26.001685989219716, 29.998407210918167,
        34.03236758094461, 37.629278323253374, 45.154221100724435, 26.118179416202377,
        142.06612562348073, -252.4360718439005, 759.9464401283043, -951.6419999428201,
        808.3435697604588,
    ),
    tail=(
        -0.08333333333333225, 0.02916666666308292, -0.02306547422916149, 0.03307249827468437,
        -0.07556415253697743, 0.25014342530485645, -1.05703025950362, 4.407797846064543,
        -11.27476540853066,
    ),
)
# fmt: on


def trigamma(x: Any, dtype: torch.dtype) -> Any:
    """trigamma of a value of the float type `dtype`. It is infinite at the poles."""
    wide = compute_type(dtype)
    p = _HALF if dtype in HALVES else _DOUBLE if dtype == torch.float64 else _SINGLE
    zero, one = ops.constant(0, wide), ops.constant(1, wide)

    def inverse(value: Any) -> Any:
        """Emits 1 / value. Division in float32 is approximate, so that takes a step of Newton's method."""
        rough = one / value
        if dtype != torch.float32:
            return rough
        residual = ops.fma(-value, rough, one)  # not finite where `value` or its inverse is infinite
        return ops.where(ops.lt(ops.abs(residual), one), ops.fma(rough, residual, rough), rough)

    x = round_to(x, dtype)
    a, negative, fraction = ops.abs(x), ops.lt(x, zero), x - ops.round(x)
    over_z = inverse(a + ops.constant(p.steps + 0.5, wide))
    w = over_z * over_z
    small = over_z * w * polynomial(w, p.tail, wide)
    for step in range(p.steps, 0, -1):
        term = one / (a + ops.constant(step, wide))
        small = ops.fma(term, term, small)
    shifted = small + over_z
    reflected = polynomial(fraction * fraction, p.cosecant, wide) - shifted
    pole = inverse(ops.where(negative, fraction, x))
    return ops.fma(pole, pole, ops.where(negative, reflected, shifted))
