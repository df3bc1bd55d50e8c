"""Pauses Python's cycle collector. Importing MLIR and walking IR make so many objects, and so few cycles, that it
would take a quarter of a first compile, and more in a process that holds a framework."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses it, but only in a process with one thread, since the switch is the whole process's."""
    if not gc.isenabled() or len(sys._current_frames()) > 1:
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
