"""Loads MLIR's libraries in a process that already has another LLVM."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def apart_from_other_llvms() -> Iterator[None]:
    """PoCL makes its LLVM's symbols global. MLIR would bind to those in place of its own, and abort the process.

    It is done only then, since binding deeply would also pass over an allocator that has been preloaded.
    """
    flags = sys.getdlopenflags()
    if hasattr(ctypes.CDLL(None), "LLVMContextCreate"):
        sys.setdlopenflags(flags | getattr(os, "RTLD_DEEPBIND", 0))
    try:
        yield
    finally:
        sys.setdlopenflags(flags)
