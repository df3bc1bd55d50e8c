"""Opens and closes the log that kernels write to, in `runtime/profile.ll`."""

import ctypes
import functools
import mmap
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from ..arrays.conversion import Array
from ..passes.core.errors import Error
from ..runtime.native import native_symbols

MOST_ENTRIES = 1 << 22
ENTRY = np.dtype([(field, np.int64) for field in ("kernel", "start", "stop", "products", "bytes", "address")])

_openers: dict[int, object] = {}  # by process, so that a forked child can open its own


class _Log(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("room", "count", "clock", "entries"))


@functools.cache
def _entries() -> Array:
    """They are never freed, since another thread's kernel may end as the log closes.

    Only written pages take memory. NumPy's own would be huge pages, and the first write to one takes milliseconds.
    """
    return np.frombuffer(mmap.mmap(-1, MOST_ENTRIES * ENTRY.itemsize, mmap.MAP_PRIVATE), ENTRY)


def now() -> int:
    """Reads the log's clock, in nanoseconds."""
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC)


@contextmanager
def logging_kernels() -> Iterator[Callable[[], Array]]:
    """Gives a function that returns the entries so far."""
    log, entries = _Log.from_address(native_symbols()["gemmc_profile_log"]), _entries()

    def so_far() -> Array:
        if (count := log.count) > MOST_ENTRIES:
            raise Error(f"{count} kernels ran, and a profile holds {MOST_ENTRIES}; profile a shorter stretch")
        return entries[:count].copy()

    if _openers.setdefault(process := os.getpid(), so_far) is not so_far:
        raise Error("another profile is open; a process has one at a time")
    try:
        log.count, log.clock, log.entries, log.room = 0, time.CLOCK_MONOTONIC, entries.ctypes.data, MOST_ENTRIES
        yield so_far
    finally:
        log.room = 0
        del _openers[process]
