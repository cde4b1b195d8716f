import pytest
from helpers.support import python

from inductor_ext import config


def test_defaults():
    assert (config.mode, config.effort) == ("auto", "quick")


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


def test_the_environment_sets_the_defaults():
    program = "from inductor_ext import config; print(config.mode, config.effort)"
    assert python("-c", program, INDUCTOR_EXT_MODE=" Force", INDUCTOR_EXT_EFFORT="none") == "force none\n"


def test_a_misspelt_variable_lists_the_real_ones(monkeypatch):
    monkeypatch.setenv("INDUCTOR_EXT_MOED", "off")
    with pytest.warns(UserWarning, match="MOED is not a setting; .* INDUCTOR_EXT_MODE, INDUCTOR_EXT_EFFORT"):
        config._warn_of_unknown_variables()
