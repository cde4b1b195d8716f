import math

import pytest
from helpers.support import python

from inductor_ext import config


def test_defaults():
    assert (config.mode, config.effort, config.budget) == ("auto", "quick", None)


@pytest.mark.parametrize(
    "patch",
    [
        lambda: config.patch(mode="off"),
        lambda: config.patch("mode", "off"),
        lambda: config.patch({"mode": "off"}),
    ],
)
def test_patch_takes_inductors_forms_and_restores(patch):
    with pytest.raises(KeyError), patch():
        assert config.mode == "off"
        raise KeyError
    assert config.mode == "auto"


def test_patch_decorates():
    assert config.patch(effort="full")(lambda: config.effort)() == "full"
    assert config.effort == "quick"


def test_a_bad_value_lists_the_good_ones_and_changes_nothing():
    message = "must be one of 'none', 'quick', 'full', not 'max'"
    with pytest.raises(ValueError, match=message), config.patch(mode="off", effort="max"):
        pass
    assert (config.mode, config.effort) == ("auto", "quick")


def test_a_misspelt_name():
    with pytest.raises(AttributeError, match="no setting 'efort'; it has mode, effort, disable"):
        config.efort = "full"


@pytest.mark.slow
def test_the_environment_sets_the_defaults():
    program = "from inductor_ext import config; print(config.mode, config.effort, config.budget)"
    variables = {"INDUCTOR_EXT_MODE": " Force", "INDUCTOR_EXT_EFFORT": "none", "INDUCTOR_EXT_BUDGET": "5"}
    assert python("-c", program, **variables) == "force none 5.0\n"


def test_a_misspelt_variable_lists_the_real_ones(monkeypatch):
    monkeypatch.setenv("INDUCTOR_EXT_MOED", "off")
    with pytest.warns(UserWarning, match="MOED is not a setting; .* INDUCTOR_EXT_MODE, INDUCTOR_EXT_EFFORT"):
        config._warn_of_unknown_variables()


@pytest.mark.parametrize(("text", "seconds"), [("2.5", 2.5), (" 0", 0), ("INF", math.inf), ("", None)])
def test_a_budget_from_the_environment(monkeypatch, text, seconds):
    monkeypatch.setenv("INDUCTOR_EXT_BUDGET", text)
    assert config._from_environment("budget", "") == seconds


@pytest.mark.parametrize("value", [-1, math.nan, "10s", True, [5]])
def test_a_budget_is_a_number_of_seconds(value):
    with pytest.raises(ValueError, match=r"config\.budget must be a number of seconds from 0 to inf, not"):
        config.budget = value
    assert config.budget is None
