"""Progress bars, for a person at a terminal."""

import os
import sys
from typing import Any

from tqdm import std, tqdm

from . import forks


class _Bar(tqdm):  # type: ignore[type-arg]
    """A tqdm bar with no effect on the process.

    tqdm's own would start a thread that never ends, and fix multiprocessing's start method by making its lock.
    """

    monitor_interval = 0


_lock = std.TqdmDefaultWriteLock.th_lock  # type: ignore[attr-defined]
_Bar.set_lock(_lock)
forks.wait_for(_lock)


def is_shown() -> bool:
    """Whether stderr is a terminal and `TQDM_DISABLE` is not set. tqdm reads that only as it is imported."""
    is_wanted = os.environ.get("TQDM_DISABLE", "").strip().lower() in ("", "0", "false", "no", "off")
    return is_wanted and hasattr(sys.stderr, "isatty") and sys.stderr.isatty()


def progress_bar(*arguments: Any, **options: Any) -> "tqdm[Any]":
    """Returns a bar that is drawn only if `is_shown`."""
    options.update(leave=False, disable=not is_shown())
    return _Bar(*arguments, **options)
