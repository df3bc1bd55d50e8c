"""A graph as linalg on tensors: one op for each of the graph's, with constants as arguments."""

from collections.abc import Callable, Sequence
from functools import partial

from ..graph.graph import Graph, reachable
from ..graph.values import Value
from ..ops.recurrent import step
from ..passes.conv.convolution import convolve
from ..passes.core.geometry import Slide
from ..passes.core.signature import LAYER
from ..passes.core.sizes import Dynamic, Shape, product
from ..passes.ir.annotations import Notes, retype, shape_note
from ..passes.ir.gather import gather_columns
from ..passes.ir.generics import Read, elementwise, reduction
from ..passes.ir.index import Index, Span
from ..passes.ir.mlir import arith, func, ir
from ..passes.ir.reshapes import tensor_type
from ..passes.ir.scalars import constant, convert, element_of, type_of
from ..passes.ir.shapes import Shapes
from ..passes.ir.structured import Blocked, extract, generic, projection, zeros
from ..passes.ir.sums import contract
from ..passes.machine.encodings import ENCODINGS
from ..passes.machine.formats import FORMATS, format_of_type
from ..passes.quantize.quantized import dequantize, dequantized
from .bodies import BODIES
from .quantizers import quantize, quantize_on_the_fly
from .time_steps import over_time, slice_at, with_slice_at


def to_mlir(graph: Graph) -> ir.Module:
    schedule, constants = graph._schedule(), graph._constants()
    arguments = [*graph._inputs.values(), *constants]
    notes = [
        {"name": name} | (shape_note(value.shape) if any(isinstance(size, Dynamic) for size in value.shape) else {})
        for name, value in graph._inputs.items()
    ] + [{"role": "constant"}] * len(constants)
    notes = [each | _sign_note(value) for each, value in zip(notes, arguments, strict=True)]

    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        function = func.FuncOp(LAYER, ([tensor_type(v.shape, type_of(v.dtype)) for v in arguments], []))
    with ir.InsertionPoint(function.add_entry_block()):
        placeholder = func.ReturnOp([])
    retype(function, notes)
    with ir.InsertionPoint(placeholder):
        emitter = _Emitter(Shapes(function), dict(zip(arguments, function.arguments, strict=True)))
        for value in schedule:
            emitter.emit(value)
        func.ReturnOp([emitter.rounded(value) for value in graph._outputs])
    placeholder.erase()
    retype(function, notes, [_sign_note(value) for value in graph._outputs])
    return module


def _sign_note(value: Value) -> Notes:
    return {"dtype": "u8"} if value.dtype == "u8" else {}


class _Emitter:
    """Emits a graph's values as linalg. A computed value is held in f32 until something needs it `rounded`."""

    def __init__(self, shapes: Shapes, arguments: dict[Value, ir.Value]) -> None:
        self.shapes, self.held = shapes, arguments
        self._rounded: dict[Value, ir.Value] = {}
        self._quantized: dict[tuple[Value, str], ir.Value] = {}

    def emit(self, value: Value) -> None:
        if value not in self.held:
            with ir.Location.name(value._op):
                self.held[value] = self._compute(value)

    def rounded(self, value: Value) -> ir.Value:
        if value not in self._rounded:
            self._rounded[value] = self._cast(value, value.dtype)
        return self._rounded[value]

    def _compute(self, value: Value) -> ir.Value:
        f32 = ir.F32Type.get()
        match value._op, value._operands:
            case "number", _:
                return constant(f32, *value._parameters)
            case (("linear" | "matmul"), (a, b)):
                return self._product(a, b, value)
            case (("conv" | "conv_transpose"), (x, w)):
                slides, formats = [Slide(*each) for each in value._parameters], (FORMATS[x.dtype], FORMATS[w.dtype])
                operands, accumulator = (self.rounded(x), self.rounded(w)), "s32" if value.dtype == "s32" else "f32"
                return convolve(self.shapes, *operands, slides, formats, accumulator, value._op == "conv_transpose")
            case "lstm", _:
                return self._lstm(value)
            case (("last_h" | "last_c"), (lstm,)):
                return self.held[lstm].owner.results[1 if value._op == "last_h" else 2]
            case "rows", (matrices,):
                spans = [Span.whole(self.shapes.index(size)) for size in value.shape]
                spans[-2] = Span(Index(*value._parameters), spans[-2].size)
                return self.shapes.record(extract(self.held[matrices], spans), value.shape)
            case "row_sums", (x,):
                body = _add_square if value._parameters[0] else lambda total, x: arith.addf(total, x)
                return reduction(self.shapes, value.shape, "f32", [0, None], {"x": self._read(x, x)}, body)
            case "cast", (x,):
                return self._cast(x, value.dtype)
            case "dequantize", (x, *parameters):
                exact = "s32" if x.dtype in ("u8", "s8") else "f32"  # an s32 less its zero point could wrap round
                reads = {"codes": self._read(x, value, exact), **self._scale_and_zero_point(parameters, value, exact)}
                return elementwise(self.shapes, value.shape, "f32", reads, dequantize)
            case "quantize", (y, *parameters):
                reads = {"y": self._read(y, value), **self._scale_and_zero_point(parameters, value, "f32")}
                body = partial(quantize, format=FORMATS[value.dtype])
                return elementwise(self.shapes, value.shape, value.dtype, reads, body)
            case "weight", _:
                return self._weight(value)
            case "on_the_fly", (x,):
                return self.shapes.reshape(self._on_the_fly(x, *value._parameters), value.shape)
            case "gather", (x, order):
                shape = product(x.shape[:-1]), x.shape[-1]
                matrix = self.shapes.reshape(self.held[x], shape)
                gathered = gather_columns(matrix, self.held[order], self.shapes.empty(shape, element_of(matrix)))
                return self.shapes.reshape(self.shapes.record(gathered, shape), x.shape)
            case "reshape", (x,):
                return self.shapes.reshape(self.held[x], value.shape)
            case (("transpose" | "channels_first"), (x,)):
                [order] = value._parameters
                axes = [order.index(axis) for axis in range(len(order))]
                return self._map([self.held[x]], [axes], value.shape, element_of(self.held[x]), lambda item: item)
        return self._map(
            [self.held[operand] for operand in value._operands],
            [_broadcast_axes(operand.shape, value.shape) for operand in value._operands],
            value.shape,
            f32,
            lambda *items: BODIES[value._op](*(convert(item, f32) for item in items), *value._parameters),
        )

    def _cast(self, value: Value, dtype: str) -> ir.Value:
        source, element = self.held[value], type_of(dtype)
        if element_of(source) == element:
            return source
        with ir.Location.name(f"cast to {dtype}"):
            return self._map(
                [source],
                [range(len(value.shape))],
                value.shape,
                element,
                lambda x: convert(x, element, value.dtype == "u8"),
            )

    def _map(
        self,
        operands: list[ir.Value],
        axes: Sequence[Sequence[int | None]],
        shape: Shape,
        element: ir.Type,
        body: Callable[..., ir.Value],
    ) -> ir.Value:
        maps = [projection(len(shape), each) for each in (*axes, range(len(shape)))]
        op = generic(operands, [self.shapes.empty(shape, element)], maps, lambda *items: [body(*items[:-1])])
        return self.shapes.record(op.result, shape)

    def _read(self, operand: Value, result: Value, to: str = "f32") -> Read:
        format = format_of_type(element_of(self.held[operand]), operand.dtype == "u8")
        assert format is not None
        return Read(self.held[operand], _broadcast_axes(operand.shape, result.shape), format, to)

    def _scale_and_zero_point(self, operands: list[Value], result: Value, to: str) -> dict[str, Read | None]:
        scale, *rest = operands
        return {"scale": self._read(scale, result), "zero_point": self._read(rest[0], result, to) if rest else None}

    def _weight(self, value: Value) -> ir.Value:
        (codes, *parameters), (name, group_size, *names) = value._operands, value._parameters
        encoding, last = ENCODINGS[name], len(value.shape) - 1
        reads: dict[str, Read | None] = {"zero_point": None}
        for name, each in zip(names, parameters, strict=True):
            axes = [
                None if size == 1 else Blocked(last, group_size) if axis == last else axis
                for axis, size in enumerate(each.shape)
            ]
            reads[name] = Read(self.held[each], axes, FORMATS[each.dtype], "s32" if name == "zero_point" else "f32")
        return dequantized(self.shapes, self.held[codes], encoding, reads)

    def _on_the_fly(self, x: Value, mode: str) -> ir.Value:
        """Returns x quantized on the fly. All layers that read x share one quantizer."""
        if (x, mode) not in self._quantized:
            matrix = self.shapes.reshape(self.rounded(x), (product(x.shape[:-1]), x.shape[-1]))
            with ir.Location.name(f"quantize to {mode}"):
                read = Read(matrix, [0, 1], FORMATS[x.dtype])
                self._quantized[x, mode] = quantize_on_the_fly(self.shapes, read, by_blocks=mode == "int8-block")
        return self._quantized[x, mode]

    def _product(self, a: Value, b: Value, result: Value) -> ir.Value:
        *leading, n, k = range(len(result.shape) + 1)
        axes: list[Sequence[int | None]] = [[*leading, k], [*leading[: len(b.shape) - 2], n, k]]
        if result._op == "matmul":
            a_batch, b_batch = (_broadcast_axes(each.shape[:-2], result.shape[:-2]) for each in (a, b))
            axes = [[*a_batch, leading[-1], k], [*b_batch, k, n]]
        operands = [self.rounded(a), self.rounded(b)]
        start = zeros(self.shapes.empty(result.shape, type_of("s32" if result.dtype == "s32" else "f32")))
        maps = [projection(k + 1, each) for each in (*axes, [*leading, n])]
        op = contract([*operands, start], maps, (FORMATS[a.dtype], FORMATS[b.dtype]))
        return self.shapes.record(op.result, result.shape)

    def _lstm(self, y: Value) -> ir.Value:
        """Emits an LSTM's loop over time, which carries y, h in y's dtype, and c in f32."""
        (projected, h0, c0, *weights), shapes = y._operands, self.shapes
        starts = shapes.empty(y.shape, type_of(y.dtype)), self._cast(h0, y.dtype), self._cast(c0, "f32")
        with over_time(shapes, y.shape[0], starts, *y._parameters) as (time, state):
            h, c, *gates = (Value(h0.shape, dtype, "state") for dtype in (y.dtype, *["f32"] * 5))
            parts = (slice_at(shapes, self.held[projected], time, h0.shape, number) for number in range(4))
            inner = _Emitter(shapes, self.held | dict(zip((h, c, *gates), (*state[1:], *parts), strict=True)))
            h, c = step(gates, h, c, weights)
            for value in reachable((h, c)):
                inner.emit(value)
            state[1:] = inner._cast(h, y.dtype), inner.held[c]
            state[0] = with_slice_at(shapes, state[0], time, state[1])
        return state[0]


def _add_square(total: ir.Value, x: ir.Value) -> ir.Value:
    return arith.addf(total, arith.mulf(x, x))


def _broadcast_axes(operand: Shape, result: Shape) -> list[int | None]:
    skipped = len(result) - len(operand)
    return [axis if size == result[axis] else None for axis, size in enumerate(operand, skipped)]
