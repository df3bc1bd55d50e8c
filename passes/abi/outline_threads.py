"""Hands each parallel loop to the caller's `parallel_for(task, closure, count)`.

    scf.forall (%thread) in (%count) { body }

    func.func private @layer_task0(%closure: !llvm.ptr, %thread: index) { load what it uses; body }
    llvm.store what the body uses, %closure
    llvm.call %parallel_for(@layer_task0, %closure, %count)

`parallel_for` returns when every task has run. Tasks never wait for each other, so it may run
them on any threads, in any order.
"""

from dataclasses import dataclass

from ..ir.annotations import parameters
from ..ir.base import Pass
from ..ir.buffers import llvm_type, pointer_type
from ..ir.index import Index
from ..ir.mlir import (
    ancestors,
    arith,
    before,
    captured_values,
    cast,
    clone,
    constant,
    find_all,
    func,
    functions,
    integer_type,
    integers,
    ir,
    llvm,
    move_here,
    private_function,
    redirect,
    refuse,
    scf,
)


@dataclass(frozen=True)
class OutlineThreads(Pass):
    """Outline each scf.forall into a task, and call the parallel-for argument with it."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            for number, op in enumerate(find_all(function, scf.ForallOp)):
                is_simple = integers(op.staticLowerBound) == [0] and integers(op.staticStep) == [1]
                if not is_simple or len(op.results) or any(isinstance(outer, scf.ForallOp) for outer in ancestors(op)):
                    raise refuse(op, "must be one bufferized loop from 0 in steps of 1, inside no other")
                _outline(op, function, f"{function.sym_name.value}_task{number}")


def _outline(op: scf.ForallOp, function: func.FuncOp, name: str) -> None:
    [parallel_for] = parameters(function, "parallel_for")
    used = captured_values(op)
    shared = [value for value in used if not isinstance(value.owner, arith.ConstantOp)]
    closure_type = llvm.StructType.get_literal([llvm_type(value.type) for value in shared])
    i64 = integer_type(64)

    with ir.InsertionPoint(function), op.location:
        task = private_function(name, [pointer_type(), ir.IndexType.get()])
    with ir.InsertionPoint(task.add_entry_block()), op.location:
        mapping = {op.induction_variables[0]: task.arguments[1]}
        for value in used:
            if value not in shared:
                clone(value.owner, mapping)
        closure = llvm.load(closure_type, task.arguments[0])
        for position, value in enumerate(shared):
            mapping[value] = cast(llvm.extractvalue(llvm_type(value.type), closure, [position]), value.type)
        move_here(list(op.body.operations)[:-1])
        func.ReturnOp([])
    redirect(task, mapping)

    with ir.InsertionPoint.at_block_begin(function.entry_block):
        memory = llvm.alloca(pointer_type(), constant(i64, 1), ir.TypeAttr.get(closure_type))
    with before(op):
        closure = llvm.mlir_poison(closure_type)
        for position, value in enumerate(shared):
            closure = llvm.insertvalue(closure, cast(value, llvm_type(value.type)), [position])
        llvm.store(closure, memory)
        [count] = list(op.dynamicUpperBound) or integers(op.staticUpperBound)
        address = cast(func.constant(task.type, name), pointer_type())
        llvm.CallOp(None, [parallel_for, address, memory, cast(Index(count).value, i64)], [], [])
    op.erase()
