"""Gives each function the plain C signature that Python, and any other caller, uses.

    func.func @layer(%x: memref<?x8xf32> {shape = ["M", 8]}, %out: memref<?x4xf32> {output})

    func.func @layer(%x: !llvm.ptr, %out: !llvm.ptr, %M: index, %workspace: !llvm.ptr, %parallel_for: !llvm.ptr)

Tensors are contiguous and row-major. The body keeps its memrefs, now built from those arguments.
"""

from dataclasses import dataclass

from ..core.sizes import evaluate
from ..ir.annotations import Notes, argument_notes, retype, shape_note, signature_of
from ..ir.base import Pass
from ..ir.buffers import memref_at, pointer_type
from ..ir.index import Index
from ..ir.mlir import func, functions, ir, memref, refuse, replace, users


@dataclass(frozen=True)
class CSignature(Pass):
    """Pass tensors as pointers, then the dynamic sizes, a workspace and a parallel-for function."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            _rewrite(function)


def _rewrite(function: func.FuncOp) -> None:
    buffers = list(function.arguments)
    is_plain = all(isinstance(b.type, ir.MemRefType) and isinstance(b.type.layout, ir.AffineMapAttr) for b in buffers)
    if len(function.type.results) or not is_plain:
        raise refuse(function, "must take row-major memrefs and return nothing; run bufferize first")
    signature, block, location = signature_of(function), function.entry_block, function.location
    notes: list[Notes] = [
        note | shape_note(argument.shape) | {"dtype": argument.dtype}
        for note, argument in zip(argument_notes(function), signature.arguments, strict=True)
    ]
    pointers = [block.add_argument(pointer_type(), location) for _ in buffers]
    sizes = {name: Index(block.add_argument(ir.IndexType.get(), location)) for name in signature.sizes}
    notes += [{"parameter": "size", "name": name} for name in sizes]
    for parameter in "workspace", "parallel_for":
        block.add_argument(pointer_type(), location)
        notes.append({"parameter": parameter})

    stale = []
    with ir.InsertionPoint.at_block_begin(block):
        for buffer, pointer, argument in zip(buffers, pointers, signature.arguments, strict=True):
            shape = [evaluate(size, sizes, Index) for size in argument.shape]
            queries = [(op, Index(op.index).static) for op in users(buffer) if isinstance(op, memref.DimOp)]
            stale += [(op, shape[axis].value) for op, axis in queries if axis is not None]
            buffer.replace_all_uses_with(memref_at(pointer, shape, buffer.type))
    for op, size in stale:
        replace(op, [size])
    for _ in buffers:
        block.erase_argument(0)
    retype(function, notes)
