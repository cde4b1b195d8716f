"""With --slow, in the interpreter, every test checks its kernels' addresses."""

import pytest
import torch
import triton
import triton.language as tl

pytestmark = [pytest.mark.interpreter, pytest.mark.slow]


@triton.jit
def _copy(source, target, count):
    at = tl.arange(0, 16)
    tl.store(target + at, tl.load(source + at, at < count), at < count)


@pytest.mark.parametrize(("sizes", "access"), [((8, 9), "load"), ((9, 8), "store")])
def test_one_element_too_many_fails(sizes, access):
    source, target = torch.ones(sizes[0]), torch.zeros(sizes[1])
    _copy[(1,)](source, target, 8)
    assert target.sum() == 8
    with pytest.raises(Exception, match=f"a {access} of 1 elements lies outside"):
        _copy[(1,)](source, target, 9)
