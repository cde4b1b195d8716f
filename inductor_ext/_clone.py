"""Finds the subpackages `lowering` and `templates` in a clone, where they lie beside this package.

Python that is started in a clone imports the clone's folder, even if the package is installed.
"""

import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_PACKAGE = Path(__file__).parent
_BESIDE = f"{__package__}.lowering", f"{__package__}.templates"


class _Finder(MetaPathFinder):
    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(fullname, [str(_PACKAGE.parent)]) if fullname in _BESIDE else None


def add_subpackages() -> None:
    if not (_PACKAGE / "lowering").is_dir():
        sys.meta_path.insert(0, _Finder())
