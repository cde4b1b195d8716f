"""`private_names.txt` lists every private name of torch and Triton that the source uses.

Run this file with EXPECTTEST_ACCEPT=1 to bring the list up to date. `_patches` has those that are replaced.
"""

import ast
import os
import pkgutil
import re
from pathlib import Path

from test_patches import MODULES

LIST = Path(__file__).with_name("private_names.txt")
TREES = [ast.parse(Path(module.__file__).read_text()) for module in MODULES.values() if module.__file__]
PRIVATE = re.compile(r"(torch|triton)(\.\w+)*\._(?!_)")


def imported(tree):
    """The dotted name that each local name stands for."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    return names


def dotted_names(tree):
    """The imports, and the chains of attributes that start at one."""
    names = imported(tree)
    yield from names.values()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", chain := ast.unparse(node)):
            root, rest = chain.split(".", 1)
            if root in names and not chain.startswith(("torch.ops.", "ops.")):  # ATen's and Inductor's ops
                yield f"{names[root]}.{rest}"


def foreign_attributes(dotted):
    """Attributes with an underscore that we use on some object, but define nowhere."""
    nodes = [node for tree in TREES for node in ast.walk(tree)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    inherited = {node.attr for node in attributes if ast.unparse(node.value) == "super()"}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)} - inherited
    listed = {part for name in dotted for part in name.split(".")}
    return {f"<object>.{node.attr}" for node in attributes if re.match("_[a-z]", node.attr)} - {
        f"<object>.{name}" for name in own | listed
    }


def used():
    dotted = {name for tree in TREES for name in dotted_names(tree) if PRIVATE.match(name)}
    longest = {name for name in dotted if not any(other.startswith(f"{name}.") for other in dotted)}
    return sorted(longest | foreign_attributes(dotted))


def test_the_list_is_complete():
    if os.environ.get("EXPECTTEST_ACCEPT"):
        LIST.write_text("\n".join([*used(), ""]))
    assert LIST.read_text().split() == used()


def test_this_torch_has_each_name():
    def exists(name):
        try:
            return pkgutil.resolve_name(name) is not NotImplemented
        except (AttributeError, ImportError):
            return False

    # Those under `V` and on other objects exist only during a compile, where the other tests reach them.
    static = [name for name in LIST.read_text().split() if not re.search(r"^<|\.V\.(?!set_)", name)]
    assert [name for name in static if not exists(name)] == []
