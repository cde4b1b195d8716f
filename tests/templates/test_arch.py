import dataclasses

import pytest
import torch
from helpers.support import decisions, meta

from inductor_ext import config, testing
from inductor_ext.templates.heuristics import arch


@pytest.mark.parametrize(("gpu", "follows"), [("sm_80", True), ("sm_90", False)])
def test_an_architecture_is_fitted_without_changing_another(monkeypatch, gpu, follows):
    ampere = arch._BY_CAPABILITY[8, 0]
    pointers = dataclasses.replace(ampere.pointers, tensor_core=(((16, 16, 16), 2, 2, 0.5),))
    monkeypatch.setitem(arch._BY_CAPABILITY, (8, 0), dataclasses.replace(ampere, pointers=pointers))
    with config.patch(mode="force", _only="^tensor_core"), decisions() as made:
        testing.generated_code(torch.mm, meta(512, 512), meta(512, 512), arch=gpu)
    assert (made[0].winner == "tensor_core 16x16x16") == follows
