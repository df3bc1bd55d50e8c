"""Leaves quantized weights packed, and has the GEMM's own kernel decode them to the type that it multiplies.

    %w = (%q - %zw) * %sw : f32                 %words = %q, eight codes to an i32
    %y = contraction(%x : f16, %w)      ->      %w = linalg.generic {gemmc.codes} ins(%words, %zw, %sw) : f16
                                                %y = contraction(%x, %w) * %late

A code less its zero point is exact in any of the types. So a scale for the whole of K waits for the sums, and nothing
is rounded. With groups, each weight is rounded once. For f16 a power of two for each channel then waits instead, which
keeps the weights within its range whatever their scales.

Converting an integer is slow on a GPU. A code is instead put in the low bits of a float, whose high bits are then
subtracted together with the zero point.
"""

from dataclasses import dataclass, replace

from ..core.integers import ceildiv
from ..dialect.gemm import Gemm, K, M, N, formats_of
from ..ir.base import Pass, remark
from ..ir.generics import Read, elementwise, reduction
from ..ir.index import Index
from ..ir.layout import SHIFTS
from ..ir.mlir import arith, before, constant, erase_dead_ops, functions, ir, linalg, mark, math, refuse, to_attribute
from ..ir.mlir import replace as replace_op
from ..ir.ordering import STAYS
from ..ir.reshapes import cast_tensor
from ..ir.scalars import convert, element_of, type_of
from ..ir.shapes import Shapes
from ..ir.structured import DECODE, Blocked, indexing_maps, projection
from ..machine.formats import FORMATS, Format
from ..quantize.quantized import Parameter, Quantized, is_dequantized, recognize
from ..quantize.schemes import Scheme
from .ir.attributes import CODES, gpu_of
from .machine.instances import WORD_BITS
from .machine.machines import Gpu

_F32, _S32 = FORMATS["f32"], FORMATS["s32"]
_MANTISSA, _BIAS = 23, 127
_GREATEST_CODE = 512  # more than any, less its zero point
_F16_EXPONENT = 14  # a weight below twice this power of two cannot round to infinity


@dataclass(frozen=True)
class DecodeWeights(Pass):
    """Pack quantized weights, and mark their decoding to be done on the way to the matrix instruction."""

    def run(self, module: ir.Module) -> None:
        gpu = gpu_of(module)
        for function in functions(module):
            shapes = Shapes(function)
            for gemm in Gemm.all_in(function):
                with before(gemm.contraction):
                    if weights := _quantized_weights(gemm, gpu, shapes):
                        _rewrite(gemm, weights, gpu, shapes)
        erase_dead_ops(module)


def _quantized_weights(gemm: Gemm, gpu: Gpu, shapes: Shapes) -> Quantized | None:
    (lhs, rhs, _), (activations, stored) = gemm.contraction.operands, formats_of(gemm.contraction)

    def in_f32(operand: str, reason: str) -> None:
        if "f32" not in gpu.dtypes:
            raise refuse(
                gemm.contraction, f"would need its {operand} in f32, which {gpu.name} does not multiply: {reason}"
            )
        remark(gemm.id, "scheme", f"the {operand} are dequantized to f32: {reason}")

    if is_dequantized(lhs):
        in_f32("activations", "on a GPU only weights stay quantized")
    if gemm.rhs_decode or str(element_of(gemm.init)) != "f32" or not {"f32", activations.name} & set(gpu.dtypes):
        return None
    found: Quantized | str | None = "there is a batch, or a dynamic N or K" if is_dequantized(rhs) else None
    if gemm.is_one_fixed_matrix:
        found = Quantized(rhs, stored) if stored.is_code else recognize(rhs, gemm.rhs_axes.index(K), shapes)
    if isinstance(found, str):
        in_f32("weights", found)
    return found if isinstance(found, Quantized) else None


def _rewrite(gemm: Gemm, weights: Quantized, gpu: Gpu, shapes: Shapes) -> None:
    (lhs, _, start), activations = gemm.contraction.operands, formats_of(gemm.contraction)[0]
    n, k, dtype = gemm.shape[N] or 0, gemm.shape[K] or 0, _F32 if "f32" in gpu.dtypes else activations
    is_rounded = bool(weights.offset or (weights.scale and weights.scale.group))
    rounding = f"\neach weight is rounded to {dtype} as it is decoded" * (is_rounded and dtype != _F32)
    remark(gemm.id, "scheme", Scheme(Quantized(lhs, activations), weights).describe(n, k) + rounding)

    late = shrink = None
    if not is_rounded:
        late, weights = weights.scale, replace(weights, scale=None)
    elif dtype.name == "f16":
        late, shrink = _range_of(weights, n, shapes)
    codes = weights.codes if gemm.rhs_axes == [N, K] else shapes.copy(weights.codes, [1, 0], (n, k))
    decoded = _decode(_words(codes, weights.format, shapes), weights, shrink, (n, k), dtype, shapes)

    lhs_map, _, sums_map = indexing_maps(gemm.contraction)
    maps = [lhs_map, projection(3, [N, K]), sums_map]
    sums = shapes.record(gemm.rebuild([lhs, decoded, start], maps, (activations, dtype)).result, shapes.of(start))
    if late:
        reads = {"lhs": Read(sums, [M, N], _F32), "rhs": Read(late.values, _axes(late, N), late.format)}
        with ir.Location.name("dequantize", gemm.contraction.location):
            sums = elementwise(shapes, shapes.of(start), _F32, reads, arith.mulf)
    replace_op(gemm.contraction, [shapes.record(cast_tensor(sums, start.type), shapes.of(start))])


def _axes(parameter: Parameter, rows: int = 0) -> list[int | Blocked | None]:
    return [rows if parameter.for_each_row else None, Blocked(1, parameter.group) if parameter.group else None]


def _place_in_word(format: Format) -> Index:
    """In bits."""
    return Index(linalg.IndexOp(1).result) % (WORD_BITS // format.bits) * format.bits


def _as_word(index: Index) -> ir.Value:
    return arith.index_cast(type_of(_S32), index.value)


def _words(codes: ir.Value, format: Format, shapes: Shapes) -> ir.Value:
    def body(word: ir.Value, code: ir.Value) -> ir.Value:
        bits = arith.extui(word.type, code if format.is_integer else arith.bitcast(type_of("u8"), code))
        bits = arith.andi(bits, constant(word.type, (1 << format.bits) - 1))
        return arith.addi(word, arith.shli(bits, _as_word(_place_in_word(format))))

    (n, k), count, stored = codes.type.shape, WORD_BITS // format.bits, "u8" if format.is_integer else format.name
    reads = {"code": Read(codes, [0, 1], FORMATS[stored], stored)}
    with ir.Location.name("pack the codes", codes.location):
        words = reduction(shapes, (n, ceildiv(k, count)), _S32, [0, Blocked(1, count)], reads, body)
    words.owner.attributes[SHIFTS] = to_attribute(range(0, WORD_BITS, format.bits))
    return words


def _decode(
    words: ir.Value, weights: Quantized, shrink: Parameter | None, shape: tuple[int, int], dtype: Format, shapes: Shapes
) -> ir.Value:
    def body(
        word: ir.Value,
        zero_point: ir.Value | None,
        scale: ir.Value | None,
        offset: ir.Value | None,
        shrink: ir.Value | None,
    ) -> ir.Value:
        def shrunk(term: ir.Value) -> ir.Value:
            return term if shrink is None else arith.mulf(term, shrink)

        weight = _centred(word, zero_point, weights.format)
        if (factor := shrink if scale is None else shrunk(scale)) is not None:
            weight = arith.mulf(weight, factor)
        if offset is not None:
            weight = arith.addf(weight, shrunk(offset))
        return convert(weight, type_of(dtype))

    named = {"zero_point": weights.zero_point, "scale": weights.scale, "offset": weights.offset, "shrink": shrink}
    reads: dict[str, Read | None] = {
        "word": Read(words, [0, Blocked(1, WORD_BITS // weights.format.bits)], _S32, "s32")
    }
    reads |= {name: each and Read(each.values, _axes(each), each.format) for name, each in named.items()}
    decoded = elementwise(shapes, shape, dtype, reads, body)
    for tag in DECODE, CODES, STAYS:
        mark(decoded.owner, tag)
    return decoded


def _centred(word: ir.Value, zero_point: ir.Value | None, format: Format) -> ir.Value:
    """The code less its zero point, in f32."""
    place, f32 = _place_in_word(format), type_of(_F32)

    def number(value: int) -> ir.Value:
        return constant(word.type, value - (value >> 31 << 32))

    if not format.is_integer:
        byte = arith.trunci(type_of("u8"), arith.shrui(word, _as_word(place)))
        return convert(arith.bitcast(type_of(format), byte), f32)
    if not format.is_unsigned:  # flipping each top bit adds half of the range
        word = arith.xori(word, number(sum(-format.low << at for at in range(0, WORD_BITS, format.bits))))
    # A half of the word fits the mantissa as it lies, so only the upper half takes a shift.
    half, within = arith.shrui(word, _as_word(place // 16 * 16)), _as_word(place % 16)
    high_bits = arith.shli(arith.subi(number(_BIAS + _MANTISSA), within), number(_MANTISSA))
    code = arith.andi(half, arith.shli(number((1 << format.bits) - 1), within))
    excess = arith.addf(arith.bitcast(f32, high_bits), constant(f32, -format.low))
    excess = excess if zero_point is None else arith.addf(excess, zero_point)
    return arith.subf(arith.bitcast(f32, arith.ori(code, high_bits)), excess)


def _range_of(weights: Quantized, n: int, shapes: Shapes) -> tuple[Parameter, Parameter]:
    """For each channel, a power of two that its weights in f16 are multiples of, and the reciprocal of that."""

    def greatest(parameter: Parameter | None) -> Read | None:
        """The bits of floats that are not negative sort as the floats do."""
        if parameter is None:
            return None
        rows, reads = shapes.of(parameter.values)[0], {"x": Read(parameter.values, [0, 1], parameter.format)}
        bits = reduction(shapes, (rows, 1), _S32, [0, None], reads, _greater_magnitude)
        return Read(bits, [0 if parameter.for_each_row else None, None], _S32, "s32")

    def power(sign: int) -> Parameter:
        def body(scale: ir.Value | None, offset: ir.Value | None) -> ir.Value:
            f32, i32 = type_of(_F32), type_of(_S32)
            reach = constant(f32, _GREATEST_CODE)
            reach = reach if scale is None else arith.mulf(reach, arith.bitcast(f32, scale))
            reach = reach if offset is None else arith.addf(reach, arith.bitcast(f32, offset))
            biased = arith.shrui(arith.bitcast(i32, math.absf(reach)), constant(i32, _MANTISSA))
            exponent = arith.maxsi(arith.subi(biased, constant(i32, _BIAS + _F16_EXPONENT)), constant(i32, 1 - _BIAS))
            biased = (arith.addi if sign > 0 else arith.subi)(constant(i32, _BIAS), exponent)
            return arith.bitcast(f32, arith.shli(biased, constant(i32, _MANTISSA)))

        return Parameter(elementwise(shapes, (n, 1), _F32, reads, body), _F32, True, None)

    with ir.Location.name("find the weights' range", weights.codes.location):
        reads = {"scale": greatest(weights.scale), "offset": greatest(weights.offset)}
        return power(1), power(-1)


def _greater_magnitude(most: ir.Value, x: ir.Value) -> ir.Value:
    return arith.maxsi(most, arith.bitcast(most.type, math.absf(x)))
