"""`exp`, `log`, `erf`, `tanh`, `sin`, `cos` and powers of f32, in arithmetic with no branch, on scalars or vectors.

The coefficients of `exp`, `erf` and `tanh` are minimax fits in relative error, and the others are Taylor's. `erf` and
`tanh` are within 4.2e-7, and the rest within 3e-7. NaN stays NaN, and `exp` underflows to zero without denormals, from
-87.3 down.
"""

from collections.abc import Sequence
from functools import reduce
from math import factorial, inf, nan, pi
from math import log as ln

from ..ir.mlir import arith, ir, math
from ..ir.scalars import SOFTMAX_TERM, constant, convert, element_of, integer_type, like, literal_of
from .soft_float import Expansion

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
_EXP2 = (0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727)  # of (2^x - 1) / x, for |x| <= 1 / 2

_ATANH = tuple(2 / (2 * power + 1) for power in range(8))  # of twice atanh(s) / s, in s^2
_SIN, _COS = (tuple((-1) ** power / factorial(2 * power + odd) for power in range(6 - odd)) for odd in (1, 0))
_TWO_OVER_PI, _ITS_BITS = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041F, 196
_PIECE = 28  # bits, so that a piece times an f32 is exact in f64
_MOST_MULTIPLIED = 4  # of a whole exponent; past it the roundings would add up
_MOST_FACTOR = 16  # whose eleventh power, and its reciprocal, leave the coefficients well inside f32
_Compare = arith.CmpFPredicate


def _where(x: ir.Value, predicate: arith.CmpFPredicate, bound: float, then: float, otherwise: ir.Value) -> ir.Value:
    """Selects `then` where the comparison holds. It never does for NaN, which therefore passes through."""
    return arith.select(arith.cmpf(predicate, x, constant(x.type, bound)), constant(x.type, then), otherwise)


def _clamp(x: ir.Value, low: float, high: float) -> ir.Value:
    x = _where(x, _Compare.OGT, high, high, x)
    return _where(x, _Compare.OLT, low, low, x)


def _polynomial(x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
    total = constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = _multiply_add(total, x, constant(x.type, coefficient))
    return total


def _without_factor(x: ir.Value) -> tuple[ir.Value, float]:
    """Returns a value and a modest constant, of which x is the product."""
    number = literal_of(x.owner.rhs) if isinstance(x.owner, arith.MulFOp | arith.DivFOp) else None
    if number is None or not 1 / _MOST_FACTOR <= abs(number) <= _MOST_FACTOR:
        return x, 1
    return x.owner.lhs, number if isinstance(x.owner, arith.MulFOp) else 1 / number


def _saturating_odd(x: ir.Value, limit: float, above: Sequence[float], below: Sequence[float]) -> ir.Value:
    """Emits `x P(x^2) / Q(x^2)`, within -1 and 1.

    Beyond `limit` only the first factor grows, so the bound makes GELU's tail exactly 0. A constant factor of x, which
    GELU has, goes into the coefficients.
    """
    x, factor = _without_factor(x)
    above = [each * factor ** (2 * power + 1) for power, each in enumerate(above)]
    below = [each * factor ** (2 * power) for power, each in enumerate(below)]
    most = (limit / factor) ** 2
    square = _where(square := arith.mulf(x, x), _Compare.OGT, most, most, square)
    return _clamp(arith.divf(arith.mulf(x, _polynomial(square, above)), _polynomial(square, below)), -1, 1)


def _factors_of_exp(x: ir.Value, lowest: float) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Emits n, `2^(n - 1)` and `2 exp(r)`, with `x = n ln(2) + r`. n reaches 128, which is past f32's exponents."""
    i32, x = like(x, integer_type(32)), _clamp(x, lowest, 88.8)
    # Adding this rounds to an integer, and leaves the power's exponent field in the low bits: 0 for an n of -126.
    magic = constant(x.type, 1.5 * 2**23 + 126)
    shifted = math.fma(x, constant(x.type, 1.442695041), magic)
    n = arith.subf(shifted, magic)
    r = math.fma(n, constant(x.type, 2.12194440e-4), math.fma(n, constant(x.type, -0.693359375), x))
    power = arith.bitcast(x.type, arith.shli(arith.bitcast(i32, shifted), constant(i32, 23)))
    return n, power, _polynomial(r, [2 * each for each in _EXP])


def _exp(x: ir.Value) -> ir.Value:
    n, power, rest = _factors_of_exp(x, -87.3)
    return arith.mulf(rest, _where(x, _Compare.OLT, -87.3, 0, _where(n, _Compare.OEQ, -126, 2.0**-127, power)))


def one_plus_exp(x: ir.Value) -> ir.Value:
    """Emits a sigmoid's divisor. Beside 1 a small `exp` vanishes, so its underflow needs no care."""
    _, power, rest = _factors_of_exp(x, -32)
    return math.fma(rest, power, constant(x.type, 1))


def _softmax_term(x: ir.Value) -> ir.Value:
    """Emits `2^n 2^r` for x <= 0. Its relative error grows by 1.4e-8 |x|, a quarter of what x's own rounding gives."""
    i32, magic, log2e = like(x, integer_type(32)), constant(x.type, 1.5 * 2**23 + 127), constant(x.type, 1 / ln(2))
    shifted = math.fma(x := _where(x, _Compare.OLT, -88, -88, x), log2e, magic)
    r = math.fma(x, log2e, arith.subf(magic, shifted))
    power = arith.bitcast(x.type, arith.shli(arith.bitcast(i32, shifted), constant(i32, 23)))
    return math.fma(_polynomial(r, _EXP2), arith.mulf(r, power), power)


def _log(x: ir.Value, element: ir.Type | None = None) -> ir.Value:
    """Emits `n ln(2) + 2 atanh((m - 1) / (m + 1))`, with `x = 2^n m`, in f32 or in `element`."""
    i32, element = like(x, integer_type(32)), element or ir.F32Type.get()
    is_denormal = arith.cmpf(_Compare.OLT, x, constant(x.type, 2.0**-126))
    bits = arith.bitcast(i32, arith.select(is_denormal, arith.mulf(x, constant(x.type, 2.0**24)), x))
    n = arith.shrsi(arith.subi(bits, constant(i32, 0x3F3504F3)), constant(i32, 23))  # so that m is near 1
    m = convert(arith.bitcast(x.type, arith.subi(bits, arith.shli(n, constant(i32, 23)))), element)
    n = convert(arith.subi(n, arith.select(is_denormal, constant(i32, 24), constant(i32, 0))), element)
    s = arith.divf(arith.subf(m, constant(m.type, 1)), arith.addf(m, constant(m.type, 1)))
    series = _polynomial(arith.mulf(s, s), _ATANH[: 5 if element.width == 32 else None])
    result, x = _multiply_add(n, constant(m.type, ln(2)), arith.mulf(s, series)), convert(x, element)
    return _where(x, _Compare.ULT, 0, nan, _where(x, _Compare.OEQ, 0, -inf, _where(x, _Compare.OEQ, inf, inf, result)))


def _sine(x: ir.Value, quarter_turns: int) -> ir.Value:
    """Emits the sine of x plus so many quarter turns. The turns in x are counted exactly, however large it is."""
    wide, i32 = convert(x, ir.F64Type.get()), like(x, integer_type(32))

    def rounded(value: ir.Value, step: int) -> ir.Value:
        magic = constant(wide.type, 1.5 * 2**52 * step)
        return arith.subf(arith.addf(value, magic), magic)

    turns = None
    for stop in range(_PIECE, _ITS_BITS + 1, _PIECE):
        part = arith.mulf(wide, constant(wide.type, (_TWO_OVER_PI >> _ITS_BITS - stop) % 2**_PIECE * 2.0**-stop))
        if stop - _PIECE < 128:  # it may hold whole turns; from 2^53 on it holds nothing else
            part = _where(math.absf(part), _Compare.OGE, 2.0**53, 0, arith.subf(part, rounded(part, 4)))
        turns = part if turns is None else arith.addf(turns, part)
    whole = rounded(_where(turns, _Compare.UNO, 0, 0, turns), 1)
    r = convert(arith.mulf(arith.subf(turns, whole), constant(wide.type, pi / 2)), ir.F32Type.get())
    quadrant, square = arith.addi(arith.fptosi(i32, whole), constant(i32, quarter_turns)), arith.mulf(r, r)
    is_odd, is_negated = (
        arith.cmpi(arith.CmpIPredicate.ne, arith.andi(quadrant, constant(i32, bit)), constant(i32, 0)) for bit in (1, 2)
    )
    size = arith.select(is_odd, _polynomial(square, _COS), arith.mulf(r, _polynomial(square, _SIN)))
    return _where(math.absf(x), _Compare.UEQ, inf, nan, arith.select(is_negated, arith.negf(size), size))


def _power(x: ir.Value, y: ir.Value) -> ir.Value:
    """Emits `exp(y log|x|)`, with that product in f64, and with C's signs and special cases."""
    if (known := literal_of(y)) is not None and known.is_integer() and 0 < known <= _MOST_MULTIPLIED:
        return reduce(arith.mulf, [x] * int(known))
    f32, f64 = ir.F32Type.get(), ir.F64Type.get()
    y, size = convert(y, f32), math.absf(x)
    exponent = arith.mulf(convert(y, f64), _log(size, f64))
    high = convert(exponent, f32)
    low = _where(math.absf(high), _Compare.UGT, 128, 0, convert(arith.subf(exponent, convert(high, f64)), f32))
    result = _where(size, _Compare.OEQ, 1, 1, arith.mulf(math.exp(high), arith.addf(low, constant(x.type, 1))))
    half = arith.mulf(y, constant(y.type, 0.5))
    is_whole, is_even = (arith.cmpf(_Compare.OEQ, math.trunc(each), each) for each in (y, half))
    result = arith.select(is_even, result, arith.select(is_whole, math.copysign(result, x), result))
    is_negative = arith.andi(
        arith.cmpf(_Compare.OLT, x, constant(x.type, 0)), arith.cmpf(_Compare.OGT, x, constant(x.type, -inf))
    )
    result = arith.select(is_whole, result, arith.select(is_negative, constant(x.type, nan), result))
    return _where(y, _Compare.OEQ, 0, 1, result)


def _multiply_add(a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """Fuses the two only in f32, for which every target has an instruction or a stand-in."""
    return math.fma(a, b, c) if element_of(a).width == 32 else arith.addf(arith.mulf(a, b), c)


EXPANSIONS: dict[str, Expansion] = {
    "math.exp": _exp,
    SOFTMAX_TERM: _softmax_term,
    "math.erf": lambda x: _saturating_odd(x, *_ERF),
    "math.tanh": lambda x: _saturating_odd(x, *_TANH),
    "math.log": _log,
    "math.sin": lambda x: _sine(x, 0),
    "math.cos": lambda x: _sine(x, 1),
    "math.powf": _power,
    "math.fpowi": _power,
}
