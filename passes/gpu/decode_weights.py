"""Leaves quantized weights packed, and has the GEMM's own kernel decode them to the type that it multiplies.

    %w = (%q - %zw) * %sw : f32                 %words = %q, eight codes to an i32
    %y = gemmc.gemm(%x : f16, %w)       ->      %y = gemmc.gemm(%x, %words, %zw, %sw) * %late
                                                       decode { (code - zw) * sw : f16 }

A code less its zero point is exact in any of the types. So a scale for the whole of K waits for the sums, and nothing
is rounded. With groups, each weight is rounded once. For f16 a power of two for each channel then waits instead, which
keeps the weights within its range whatever their scales.

Where it can, the decode computes in the type that is multiplied. Its codes then alternate between the halves of a word,
so that each instruction decodes two. A scale of another type is split into its rounding and the rest, to lose nothing.
"""

from dataclasses import replace
from functools import partial
from typing import TypeAlias

from ..dialect.base import K, M, N, Operand
from ..dialect.gemm import Gemm
from ..ir.base import Pass, erase_dead_ops, remark
from ..ir.generics import Read, by_name, elementwise, reduction
from ..ir.index import dims
from ..ir.mlir import arith, before, functions, ir, math, refuse
from ..ir.mlir import replace as replace_op
from ..ir.packing import into_words
from ..ir.reshapes import cast_tensor, expand
from ..ir.scalars import constant, convert, type_of
from ..ir.shapes import Shapes
from ..ir.structured import projection
from ..machine.encodings import WORD_BITS, Layout
from ..machine.formats import FORMATS, Format
from ..quantize.quantized import Parameter, Quantized, is_dequantized, recognize
from ..quantize.schemes import Scheme
from .ir.attributes import gpu_of
from .machine.machines import Gpu

_F32, _S32 = FORMATS["f32"], FORMATS["s32"]
_MANTISSA, _BIAS = 23, 127
_GREATEST_CODE = 512  # more than any, less its zero point
_F16_EXPONENT = 14  # a weight below twice this power of two cannot round to infinity
_Given: TypeAlias = ir.Value | None


class DecodeWeights(Pass):
    """Pack quantized weights, and have the GEMM decode them on the way to the matrix instruction."""

    def run(self, module: ir.Module) -> None:
        gpu = gpu_of(module)
        for function in functions(module):
            shapes = Shapes(function)
            for gemm in Gemm.all_in(function):
                with before(gemm.op):
                    if weights := _quantized_weights(gemm, gpu, shapes):
                        _rewrite(gemm, weights, gpu, shapes)
        erase_dead_ops(module)


def _quantized_weights(gemm: Gemm, gpu: Gpu, shapes: Shapes) -> Quantized | None:
    lhs, rhs, activations, stored = gemm.lhs, gemm.rhs, gemm.activations, gemm.encoding.codes

    def as_floats(operand: str, wide: Format, reason: str) -> None:
        if wide == _F32 and "f32" not in gpu.dtypes:
            raise refuse(gemm.op, f"would need its {operand} in f32, which {gpu.name} does not multiply: {reason}")
        remark(gemm.id, "scheme", f"the {operand} are dequantized to {wide}: {reason}")

    if is_dequantized(lhs):
        as_floats("activations", activations, "on a GPU only weights stay quantized")
    if gemm.decode or gemm.accumulator != _F32 or not {"f32", activations.name} & set(gpu.dtypes):
        return None
    found: Quantized | str | None = "there is a batch, or a dynamic N or K" if is_dequantized(rhs) else None
    if gemm.is_one_fixed_matrix:
        found = Quantized(rhs, stored) if stored.is_code else recognize(rhs, gemm.loops.rhs.index(K), shapes)
    if isinstance(found, str):
        as_floats("weights", stored, found)
    return found if isinstance(found, Quantized) else None


def _rewrite(gemm: Gemm, weights: Quantized, gpu: Gpu, shapes: Shapes) -> None:
    lhs, [start], activations = gemm.lhs, gemm.outputs, gemm.activations
    n, k, dtype = gemm.shape[N] or 0, gemm.shape[K] or 0, _F32 if "f32" in gpu.dtypes else activations
    weights = _plainer(weights, shapes)
    is_rounded = bool(weights.offset or (weights.scale and weights.scale.group))
    rounding = f"\neach weight is rounded to {dtype} as it is decoded" * (is_rounded and dtype != _F32)
    remark(gemm.id, "scheme", Scheme(Quantized(lhs, activations), weights).describe(n, k) + rounding)

    late = shrink = None
    if not is_rounded:
        late, weights = weights.scale, replace(weights, scale=None)
    elif dtype.name == "f16":
        late, shrink = _range_of(weights, n, shapes)
    codes = weights.codes if gemm.loops.rhs == (N, K) else shapes.copy(weights.codes, [1, 0], (n, k))
    in_pairs = _decodes_in_pairs(weights, dtype, gpu)
    encoding = replace(weights.encoding, layout=Layout(1, WORD_BITS // weights.format.bits, 1 + in_pairs))
    weight = partial(_weight, dtype if in_pairs else _F32, weights)
    with ir.Location.name("pack the codes", codes.location):
        words = into_words(codes, encoding)
    named = {"zero_point": weights.zero_point, "scale": weights.scale, "offset": weights.offset, "shrink": shrink}
    reads = {name: each and each.read(N, K) for name, each in named.items()}
    decoding = replace(
        gemm,
        rhs=expand(words, [range(1), range(1, 4)], [*dims(words), 1, 1]),
        loops=gemm.loops._replace(rhs=(N, K)),
        encoding=encoding,
        block=1,
        parameters=tuple(Operand(read.tensor, projection(3, read.axes)) for read in reads.values() if read),
        decode=lambda code, *elements: [convert(weight(code, **by_name(reads, elements)), type_of(dtype))],
    )
    sums = shapes.record(decoding.emit().results[0], shapes.of(start))
    if late:
        factors = {"lhs": Read(sums, [M, N], _F32), "rhs": late.read(N, K)}
        with ir.Location.name("dequantize", gemm.op.location):
            sums = elementwise(shapes, shapes.of(start), _F32, factors, arith.mulf)
    replace_op(gemm.op, [shapes.record(cast_tensor(sums, start.type), shapes.of(start))])


def _plainer(weights: Quantized, shapes: Shapes) -> Quantized:
    """Restates weights as a GPU's decode takes them: with one level of parameters, and codes that divide a word."""
    scale, offset = (each and each.multiplied_out(shapes) for each in (weights.scale, weights.offset))
    codes, format = weights.codes, weights.format
    if WORD_BITS % format.bits:
        reads, format = (
            {"code": Read(codes, [0, 1], format, "s8")},
            FORMATS[f"{format.name[0]}{4 if format.bits < 4 else 8}"],
        )
        codes = elementwise(shapes, shapes.of(codes), "s8", reads, lambda code: code)
    return replace(weights, codes=codes, format=format, scale=scale, offset=offset)


def _decodes_in_pairs(weights: Quantized, dtype: Format, gpu: Gpu) -> bool:
    """Whether the GPU computes on two of that type at once, and a weight would still be rounded only once."""
    holds_codes = weights.encoding.is_integer and (dtype.name, weights.format.name) != ("bf16", "u8")
    holds_terms = not weights.offset or all(each and each.format == dtype for each in (weights.scale, weights.offset))
    return dtype.name in gpu.paired_dtypes and holds_codes and holds_terms


def _weight(
    working: Format,
    weights: Quantized,
    code: ir.Value,
    zero_point: _Given,
    scale: _Given,
    offset: _Given,
    shrink: _Given,
) -> ir.Value:
    """Emits a weight in the `working` type, from operands in f32."""
    type = type_of(working)

    def shrunk(term: ir.Value) -> ir.Value:
        return term if shrink is None else arith.mulf(term, shrink)

    weight = convert(code, type)
    weight = weight if zero_point is None else arith.subf(weight, convert(zero_point, type))
    if (factor := shrink if scale is None else shrunk(scale)) is None:
        return weight if offset is None else arith.addf(weight, offset)
    rounded = convert(factor, type)
    if offset is not None:
        return math.fma(weight, rounded, convert(shrunk(offset), type))
    if working == _F32 or (weights.scale and weights.scale.format == working):
        return arith.mulf(weight, rounded)
    rest = convert(arith.subf(factor, convert(rounded, factor.type)), type)
    return math.fma(weight, rounded, arith.mulf(weight, rest))


def _range_of(weights: Quantized, n: int, shapes: Shapes) -> tuple[Parameter, Parameter]:
    """Emits, for each channel, the power of two that keeps its weights within f16, and its reciprocal."""

    def greatest(parameter: Parameter | None) -> Read | None:
        """Emits the bits of each row's greatest magnitude. They sort as the floats do."""
        if parameter is None:
            return None
        rows, reads = shapes.of(parameter.values)[0], {"x": Read(parameter.values, [0, 1], parameter.format)}
        bits = reduction(shapes, (rows, 1), _S32, [0, None], reads, _greater_magnitude)
        return Read(bits, [0 if parameter.for_each_row else None, None], _S32, "s32")

    def power(sign: int) -> Parameter:
        def body(scale: ir.Value | None, offset: ir.Value | None) -> ir.Value:
            f32, i32 = type_of(_F32), type_of(_S32)
            reach = constant(f32, max(map(abs, weights.table), default=_GREATEST_CODE))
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
