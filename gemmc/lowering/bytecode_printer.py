"""The child process of `bytecode.py`: it reads bytecode on its standard input, and writes the module as text."""

import ctypes
import mmap
import resource
import signal
import sys
from contextlib import suppress
from ctypes import c_char_p, c_size_t, c_void_p, py_object

from ..arrays.conversion import capsule_name, capsule_pointer
from ..passes.ir.mlir import context, ir
from .bytecode import CHUNK, REFUSED
from .llvm_ir import C_INTERFACE

_SECONDS, _BYTES_A_SECOND = 60, 1 << 22  # its time, and what it gets one more second for
_MEMORY, _MEMORY_PER_BYTE = 4 << 30, 12


class _StringRef(ctypes.Structure):
    _fields_ = ("data", c_void_p), ("length", c_size_t)


_parse = ctypes.PYFUNCTYPE(c_void_p, c_void_p, _StringRef)(("mlirModuleCreateParse", C_INTERFACE))
_new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))


def main(size: int) -> int:
    _limit_this_process(size)
    # The reader needs its buffer aligned as the resources in it are, and the bindings' own `parse` takes any address.
    pages = mmap.mmap(-1, size + 1)
    sys.stdin.buffer.readinto(memoryview(pages)[:size])  # type: ignore[union-attr]
    code, reasons = _StringRef(ctypes.addressof(ctypes.c_char.from_buffer(pages)), size), []

    def note(reported: ir.Diagnostic) -> bool:
        if reported.severity == ir.DiagnosticSeverity.ERROR:
            reasons.append(reported.message)
        return True

    with context() as current, open(sys.stdout.fileno(), "wb", CHUNK, closefd=False) as output:
        with current.attach_diagnostic_handler(note):
            address = _parse(capsule_pointer(current._CAPIPtr, capsule_name(current._CAPIPtr)), code)
        if not address:
            output.write(next(iter(reasons), "MLIR gives no reason").encode())
            return REFUSED
        kind = capsule_name(ir.Module.create()._CAPIPtr)
        module = ir.Module._CAPICreate(_new_capsule(address, kind, None))
        module.operation.print(file=output, binary=True, enable_debug_info=True, assume_verified=True)
    return 0


def _limit_this_process(size: int) -> None:
    """A damaged count can ask for any amount of time or memory."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_SECONDS + size // _BYTES_A_SECOND)
    for kind, most in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MEMORY + _MEMORY_PER_BYTE * size):
        with suppress(ValueError, OSError):  # it is lower already, or the system has no such limit
            resource.setrlimit(kind, (most, most))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
