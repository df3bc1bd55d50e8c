"""Makes a function that asserts return the number of the assertion that failed, or 0, where upstream would abort.

    func.func @layer(...) {                      func.func @layer(...) -> i64 {gemmc.faults = ["an index is..."]} {
      cf.assert %holds, "an index is..."   ->      cf.cond_br %holds, ^next, ^stop(1)

Assertions stand between kernels, so no thread is at work when the function returns.
"""

from ..core.signature import FAULTS
from ..ir.annotations import argument_notes, retype
from ..ir.attributes import read_attribute, to_attribute
from ..ir.base import Pass
from ..ir.mlir import (
    PassManager,
    ancestors,
    builtin,
    find_all,
    func,
    functions,
    instead_of,
    ir,
    is_private,
    move_here,
    refuse,
    scf,
)
from ..ir.scalars import constant, integer_type

_MAY_HOLD_ONE = scf.ForOp, func.FuncOp, builtin.ModuleOp


class ReturnFaults(Pass):
    """Turn each assertion into a return of its number."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            asserts = find_all(function, "cf.assert")
            for op in asserts:
                if is_private(function) or not all(isinstance(outer, _MAY_HOLD_ONE) for outer in ancestors(op)):
                    raise refuse(op, "is inside a kernel, from which no fault can be returned; run guard-bodies first")
            if any(isinstance(outer, scf.ForOp) for op in asserts for outer in ancestors(op)):
                PassManager.parse("func.func(convert-scf-to-cf)").run(function.operation)
            if asserts:
                _rewrite(function)


def _rewrite(function: func.FuncOp) -> None:
    i64, numbers = integer_type(64), dict[str, int]()
    for end in find_all(function, func.ReturnOp):
        with instead_of(end):
            func.ReturnOp([constant(i64, 0)])
    for op in reversed(find_all(function, "cf.assert")):
        block, number = op.operation.block, numbers.setdefault(read_attribute(op, "msg"), len(numbers) + 1)
        going_on, stopping, ops = block.create_after(), block.create_after(), list(block.operations)
        with ir.InsertionPoint(going_on):
            move_here(ops[ops.index(op) + 1 :])
        with ir.InsertionPoint(stopping):
            func.ReturnOp([constant(i64, number)])
        with ir.InsertionPoint(block):
            segments = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([1, 0, 0])}
            ir.Operation.create("cf.cond_br", [], list(op.operands), segments, [going_on, stopping])
        op.erase()
    function.attributes[FAULTS] = to_attribute(list(numbers))
    retype(function, argument_notes(function))
