"""Writes conversions to and from fp8 in integer arithmetic, since no target has them and LLVM has no such type.

    %y = arith.extf %code : f8E4M3FN to f32      ->   the bits moved into an f16, extf, times 256
    %c = arith.truncf %y : f32 to f8E4M3FN       ->   integer rounding, to nearest even

The format has no infinity: a value that rounds past 448 becomes NaN, as upstream defines it.
"""

from typing import get_args

from ..ir.base import Pass
from ..ir.mlir import arith, before, find_all, ir, refuse, replace
from ..ir.scalars import WIDENINGS, constant, convert, element_of, integer_type, like

_NAN = 0x7F


class ExpandFp8(Pass):
    """Expand conversions to and from fp8 into integer and f16 arithmetic."""

    def run(self, module: ir.Module) -> None:
        # Upstream folds a conversion to f32 and a rounding into one op.
        for op in find_all(module, *get_args(WIDENINGS), arith.TruncFOp):
            source = op.operands[0]
            if not _is_fp8(source) and not _is_fp8(op.result):
                continue
            if isinstance(source.type, ir.RankedTensorType):
                raise refuse(op, "is on tensors; run generalize first")
            with before(op):
                if _is_fp8(source):
                    replace(op, [convert(_widen(source), element_of(op.result))])
                else:
                    wide = convert(source, ir.F32Type.get(), isinstance(op, arith.UIToFPOp))
                    replace(op, [arith.bitcast(op.result.type, _round(wide))])


def _is_fp8(value: ir.Value) -> bool:
    return isinstance(element_of(value), ir.Float8E4M3FNType)


def _widen(code: ir.Value) -> ir.Value:
    """Widens through an f16 with the same fields, which is 256 times smaller, denormals included."""
    i16 = like(code, integer_type(16))
    bits = arith.shli(arith.extsi(i16, arith.bitcast(like(code, integer_type(8)), code)), constant(i16, 7))
    # The exponent's top bit has a copy of the sign. It must be set for NaN alone, whose seven ones carry into it.
    sign_and_carry = arith.andi(arith.addi(bits, constant(i16, 0x80)), constant(i16, 0x4000))
    half = arith.bitcast(like(code, ir.F16Type.get()), arith.xori(bits, sign_and_carry))
    wide = convert(half, ir.F32Type.get())
    return arith.mulf(wide, constant(wide.type, 256))


def _round(x: ir.Value) -> ir.Value:
    i32 = like(x, integer_type(32))
    bits = arith.bitcast(i32, x)
    magnitude = arith.andi(bits, constant(i32, 0x7FFFFFFF))
    is_odd = arith.andi(arith.shrui(magnitude, constant(i32, 20)), constant(i32, 1))
    rounded = arith.shrui(arith.addi(arith.addi(magnitude, constant(i32, 0x7FFFF)), is_odd), constant(i32, 20))
    normal = arith.minsi(arith.subi(rounded, constant(i32, (127 - 7) << 3)), constant(i32, _NAN))
    magic = constant(x.type, 2.0**14)  # adding it rounds to a multiple of 2^-9, the step of the denormals
    shifted = arith.addf(arith.bitcast(x.type, magnitude), magic)
    denormal = arith.subi(arith.bitcast(i32, shifted), arith.bitcast(i32, magic))
    is_denormal = arith.cmpi(arith.CmpIPredicate.slt, magnitude, constant(i32, (127 - 6) << 23))
    sign = arith.andi(arith.shrui(bits, constant(i32, 24)), constant(i32, 0x80))
    return arith.trunci(like(x, integer_type(8)), arith.ori(arith.select(is_denormal, denormal, normal), sign))
