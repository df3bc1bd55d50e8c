"""Loads `pool.ll`, `team.ll`, `memory.ll` and `profile.ll`, once for the process."""

import ctypes
import functools
import os
from importlib import resources

from ..machine import jit
from ..machine.host import host
from ..passes.core.limits import MAX_THREADS
from ..passes.machine.target import architecture_of
from ..storage.cache import cached

_SYMBOLS = (
    "gemmc_parallel_for",
    "gemmc_run_with_team",
    "gemmc_team_parallel_for",
    "gemmc_acquire_workspace",
    "gemmc_release_workspace",
    "gemmc_free_spare_workspace",
    "gemmc_count_overlaps",
    "gemmc_kernel_begins",
    "gemmc_kernel_ends",
    "gemmc_profile_log",
)
_MAILBOX_BYTES = 256


def runtime_source(*names: str) -> str:
    return "".join((resources.files(__package__) / f"{name}.ll").read_text("utf-8") for name in names)


@functools.cache
def native_symbols() -> dict[str, int]:
    source = runtime_source("pool", "team", "memory", "profile", architecture_of(host().features))
    library = jit.link(
        cached(("runtime", source), lambda: jit.glue_code(source)), [*_SYMBOLS, "gemmc_mailboxes", "gemmc_allow_teams"]
    )
    # Workers run this code until the process ends, so it must outlive the interpreter's shutdown.
    library.detach()
    if error := ctypes.CFUNCTYPE(ctypes.c_int)(library["gemmc_allow_teams"])():
        raise OSError(error, os.strerror(error))
    mailboxes = library["gemmc_mailboxes"]
    os.register_at_fork(after_in_child=lambda: ctypes.memset(mailboxes, 0, MAX_THREADS * _MAILBOX_BYTES))
    return {name: library[name] for name in _SYMBOLS}
