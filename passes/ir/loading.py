"""Loads MLIR's bindings: safely beside another LLVM, and without their slowest part."""

import ctypes
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any


def load_apart_from_other_llvms() -> None:
    """Binds MLIR to its own LLVM. PoCL makes another's symbols global, with which MLIR would abort.

    It is done only then, since binding deeply would also pass over an allocator that has been preloaded. An import
    then finds them loaded, so the interpreter's own flags, which other threads' imports use, stay as they are.
    """
    if not hasattr(ctypes.CDLL(None), "LLVMContextCreate") or not (package := find_spec("torch_mlir")):
        return
    for folder in package.submodule_search_locations or ():
        for library in sorted(Path(folder, "_mlir_libs").glob("*.so")):
            ctypes.CDLL(str(library), getattr(os, "RTLD_DEEPBIND", 0))


def load_linalg() -> Any:
    """Returns linalg's op classes and helpers, without the package's DSL, which would take a tenth of a compile."""
    from torch_mlir._mlir_libs import _mlir, _mlirDialectsLinalg
    from torch_mlir.dialects import _linalg_ops_gen

    # The bindings import `<prefix>.linalg` when they first meet one of its ops, unless they have found one before.
    sys.modules[f"{__name__}.linalg"], prefixes = _linalg_ops_gen, _mlir.globals.dialect_search_modules
    _mlir.globals.dialect_search_modules = [__name__]
    _mlir.globals._check_dialect_module_loaded("linalg")
    _mlir.globals.dialect_search_modules = prefixes
    return SimpleNamespace(**vars(_linalg_ops_gen) | vars(_mlirDialectsLinalg))
