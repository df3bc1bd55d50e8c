"""Where gemmc keeps things between runs, and how it writes there."""

import os
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import platformdirs

from ..passes.core.errors import Error
from ..process.forks import no_fork

PARTIAL = ".partial"  # ends the name of a file that is being written, or whose writer was killed

_has_warned = False


def cache_folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("GEMMC_CACHE_DIR") or platformdirs.user_cache_dir("gemmc")))


def is_caching() -> bool:
    if (switch := os.environ.get("GEMMC_CACHE", "").strip()) not in ("", "0", "1"):
        raise Error(f"GEMMC_CACHE must be 0 or 1, not {switch!r:.60}")
    return switch != "0"


def write_privately(path: Path, content: bytes) -> bool:
    """Writes a file atomically, for this user alone. Only the process's first failure gives a warning."""
    global _has_warned
    partial = None
    try:
        for folder in path.parent.parent, path.parent:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        with no_fork:  # tempfile has a lock
            descriptor, partial = tempfile.mkstemp(PARTIAL, f"{path.stem}.", path.parent)
            with open(descriptor, "wb") as file:
                file.write(content)
        os.replace(partial, path)
    except OSError as error:
        if not _has_warned:
            _has_warned = True
            advice = "set GEMMC_CACHE_DIR to another folder, or GEMMC_CACHE=0"
            warnings.warn(f"gemmc cannot write to its cache, {path.parent}: {error.strerror}; {advice}", stacklevel=2)
        return False
    finally:
        with suppress(OSError):
            os.unlink(partial or "")
    return True


def files_in(folder: Path) -> dict[Path, os.stat_result]:
    """Lists the files in a folder that gemmc could have written: those whose names start with a SHA-256."""
    found = {}
    with suppress(OSError):
        for path in folder.glob("[0-9a-f]" * 64 + ".*"):
            with suppress(FileNotFoundError):  # another process has removed it
                found[path] = path.lstat()
    return found
