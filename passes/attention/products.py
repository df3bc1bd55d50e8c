"""Attention's two products on one head's block of keys: with those packed for many rows, or in place for a few."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ..core.integers import ceildiv, round_up
from ..dialect.attention import Attention, Placed
from ..dialect.gemm import Gemm, Place
from ..dialect.micro_kernel import MicroKernel
from ..dialect.ops import Loops
from ..ir.buffers import INTO_L1, LINE_BYTES, allocate, strided_view, subview
from ..ir.dots import emit_dots
from ..ir.index import Index, Span, blocks, dim, dims, loop
from ..ir.mlir import ir, memref
from ..ir.packing import into_panels, packed_shape
from ..ir.scalars import bytes_of, element_of, type_of
from ..machine import blocking, costs
from ..machine.choices import Plan
from ..machine.encodings import Encoding
from ..machine.formats import FORMATS, Format, format_of_type
from ..machine.target import Target

TYPICAL_HEAD = 64  # stands for a dynamic size


class Product:
    """A GEMM's instruction and register tile, chosen as any other's are. Packing converts the weights for it."""

    def __init__(self, left: Format, right: Format, columns: int, target: Target, rows: int | None = None) -> None:
        instruction = target.instruction_for(left, Encoding(right))
        assert instruction is not None
        self.format = instruction.decoded(left)
        tiles = instruction.usable_tiles(self.format, Encoding(self.format), False)
        slots = partial(costs.step_slots, instruction, has_slow_loads=target.has_slow_loads)
        self.plan = Plan(instruction, blocking.register_tile(tiles, rows, columns, 1, slots))
        self.encoding = Encoding(self.format).packed(self.plan.tile[1], instruction.group)
        assert self.encoding.layout is not None
        self.layout = self.encoding.layout

    def __str__(self) -> str:
        return "{} on {}x{}".format(self.plan.instruction.name, *self.plan.tile)

    def activations(self, rows: int, depth: Index) -> ir.Value:
        """Allocates them, with room for a whole tile from any row on."""
        step, columns, padding = self.plan.instruction.staging
        return allocate([rows + step - 1, depth.round_up(columns) + padding], type_of(self.format))

    def weights(self, n: Index, k: Index) -> ir.Value:
        return allocate(packed_shape(self.layout, n, k), type_of(self.format))

    def panels(self, weights: ir.Value, columns: Span, depth: Span) -> ir.Value:
        spans = columns.in_blocks(self.layout.columns), depth.in_blocks(self.layout.group)
        return subview(weights, [*spans, None, None])

    def emit(self, lhs: ir.Value, panels: ir.Value, sums: ir.Value, accumulates: bool) -> None:
        sizes, formats = (*dims(sums), dim(lhs, 1)), (self.format, self.encoding, FORMATS["f32"])
        gemm = Gemm(lhs, panels, (sums,), sizes, Place(sizes[1], *[Index(0)] * 3), Loops(), *formats)
        replace(gemm, accumulates=accumulates, plan=self.plan, cached=True).emit()


def _format_of(element: ir.Type) -> Format:
    format = format_of_type(element)
    assert format is not None
    return format


def _rows_of(placed: Placed, head: Sequence[Index], keys: Span, width: Index) -> ir.Value:
    start = placed.start([*head, Index(0), keys.offset])
    return strided_view(placed.flat, start, [keys.size, width], [placed.strides[-1], Index(1)])


class Packed:
    """Packs each block of keys and values once, for all the runs of queries that multiply it."""

    def __init__(self, op: Attention, target: Target) -> None:
        q, k, v = map(_format_of, (op.op.pieces[0], element_of(op.k.flat), element_of(op.v.flat)))
        self.op, self.first = op, Product(q, k, blocking.KEYS, target)
        self.second = Product(v if op.rounds else FORMATS["f32"], v, op.width.static or TYPICAL_HEAD, target)
        self.granule = self.first.layout.columns  # of the keys that a run takes from a block
        self.block = round_up(blocking.KEYS, self.granule)

    def __str__(self) -> str:
        return f"{self.first}, then {self.second}, on {self.block} packed keys"

    def allocate(self) -> None:
        self._keys = self.first.weights(Index(self.block), self.op.depth)
        self._values = self.second.weights(self.op.width, Index(self.block))

    def pack(self, head: Sequence[Index], keys: Span) -> None:
        panels = self.first.panels(self._keys, Span.whole(keys.size), Span.whole(self.op.depth))
        into_panels(_rows_of(self.op.k, head, keys, self.op.depth), [0, 1], self.first.layout, panels)
        self._pack_values(head, keys)

    def _pack_values(self, head: Sequence[Index], keys: Span) -> None:
        panels = self.second.panels(self._values, Span.whole(self.op.width), Span.whole(keys.size))
        into_panels(_rows_of(self.op.v, head, keys, self.op.width), [1, 0], self.second.layout, panels)

    def score(self, queries: ir.Value, head: Sequence[Index], keys: Span, columns: Span, scores: ir.Value) -> None:
        """Multiplies the queries by `keys`, which are those `columns` of the block. `scores` has room for padding."""
        self.first.emit(queries, self.first.panels(self._keys, columns, Span.whole(self.op.depth)), scores, False)

    def add_values(self, weights: ir.Value, head: Sequence[Index], keys: Span, columns: Span, sums: ir.Value) -> None:
        self.second.emit(weights, self.second.panels(self._values, Span.whole(self.op.width), columns), sums, True)


class InPlace(Packed):
    """For one run, to which packing would cost more than the products. Values that fill whole panels are not copied."""

    def __init__(self, op: Attention, target: Target) -> None:
        f32, width = FORMATS["f32"], op.width.static or TYPICAL_HEAD
        self.op, self.first, self.second = (
            op,
            Product(f32, f32, blocking.KEYS, target),
            Product(f32, f32, width, target, op.group),
        )
        self.granule, self.block = target.lanes, blocking.STREAMED_KEYS
        self._packs_values = not op.width.is_multiple_of(self.second.layout.columns)

    def __str__(self) -> str:
        return f"dot products, then {self.second}, on {self.block} keys in place"

    def allocate(self) -> None:
        self._values = self.second.weights(self.op.width, Index(self.block)) if self._packs_values else None

    def pack(self, head: Sequence[Index], keys: Span) -> None:
        if self._packs_values:
            self._pack_values(head, keys)

    def score(self, queries: ir.Value, head: Sequence[Index], keys: Span, columns: Span, scores: ir.Value) -> None:
        op = self.op
        emit_dots(queries, _rows_of(op.k, head, keys, op.depth), scores, op.group)

    def add_values(self, weights: ir.Value, head: Sequence[Index], keys: Span, columns: Span, sums: ir.Value) -> None:
        if self._packs_values:
            super().add_values(weights, head, keys, columns, sums)
            return
        v, plan, one = self.op.v, self.second.plan, Index(1)
        (height, width), encoding = plan.tile, replace(self.second.encoding, codes=_format_of(element_of(v.flat)))
        # With several panels, each takes a few keys in turn, so that memory is still read nearly in order.
        panels = (self.op.width.static or TYPICAL_HEAD) // width
        stretch = self.block if panels == 1 else round_up(blocking.KEYS_IN_TURN, panels)
        with blocks(keys.size, stretch) as few, loop(0, self.op.width, width) as column:
            first = v.start([*head, Index(0), keys.offset + few.offset])
            if panels > 1:
                self._prefetch_values(first, column.index // width * (stretch // panels), stretch // panels)
            panel = strided_view(
                v.flat, first + column.index, [one, few.size, Index(width), one], [one, v.strides[-1], one, one]
            )
            with blocks(dim(sums, 0), height) as rows:
                parts = subview(weights, [rows, few]), panel, subview(sums, [rows, Span(column.index, Index(width))])
                kernel = MicroKernel(
                    *parts, rows.size, few.size, None, plan, FORMATS["f32"], encoding, accumulates=True
                )
                replace(kernel, run_ahead=blocking.VALUES_AHEAD, cached=panels > 1).emit()

    def _prefetch_values(self, first: Index, row: Index, count: int) -> None:
        """Asks for whole rows some way ahead. In a panel's own order, the hardware would not see one stream."""
        v, size = self.op.v, bytes_of(element_of(self.op.v.flat))
        width = self.op.width.static or TYPICAL_HEAD
        for ahead in range(count):
            start = first + (row + (ahead + ceildiv(blocking.VALUES_AHEAD, width * size))) * v.strides[-1]
            for column in range(0, width, LINE_BYTES // size):
                memref.prefetch(v.flat, [(start + column).value], False, INTO_L1, True)
