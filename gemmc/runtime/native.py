"""Loads `pool.ll` and `memory.ll`, once for the process."""

import ctypes
import functools
import os
from importlib import resources

from .. import jit
from ..passes.support.limits import MAX_THREADS

_FUNCTIONS = ("gemmc_parallel_for", "gemmc_acquire_workspace", "gemmc_release_workspace", "gemmc_count_overlaps")
_MAILBOX_BYTES = 256


@functools.cache
def native_symbols() -> dict[str, int]:
    source = "".join((resources.files(__package__) / name).read_text("utf-8") for name in ("pool.ll", "memory.ll"))
    library = jit.link(jit.glue_code(source), [*_FUNCTIONS, "gemmc_mailboxes"])
    # Workers run this code until the process ends, so it must outlive the interpreter's shutdown.
    library.detach()
    mailboxes = library["gemmc_mailboxes"]
    os.register_at_fork(after_in_child=lambda: ctypes.memset(mailboxes, 0, MAX_THREADS * _MAILBOX_BYTES))
    return {name: library[name] for name in _FUNCTIONS}
