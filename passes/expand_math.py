"""Writes out in plain arithmetic whatever LLVM would turn into a library call for each element.

    %y = math.erf %x : vector<16xf32>        ->   a clamp, two polynomials and a division
    %h = arith.truncf %y to vector<16xbf16>  ->   integer rounding, if the CPU has no such instruction
    %z = arith.addf %h, %h                   ->   extf, addf in f32, truncf

The coefficients are minimax fits in relative error. Evaluated in f32, `exp` is within 2e-7 and
`erf` and `tanh` within 4e-7. NaN stays NaN, and `exp` underflows to zero without denormals.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .support.annotations import target_of
from .support.base import Pass
from .support.mlir import (
    arith,
    before,
    clone,
    constant,
    find_all,
    integer_type,
    ir,
    math,
    name_of,
    replace,
    run_upstream,
)
from .support.scalars import element_of, like
from .support.structured import is_structured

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

_Compare = arith.CmpFPredicate


@dataclass(frozen=True)
class ExpandMath(Pass):
    """Expand exp, erf, tanh, and arithmetic on 16-bit floats, into f32 and integer arithmetic."""

    needs_target = True

    def run(self, module: ir.Module) -> None:
        for op in _rewritable(module):
            if _computes_on_narrow_floats(op):
                with before(op):
                    replace(op, [_in_f32(op)])
        rounds_natively = "avx512bf16" in target_of(module).features
        for op in _rewritable(module):
            if expansion := _expansion_of(op, rounds_natively):
                with before(op):
                    replace(op, [expansion(op.operands[0])])
        run_upstream(module, "canonicalize")


def _rewritable(module: ir.Module) -> list[ir.OpView]:
    """A named linalg op's body is fixed."""
    named = (op for op in find_all(module) if is_structured(op) and name_of(op) != "linalg.generic")
    fixed = {inner for op in named for inner in find_all(op)}
    return [op for op in find_all(module) if op not in fixed]


def _is_narrow(value: ir.Value) -> bool:
    return isinstance(element_of(value), ir.BF16Type | ir.F16Type) and _is_in_registers(value)


def _is_in_registers(value: ir.Value) -> bool:
    return not isinstance(value.type, ir.RankedTensorType | ir.MemRefType)


def _computes_on_narrow_floats(op: ir.OpView) -> bool:
    moves_bits = isinstance(op, arith.ExtFOp | arith.BitcastOp)
    values = op.results if isinstance(op, arith.SIToFPOp | arith.UIToFPOp) else op.operands
    return name_of(op).startswith(("arith.", "math.")) and not moves_bits and any(map(_is_narrow, values))


def _in_f32(op: ir.OpView) -> ir.Value:
    f32 = ir.F32Type.get()
    wide = clone(op, {value: arith.extf(like(value, f32), value) for value in op.operands if _is_narrow(value)}).result
    if not _is_narrow(wide):
        return wide
    wide.set_type(like(wide, f32))
    return arith.truncf(op.result.type, wide)


def _expansion_of(op: ir.OpView, rounds_natively: bool) -> Callable[[ir.Value], ir.Value] | None:
    if len(op.operands) != 1 or len(op.results) != 1 or not _is_in_registers(op.result):
        return None
    match name_of(op), str(element_of(op.operands[0])), str(element_of(op.result)):
        case "math.exp", "f32", _:
            return _exp
        case "math.erf", "f32", _:
            return lambda x: _saturating_odd(x, *_ERF)
        case "math.tanh", "f32", _:
            return lambda x: _saturating_odd(x, *_TANH)
        case "arith.extf", "bf16", "f32":
            return _widen_bf16
        case "arith.truncf", "f32", "bf16" if not rounds_natively:
            return _round_to_bf16
    return None


def _where(x: ir.Value, predicate: arith.CmpFPredicate, bound: float, then: float, otherwise: ir.Value) -> ir.Value:
    """Ordered comparisons are false for NaN, which therefore passes through."""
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
    """`x P(x^2) / Q(x^2)`, and exactly 1 or -1 beyond `limit`, so that GELU's tail is exactly 0."""
    square = arith.mulf(x, x)
    ratio = arith.divf(arith.mulf(x, _polynomial(square, above)), _polynomial(square, below))
    return _clamp(_where(x, _Compare.OGT, limit, 1, _where(x, _Compare.OLT, -limit, -1, ratio)), -1, 1)


def _exp(x: ir.Value) -> ir.Value:
    """`2^n * exp(r)`, with `x = n ln(2) + r`."""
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


def _widen_bf16(x: ir.Value) -> ir.Value:
    i32 = like(x, integer_type(32))
    bits = arith.extui(i32, arith.bitcast(like(x, integer_type(16)), x))
    return arith.bitcast(like(x, ir.F32Type.get()), arith.shli(bits, constant(i32, 16)))


def _round_to_bf16(x: ir.Value) -> ir.Value:
    """To nearest, ties to even."""
    i32 = like(x, integer_type(32))
    bits, sixteen = arith.bitcast(i32, x), constant(i32, 16)
    is_odd = arith.andi(arith.shrui(bits, sixteen), constant(i32, 1))
    rounded = arith.shrui(arith.addi(arith.addi(bits, constant(i32, 0x7FFF)), is_odd), sixteen)
    rounded = arith.select(arith.cmpf(_Compare.UNO, x, x), constant(i32, 0x7FC0), rounded)
    return arith.bitcast(like(x, ir.BF16Type.get()), arith.trunci(like(x, integer_type(16)), rounded))
