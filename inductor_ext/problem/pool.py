"""A max pool that a convolution's kernel can take in."""

import dataclasses

#: A key of the `annotations` of the buffer that holds such a pool. The value is the `MaxPool`.
MAX_POOL = "inductor_ext_max_pool"

STRIDE = 2
SIDES = (2, 3)
MOST_CHANNELS = 4  # of the convolution's input. Other layers have better kernels than `weight_stationary`.


@dataclasses.dataclass(frozen=True)
class MaxPool:
    """Its windows are square, and `STRIDE` apart."""

    source: str
    """The buffer that it reads, whole and as it is."""
    side: int
    padding: tuple[int, ...]
