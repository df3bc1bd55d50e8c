"""Hands each parallel loop to the caller's `parallel_for(task, closure, count)`.

    scf.forall (%thread) in (%count) { body }

    func.func private @layer_task0(%closure: !llvm.ptr, %thread: index) { load what it uses; body }
    llvm.store what the body uses, %closure
    llvm.call %parallel_for(@layer_task0, %closure, %count)

`parallel_for` returns when every task has run. Tasks never wait for each other, so it may run
them on any threads, in any order.
"""

from ..ir.annotations import parameters, retype
from ..ir.attributes import integers
from ..ir.base import Pass
from ..ir.buffers import llvm_type, pointer_type
from ..ir.index import trips_of
from ..ir.mlir import ancestors, cast, find_all, func, functions, instead_of, ir, llvm, move_here, refuse, scf
from ..ir.outlining import copy_to_function, define, drop_arguments, on_the_stack
from ..ir.scalars import integer_type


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
    task, used = copy_to_function([op], keep_bounds=False)
    closure_type, i64 = llvm.StructType.get_literal([llvm_type(value.type) for value in used]), integer_type(64)

    [loop], block = find_all(task, scf.ForallOp), task.entry_block
    pointer, thread = (block.add_argument(type, op.location) for type in (pointer_type(), ir.IndexType.get()))
    with ir.InsertionPoint.at_block_begin(block), op.location:
        closure = llvm.load(closure_type, pointer)
        for position, old in enumerate(list(block.arguments)[: len(used)]):
            old.replace_all_uses_with(cast(llvm.extractvalue(llvm_type(old.type), closure, [position]), old.type))
    loop.induction_variables[0].replace_all_uses_with(thread)
    with instead_of(loop):
        move_here(list(loop.body.operations)[:-1])
    drop_arguments(block, len(used))
    retype(task, [])
    define(task, name, function, is_internal=True)

    with instead_of(op):
        memory = on_the_stack(function, closure_type, used)
        address = cast(func.constant(task.type, name), pointer_type())
        llvm.CallOp(None, [parallel_for, address, memory, cast(trips_of(op).value, i64)], [], [])
