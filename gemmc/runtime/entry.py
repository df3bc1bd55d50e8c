"""Generates a layer's entry point: a CPython builtin, `enter(out, *inputs)`.

It takes contiguous, aligned NumPy arrays of exactly the right dtypes and shapes, allocates the
outputs if `out` is None, and runs the kernel without the GIL. For anything else it returns None
and has done nothing; `arguments.py` then explains or mends the call. Checking in Python would take
several times as long as a small layer does.

A caller that has tensors of its own gets `enter(*addresses, *sizes)` instead, which checks nothing.
"""

import ctypes
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from ..arrays.conversion import capsule_pointer
from ..arrays.dtypes import numpy_dtype
from ..machine import jit
from ..passes.core.errors import Error
from ..passes.core.limits import MAX_DIMENSION, MAX_ELEMENTS
from ..passes.core.signature import SIZE, WORKSPACE_SUFFIX, Argument, Signature
from ..passes.core.sizes import Size, Sum, Term, factors
from ..storage.cache import cached

I32, I64, POINTER, VOID = ir.IntType(32), ir.IntType(64), ir.PointerType(), ir.VoidType()

# The fields of PyObject and PyArrayObject, and the flags and API slot, that NumPy keeps stable.
_HEADER = object.__basicsize__
_TYPE, _DATA, _RANK, _SHAPE, _DTYPE, _FLAGS = (_HEADER + offset for offset in (-8, 0, 8, 16, 40, 48))
_CONTIGUOUS, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400
_PYARRAY_EMPTY_SLOT = 184
_METH_FASTCALL = 0x80

_PYTHON_API = (
    *("Py_IncRef", "Py_DecRef", "PyErr_NoMemory", "PyEval_SaveThread", "PyEval_RestoreThread"),
    *("PyLong_AsVoidPtr", "PyLong_AsLongLong", "PyLong_AsLongLongAndOverflow", "PyErr_SetObject"),
    *("PyTuple_New", "PyTuple_Size", "PyTuple_GetItem", "PyTuple_SetItem"),
)


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def make_entry(
    signature: Signature, symbols: dict[str, int], keep_alive: object, by_address: bool
) -> Callable[..., Any]:
    """Generates and links a layer's `enter` builtin.

    `symbols` has the addresses of the layer's functions, of the native runtime, and of the table of `constants`.
    """
    emit = EntryEmitter.emit_by_address if by_address else EntryEmitter.emit
    symbols = symbols | {argument.dtype: id(numpy_dtype(argument.dtype)) for argument in signature.arguments}
    return entry_of(
        (signature, by_address), lambda: emit(EntryEmitter(signature)), symbols, signature.faults, keep_alive
    )


def entry_of(
    key: object, emit: Callable[[], str], symbols: dict[str, int], faults: tuple[str, ...], keep_alive: object
) -> Callable[..., Any]:
    """Makes a builtin of an emitter's code, which the cache keeps under that key."""
    numpy_api = ctypes.cast(capsule_pointer(_multiarray_umath._ARRAY_API, None), ctypes.POINTER(ctypes.c_void_p))
    imports = {
        **symbols,
        **{name: ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0 for name in _PYTHON_API},
        "ndarray": id(np.ndarray),
        "tuple": id(tuple),
        "int": id(int),
        "Error": id(Error),
        "faults": id(faults),
        "None": id(None),
        "PyArray_Empty": numpy_api[_PYARRAY_EMPTY_SLOT],
    }
    code = cached(("entry", key), lambda: jit.glue_code(emit()))
    library = jit.link(code, ["enter"], imports)
    # The process's spare workspace may have this layer's size, which no other needs.
    weakref.finalize(library, ctypes.CFUNCTYPE(None)(symbols["gemmc_free_spare_workspace"])).atexit = False
    definition = _MethodDef(b"enter", library["enter"], _METH_FASTCALL, None)
    # The builtin reads its definition as it dies, which is before it lets go of its `self`.
    return _new_builtin(ctypes.addressof(definition), (definition, library, faults, keep_alive), None)


class _Memory(NamedTuple):
    start: ir.Value
    end: ir.Value


class EntryEmitter:
    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.inputs, self.outputs = signature.with_role("input"), signature.with_role("output")
        self.module = ir.Module()
        self.function = ir.Function(self.module, ir.FunctionType(POINTER, [POINTER, POINTER, I64]), "enter")
        start, self.refuse = self.function.append_basic_block(), self.function.append_basic_block("refuse")
        self.b = ir.IRBuilder(self.refuse)
        self.b.ret(self._new_reference(self._symbol("None")))
        self.b.position_at_end(start)
        self.tensors = self.b.alloca(POINTER, len(self.inputs) + len(self.outputs))
        self.sizes: dict[str, ir.Value] = {}

    def emit(self) -> str:
        b, (_, arguments, count) = self.b, self.function.args
        shape_buffer = b.alloca(I64, max(len(output.shape) for output in self.outputs) + 1)
        ranges = b.alloca(I64, 2 * (len(self.inputs) + len(self.outputs)))
        self._require_equal(count, I64(len(self.inputs) + 1))
        out, *arrays = (self._field(arguments, 8 * position) for position in range(len(self.inputs) + 1))
        lengths: dict[int, ir.Value] = {}  # of the inputs that are sizes
        for position, (array, argument) in enumerate(zip(arrays, self.inputs, strict=True)):
            if argument.dtype == SIZE:
                self._require_equal(self._field(array, _TYPE), self._symbol("int"))
                lengths[position] = self._call("PyLong_AsLongLongAndOverflow", I64, array, shape_buffer)
            else:
                self._require_kind(array, argument, _CONTIGUOUS | _ALIGNED | _WRITEABLE * argument.is_updated)
        for name, (position, axis, factor) in self.signature.sizes.items():
            extent = lengths[position] if position in lengths else self._extent(arrays[position], axis)
            self.sizes[name] = b.udiv(extent, I64(factor))
            self._require(b.icmp_unsigned("<=", self.sizes[name], I64(MAX_DIMENSION)))
        for size, least, _ in (floor for argument in self.inputs for floor in argument.floors):
            self._require(b.icmp_unsigned(">=", self._size(size), I64(max(least, 0))))
        for size, most in (limit for argument in self.inputs for limit in argument.limits):
            self._require(b.icmp_unsigned("<=", self._size(size), I64(most)))
        for position, length in lengths.items():
            self._require_equal(length, self._size(self.inputs[position].shape[0]))
        tensors = [each for each in zip(arrays, self.inputs, strict=True) if each[1].dtype != SIZE]
        tensors.sort(key=lambda each: each[1].is_updated)
        read = {argument.name: self._require_shape(array, argument) for array, argument in tensors}
        if updated := sum(argument.is_updated for argument in self.inputs):
            self._store_ranges(read.values(), ranges)
            for position in range(len(read) - updated, len(read)):
                self._require_equal(self._call("gemmc_count_overlaps", I64, ranges, I64(position)), I64(0))
        addresses = [POINTER(None) if at in lengths else self._field(array, _DATA) for at, array in enumerate(arrays)]
        with b.if_then(b.icmp_unsigned("!=", out, self._symbol("None"))):
            given = self._unpack(out)
            self._require_outputs(given, read, ranges)
            self._run(addresses + [self._field(array, _DATA) for array in given], self._new_reference(out))
        made, result = self._allocate(shape_buffer)
        self._run(addresses + [self._field(array, _DATA) for array in made], result)
        return str(self.module)

    def emit_by_address(self) -> str:
        tensors, arguments = len(self.inputs) + len(self.outputs), self.function.args[1]
        words = [self._field(arguments, 8 * position) for position in range(tensors + len(self.signature.sizes))]
        for name, word in zip(self.signature.sizes, words[tensors:], strict=True):
            self.sizes[name] = self._call("PyLong_AsLongLong", I64, word)
        addresses = [self._call("PyLong_AsVoidPtr", POINTER, word) for word in words[:tensors]]
        self._run(addresses, self._new_reference(self._symbol("None")))
        return str(self.module)

    def _symbol(self, name: str) -> ir.Value:
        return self.module.globals.get(name) or ir.GlobalVariable(self.module, ir.IntType(8), name)

    def _call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        return self.b.call(self._function(name, result, [a.type for a in arguments]), arguments)

    def _function(self, name: str, result: ir.Type, parameters: Sequence[ir.Type]) -> ir.Function:
        parameters = [POINTER if isinstance(type, ir.PointerType) else type for type in parameters]
        return self.module.globals.get(name) or ir.Function(self.module, ir.FunctionType(result, parameters), name)

    def _new_reference(self, value: ir.Value) -> ir.Value:
        self._call("Py_IncRef", VOID, value)
        return value

    def _field(self, base: ir.Value, offset: int, type: ir.Type = POINTER) -> ir.Value:
        return self.b.load(self.b.gep(base, [I64(offset)], source_etype=ir.IntType(8)), typ=type)

    def _extent(self, array: ir.Value, axis: int) -> ir.Value:
        return self._field(self._field(array, _SHAPE), 8 * axis, I64)

    def _require(self, condition: ir.Value) -> None:
        passed = self.function.append_basic_block()
        self.b.cbranch(condition, passed, self.refuse)
        self.b.position_at_end(passed)

    def _require_equal(self, left: ir.Value, right: ir.Value) -> None:
        self._require(self.b.icmp_unsigned("==", left, right))

    def _multiply(self, sizes: Sequence[Size]) -> ir.Value:
        """Refuses a product that is past the limit, so none ever wraps round."""
        total = I64(1)
        for factor, terms in map(factors, sizes):
            for term in (I64(factor), *map(self._term, terms)):
                checked = self.b.umul_with_overflow(total, term)
                self._require(self.b.not_(self.b.extract_value(checked, 1)))
                total = self.b.extract_value(checked, 0)
        self._require(self.b.icmp_unsigned("<=", total, I64(MAX_ELEMENTS)))
        return total

    def _require_kind(self, array: ir.Value, argument: Argument, flags: int) -> None:
        self._require_equal(self._field(array, _TYPE), self._symbol("ndarray"))
        self._require_equal(self._field(array, _DTYPE), self._symbol(argument.dtype))
        self._require_equal(self._field(array, _RANK, I32), I32(len(argument.shape)))
        self._require_equal(self.b.and_(self._field(array, _FLAGS, I32), I32(flags)), I32(flags))

    def _require_shape(self, array: ir.Value, argument: Argument) -> _Memory:
        size = I64(numpy_dtype(argument.dtype).itemsize)
        for axis, expected in enumerate(argument.shape):
            extent = self._extent(array, axis)
            self._require_equal(extent, self._size(expected))
            size = self.b.mul(size, extent)
        start = self._field(array, _DATA, I64)
        return _Memory(start, self.b.add(start, size))

    def _size(self, size: Size) -> ir.Value:
        match factors(size):
            case factor, ():
                return I64(factor)
            case factor, (str(name),):
                return self.b.mul(self.sizes[name], I64(factor))
        return self._multiply([size])

    def _term(self, term: Term) -> ir.Value:
        if isinstance(term, str):
            return self.sizes[term]
        if isinstance(term, Sum):
            added, taken = (
                reduce(self.b.add, (self._multiply([part]) for part in parts), I64(0))
                for parts in (term.added, term.taken)
            )
            self._require(self.b.icmp_unsigned(">=", added, taken))
            return self.b.sub(added, taken)
        return self.b.udiv(self.b.add(self._multiply([term.base]), I64(term.addend)), I64(term.divisor))

    def _unpack(self, out: ir.Value) -> list[ir.Value]:
        if len(self.outputs) == 1:
            return [out]
        self._require_equal(self._field(out, _TYPE), self._symbol("tuple"))
        self._require_equal(self._call("PyTuple_Size", I64, out), I64(len(self.outputs)))
        return [self._call("PyTuple_GetItem", POINTER, out, I64(position)) for position in range(len(self.outputs))]

    def _store_ranges(self, memories: Iterable[_Memory], ranges: ir.Value) -> None:
        for position, bound in enumerate(itertools.chain(*memories)):
            self.b.store(bound, self.b.gep(ranges, [I64(position)]))

    def _require_outputs(self, given: list[ir.Value], inputs: dict[str, _Memory], ranges: ir.Value) -> None:
        """Emits the checks of the given outputs. Each may overlap only an input in its `in_place`, and exactly."""
        b, written = self.b, []
        for array, argument in zip(given, self.outputs, strict=True):
            self._require_kind(array, argument, _CONTIGUOUS | _ALIGNED | _WRITEABLE)
            written.append(self._require_shape(array, argument))
        self._store_ranges([*inputs.values(), *written], ranges)
        for position, (memory, argument) in enumerate(zip(written, self.outputs, strict=True), len(inputs)):
            overlaps = self._call("gemmc_count_overlaps", I64, ranges, I64(position))
            for name in inputs.keys() & argument.in_place:
                overlaps = b.sub(overlaps, b.zext(b.icmp_unsigned("==", memory.start, inputs[name].start), I64))
            self._require(b.icmp_signed("<=", overlaps, I64(0)))

    def _allocate(self, shape_buffer: ir.Value) -> tuple[list[ir.Value], ir.Value]:
        """Emits the allocation of the outputs. Returns the new arrays, and the one object that owns them."""
        shapes = [[self._size(size) for size in output.shape] for output in self.outputs]
        for output in self.outputs:
            self._multiply(output.shape)
        owner = POINTER(None)
        if len(self.outputs) > 1:
            owner = self._unless_null(self._call("PyTuple_New", POINTER, I64(len(self.outputs))), owner)
        arrays = []
        for position, (output, shape) in enumerate(zip(self.outputs, shapes, strict=True)):
            for axis, size in enumerate(shape):
                self.b.store(size, self.b.gep(shape_buffer, [I64(axis)]))
            dtype = self._new_reference(self._symbol(output.dtype))  # NumPy steals it
            array = self._call("PyArray_Empty", POINTER, I32(len(shape)), shape_buffer, dtype, I32(0))
            arrays.append(self._unless_null(array, owner))
            if len(self.outputs) > 1:
                self._call("PyTuple_SetItem", I32, owner, I64(position), array)
        return arrays, owner if len(self.outputs) > 1 else arrays[0]

    def _unless_null(self, pointer: ir.Value, owned: ir.Value) -> ir.Value:
        with self.b.if_then(self.b.icmp_unsigned("==", pointer, POINTER(None)), likely=False):
            self._call("Py_DecRef", VOID, owned)
            self.b.ret(self._call("PyErr_NoMemory", POINTER))
        return pointer

    def _run(self, addresses: list[ir.Value], result: ir.Value) -> None:
        """Emits the layer's call, without the GIL. `addresses` are those of the inputs and then the outputs."""
        for position, address in enumerate(addresses):
            self.b.store(address, self.b.gep(self.tensors, [I64(position)], source_etype=POINTER))
        name, sizes = self.signature.name, list(self.sizes.values())
        needed = self._call(name + WORKSPACE_SUFFIX, I64, *sizes)
        workspace = self._unless_null(self._call("gemmc_acquire_workspace", POINTER, needed), result)
        state = self._call("PyEval_SaveThread", POINTER)
        arguments = self.tensors, self._symbol("constants"), *sizes, workspace, self._symbol("gemmc_parallel_for")
        fault = self._call(name, I64 if self.signature.faults else VOID, *arguments)
        self._finish(workspace, state, fault if self.signature.faults else None, result)

    def _finish(self, workspace: ir.Value, state: ir.Value, fault: ir.Value | None, result: ir.Value) -> None:
        """Emits the end of a call: it takes the GIL back, and returns the result or raises the fault."""
        self._call("gemmc_release_workspace", VOID, workspace)
        self._call("PyEval_RestoreThread", VOID, state)
        if fault is not None:
            with self.b.if_then(self.b.icmp_unsigned("!=", fault, I64(0)), likely=False):
                self._call("Py_DecRef", VOID, result)
                message = self._call("PyTuple_GetItem", POINTER, self._symbol("faults"), self.b.sub(fault, I64(1)))
                self._call("PyErr_SetObject", VOID, self._symbol("Error"), message)
                self.b.ret(POINTER(None))
        self.b.ret(result)
