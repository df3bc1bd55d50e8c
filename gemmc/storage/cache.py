"""Compiled code, kept in memory and on disk.

An entry's name is a hash of its key and of the compiler itself. Its file is a checksum, of that name and the
content, and then the content: a pickle, which is never opened unless the checksum holds.
"""

import functools
import hashlib
import os
import pickle
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

import llvmlite
import numpy as np

from .folders import cache_folder, files_in, is_caching, write_privately

MOST_ON_DISK = 512 << 20
_MOST_IN_MEMORY = 16 << 20
_CHECKSUM_BYTES = 32

T = TypeVar("T")

# The most recently used is last. It has no lock, which a fork could leave held: each step is atomic and harmless.
_in_memory: dict[str, bytes] = {}


def code_folder() -> Path:
    return cache_folder() / "code"


def cached(key: tuple[object, ...], build: Callable[[], T]) -> T:
    """The `repr` of `key` must tell apart any two things that this compiler could build."""
    if not is_caching():
        return build()
    name = hashlib.sha256(repr((compiler_digest(), key)).encode(errors="surrogatepass")).hexdigest()
    path = code_folder() / f"{name}.bin"
    if (content := _in_memory.pop(name, None) or _read(path)) is None:
        content = pickle.dumps(build())
        if write_privately(path, _checksum(path, content) + content):
            _trim_disk()
            return pickle.loads(content)  # it takes no memory unless it is wanted again
    _in_memory[name] = content
    _trim_memory()
    return pickle.loads(content)


@functools.cache
def compiler_digest() -> str:
    """Of gemmc's source, and of the versions of all that it generates code with or for."""
    versions = _mlir_version(), llvmlite.__version__, np.__version__, sys.version, sys.abiflags
    digest = hashlib.sha256(repr((versions, sys.platform, os.uname().machine)).encode())
    for folder, folders, names in os.walk(Path(__file__).parents[1], followlinks=True):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith((".py", ".ll"))):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                digest.update(name.encode() + file.read())
    return digest.hexdigest()


def _mlir_version() -> list[str]:
    """From the name of the wheel's metadata. `importlib.metadata` would take as long as all the rest of a hit."""
    package = find_spec("torch_mlir")
    sites = map(os.path.dirname, package.submodule_search_locations or ()) if package else ()
    return sorted(name for site in sites for name in os.listdir(site) if name.startswith("torch_mlir-"))


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _read(path: Path) -> bytes | None:
    """None unless the entry is whole, and nobody but this user could have written it."""
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            is_private = status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            if not is_private or not stat.S_ISREG(status.st_mode) or status.st_size > MOST_ON_DISK:
                return None
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    with suppress(OSError):  # a read-only cache still serves
        os.utime(path)
    return content if checksum == _checksum(path, content) else None


def _trim_memory() -> None:
    room = _MOST_IN_MEMORY
    for name, content in reversed(_in_memory.copy().items()):
        if (room := room - len(content)) < 0:
            _in_memory.pop(name, None)


def _trim_disk() -> None:
    room = MOST_ON_DISK
    for path, status in sorted(files_in(code_folder()).items(), key=lambda file: -file[1].st_mtime_ns):
        if (room := room - status.st_size) < 0:
            with suppress(OSError):
                path.unlink()
