"""Progress bars, for a person at a terminal."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(*arguments: Any, **options: Any) -> "tqdm[Any]":
    """A bar that is drawn only if stderr is a terminal and `TQDM_DISABLE` is not set."""
    # Any `disable` that is passed, False too, would override the environment's.
    hidden = {} if sys.stderr and sys.stderr.isatty() else {"disable": True}
    return tqdm(*arguments, leave=False, **options, **hidden)
