"""Every config for the parts of transformers, against stock on a GPU."""

import pytest
import torch
from helpers import transformers_parts
from helpers.support import meta, verify_every_config

CASES = list(transformers_parts.catalogue(meta, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [5, 50, 9000])
@pytest.mark.parametrize("name", CASES)
def test_every_config_agrees_with_stock(name, rows):
    def make(*size, dtype):
        ones = torch.ones(size, device="cuda")
        return (ones.cumsum(0) / len(ones) * rows).int() if dtype == torch.int32 else ones.to(dtype)

    if name == "cast weights" and rows > 512:
        pytest.skip("with so many rows the weights are converted once, by stock")
    word, fn, *args = transformers_parts.catalogue(make, rows)[name]
    assert verify_every_config(fn, *args, only=word)
