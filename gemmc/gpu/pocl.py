"""Keeps PoCL, the OpenCL driver for CPUs, from changing the rest of the process."""

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from ..process.forks import no_fork

PLATFORM = "Portable Computing Language"
_REMATERIALIZATION = "POCL_PREGION_VALUE_REMAT"
_ACTION_BYTES = 256  # more than any system's `struct sigaction`


@contextmanager
def signal_handlers_kept() -> Iterator[None]:
    """Restores the process's signal handlers afterwards.

    As it starts, PoCL has division by zero ignored, and its LLVM takes over SIGINT, SIGTERM, SIGUSR1 and more.
    """
    sigaction = ctypes.CDLL(None).sigaction
    actions = {number: ctypes.create_string_buffer(_ACTION_BYTES) for number in range(1, 32)}
    in_python = {number: signal.getsignal(number) for number in actions}
    for number, action in actions.items():
        sigaction(number, None, action)
    try:
        yield
    finally:
        for number, action in actions.items():
            if signal.getsignal(number) is in_python[number]:  # or another thread has set it since
                sigaction(number, action, None)


@contextmanager
def compiling_correctly() -> Iterator[None]:
    """Turns off an optimization with which PoCL 7.1 gives wrong results for some loops between barriers."""
    with no_fork:
        if _REMATERIALIZATION in os.environ:
            yield
            return
        try:
            os.environ[_REMATERIALIZATION] = "0"
            yield
        finally:
            os.environ.pop(_REMATERIALIZATION, None)
