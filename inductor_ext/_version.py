"""The releases of torch and Triton that we are tested with.

This module must load beside any torch, and without Triton, so it imports none of their internals.
"""

import importlib.metadata
import re
import sys

import torch

Release = tuple[int, int]

#: Each supported torch, with the Triton that it brings.
TRITON_OF: dict[Release, Release] = {
    (2, 11): (3, 6),
    (2, 12): (3, 7),
    (2, 13): (3, 7),
    (2, 14): (3, 8),
    (2, 15): (3, 9),
    (2, 16): (3, 9),
}


def release(version: str) -> Release:
    """(major, minor) of a version. A build from source, such as 2.11.0a0, counts as its release."""
    major, minor = re.findall(r"\d+", version)[:2]
    return int(major), int(minor)


def _dotted(release: Release) -> str:
    return ".".join(map(str, release))


def _triton_version() -> str | None:
    """Triton's version, or None. Asks the module, since ROCm and NVIDIA ship it under other package names."""
    try:
        import triton

        return str(triton.__version__)
    except (ImportError, AttributeError):
        return None


def _matching_triton() -> str:
    return f"triton~={_dotted(TRITON_OF[release(torch.__version__)])}.0"


def why_unsupported() -> str | None:
    """The cause and the cure, if we cannot work beside what is installed."""
    if torch.version.hip:
        return "this torch is built for ROCm, and our kernels are for NVIDIA GPUs. Use a CUDA build of torch"
    if release(torch.__version__) not in TRITON_OF:
        oldest, newest = _dotted(min(TRITON_OF)), _dotted(max(TRITON_OF))
        return (
            f"it supports torch {oldest} through {newest}, but torch {torch.__version__} is installed. "
            f"Upgrade inductor-ext, or pip install 'torch=={newest}.*'"
        )
    if (triton := _triton_version()) is None:
        return f"Triton is not installed. On Linux, pip install '{_matching_triton()}'"
    if release(triton) not in TRITON_OF.values():
        oldest, newest = _dotted(min(TRITON_OF.values())), _dotted(max(TRITON_OF.values()))
        return (
            f"it supports Triton {oldest} through {newest}, but Triton {triton} is installed. "
            f"For the one that goes with this torch, pip install '{_matching_triton()}'"
        )
    return None


def requirements() -> list[str]:
    """Requirements for pip that keep the installed torch, and add its Triton if it has none.

    `make` uses them.
    """
    lacks_triton = (
        sys.platform == "linux" and release(torch.__version__) in TRITON_OF and not _triton_version()
    )
    return [f"torch=={importlib.metadata.version('torch')}", *([_matching_triton()] if lacks_triton else [])]


def libraries() -> dict[str, str]:
    """The versions of the libraries that our kernels and stock's are built with."""
    return {
        "torch": str(torch.__version__),
        "Triton": _triton_version() or "not installed",
        "CUDA": str(torch.version.cuda),
        "cuDNN": str(torch.backends.cudnn.version()),
    }


def versions() -> dict[str, str]:
    try:
        ours = importlib.metadata.version("inductor-ext")
    except importlib.metadata.PackageNotFoundError:
        ours = "not installed"
    return {"inductor_ext": ours, **libraries()}
