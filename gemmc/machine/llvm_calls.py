"""The two long calls into LLVM, made so that several threads can be in them at once.

llvmlite takes one lock round every call. These two touch only their own module, context and target machine, so they
go round it, to the same functions of its library.
"""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import llvmlite.binding as llvm

from ..passes.core.errors import InternalError
from ..process import forks

_LOOP_ALIGNMENT = "-x86-experimental-pref-innermost-loop-alignment"  # as a power of two

_library = llvm.ffi.lib
_lock = _library._lock._lock
_inside: set[int] = set()  # the threads that are in one of the two calls

forks.wait_for(_lock)
forks.wait_until(lambda: not _inside)


@contextmanager
def _beside_others() -> Iterator[None]:
    """Aligns loops to 64 bytes meanwhile. At LLVM's 16, a short one runs up to a tenth slower, by where it starts.

    The option is the process's, and Numba shares this LLVM. So the last thread to leave puts it back.
    """
    try:
        with _lock:
            if not _inside:
                llvm.set_option("gemmc", f"{_LOOP_ALIGNMENT}=6")
            _inside.add(threading.get_ident())
        yield
    finally:
        with _lock:
            _inside.discard(threading.get_ident())
            if not _inside:
                llvm.set_option("gemmc", f"{_LOOP_ALIGNMENT}=4")


def run_once(passes: llvm.ModulePassManager, module: llvm.ModuleRef, builder: llvm.PassBuilder) -> None:
    """Runs the passes and frees them, which llvmlite never does: its class inherits the wrong `_dispose` first."""
    try:
        with _beside_others():
            _library.LLVMPY_RunNewModulePassManager._cfn(passes, module, builder)
    finally:
        llvm.NewPassManager._dispose(passes)
        passes.detach()


def emit(machine: llvm.TargetMachine, module: llvm.ModuleRef, as_object: bool = True) -> bytes:
    """Generates an object file, or assembly."""
    with _beside_others(), llvm.ffi.OutputString() as error:
        if not (buffer := _library.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, int(as_object), error)):
            raise InternalError(f"LLVM cannot generate the code: {error!s:.1000}")
    try:
        return ctypes.string_at(_library.LLVMPY_GetBufferStart(buffer), _library.LLVMPY_GetBufferSize(buffer))
    finally:
        _library.LLVMPY_DisposeMemoryBuffer(buffer)
