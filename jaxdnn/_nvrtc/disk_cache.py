"""Compiled variants and chosen plans on disk, one in each file, beside the tuning cache.

Processes can share the folder, since a file appears whole or not at all. Whatever goes wrong with
it costs only a compile or a search.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_FORMAT = 1  # A file is the SHA-256 of its name and its content, and then the content.
_DIGEST_BYTES = 32
MOST_BYTES = 256 * 2**20  # A variant takes some tens of kilobytes.


def folder() -> Path:
    caches = os.getenv("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.getenv("JAXDNN_CACHE_DIR") or f"{caches}/jaxdnn", f"kernels-{_FORMAT}")


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def load(name: str) -> bytes | None:
    path = folder() / name
    try:
        data = path.read_bytes() if path.is_file() else b""
    except OSError:
        return None
    if data[:_DIGEST_BYTES] != _digest(name, content := data[_DIGEST_BYTES:]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # The least recently used go first.
    return content


def store(name: str, content: bytes) -> None:
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder()) as scratch:
            Path(scratch, name).write_bytes(_digest(name, content) + content)
            Path(scratch, name).replace(folder() / name)
        _trim()


def _trim() -> None:
    files = [(entry.stat(), entry.path) for entry in os.scandir(folder()) if entry.is_file()]
    excess = sum(stat.st_size for stat, _ in files) - MOST_BYTES
    for stat, path in sorted(files, key=lambda file: file[0].st_mtime_ns):
        if excess <= 0:
            break
        os.unlink(path)
        excess -= stat.st_size
