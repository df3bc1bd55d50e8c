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
from typing import Any, TypeVar

import llvmlite
import numpy as np

from .folders import cache_folder, files_in, is_caching, write_privately

MOST_ON_DISK = 512 << 20
_SHARE_OF_ROOM = 64  # trimming leaves one part in so many free, and is next due when that may be full
_TALLIED_BYTES = 1 << 10  # for each byte of the tally
_MOST_IN_MEMORY = 16 << 20
_CHECKSUM_BYTES = 32

T = TypeVar("T")
Key = tuple[object, ...]  # its `repr` must tell apart any two things that this compiler could build

# The most recently used is last. It has no lock, which a fork could leave held: each step is atomic and harmless.
_in_memory: dict[str, bytes] = {}


def code_folder() -> Path:
    return cache_folder() / "code"


def cached(key: Key, build: Callable[[], T]) -> T:
    """Returns the entry for `key`, which it builds and stores if there is none."""
    if (found := look_up(key)) is None:
        store(key, found := build())
    return found


def look_up(key: Key) -> Any:
    """Returns the entry for `key`, or None."""
    if not is_caching():
        return None
    path = _path_of(key)
    if (content := _in_memory.pop(path.name, None) or _read(path)) is None:
        return None
    _remember(path.name, content)
    return pickle.loads(content)


def store(key: Key, value: object) -> None:
    """Writes an entry to disk or, if that fails, keeps it in memory."""
    if not is_caching():
        return
    path, content = _path_of(key), pickle.dumps(value)
    if write_privately(path, _checksum(path, content) + content):
        _make_room_after(_CHECKSUM_BYTES + len(content))
    else:
        _remember(path.name, content)


def _path_of(key: Key) -> Path:
    name = hashlib.sha256(repr((compiler_digest(), key)).encode(errors="surrogatepass")).hexdigest()
    return code_folder() / f"{name}.bin"


@functools.cache
def compiler_digest() -> str:
    """Returns a hash of gemmc's source, and of the versions of all that it generates code with or for."""
    versions = _mlir_version(), llvmlite.__version__, np.__version__, sys.version, sys.abiflags
    digest = hashlib.sha256(repr((versions, sys.platform, os.uname().machine)).encode())
    for folder, folders, names in os.walk(Path(__file__).parents[1], followlinks=True):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith((".py", ".ll"))):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                digest.update(name.encode() + file.read())
    return digest.hexdigest()


def _mlir_version() -> list[str]:
    """Reads torch-mlir's version from the name of its wheel's metadata.

    `importlib.metadata` would take as long as all the rest of a cache hit.
    """
    package = find_spec("torch_mlir")
    sites = map(os.path.dirname, package.submodule_search_locations or ()) if package else ()
    return sorted(name for site in sites for name in os.listdir(site) if name.startswith("torch_mlir-"))


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _read(path: Path) -> bytes | None:
    """Returns an entry's content, or None unless it is whole and nobody but this user could have written it."""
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


def _remember(name: str, content: bytes) -> None:
    _in_memory[name], room = content, _MOST_IN_MEMORY
    for each, held in reversed(_in_memory.copy().items()):
        if (room := room - len(held)) < 0:
            _in_memory.pop(each, None)


def _make_room_after(written: int) -> None:
    """Counts the bytes written, and trims the cache on disk once the room that the last trim left may be full.

    All processes append to one file, the tally, whose length says how much they have written since.
    """
    spare, tally = MOST_ON_DISK // _SHARE_OF_ROOM, cache_folder() / "code.tally"
    with suppress(OSError), open(tally, "ab", opener=_open_privately) as file:  # with no tally, each write trims
        file.write(bytes(-(-written // _TALLIED_BYTES)))
        file.flush()
        if os.fstat(file.fileno()).st_size * _TALLIED_BYTES <= spare:
            return
    _trim_disk(MOST_ON_DISK - spare)
    with suppress(OSError):  # only now, so that if this process is killed, the next one trims
        tally.unlink()


def _open_privately(name: str, flags: int) -> int:
    return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _trim_disk(room: int) -> None:
    for path, status in sorted(files_in(code_folder()).items(), key=lambda file: -file[1].st_mtime_ns):
        if (room := room - status.st_size) < 0:
            with suppress(OSError):
                path.unlink()
