"""Makes a function of some ops."""

from collections.abc import Sequence
from typing import NamedTuple

from .annotations import retype
from .buffers import llvm_type, pointer_type
from .index import Index
from .mlir import arith, before, cast, clone, defined_in, func, ir, llvm, walk
from .scalars import constant, integer_type


class Outlined(NamedTuple):
    function: func.FuncOp  # which is in no module yet
    operands: list[ir.Value]  # of a call to it


def copy_to_function(ops: Sequence[ir.OpView], repeated: tuple[type, ...] = (), keep_bounds: bool = True) -> Outlined:
    """Builds a private function that does what `ops` do. Its arguments are the values that they use from outside.

    It computes again the constants, the results of `repeated` ops, and the scalars, which a GPU's host could not read.
    With `keep_bounds`, an index that it takes has the bound and the divisor that were known outside.
    """
    function = func.FuncOp("outlined", ([], []), visibility="private", ip=False, loc=ops[-1].location)
    block, operands = function.add_entry_block(), []
    with ir.InsertionPoint(block):
        copies = [op.operation.clone() for op in ops]
        func.ReturnOp([])
    pairs = zip(ops, copies, strict=True)
    known = {result: copy.results[result.result_number] for op, copy in pairs for result in op.results}
    inside = defined_in(inner := walk(function))

    def inward(value: ir.Value) -> ir.Value:
        if value not in known:
            is_scalar = isinstance(value.type, ir.FloatType | ir.IntegerType) and isinstance(value.owner, ir.OpView)
            if is_scalar or isinstance(value.owner, (arith.ConstantOp, *repeated)):
                list(map(inward, value.owner.operands))
                clone(value.owner, known)
            else:
                operands.append(value)
                known[value] = argument = block.add_argument(value.type, function.location)
                if keep_bounds and isinstance(value.type, ir.IndexType):
                    known[value] = Index(argument).known_like(Index(value)).value
        return known[value]

    with before(copies[0]):
        for op in inner:
            for position, value in enumerate(op.operands):
                if value not in inside:
                    op.operands[position] = inward(value)
    retype(function, [])
    return Outlined(function, operands)


def text_of(code: func.FuncOp | ir.Module) -> str:
    """Prints all that decides the machine code, and so no locations."""
    return code.operation.get_asm(use_local_scope=True, assume_verified=True)


def define(function: func.FuncOp, name: str, caller: func.FuncOp, is_internal: bool = False) -> None:
    """Puts it in the module, ahead of `caller`. The object file does not export one that `is_internal`."""
    function.attributes["sym_name"] = ir.StringAttr.get(name)
    if is_internal:
        function.attributes["llvm.linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")
    ir.InsertionPoint(caller).insert(function.operation)


def drop_arguments(block: ir.Block, count: int) -> None:
    for position in reversed(range(count)):
        block.erase_argument(position)


def on_the_stack(function: func.FuncOp, type: ir.Type, fields: Sequence[ir.Value]) -> ir.Value:
    """Stores an LLVM struct or array of those fields in the function's frame, and returns its address."""
    with ir.InsertionPoint.at_block_begin(function.entry_block):
        memory = llvm.alloca(pointer_type(), constant(integer_type(64), 1), ir.TypeAttr.get(type))
    whole = llvm.mlir_poison(type)
    for position, field in enumerate(fields):
        whole = llvm.insertvalue(whole, cast(field, llvm_type(field.type)), [position])
    llvm.store(whole, memory)
    return memory
