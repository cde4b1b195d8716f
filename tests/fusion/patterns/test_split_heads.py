"""Splits of the result that fall inside tiles."""

import pytest
import torch.nn.functional as F
from helpers import transformers_parts as parts
from helpers.support import merged
from helpers.support import quarters as q


@pytest.mark.parametrize("width", [24, 96])
def test_heads(width):
    merged("split_heads", parts.windowed_heads, q(3, 7, 40), q(3 * width, 40), q(3 * width))


def test_columns_that_no_part_covers_are_still_stored():
    def fn(x, w):
        y = F.linear(x, w)
        return y, y[:, 8:48] * 2

    merged("split_heads", fn, q(19, 40), q(72, 40))
