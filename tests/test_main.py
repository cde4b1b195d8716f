import re
import tempfile

import pytest
from helpers.clock import sabotage
from helpers.support import DEVICE, forced, python

from inductor_ext import _attention_check, _selfcheck, config
from inductor_ext.fusion import pending, planner
from inductor_ext.templates import attention, conv, matmul


@pytest.mark.slow
def test_it_prints_the_versions_and_checks_every_strategy():
    text = python("-m", "inductor_ext", TRITON_INTERPRET="")
    assert re.search(r"^torch +2\.", text, re.M)
    assert "The self-check passed" in text
    gradients = *conv.WEIGHT_GRADIENT, conv.dgrad_strided
    for op, strategies in (
        ("matmul", matmul.STRATEGIES),
        ("convolution", conv.STRATEGIES),
        ("gradient", gradients),
    ):
        for strategy in strategies:
            assert re.search(
                rf"^{op} +{strategy.NAME}\b.* (ok|not supported: .*(sm_|Gluon).*)$", text, re.M
            ), text
    for strategy in (*attention.FORWARD, *attention.BACKWARD):
        in_gluon = "|not supported: .*sm_90" if strategy is attention.persistent else ""
        assert re.search(rf"^attention +{strategy.NAME} +(ok{in_gluon})$", text, re.M), text


def test_a_wrong_kernel_fails_it(monkeypatch, tmp_path, recwarn):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    sabotage(monkeypatch, "simple", "maximum", "minimum")
    with forced():
        assert _selfcheck.CHECKS[0].run(DEVICE) == (False, "FAILED: the result is wrong")


@pytest.mark.parametrize(("owner", "name"), [(pending, "defer"), (planner, "plan")])
def test_a_failure_shows_the_real_error(owner, name, monkeypatch):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    with forced():
        assert _selfcheck.CHECKS[0].run(DEVICE) == (False, "FAILED: ZeroDivisionError: division by zero")


def test_attention_that_is_switched_off_does_not_fail_it():
    checks = _attention_check.CHECKS
    with forced(), config.patch(disable=[check.label for check in checks]):
        assert {check.run(DEVICE) for check in checks} == {(True, "not supported: it is switched off")}
