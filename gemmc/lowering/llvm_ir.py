"""From the LLVM dialect to LLVM IR, through MLIR's C interface. The bindings' own function never frees the text."""

import ctypes
import sys
from ctypes import c_char_p, c_void_p, py_object

from ..passes.ir.mlir import ir, llvm

C_INTERFACE = ctypes.PyDLL(sys.modules[llvm.translate_module_to_llvmir.__module__].__file__)
_translate = ctypes.PYFUNCTYPE(c_void_p, c_void_p)(("mlirTranslateModuleToLLVMIRToString", C_INTERFACE))
_free = ctypes.PYFUNCTYPE(None, c_void_p)(("LLVMDisposeMessage", C_INTERFACE))
_capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def llvm_ir_of(module: ir.Module | ir.OpView) -> str:
    capsule = module.operation._CAPIPtr
    text = _translate(_capsule_pointer(capsule, _capsule_name(capsule)))
    try:
        return ctypes.string_at(text).decode()
    finally:
        _free(text)
