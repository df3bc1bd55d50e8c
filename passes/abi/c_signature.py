"""Gives each function a plain C signature: the one that Python and any other caller use, or a kernel's.

    func.func @layer(%x: memref<?x8xf32> {shape = ["M", 8]}, %w {constant}, %out: memref<?x4xf32> {output})
    func.func private @gemm_5be1(%x: memref<?x8xf32>, %M: index)

    func.func @layer(%tensors: !llvm.ptr, %constants: !llvm.ptr, %M: index, %workspace, %parallel_for)
    func.func private @gemm_5be1(%x: !llvm.ptr, %rows_of_x: index, %M: index, %workspace, %parallel_for)

`%tensors` is a table of the addresses of the inputs and then the outputs, which are contiguous and row-major, and
`%constants` one of the constants'. So a model of any size is one call. Any other function takes a memref as its
address and whichever of its offset, sizes and strides are dynamic. The bodies keep their memrefs.
"""

import itertools

from ..core.signature import KERNEL
from ..core.sizes import evaluate
from ..ir import mlir
from ..ir.annotations import TENSORS, Notes, argument_notes, parameters, retype, shape_note, signature_of
from ..ir.attributes import is_marked, to_attribute
from ..ir.base import Pass
from ..ir.buffers import address_of, descriptor_fields, memref_at, memref_from, offset_pointer, pointer_type, words_of
from ..ir.index import Index
from ..ir.mlir import DYNAMIC, before, find_all, func, functions, ir, llvm, memref, refuse, replace, users
from ..ir.outlining import drop_arguments

_RUNTIME = "workspace", "parallel_for"


class CSignature(Pass):
    """Pass tensors as pointers, then the dynamic sizes, a workspace and a parallel-for function."""

    def run(self, module: ir.Module) -> None:
        every = [op for op in module.body.operations if isinstance(op, func.FuncOp)]
        kernels = {function.sym_name.value for function in every if is_marked(function, KERNEL)}
        for function in (each for each in every if is_marked(each, KERNEL) or not each.is_external):
            (_rewrite_private if mlir.is_private(function) else _rewrite_entry)(function)
        for function in functions(module):
            calls = find_all(function, func.CallOp)
            needs_runtime = any(call.callee.value in kernels for call in calls)
            runtime = [parameters(function, kind)[0] for kind in _RUNTIME] if needs_runtime else []
            for call in calls:
                with before(call):
                    words = [word for operand in call.operands for word in words_of(operand, address_of)]
                    words += runtime * (call.callee.value in kernels)
                    replace(call, func.CallOp([each.type for each in call.results], call.callee.value, words).results)


def _rewrite_entry(function: func.FuncOp) -> None:
    buffers = list(function.arguments)
    is_plain = all(isinstance(b.type, ir.MemRefType) and isinstance(b.type.layout, ir.AffineMapAttr) for b in buffers)
    if len(function.type.results) or not is_plain:
        raise refuse(function, "must take row-major memrefs and return nothing; run bufferize first")
    signature, block, location = signature_of(function), function.entry_block, function.location
    notes = zip(argument_notes(function), signature.arguments, strict=True)
    described = [note | shape_note(argument.shape) | {"dtype": argument.dtype} for note, argument in notes]

    tables = [block.add_argument(pointer_type(), location) for _ in range(2)]
    sizes = {name: Index(block.add_argument(ir.IndexType.get(), location)) for name in signature.sizes}
    for _ in _RUNTIME:
        block.add_argument(pointer_type(), location)
    stale, slots, start = [], [itertools.count() for _ in tables], next(iter(block.operations))
    for buffer, argument in zip(buffers, signature.arguments, strict=True):
        table, slot = tables[argument.role == "constant"], next(slots[argument.role == "constant"])
        for use in list(buffer.uses) if buffer.type.has_static_shape else ():
            if isinstance(call := use.owner.opview, func.CallOp):  # a model's weights then need no memref each
                with before(call):
                    call.operands[use.operand_number] = llvm.load(pointer_type(), offset_pointer(table, 8 * slot))
        if readers := users(buffer):
            with before(start):
                shape = [evaluate(size, sizes, Index) for size in argument.shape]
                queries = [(op, Index(op.index).static) for op in readers if isinstance(op, memref.DimOp)]
                stale += [(op, shape[axis].value) for op, axis in queries if axis is not None]
                pointer = llvm.load(pointer_type(), offset_pointer(table, 8 * slot))
                buffer.replace_all_uses_with(memref_at(pointer, shape, buffer.type))
    for op, size in stale:
        replace(op, [size])
    drop_arguments(block, len(buffers))
    named: list[Notes] = [{"parameter": "size", "name": name} for name in sizes]
    tables, runtime = ([{"parameter": kind} for kind in kinds] for kinds in (("tensors", "constants"), _RUNTIME))
    retype(function, [*tables, *named, *runtime])
    function.attributes[TENSORS] = to_attribute(described)


def _rewrite_private(function: func.FuncOp) -> None:
    """Has a kernel, or its declaration, take each memref as an address and its dynamic fields."""
    olds, index = list(function.type.inputs), ir.IndexType.get()
    counts = [descriptor_fields(type).count(DYNAMIC) if isinstance(type, ir.MemRefType) else None for type in olds]
    types: list[ir.Type] = []
    notes: list[Notes] = []
    for type, count in zip(olds, counts, strict=True):
        types += [type] if count is None else [pointer_type(), *[index] * count]
        notes += [{"parameter": "size"} if type == index else {}] if count is None else [{}] * (count + 1)
    for kind in _RUNTIME if is_marked(function, KERNEL) else ():
        types.append(pointer_type())
        notes.append({"parameter": kind})
    if not function.is_external:
        block = function.entry_block
        buffers, words = list(block.arguments), iter([block.add_argument(type, function.location) for type in types])
        with ir.InsertionPoint.at_block_begin(block):
            for old, count in zip(buffers, counts, strict=True):
                new = next(words)
                if count is not None:
                    fields = [Index(next(words) if each == DYNAMIC else each) for each in descriptor_fields(old.type)]
                    new = memref_from(new, fields, old.type)
                old.replace_all_uses_with(new)
        drop_arguments(block, len(buffers))
    retype(function, notes, types=types)
