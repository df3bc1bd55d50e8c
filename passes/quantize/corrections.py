"""What turns the sums of a product of codes into the real product.

The activations are `(p - za) * sa` and the weights `(q - zw) * sw + ow`. Over a stretch of K in
which no parameter changes, with P the sum of p and Q the sum of `q - zw`,

    sum(a * w) = sa * ((sum(p * q) - zw * P - za * Q) * sw + ow * (P - za * K))

A parameter that is absent is None, and its terms are left out.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace

from ..dialect.base import K, M, N
from ..ir.generics import NamedBody, Read, elementwise, reduction
from ..ir.mlir import arith, ir, math
from ..ir.packing import number_of
from ..ir.scalars import add, constant, convert, multiply, subtract
from ..machine.formats import FORMATS
from .code_product import CodeProduct
from .quantized import Parameter, Quantized

_F32, _S32 = FORMATS["f32"], FORMATS["s32"]
_BIAS, _BIAS_BITS = 3 << 22, 0x4B400000  # the middle of the f32 that are one apart


def real_product(product: CodeProduct) -> ir.Value:
    """Emits the GEMM of the codes, and the ops after it."""
    if product.windows and _needs_p(product):
        product.activation_sums()  # a GEMM too, which must come first to leave the epilogue to this one
    return _in_blocks(product) if product.block else _after_whole_k(product, product.sums())


def _needs_p(product: CodeProduct) -> bool:
    return bool(product.shift or product.scheme.weights.zero_point or product.scheme.weights.offset)


def _p(product: CodeProduct) -> Read:
    """Emits P. Each group of a convolution has its own."""
    sums, shapes, exact = product.activation_sums(), product.shapes, product.sum_format
    if product.groups == 1:
        return Read(sums, [M, None], exact, exact.name)
    spread = shapes.copy(sums, [0, 1], (product.m, product.groups, product.n // product.groups))
    return Read(shapes.reshape(spread, (product.m, product.n)), [M, N], exact, exact.name)


def _after_whole_k(product: CodeProduct, sums: ir.Value) -> ir.Value:
    """Emits the formula as it stands. With integer codes, the zero points come out exactly."""
    a, w, exact = product.scheme.activations, product.scheme.weights, product.sum_format
    is_scaled = product.gemm.accumulator == _F32
    reads = {
        "sums": Read(sums, [M, N], exact, exact.name),
        "p": _p(product) if _needs_p(product) else None,
        "za": _read(a.zero_point, M, to=exact.name),
        "sa": _read(a.scale, M),
        "zw": _read(w.zero_point, N, to=exact.name),
        "ow": _read(w.offset, N),
    }
    reads["za_left"], reads["q"] = _ahead_of_time(product, reads["za"], _q(product) if a.zero_point else None)
    reads["sa_left"], reads["sw"] = _ahead_of_time(product, reads["sa"], _read(w.scale, N))
    if not w.offset:
        reads["za"] = reads["sa"] = None

    def body(v: SimpleNamespace) -> ir.Value:
        y = v.sums
        if (zw := _shifted(v.zw, product.shift, y.type)) is not None:
            y = subtract(y, multiply(zw, v.p))
        if v.q is not None:
            y = subtract(y, _times(v.za_left, v.q))
        y = _times(_real(y), v.sw, v.sa_left) if is_scaled else y
        if v.ow is None:
            return y
        centred = v.p if v.za is None else subtract(v.p, multiply(v.za, constant(v.za.type, product.k)))
        return add(y, _times(_real(centred), v.ow, v.sa))

    with _named(product):
        return product.over_sums(_F32 if is_scaled else _S32, reads, _by_name(body))


def _in_blocks(product: CodeProduct) -> ir.Value:
    """Emits the formula by blocks. What is the same for all of K, as za is, waits for the epilogue."""
    a, w = product.scheme.activations, product.scheme.weights
    early_sa, early_sw = a.scale if a.groups else None, w.scale if w.groups or w.zero_point or w.offset else None
    reads = {
        "sums": Read(_rescale(product, early_sa, early_sw), [M, N], _F32),
        "sw": None if early_sw else _read(w.scale, N),
        "za": _read(a.zero_point, M),
        "weights": Read(_sum_of_weights(product), [N, None], _F32) if a.zero_point else None,
        "sa": None if early_sa else _read(a.scale, M),
    }

    def body(v: SimpleNamespace) -> ir.Value:
        y = _times(v.sums, v.sw)
        return _times(y if v.za is None else subtract(y, multiply(v.za, v.weights)), v.sa)

    with _named(product):
        return product.over_sums(_F32, reads, _by_name(body))


def _rescale(product: CodeProduct, sa: Parameter | None, sw: Parameter | None) -> ir.Value:
    """Emits the GEMM with its rescale, in as few ops as can be: each costs an instruction in every block.

    The two scales are not multiplied first. For a block of zeros or tiny values that gives a denormal, which is slow.
    """
    w, exact, along = product.scheme.weights, product.sum_format, (K, product.block)
    has_addend = bool(w.zero_point or w.offset)
    has_start = bool(product.shift and not has_addend)
    bias = _BIAS_BITS if has_start and sa and sw and _can_bias(product, sw) else 0
    start = product.activation_sums(-product.shift, bias) if has_start else None
    reads = {
        "start": None if start is None else Read(start, [M, K], exact, exact.name),
        "p": Read(product.activation_sums(format=_F32), [M, K], _F32) if has_addend else None,
        "sa": _read(sa, M, along),
        **_weight_parameters(w, N, along),
        "sw": _read(sw, N, along),
    }

    def body(v: SimpleNamespace, total: ir.Value) -> ir.Value:
        if bias:
            biased = arith.bitcast(total.type, add(v.partial, v.start))
            return math.fma(math.fma(biased, v.sw, multiply(v.sw, constant(total.type, -_BIAS))), v.sa, total)
        term = _real(v.partial if v.start is None else add(v.partial, v.start))
        if not has_addend:
            return math.fma(term, v.sw, total) if v.sa is None else math.fma(_times(term, v.sw), v.sa, total)
        addend = v.ow
        if (zw := _shifted(v.zw, product.shift, total.type)) is not None:
            addend = _times(arith.negf(zw), v.sw) if v.ow is None else subtract(v.ow, _times(zw, v.sw))
        if v.sa is None:
            return math.fma(addend, v.p, add(term, total) if v.sw is None else math.fma(term, v.sw, total))
        scaled = math.fma(addend, v.p, term) if v.sw is None else math.fma(term, v.sw, multiply(addend, v.p))
        return math.fma(scaled, v.sa, total)

    return product.rescaled(reads, _by_name(body), scales_weights=sa is None and not product.scheme.is_integer)


def _can_bias(product: CodeProduct, sw: Parameter) -> bool:
    """Whether the start of the sums may include the bits of `_BIAS`, which makes them floats with no conversion.

    The multiply by the scale takes the bias away again. That is exact if the scale's mantissa has two bits to spare.
    """
    is_short = sw.format.name == "f16" and (not sw.times or sw.times.format.bits <= 8)
    fits = product.scheme.is_integer and (product.block or 0) * 255 * 255 < _BIAS / 3
    return product.gains_without_converting and is_short and fits


def _named(product: CodeProduct) -> ir.Location:
    return ir.Location.name("dequantize", product.gemm.op.location)


def _q(product: CodeProduct) -> Read:
    def body(q: ir.Value, zw: ir.Value) -> ir.Value:
        return subtract(q, multiply(zw, constant(zw.type, product.k)))

    sums, zw = product.weight_sums(), _read(product.scheme.weights.zero_point, 0, to="s32")
    if zw:
        sums = elementwise(product.shapes, (product.n, 1), _S32, {"q": Read(sums, [0, 1], _S32, "s32"), "zw": zw}, body)
    return Read(sums, [N, None], _S32, "s32")


def _sum_of_weights(product: CodeProduct) -> ir.Value:
    def body(v: SimpleNamespace, total: ir.Value) -> ir.Value:
        q = number_of(v.q, w.encoding, total.type)
        scaled = _times(q if v.zw is None else subtract(q, v.zw), v.sw)
        return add(total, scaled if v.ow is None else add(scaled, v.ow))

    w = product.scheme.weights
    reads = {"q": Read(product.weights, [0, 1], w.format, w.format.name), **_weight_parameters(w, 0, (1, 1))}
    return reduction(product.shapes, (product.n, 1), _F32, [0, None], reads, _by_name(body))


def _ahead_of_time(product: CodeProduct, row: Read | None, column: Read | None) -> tuple[Read | None, Read | None]:
    """Multiplies two factors now if the first is the same in every row, since the product may well be constant."""
    if not row or not column or row.axes[0] == M:
        return row, column
    reads = {"left": row, "right": column._replace(axes=[0, 1])}
    both = elementwise(product.shapes, product.shapes.of(column.tensor), column.to, reads, multiply)
    return None, Read(both, column.axes, FORMATS[column.to], column.to)


def _weight_parameters(w: Quantized, row_loop: int, along: tuple[int, int | None]) -> dict[str, Read | None]:
    named = {"sw": w.scale, "zw": w.zero_point, "ow": w.offset}
    return {name: _read(parameter, row_loop, along) for name, parameter in named.items()}


def _read(
    parameter: Parameter | None, row_loop: int, along: tuple[int, int | None] = (K, None), to: str = "f32"
) -> Read | None:
    """Reads a parameter. `along` is the loop that walks K, and how much of K each of its iterations covers."""
    return parameter and parameter.read(row_loop, *along, to)


def _by_name(body: Callable[..., ir.Value]) -> NamedBody:
    return lambda *total, **scalars: body(SimpleNamespace(**scalars), *total)


def _shifted(zw: ir.Value | None, shift: int, type: ir.Type) -> ir.Value | None:
    if not shift:
        return zw
    return constant(type, shift) if zw is None else add(zw, constant(type, shift))


def _times(*terms: ir.Value | None) -> ir.Value:
    return functools.reduce(multiply, [term for term in terms if term is not None])


def _real(value: ir.Value) -> ir.Value:
    return convert(value, ir.F32Type.get())
