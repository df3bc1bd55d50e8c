"""A graph as linalg on tensors: one op for each of the graph's, with constants as arguments."""

from collections.abc import Callable, Sequence
from functools import partial

from ..arrays.dtypes import FLOATS
from ..graph.graph import Graph
from ..graph.values import Value, sizes_in
from ..ops.recurrent import step
from ..passes.conv.convolution import convolve
from ..passes.core.geometry import Slide
from ..passes.core.signature import LAYER, SIZE
from ..passes.core.sizes import Dynamic, Shape, factors, product
from ..passes.dialect.attention import Band
from ..passes.ir.annotations import Notes, note_floors, retype, shape_note
from ..passes.ir.generics import Read, elementwise
from ..passes.ir.mlir import arith, func, ir, tensor
from ..passes.ir.reshapes import tensor_type
from ..passes.ir.scalars import constant, convert, element_of, type_of
from ..passes.ir.shapes import Shapes
from ..passes.ir.structured import Blocked, counters, generic, projection, zeros
from ..passes.ir.sums import contract
from ..passes.machine.encodings import ENCODINGS
from ..passes.machine.formats import FORMATS, format_of_type
from ..passes.quantize.quantized import dequantize, dequantized
from ..weights.parameters import group_of
from .bodies import BODIES, as_type, element_type
from .composites import COMPOSITES
from .quantizers import quantize, quantize_on_the_fly
from .reducers import Reducer, over_axes, over_windows, window_means
from .selections import at_most, banded, chosen_product, from_the_end, slice_of, taken, with_slice
from .time_steps import over_time, slice_at, with_slice_at


def to_mlir(graph: Graph) -> ir.Module:
    schedule, constants = graph._schedule(), graph._constants()
    tables = {value._operands[0] for value in schedule if value._op == "take"}
    arguments = [*graph._inputs.values(), *constants]
    notes = [
        {"name": name} | (shape_note(value.shape) if any(isinstance(size, Dynamic) for size in value.shape) else {})
        for name, value in graph._inputs.items()
    ] + [{"role": "constant", **_codes_note(value, value in tables)} for value in constants]
    notes = [each | _sign_note(value) for each, value in zip(notes, arguments, strict=True)]

    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        function = func.FuncOp(LAYER, ([tensor_type(v.shape, element_type(v.dtype)) for v in arguments], []))
    with ir.InsertionPoint(function.add_entry_block()):
        placeholder = func.ReturnOp([])
    retype(function, notes)
    with ir.InsertionPoint(placeholder):
        emitter = _Emitter(Shapes(function), dict(zip(arguments, function.arguments, strict=True)))
        for value in schedule:
            emitter.emit(value)
        func.ReturnOp([emitter.rounded(value) for value in graph._results()])
    placeholder.erase()
    updates = [{"updates": name} | _sign_note(value) for name, value in graph._inputs.items() if value._updates]
    note_floors(notes, emitter.shapes.facts.floors)
    retype(function, notes, [*map(_sign_note, graph._outputs), *updates])
    return module


def _sign_note(value: Value) -> Notes:
    return {"dtype": value.dtype} if value.dtype in ("u8", SIZE) else {}


def _codes_note(value: Value, is_table: bool) -> Notes:
    """Describes codes that are gathered, or that are packed already. `passes/ir/packed.py` reads it."""
    if value._op != "codes" or not (is_table or value._parameters[1:]):
        return {}
    held, *packed = value._parameters
    known = {"layout": packed[0][:3], "flipped": packed[0][3]} if packed else {}
    return {"codes": {"codes": held.encoding.codes.name, **known}}


class _Emitter:
    """Emits a graph's values as linalg. A computed value is held in f32 until something needs it `rounded`."""

    def __init__(self, shapes: Shapes, arguments: dict[Value, ir.Value]) -> None:
        self.shapes, self.held = shapes, arguments
        self._rounded: dict[Value, ir.Value] = {}
        self._quantized: dict[tuple[Value, str], ir.Value] = {}

    def emit(self, value: Value, name: str | None = None) -> ir.Value:
        """Emits a value, and any that it needs. Their ops are named for it, unless they are parts of `name`."""
        if value not in self.held:
            for operand in value._operands:
                self.emit(operand, name)
            with ir.Location.name(name or value._op):
                self.held[value] = self.shapes.record(self._compute(value), value.shape)
        return self.held[value]

    def rounded(self, value: Value) -> ir.Value:
        if value not in self._rounded:
            self._rounded[value] = self._cast(value, value.dtype)
        return self._rounded[value]

    def _compute(self, value: Value) -> ir.Value:
        shapes = self.shapes
        match value._op, value._operands:
            case op, operands if op in COMPOSITES:
                return self.emit(COMPOSITES[op](*operands, *value._parameters), op)
            case "number", _:
                return constant(type_of(value.dtype), *value._parameters)
            case "size", _ if isinstance(size := sizes_in(value)[0], int):
                return constant(type_of(value.dtype), size)
            case "size", _:
                return convert(
                    arith.index_cast(type_of("s64"), shapes.index(*sizes_in(value)).value), type_of(value.dtype)
                )
            case "arange", _:
                start = shapes.index(*sizes_in(value))
                return self._map(
                    [],
                    [],
                    value.shape,
                    type_of("s64"),
                    lambda: arith.index_cast(type_of("s64"), (counters(1)[0] + start).value),
                )
            case "slice", (x,):
                return slice_of(shapes, self.held[x], sizes_in(value), value.shape, value._parameters[1])
            case "update_cache", (cache, new):
                return with_slice(shapes, self.held[cache], self._cast(new, cache.dtype), sizes_in(value))
            case "concatenate", pieces:
                is_mixed = len({element_of(self.held[each]) for each in pieces}) > 1
                held = [self._cast(each, "f32") if is_mixed else self.held[each] for each in pieces]
                return tensor.concat(tensor_type(value.shape, element_of(held[0])), *value._parameters, held)
            case "take", (table, indices):
                axis, *are_inside = value._parameters
                extent = shapes.index(table.shape[axis])
                within = partial(from_the_end, is_unsigned=indices.dtype == "u8", size=extent)
                if are_inside:
                    within = partial(at_most, last=shapes.index(table.shape[axis] - 1))
                return taken(shapes, self.held[table], self.held[indices], axis, within)
            case "gather", (x, order):  # whose order is a constant, which the clamp saves checking
                last = constant(type_of("s32"), factors(x.shape[-1])[0] - 1)
                return taken(shapes, self.held[x], self.held[order], len(x.shape) - 1, lambda at: arith.minui(at, last))
            case "band", (x,):
                return banded(shapes, self.held[x], Band(*value._parameters))
            case (("sum" | "max" | "min" | "peak") as kind, (x,)):
                axes, *lowest = value._parameters
                for axis in axes if kind in ("max", "min") else ():
                    shapes.facts.require(x.shape[axis], 1, f"'{kind}'")
                return over_axes(
                    shapes, self.held[x], axes, value.shape, Reducer(kind, _held_type(value), x.dtype == "u8", *lowest)
                )
            case (("max_pool" | "avg_pool"), (x,)):
                return self._pool(x, value)
            case (("linear" | "matmul"), (a, b)):
                return self._product(a, b, value)
            case "experts", (x, w, choices):
                operands = self.rounded(x), self.rounded(w)
                return chosen_product(shapes, *operands, self.held[choices], FORMATS[choices.dtype], value.shape)
            case (("conv" | "conv_transpose"), (x, w)):
                slides, formats = [Slide(*each) for each in value._parameters], (FORMATS[x.dtype], FORMATS[w.dtype])
                operands, accumulator = (self.rounded(x), self.rounded(w)), "s32" if value.dtype == "s32" else "f32"
                return convolve(self.shapes, *operands, slides, formats, accumulator, value._op == "conv_transpose")
            case "lstm", _:
                return self._lstm(value)
            case (("last_h" | "last_c"), (lstm,)):
                return self.held[lstm].owner.results[1 if value._op == "last_h" else 2]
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
            case "reshape", (x,):
                return self.shapes.reshape(self.held[x], value.shape)
            case (("transpose" | "channels_first"), (x,)):
                [order] = value._parameters
                axes = [order.index(axis) for axis in range(len(order))]
                return self._map([self.held[x]], [axes], value.shape, element_of(self.held[x]), lambda item: item)
        return self._elementwise(value)

    def _elementwise(self, value: Value) -> ir.Value:
        operands, element = value._operands, _held_type(value)
        masks = 1 if value._op == "where" else len(operands) * value._op.startswith("logical")
        are_floats = value.dtype in FLOATS or any(each.dtype in (*FLOATS, "fp8") for each in operands)
        common = element if value._op in ("where", "broadcast") else type_of("f32" if are_floats else "s64")

        def body(*items: ir.Value) -> ir.Value:
            widened = (
                as_type(item, common, each.dtype == "u8")
                for item, each in zip(items[masks:], operands[masks:], strict=True)
            )
            return BODIES[value._op](*items[:masks], *widened, *value._parameters)

        axes = [_broadcast_axes(each.shape, value.shape) for each in operands]
        return self._map([self.held[each] for each in operands], axes, value.shape, element, body)

    def _pool(self, x: Value, value: Value) -> ir.Value:
        (given, first, *counts_padding), shapes = value._parameters, self.shapes
        slides, kind = [Slide(*each) for each in given], "max" if value._op == "max_pool" else "sum"
        for slide, size in zip(slides, x.shape[first:], strict=False):
            shapes.facts.require(size, max(slide.span - slide.before - slide.after, 1), f"'{value._op}'")
        pooled = over_windows(
            shapes, self.held[x], slides, first, value.shape, Reducer(kind, _held_type(value), x.dtype == "u8")
        )
        return (
            window_means(shapes, pooled, slides, first, None if counts_padding[0] else x.shape)
            if counts_padding
            else pooled
        )

    def _cast(self, value: Value, dtype: str) -> ir.Value:
        source, element = self.held[value], element_type(dtype)
        if element_of(source) == element:
            return source
        with ir.Location.name(f"cast to {dtype}"):
            return self._map(
                [source],
                [range(len(value.shape))],
                value.shape,
                element,
                lambda x: as_type(x, element, value.dtype == "u8"),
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
        given = dict(zip(names, parameters, strict=True))

        def read(name: str, to: str = "f32") -> Read:
            each = given[name]
            along = Blocked(last, group_of(factors(each.shape[-1])[0], group_size, factors(value.shape[-1])[0]))
            axes = [None if size == 1 else along if axis == last else axis for axis, size in enumerate(each.shape)]
            return Read(self.held[each], axes, FORMATS[each.dtype], to)

        reads: dict[str, Read | None] = {"zero_point": read("zero_point", "s32") if "zero_point" in given else None}
        for name, shift in ("scale", 0), ("offset", 4):
            if "subpair" in given:
                reads[name] = read(name)._replace(times=read("subpair")._replace(format=FORMATS["u4"], shift=shift))
            elif name in given:
                reads[name] = read(name)._replace(times=read(f"sub{name}") if f"sub{name}" in given else None)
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
            inner.emit(h)
            state[1:] = inner._cast(h, y.dtype), inner.held[c]
            state[0] = with_slice_at(shapes, state[0], time, state[1])
        return state[0]


def _held_type(value: Value) -> ir.Type:
    return element_type("f32" if value.dtype in FLOATS else value.dtype)


def _broadcast_axes(operand: Shape, result: Shape) -> list[int | None]:
    skipped = len(result) - len(operand)
    return [axis if size == result[axis] else None for axis, size in enumerate(operand, skipped)]
