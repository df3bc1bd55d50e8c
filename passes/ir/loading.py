"""Loads MLIR's libraries in a process that already has another LLVM."""

import ctypes
import os
from importlib.util import find_spec
from pathlib import Path


def load_apart_from_other_llvms() -> None:
    """PoCL makes its LLVM's symbols global. MLIR would bind to those in place of its own, and abort the process.

    It is done only then, since binding deeply would also pass over an allocator that has been preloaded. An import
    then finds them loaded, so the interpreter's own flags, which other threads' imports use, stay as they are.
    """
    if not hasattr(ctypes.CDLL(None), "LLVMContextCreate") or not (package := find_spec("torch_mlir")):
        return
    for folder in package.submodule_search_locations or ():
        for library in sorted(Path(folder, "_mlir_libs").glob("*.so")):
            ctypes.CDLL(str(library), getattr(os, "RTLD_DEEPBIND", 0))
