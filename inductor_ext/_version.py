"""The torch releases whose internals we know. Checked before any of those internals is imported."""

import importlib.metadata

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


def libraries() -> dict[str, str]:
    """What our kernels and their rivals are built with."""
    import triton

    return {
        "torch": str(torch.__version__),
        "Triton": triton.__version__,
        "CUDA": str(torch.version.cuda),
        "cuDNN": str(torch.backends.cudnn.version()),
    }


def versions() -> dict[str, str]:
    try:
        ours = importlib.metadata.version("inductor-ext")
    except importlib.metadata.PackageNotFoundError:
        ours = "not installed"
    return {"inductor_ext": ours, **libraries()}
