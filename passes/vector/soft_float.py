"""Float instructions that some CPUs lack, in arithmetic that they all have. LLVM would call a library for each lane."""

from collections.abc import Callable

from ..ir.mlir import arith, ir, math, vector
from ..ir.scalars import constant, integer_type, like

Expansion = Callable[..., ir.Value]

SOMETIMES_MISSING = arith.ExtFOp, arith.TruncFOp, math.FmaOp, vector.FMAOp, math.RoundEvenOp, math.TruncOp
_Compare = arith.CmpFPredicate
_WHOLE_FROM = 2.0**23  # every f32 this large is a whole number


def missing_instruction(features: set[str], name: str, source: str, result: str) -> Expansion | None:
    """Returns what stands in for the op `name` from the type `source` to `result`, unless the CPU has it."""
    is_baseline_x86 = features == {"sse2"}
    match name, source, result:
        case "arith.extf", "bf16", "f32":
            return widen_bf16
        case "arith.truncf", "f32", "bf16" if not features & {"avx512bf16", "bf16"}:
            return _round_to_bf16
        case "arith.extf", "f16", "f32" if is_baseline_x86:
            return _widen_f16
        case "arith.truncf", "f32", "f16" if is_baseline_x86:
            return _round_to_f16
        case "math.fma" | "vector.fma", "f32", _ if is_baseline_x86:
            return lambda a, b, c: arith.addf(arith.mulf(a, b), c)
        case "math.roundeven" | "math.trunc", "f32", _ if is_baseline_x86:
            return _round_to_even if name == "math.roundeven" else _truncate
    return None


def conversion_in_integers(name: str, source: str, result: str) -> Expansion | None:
    """Returns what stands in for a conversion, on a machine with no 16-bit floats at all."""
    return missing_instruction({"sse2"}, name, source, result) if source != result else None


def widen_bf16(x: ir.Value) -> ir.Value:
    i32 = like(x, integer_type(32))
    bits = arith.extui(i32, arith.bitcast(like(x, integer_type(16)), x))
    return arith.bitcast(like(x, ir.F32Type.get()), arith.shli(bits, constant(i32, 16)))


def _round_to_bf16(x: ir.Value) -> ir.Value:
    """Rounds to nearest, ties to even."""
    i32 = like(x, integer_type(32))
    bits, sixteen = arith.bitcast(i32, x), constant(i32, 16)
    is_odd = arith.andi(arith.shrui(bits, sixteen), constant(i32, 1))
    rounded = arith.shrui(arith.addi(arith.addi(bits, constant(i32, 0x7FFF)), is_odd), sixteen)
    rounded = arith.select(arith.cmpf(_Compare.UNO, x, x), constant(i32, 0x7FC0), rounded)
    return arith.bitcast(like(x, ir.BF16Type.get()), arith.trunci(like(x, integer_type(16)), rounded))


def _widen_f16(x: ir.Value) -> ir.Value:
    i32, f32 = like(x, integer_type(32)), like(x, ir.F32Type.get())
    bits = arith.extui(i32, arith.bitcast(like(x, integer_type(16)), x))
    fields = arith.andi(bits, constant(i32, 0x7FFF))
    is_special = arith.cmpi(arith.CmpIPredicate.sge, fields, constant(i32, 0x7C00))
    bias = arith.select(is_special, constant(i32, 224 << 23), constant(i32, 112 << 23))
    normal = arith.addi(arith.shli(fields, constant(i32, 13)), bias)
    denormal = arith.bitcast(i32, arith.mulf(arith.sitofp(f32, fields), constant(f32, 2.0**-24)))
    magnitude = arith.select(arith.cmpi(arith.CmpIPredicate.slt, fields, constant(i32, 0x400)), denormal, normal)
    return arith.bitcast(f32, arith.ori(magnitude, arith.shli(arith.xori(bits, fields), constant(i32, 16))))


def _round_to_f16(x: ir.Value) -> ir.Value:
    """Rounds to nearest, ties to even."""
    i32, size = like(x, integer_type(32)), math.absf(x)
    bits, thirteen = arith.bitcast(i32, size), constant(i32, 13)
    is_odd = arith.andi(arith.shrui(bits, thirteen), constant(i32, 1))
    normal = arith.shrui(arith.addi(arith.addi(bits, constant(i32, 0xFFF - (112 << 23))), is_odd), thirteen)
    magic = constant(x.type, 0.5)  # adding it rounds to a multiple of 2^-24, the step of the denormals
    denormal = arith.subi(arith.bitcast(i32, arith.addf(size, magic)), arith.bitcast(i32, magic))
    is_denormal = arith.cmpf(_Compare.OLT, size, constant(x.type, 2.0**-14))
    fields = arith.select(is_denormal, denormal, arith.minsi(normal, constant(i32, 0x7C00)))
    fields = arith.select(arith.cmpf(_Compare.UNO, x, x), constant(i32, 0x7E00), fields)
    sign = arith.shrui(arith.xori(arith.bitcast(i32, x), bits), constant(i32, 16))
    return arith.bitcast(like(x, ir.F16Type.get()), arith.trunci(like(x, integer_type(16)), arith.ori(fields, sign)))


def _round_to_even(x: ir.Value) -> ir.Value:
    magic = constant(x.type, _WHOLE_FROM)
    return _by_size(x, lambda size: arith.subf(arith.addf(size, magic), magic))


def _truncate(x: ir.Value) -> ir.Value:
    return _by_size(x, lambda size: arith.sitofp(x.type, arith.fptosi(like(x, integer_type(32)), size)))


def _by_size(x: ir.Value, round: Expansion) -> ir.Value:
    """Rounds what may have a fraction, and keeps the sign."""
    size, i32 = math.absf(x), like(x, integer_type(32))
    sign = arith.xori(arith.bitcast(i32, x), arith.bitcast(i32, size))
    rounded = arith.bitcast(x.type, arith.ori(arith.bitcast(i32, round(size)), sign))
    return arith.select(arith.cmpf(_Compare.OLT, size, constant(x.type, _WHOLE_FROM)), rounded, x)
