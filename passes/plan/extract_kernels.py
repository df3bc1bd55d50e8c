"""Moves each kernel into a function, and has equal kernels call the same one.

    func.func @layer(%x, %w0, %w1, %y) {           func.func private @gemm_5be1(%x, %w, %y, %M) { gemmc.gemm }
      gemmc.gemm(%x, %w0) outs(%h)         ->      func.func @layer(%x, %w0, %w1, %y) {
      gemmc.gemm(%h, %w1) outs(%y)                   func.call @gemm_5be1(%x, %w0, %h, %M) {gemmc.gemms = [0]}
                                                     func.call @gemm_5be1(%h, %w1, %y, %M) {gemmc.gemms = [1]}

A kernel is a group of ops, or any other op that computes. Its name ends in a hash of its text, in which its GEMMs are
numbered from 0; the call has their numbers in the graph. No later pass looks from one function into another, so each
kernel can be compiled and cached by itself.
"""

import hashlib

from ..core.signature import GEMMS, KERNEL
from ..dialect.base import Op
from ..dialect.ops import GROUP, GemmOp
from ..ir.attributes import is_marked, mark, read_attribute, to_attribute
from ..ir.base import Pass
from ..ir.mlir import before, func, functions, ir, memref, refuse, users
from ..ir.ordering import blocks_of
from ..ir.outlining import copy_to_function, define, text_of
from ..ir.structured import is_structured


class ExtractKernels(Pass):
    """Make a function of each different kernel, and call it."""

    def run(self, module: ir.Module) -> None:
        defined = {function.sym_name.value for function in functions(module)}
        for caller in (function for function in functions(module) if not is_marked(function, KERNEL)):
            for ops in [ops for block in blocks_of(caller) for ops in _kernels(block)]:
                _extract(ops, caller, defined)


def _kernels(block: ir.Block) -> list[list[ir.OpView]]:
    found: dict[object, list[ir.OpView]] = {}
    for position, op in enumerate(block.operations):
        if isinstance(op, Op) or is_structured(op):
            if len(op.results):
                raise refuse(op, "is on tensors; run bufferize first")
            found.setdefault(read_attribute(op, GROUP, -1 - position), []).append(op)
    return list(found.values())


def _extract(ops: list[ir.OpView], caller: func.FuncOp, defined: set[str]) -> None:
    gemms = [op for op in ops if isinstance(op, GemmOp)]
    numbers = [read_attribute(op, "id", 0) for op in gemms]
    for number, op in enumerate(gemms):
        op.attributes["id"] = to_attribute(number)
    for op in (op for op in ops if is_marked(op, GROUP)):
        op.attributes[GROUP] = to_attribute(0)
    buffers = dict.fromkeys(value for op in ops for value in op.operands if isinstance(value.owner, memref.AllocOp))
    ops = [*(buffer.owner for buffer in buffers if all(user in ops for user in users(buffer))), *ops]

    function, operands = copy_to_function(ops)
    digest = hashlib.sha256(text_of(mark(function, KERNEL)).encode()).hexdigest()
    name = f"{'gemm' if isinstance(ops[-1], Op) else 'rows'}_{digest[:12]}"
    if name in defined:
        function.erase()
    else:
        defined.add(name)
        define(function, name, caller)
    with before(ops[-1]):
        call = func.CallOp([], name, operands)
    if gemms:
        call.attributes[GEMMS] = to_attribute(numbers)
    for op in reversed(ops):
        op.erase()
