"""Memory for packed weights, on huge pages where the system has them.

Weights are read as streams, which on small pages miss the TLB every 4 KiB. Most layers are smaller than a huge page,
so they are laid one after another in shared regions, and each gives its own pages back when it is collected.
"""

import contextlib
import math
import mmap
import weakref
from typing import Any

import numpy as np

from ..passes.core.integers import round_up
from .conversion import Array, aligned_empty

_HUGE_PAGE = 2 << 20
_REGION = 64 << 20  # of addresses; memory is taken only as it is written
_LEAST = 64 << 10  # bytes; anything smaller would waste too much of its last page

# With where the free part of each starts. A thread takes one out while it uses it, so there is no lock to fork with.
_open_regions: list[tuple[mmap.mmap, int]] = []


def empty_on_huge_pages(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if size < _LEAST or not hasattr(mmap, "MADV_HUGEPAGE"):
        return aligned_empty(shape, dtype)
    room = round_up(size, mmap.PAGESIZE)
    region, start = _region_with(room)
    _open_regions.append((region, start + room))
    memory = np.frombuffer(region, np.uint8, size, start)  # every view of it keeps it alive
    weakref.finalize(memory, region.madvise, mmap.MADV_DONTNEED, start, room).atexit = False
    return memory.view(dtype).reshape(shape)


def _region_with(room: int) -> tuple[mmap.mmap, int]:
    with contextlib.suppress(IndexError):
        region, start = _open_regions.pop()
        if start + room <= len(region):
            return region, start
    try:
        region = mmap.mmap(-1, max(room + _HUGE_PAGE, _REGION), mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot map {room} bytes") from None
    with contextlib.suppress(OSError):  # a kernel that was built without them
        region.madvise(mmap.MADV_HUGEPAGE)
    return region, -np.frombuffer(region, np.uint8).ctypes.data % _HUGE_PAGE
