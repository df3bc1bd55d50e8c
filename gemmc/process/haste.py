"""Sets the interpreter up for a compile."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_SWITCH_INTERVAL = 0.0002  # seconds


@contextmanager
def in_haste() -> Iterator[None]:
    """Pauses the cycle collector, and hands the GIL over sooner. Both are the process's, so only if it has one thread.

    Importing MLIR and walking IR make so many objects, and so few cycles, that collecting would take a quarter of a
    first compile. And a thread that drives LLVM waits for the GIL after each of some 40 calls.
    """
    if not gc.isenabled() or len(sys._current_frames()) > 1:
        yield
        return
    interval = sys.getswitchinterval()
    try:
        gc.disable()
        sys.setswitchinterval(min(interval, _SWITCH_INTERVAL))
        yield
    finally:
        sys.setswitchinterval(interval)
        gc.enable()
