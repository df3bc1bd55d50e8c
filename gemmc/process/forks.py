"""Makes a fork wait until no other thread holds a lock that gemmc needs, since in the child nobody would release it.

Those are the locks given to `wait_for`, and that of any module that gemmc's code is importing, however indirectly.
"""

import _imp
import concurrent.futures.thread  # noqa: F401 - see the last line
import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any

_PATIENCE, _POLL = 120.0, 0.002  # seconds

no_fork = threading.RLock()  # for work that a child must not inherit half done

# Logging's own hook takes its lock after this one has stopped all imports, and its holder may be waiting to import.
_locks: list[Any] = [no_fork, logging._lock]  # type: ignore[attr-defined]
_conditions: list[Callable[[], bool]] = []
_forking = threading.local()


def wait_for(lock: Any) -> None:
    """Makes every fork wait for a reentrant lock."""
    _locks.append(lock)


def wait_until(condition: Callable[[], bool]) -> None:
    """Makes every fork wait for a condition, which only a thread that holds one of the locks may make false."""
    _conditions.append(condition)


def _is_importing_for_gemmc(frame: FrameType | None) -> bool:
    """Whether a thread, given by its innermost frame, is in an import that gemmc began or in one of gemmc itself."""
    is_in_import = False
    while frame:
        is_in_import |= frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        is_ours = str(frame.f_globals.get("__name__")).partition(".")[0] == "gemmc"
        if is_ours and (is_in_import or frame.f_code.co_name == "<module>"):
            return True
        frame = frame.f_back
    return False


def _release(lock: Any) -> None:
    with suppress(RuntimeError):  # in the child, its owner's hook may have reset it
        lock.release()


def _take_all(held: ExitStack) -> bool:
    """Takes the locks, and stops imports from starting. False if another thread has yet to finish with one."""
    _imp.acquire_lock()
    held.callback(_imp.release_lock)
    for lock in _locks.copy():
        if not lock.acquire(timeout=_POLL):
            return False
        held.callback(_release, lock)
    if not all(condition() for condition in _conditions):
        return False
    me = threading.get_ident()
    return not any(_is_importing_for_gemmc(frame) for thread, frame in sys._current_frames().items() if thread != me)


def _before_fork() -> None:
    held = _forking.held = ExitStack()
    deadline = time.monotonic() + _PATIENCE
    while not _take_all(held):
        held.close()  # the thread that holds one may need another to finish
        if time.monotonic() > deadline:
            warnings.warn("another thread is still busy in gemmc, so this fork's child must not use it", stacklevel=2)
            return
        time.sleep(_POLL)


def _after_fork() -> None:
    if held := vars(_forking).pop("held", None):  # none if this module was imported in the middle of the fork
        held.close()


# The last to register runs first. So logging and concurrent.futures leave their locks free while this one waits.
os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
