"""Sets the interpreter up for a compile."""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SWITCH_INTERVAL = 0.0002  # seconds


@contextmanager
def in_haste() -> Iterator[None]:
    """Pauses the cycle collector, and hands the GIL over sooner. Both are the process's, so only if it is alone.

    Importing MLIR and walking IR make so many objects, and so few cycles, that collecting would take a quarter of a
    first compile. And a thread that drives LLVM waits for the GIL after each of some 40 calls.
    """
    if not gc.isenabled() or not _is_alone():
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


def _is_alone() -> bool:
    """Whether any other thread is a daemon that sleeps, such as the one that a progress bar leaves behind."""
    daemons, frames = {each.ident for each in threading.enumerate() if each.daemon}, sys._current_frames()
    del frames[threading.get_ident()]
    return all(each in daemons and frame.f_code is threading.Condition.wait.__code__ for each, frame in frames.items())
