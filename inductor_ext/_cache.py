"""Our part of Inductor's caches: the stamp in its keys, and small JSON files in its directory."""

import functools
import hashlib
import json
import logging
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch._inductor.codecache import write_atomic
from torch._inductor.runtime.cache_dir_utils import cache_dir

from . import _target, config

log = logging.getLogger(__name__)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def source_hash() -> str:
    # In a checkout these two packages lie beside ours, not inside it.
    from . import lowering, templates

    roots = [Path(__file__).parent, *(Path(package.__path__[0]) for package in (lowering, templates))]
    files = {path for root in roots for pattern in ("*.py", "*.jinja") for path in root.rglob(pattern)}
    return digest(sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in files))


def stamp() -> str:
    """Everything that shapes our code and is not in Inductor's keys already."""
    if config.mode == "off":
        return "off"  # stock's code, whatever our source
    settings = [getattr(config, name) for name in config._SETTINGS]
    cudnn = torch.backends.cudnn.enabled, torch.backends.cudnn.conv.fp32_precision
    carve_out = torch._C._get_sm_carveout_experimental()
    return digest(source_hash(), settings, _target.current.name, cudnn, carve_out)


def _path(kind: str, key: str) -> Path:
    return Path(cache_dir(), "inductor_ext", kind, f"{key}.json")


def read(kind: str, key: str) -> Any:
    """What `write` stored, or None. A damaged entry counts as a miss."""
    if inductor_config.force_disable_caches:
        return None
    try:
        return json.loads(_path(kind, key).read_text())
    except (OSError, ValueError):
        return None


def write(kind: str, key: str, value: Any) -> None:
    if inductor_config.force_disable_caches:
        return
    try:
        write_atomic(str(_path(kind, key)), json.dumps(value), make_dirs=True)
    except OSError as error:
        log.info("could not store %s: %s", _path(kind, key), error)
