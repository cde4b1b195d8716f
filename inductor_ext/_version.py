"""The torch releases whose internals we know. Checked before any of those internals is imported."""

import torch

OLDEST = (2, 11)
NEWEST = (2, 14)


def check_torch() -> None:
    major, minor = torch.__version__.split(".")[:2]
    if not OLDEST <= (int(major), int(minor)) <= NEWEST:
        oldest, newest = (".".join(map(str, release)) for release in (OLDEST, NEWEST))
        raise ImportError(
            f"inductor_ext supports torch {oldest} through {newest}, but torch {torch.__version__} is "
            f"installed. Install one in that range: pip install 'torch>={oldest},<={newest}.99'"
        )
