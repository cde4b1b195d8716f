import contextlib
import re

import pytest
import torch
from helpers.support import compiled, launches, meta, python

from inductor_ext import config, testing


def test_a_module_is_left_as_it_was():
    model = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.GELU(), torch.nn.Linear(48, 40)).half()
    with config.patch(mode="force"), torch.no_grad():
        assert launches(testing.generated_code(model, torch.ones(4, 16, 32).half())) == ["template"]
    assert {type(parameter) for parameter in model.parameters()} == {torch.nn.Parameter}


def test_each_call_gets_its_own_architecture():
    available = torch.cuda.is_available()
    with config.patch(mode="force"):
        codes = [
            testing.generated_code(torch.mm, meta(4096, 4096), meta(4096, 4096), arch=a)
            for a in ("sm_80", "sm_90")
        ]
    assert ["cc=80" in code for code in codes] == [True, False]
    assert ["make_tensor_descriptor" in code for code in codes] == [False, True]
    assert torch.cuda.is_available() == available


def test_an_unknown_architecture():
    with pytest.raises(ValueError, match="arch must be one of 'sm_80'"):
        testing.generated_code(torch.relu, meta(4), arch="h100")


@pytest.mark.slow
def test_the_interpreter_names_the_variable_that_it_needs():
    program = """if True:
        from inductor_ext.testing import interpreter
        try:
            interpreter().__enter__()
        except RuntimeError as error:
            print(error)
    """
    assert "TRITON_INTERPRET=1" in python("-c", program, TRITON_INTERPRET="0")


@pytest.mark.interpreter
def test_the_interpreters_shortcuts_change_no_bit(monkeypatch):
    def fn(x, w):
        tied = x[0].flatten(1).round().log()  # with NaN and infinities
        extremes = tied.amax(1), tied.nan_to_num().amin(1), (tied > 1).any(1)
        return torch.conv2d(x, w, padding=1).digamma().softmax(1), *extremes

    args = torch.randn(1, 16, 5, 7).half(), torch.randn(24, 16, 3, 3).half()
    short = compiled(fn, *args)
    monkeypatch.setattr("inductor_ext.testing._shortcuts.shortened", contextlib.nullcontext)
    torch.testing.assert_close(compiled(fn, *args), short, rtol=0, atol=0, equal_nan=True)
    assert short[0].isfinite().any()


@pytest.mark.interpreter
def test_the_interpreter_adds_atomically_under_a_broadcast_mask():
    def fn(x, at):
        return torch.zeros(4, 16).index_add(0, at, x - x.sum(1, keepdim=True))

    args = torch.arange(96.0).view(6, 16), torch.tensor([3, 0, 3, 1, 1, 2])
    with testing.interpreter():
        assert torch.equal(torch.compile(fn)(*args), fn(*args))


def test_slices_and_copies_work_beside_any_build_of_torch():
    assert launches(testing.generated_code(lambda x: x[:4].T.contiguous() + 1, meta(8, 8))) == ["pointwise"]


@pytest.mark.parametrize("value", [0.0, [1.0, 2.0] * 2, [1.0, 2.0] * 32])
def test_a_constant_that_is_made_on_the_gpu(value):
    def fn(x, w):
        constant = torch.tensor(value, device=x.device, dtype=x.dtype).view(-1, 1)
        return torch.where(x @ w > 0, constant, -1.0)

    rows = len(value) if isinstance(value, list) else 8
    with config.patch(mode="force"):
        assert "tl.dot(" in testing.generated_code(fn, meta(rows, 64), meta(64, 64))


@pytest.mark.parametrize(
    ("dynamic", "marked", "symbols"), [(False, False, 0), (False, True, 1), (True, False, 3)]
)
def test_generated_code_shows_dynamic_sizes(dynamic, marked, symbols):
    x = torch.empty(64, 512, dtype=torch.bfloat16, device="meta")
    if marked:
        torch._dynamo.mark_dynamic(x, 0)
    code = testing.generated_code(lambda x, w: (x @ w).relu(), x, x.new_empty(512, 1024), dynamic=dynamic)
    assert len(set(re.findall(r"^ +(s\d+) = ", code, re.M))) == symbols
