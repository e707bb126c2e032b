"""Keys for the cache, and the results of checks that are kept in it."""

import hashlib
import json
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from ft.cache import cache_folder

_PACKAGE = Path(__file__).parents[2]
_TRITONS = ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton", "triton-windows")


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


@cache
def source_digest(part: str = "") -> str:
    """A hash of ft's code, which an install from git can change under one version number."""
    files = sorted(path for path in (_PACKAGE / part).rglob("*") if path.suffix in (".py", ".c", ".h"))
    return digest([hashlib.sha256(path.read_bytes()).hexdigest() for path in files])


@cache
def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str]:
    """The installed versions of the libraries that decide what a run computes."""
    names = ("ft-train", "torch", "transformers", "trl", "peft", "accelerate", "datasets", "tokenizers")
    optional = ("triton", "bitsandbytes", "flash-attn", "flash-attn-3", "flash-attn-4", "xformers")
    found = {name: installed_version(name) for name in names + optional}
    found["triton"] = next(filter(None, map(installed_version, _TRITONS)), None)
    return {name: version for name, version in found.items() if version}


def recall(*check: object) -> Any:
    """What `remember` stored for this check with the same libraries, or None. Callers store no failures."""
    with suppress(OSError, ValueError):
        verdict = _verdict(check)
        result = json.loads(verdict.read_text())
        verdict.touch()  # eviction goes by the last use
        return result
    return None


def remember(result: object, *check: object) -> None:
    with suppress(OSError):  # without a cache, the check just runs again
        _verdict(check).write_text(json.dumps(result))


def _verdict(check: object) -> Path:
    return cache_folder("verdicts") / digest(check, versions(), source_digest())
