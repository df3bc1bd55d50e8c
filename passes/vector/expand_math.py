"""Writes out in plain arithmetic whatever LLVM would turn into a library call for each element.

    %y = math.erf %x : vector<16xf32>        ->   a clamp, two polynomials and a division
    %h = arith.truncf %y to vector<16xbf16>  ->   integer rounding, if the CPU has no such instruction
    %z = arith.addf %h, %h                   ->   extf, addf in f32, truncf

On plain x86-64 it also writes out multiply-adds, rounding to whole numbers, and conversions of f16.

`functions.py` has the formulas.
"""

from collections.abc import Callable
from functools import partial

from ..ir.annotations import target_of
from ..ir.attributes import is_marked
from ..ir.base import Pass
from ..ir.mlir import arith, before, clone, find_all, ir, math, name_of, replace, users
from ..ir.scalars import PAIRED, SOFTMAX_TERM, element_of, like, literal_of
from ..ir.structured import is_structured
from .functions import EXPANSIONS, one_plus_exp
from .soft_float import SOMETIMES_MISSING, Expansion, missing_instruction

_FUNCTIONS = math.ExpOp, math.ErfOp, math.TanhOp, math.LogOp, math.SinOp, math.CosOp
_NEVER_COMPUTE_NARROW = arith.ExtFOp, arith.BitcastOp, arith.ConstantOp, arith.AddIOp, arith.MulIOp
_EVERY_OP = {each for dialect in (arith, math) for each in vars(dialect).values() if hasattr(each, "OPERATION_NAME")}
_ON_FLOATS = {each.OPERATION_NAME for each in _EVERY_OP} - {each.OPERATION_NAME for each in _NEVER_COMPUTE_NARROW}


class ExpandMath(Pass, needs_target=True):
    """Expand exp, log and their kin, and arithmetic on 16-bit floats, into plain arithmetic."""

    def run(self, module: ir.Module) -> None:
        expand_math(module, partial(missing_instruction, set(target_of(module).features)))


def expand_math(module: ir.Module, missing: Callable[[str, str, str], Expansion | None]) -> None:
    """Expands the math. `missing` takes an op's name, and the types that it is from and to."""
    for op in [op for op in find_all(module, *_ON_FLOATS) if _computes_on_narrow_floats(op)]:
        if _is_rewritable(op) and not is_marked(op, PAIRED):
            with before(op):
                replace(op, [_in_f32(op)])
    for op in filter(_is_added_to_one, find_all(module, math.ExpOp)):
        with before(total := users(op.result)[0]):
            replace(total, [one_plus_exp(op.operand)])
        op.erase()
    # In turn, since a power is made of `exp`, and the polynomials of multiply-adds.
    for kinds, lookup in (
        ((math.PowFOp, math.FPowIOp), _function),
        (_FUNCTIONS, _function),
        (SOMETIMES_MISSING, missing),
    ):
        for op in find_all(module, *kinds):
            name = SOFTMAX_TERM if is_marked(op, SOFTMAX_TERM) and isinstance(op, math.ExpOp) else name_of(op)
            expansion = lookup(name, str(element_of(op.operands[0])), str(element_of(op.result)))
            if expansion and _is_in_registers(op.result) and _is_rewritable(op):
                with before(op):
                    replace(op, [expansion(*op.operands)])


def _is_added_to_one(exp: math.ExpOp) -> bool:
    match users(exp.result):
        case [arith.AddFOp() as total] if isinstance(element_of(exp.result), ir.F32Type):
            return 1 in map(literal_of, total.operands) and _is_in_registers(exp.result) and _is_rewritable(exp)
    return False


def _is_rewritable(op: ir.OpView) -> bool:
    """Whether it is outside the body of a named linalg op, which is fixed."""
    parent = op.operation.parent.opview
    return not is_structured(parent) or name_of(parent) == "linalg.generic"


def _is_narrow(value: ir.Value) -> bool:
    return isinstance(element_of(value), ir.BF16Type | ir.F16Type) and _is_in_registers(value)


def _is_in_registers(value: ir.Value) -> bool:
    return not isinstance(value.type, ir.RankedTensorType | ir.MemRefType)


def _computes_on_narrow_floats(op: ir.OpView) -> bool:
    return any(map(_is_narrow, op.results if isinstance(op, arith.SIToFPOp | arith.UIToFPOp) else op.operands))


def _in_f32(op: ir.OpView) -> ir.Value:
    f32 = ir.F32Type.get()
    wide = clone(op, {value: arith.extf(like(value, f32), value) for value in op.operands if _is_narrow(value)}).result
    if not _is_narrow(wide):
        return wide
    wide.set_type(like(wide, f32))
    return arith.truncf(op.result.type, wide)


def _function(name: str, source: str, result: str) -> Expansion | None:
    return EXPANSIONS.get(name) if source == result == "f32" else None
