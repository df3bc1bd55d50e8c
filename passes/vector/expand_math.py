"""Writes out in plain arithmetic whatever LLVM would turn into a library call for each element.

    %y = math.erf %x : vector<16xf32>        ->   a clamp, two polynomials and a division
    %h = arith.truncf %y to vector<16xbf16>  ->   integer rounding, if the CPU has no such instruction
    %z = arith.addf %h, %h                   ->   extf, addf in f32, truncf

On plain x86-64 it also writes out multiply-adds, rounding to whole numbers, and conversions of f16.

The coefficients are minimax fits in relative error. Evaluated in f32, `exp` is within 2e-7 and
`erf` and `tanh` within 4e-7. NaN stays NaN, and `exp` underflows to zero without denormals.
"""

from collections.abc import Callable, Sequence
from functools import partial

from ..ir.annotations import target_of
from ..ir.base import Pass
from ..ir.mlir import arith, before, clone, find_all, ir, math, name_of, replace, walk
from ..ir.scalars import constant, element_of, integer_type, like
from ..ir.structured import is_structured
from .soft_float import SOMETIMES_MISSING, Expansion, missing_instruction

_ERF = (
    3.9,  # from here on the result rounds to 1
    (1.1283791, 0.1896679, 0.052668225, 0.0037383928, 0.0002850634, 2.0664672e-06),
    (1.0, 0.5014216, 0.113819405, 0.01491437, 0.0011573879, 3.827002e-05),
)
_TANH = (
    9.0,
    (1.0, 0.13381025, 0.003495587, 2.0609068e-05, 1.3354644e-08),
    (1.0, 0.46714342, 0.025876978, 0.00032856333, 7.776551e-07),
)
_EXP = (1.0, 1.0, 0.49999994, 0.16666521, 0.04166839, 0.008368716, 0.0013814599)  # for |x| <= ln(2) / 2

_FUNCTIONS = math.ExpOp, math.ErfOp, math.TanhOp
_NEVER_COMPUTE_NARROW = {"arith.extf", "arith.bitcast", "arith.constant", "arith.addi", "arith.muli"}
_Compare = arith.CmpFPredicate


class ExpandMath(Pass, needs_target=True):
    """Expand exp, erf, tanh, and arithmetic on 16-bit floats, into f32 and integer arithmetic."""

    def run(self, module: ir.Module) -> None:
        expand_math(module, partial(missing_instruction, set(target_of(module).features)))


def expand_math(module: ir.Module, missing: Callable[[str, str, str], Expansion | None]) -> None:
    """Expands the math. `missing` takes an op's name, and the types that it is from and to."""
    for op in [op.opview for op in walk(module) if _computes_on_narrow_floats(op)]:
        if _is_rewritable(op):
            with before(op):
                replace(op, [_in_f32(op)])
    # Twice, since the first round's polynomials are made of multiply-adds.
    for kinds, lookup in (_FUNCTIONS, _function), (SOMETIMES_MISSING, missing):
        for op in find_all(module, *kinds):
            expansion = lookup(name_of(op), str(element_of(op.operands[0])), str(element_of(op.result)))
            if expansion and _is_in_registers(op.result) and _is_rewritable(op):
                with before(op):
                    replace(op, [expansion(*op.operands)])


def _is_rewritable(op: ir.OpView) -> bool:
    """Whether it is outside the body of a named linalg op, which is fixed."""
    parent = op.operation.parent.opview
    return not is_structured(parent) or name_of(parent) == "linalg.generic"


def _is_narrow(value: ir.Value) -> bool:
    return isinstance(element_of(value), ir.BF16Type | ir.F16Type) and _is_in_registers(value)


def _is_in_registers(value: ir.Value) -> bool:
    return not isinstance(value.type, ir.RankedTensorType | ir.MemRefType)


def _computes_on_narrow_floats(op: ir.Operation) -> bool:
    name = op.name
    if not name.startswith(("arith.", "math.")) or name in _NEVER_COMPUTE_NARROW:
        return False
    return any(map(_is_narrow, op.results if name in ("arith.sitofp", "arith.uitofp") else op.operands))


def _in_f32(op: ir.OpView) -> ir.Value:
    f32 = ir.F32Type.get()
    wide = clone(op, {value: arith.extf(like(value, f32), value) for value in op.operands if _is_narrow(value)}).result
    if not _is_narrow(wide):
        return wide
    wide.set_type(like(wide, f32))
    return arith.truncf(op.result.type, wide)


def _function(name: str, source: str, result: str) -> Expansion | None:
    if not source == result == "f32" or name not in ("math.exp", "math.erf", "math.tanh"):
        return None
    return _exp if name == "math.exp" else lambda x: _saturating_odd(x, *(_ERF if name == "math.erf" else _TANH))


def _where(x: ir.Value, predicate: arith.CmpFPredicate, bound: float, then: float, otherwise: ir.Value) -> ir.Value:
    """Selects `then` where the comparison holds. It never does for NaN, which therefore passes through."""
    return arith.select(arith.cmpf(predicate, x, constant(x.type, bound)), constant(x.type, then), otherwise)


def _clamp(x: ir.Value, low: float, high: float) -> ir.Value:
    x = _where(x, _Compare.OGT, high, high, x)
    return _where(x, _Compare.OLT, low, low, x)


def _polynomial(x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
    total = constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = math.fma(total, x, constant(x.type, coefficient))
    return total


def _saturating_odd(x: ir.Value, limit: float, above: Sequence[float], below: Sequence[float]) -> ir.Value:
    """Emits `x P(x^2) / Q(x^2)`, and exactly 1 or -1 beyond `limit`, so that GELU's tail is exactly 0."""
    square = arith.mulf(x, x)
    ratio = arith.divf(arith.mulf(x, _polynomial(square, above)), _polynomial(square, below))
    return _clamp(_where(x, _Compare.OGT, limit, 1, _where(x, _Compare.OLT, -limit, -1, ratio)), -1, 1)


def _exp(x: ir.Value) -> ir.Value:
    """Emits `2^n * exp(r)`, with `x = n ln(2) + r`."""
    i32 = like(x, integer_type(32))
    bounded = _clamp(x, -87.3, 88.8)
    magic = constant(x.type, 1.5 * 2**23)  # adding it rounds to an integer, left in the low bits
    shifted = math.fma(bounded, constant(x.type, 1.442695041), magic)
    n = arith.subf(shifted, magic)
    r = math.fma(n, constant(x.type, 2.12194440e-4), math.fma(n, constant(x.type, -0.693359375), bounded))
    # n reaches 128, past f32's exponents, so scale in two halves.
    exponent = arith.subi(arith.bitcast(i32, shifted), arith.bitcast(i32, magic))
    half = arith.shrsi(exponent, constant(i32, 1))
    result = _polynomial(r, _EXP)
    for part in half, arith.subi(exponent, half):
        power = arith.shli(arith.addi(part, constant(i32, 127)), constant(i32, 23))
        result = arith.mulf(result, arith.bitcast(x.type, power))
    return _where(x, _Compare.OLT, -87.3, 0, result)
