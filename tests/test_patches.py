"""What we patch or override is still there, and nothing is patched that `_patches` does not list."""

import ast
import importlib
import inspect
import pkgutil
import re
import textwrap

import pytest

import inductor_ext
from inductor_ext import _compat, _patches, lowering, templates

PATCHES = {name: patch for name, patch in vars(_patches).items() if isinstance(patch, _patches.Patch)}
MODULES = {
    found.name: importlib.import_module(found.name)
    for package in (inductor_ext, lowering, templates)
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    if not re.search(r"\.(testing|__main__)", found.name)
}
# Only later releases of torch have it, and only they call it.
LATER = {"_build_fast_launcher"}


@pytest.mark.parametrize("name", PATCHES)
def test_the_upstream_name_exists(name):
    patch = PATCHES[name]
    if patch.since > _compat.TORCH:
        pytest.skip("it came with a later torch")
    owner = pkgutil.resolve_name(patch.owner)
    set_on_instances = re.search(rf"\.{patch.name}(:[^=]+)? = ", inspect.getsource(owner))
    assert hasattr(owner, patch.name) or set_on_instances, patch.reason


def test_each_is_used():
    source = "".join(inspect.getsource(module) for module in MODULES.values() if module.__file__)
    assert [
        name
        for name in PATCHES
        if not re.search(rf"_patches\.{name}\b", source) and f".{PATCHES[name].name}." not in source
    ] == []


def test_nothing_else_is_patched():
    found = {
        name: re.findall(r"_patches\.attributes\((?!self,).*|^\w+\.\w+ = .*", inspect.getsource(module), re.M)
        for name, module in MODULES.items()
        if module is not _patches
    }
    assert {name: lines for name, lines in found.items() if lines} == {}


def test_only_the_testing_package_uses_mock():
    assert [name for name, module in MODULES.items() if "unittest" in inspect.getsource(module)] == []


def test_attributes_are_put_back_or_removed():
    target = type("Target", (), {"inherited": 1})()
    target.own = 2
    with pytest.raises(KeyError), _patches.attributes(target, own=3, inherited=4, new=5):
        assert (target.own, target.inherited, target.new) == (3, 4, 5)
        raise KeyError
    assert (vars(target), target.inherited) == ({"own": 2}, 1)


def test_what_a_subclass_extends_exists():
    missing = set()
    for name, module in MODULES.items():
        for kind in vars(module).values():
            if (
                inspect.isclass(kind)
                and kind.__module__ == name
                and kind.__base__.__module__.startswith("torch")
            ):
                tree = ast.parse(textwrap.dedent(inspect.getsource(kind)))
                extended = re.findall(r"super\(\)\.(\w+)", ast.unparse(tree))
                missing |= {method for method in extended if not hasattr(kind.__base__, method)}
    assert missing <= LATER
