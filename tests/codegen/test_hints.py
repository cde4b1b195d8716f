import pytest
import torch
import torch.nn.functional as F
from helpers.support import meta

from inductor_ext import _compat, _target, config, testing


def test_a_norm_keeps_its_row_in_registers_whatever_the_count_of_tokens():
    def in_registers(mode):
        with config.patch(mode=mode):
            return "triton_per_" in testing.generated_code(
                lambda x: F.layer_norm(x, (768,)), meta(8, 1214, 768)
            )

    assert in_registers("off") == _compat.KEEPS_PADDED_NORMS_IN_REGISTERS
    if _compat.KEEPS_PADDED_NORMS_IN_REGISTERS:
        pytest.skip("stock does it by itself")
    assert in_registers("auto")


@pytest.mark.parametrize(("timed", "hint"), [(True, "DEFAULT"), (False, "SQUARE")])
def test_a_thin_transposing_copy_tries_all_tiles_if_it_may_be_timed(timed, hint, monkeypatch):
    monkeypatch.setattr(_target, "may_time", lambda: timed)
    code = testing.generated_code(
        lambda x: x.contiguous(memory_format=torch.channels_last), meta(16, 3, 512, 512)
    )
    assert f"TileHint.{hint}" in code
