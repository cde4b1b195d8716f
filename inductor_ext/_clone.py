"""Makes the package whole where it is imported from a clone, as it is by a Python that is started there.

In a clone, the subpackages `lowering` and `templates` lie beside this package and not inside it.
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
