"""Our part of Inductor's caches: the stamp in its keys, and small JSON files in its directory."""

import functools
import hashlib
import json
import logging
from pathlib import Path
from typing import Any

from torch._inductor import config as inductor_config
from torch._inductor.codecache import write_atomic
from torch._inductor.runtime.autotune_cache import AutotuneCacheArtifact
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.compiler._cache import CacheArtifactManager

from . import _startup, _switches, _target, config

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
    if config.mode == "off" or _startup.why_off:
        return "off"  # stock's code, whatever our source
    settings = [getattr(config, name) for name in config._SETTINGS]
    switches = _switches.not_in_inductors_keys()
    return digest(source_hash(), settings, _target.current.name, _target.may_time(), switches)


def _name(kind: str, key: str) -> str:
    return f"inductor_ext/{kind}/{key}.json"


def read(kind: str, key: str) -> Any:
    """What `write` stored, or None. A damaged entry counts as a miss."""
    if inductor_config.force_disable_caches:
        return None
    try:
        entry = json.loads(Path(cache_dir(), _name(kind, key)).read_text())
        if entry != _entry(key, entry["value"]):
            return None
    except (OSError, ValueError, LookupError, TypeError):
        return None
    _offer(kind, key, entry)
    return entry["value"]


def write(kind: str, key: str, value: Any) -> None:
    """A reader sees the old entry or the new one, whatever becomes of this process or of the disk."""
    if inductor_config.force_disable_caches:
        return
    entry = _entry(key, value)
    _offer(kind, key, entry)
    try:
        write_atomic(str(Path(cache_dir(), _name(kind, key))), json.dumps(entry), make_dirs=True)
    except OSError as error:
        log.info("could not store %s: %s", _name(kind, key), error)


def _entry(key: str, value: Any) -> dict[str, Any]:
    return {"value": value, "checksum": digest(key, json.dumps(value))}


def _offer(kind: str, key: str, entry: dict[str, Any]) -> None:
    """To `save_cache_artifacts`. Stock's kind of artifact is any JSON file, and loads without our import."""
    CacheArtifactManager.record_artifact(AutotuneCacheArtifact.type(), _name(kind, key), entry)
