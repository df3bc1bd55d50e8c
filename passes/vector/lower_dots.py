"""Lowers a product of a few rows with a matrix whose rows are read where they lie.

    linalg.generic {gemmc.dots} ins(%queries, %keys)

    scf.for %key, by 16 { scf.for %row, by 4 {
      scf.for four of those keys { 4 rows x 4 keys of vector.fma for each vector of K; store the 16 sums }
      scf.for each row { fold its 16 vectors of sums into the lanes of one, and store that }
    } }

The lanes run along K, unlike a micro-kernel's. To fold them takes three instructions for each result, which for a few
rows is far less than to transpose the matrix.

A sum may take K in any order. So a matrix in bf16 is loaded two elements to a lane, of which a shift gives the even one
in f32, and a mask the odd one. The rows are first copied into that order.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..core.integers import ceildiv, round_up
from ..ir.annotations import target_of
from ..ir.attributes import is_marked, read_attribute
from ..ir.base import Pass
from ..ir.buffers import INTO_L1, LINE_BYTES, allocate, load_vector, reinterpret, require_buffers
from ..ir.dots import DOTS
from ..ir.index import Index, IndexLike, dim, dims, loop, remembering_constants, select, values
from ..ir.mlir import arith, find_all, instead_of, ir, linalg, memref, users, vector
from ..ir.scalars import bytes_of, constant, convert, element_of, integer_type
from ..ir.structured import scratch
from ..machine.encodings import Encoding
from ..machine.formats import FORMATS
from .folds import fold_each

_MOST_ROWS = 8
_MOST_WRITTEN_OUT = 160  # products, with no loop over K
_AHEAD = 4096  # bytes of the matrix


class LowerDots(Pass, needs_target=True):
    """Lower products that have no packed operand to dot products along the lanes."""

    def run(self, module: ir.Module) -> None:
        for op in (op for op in find_all(module, linalg.GenericOp) if is_marked(op, DOTS)):
            require_buffers(op)
            instruction = target_of(module).instruction_for(FORMATS["f32"], Encoding(FORMATS["f32"]))
            assert instruction is not None
            for fill in (user for user in users(op.outputs[0]) if isinstance(user, linalg.FillOp)):
                fill.erase()
            with instead_of(op), remembering_constants():
                _Dots(op, instruction.lanes, instruction.registers).emit()


class _Dots:
    def __init__(self, op: linalg.GenericOp, lanes: int, registers: int) -> None:
        (self.rows, self.matrix, self.sums), run = op.operands, read_attribute(op, DOTS)
        self.lanes, self.type = lanes, ir.VectorType.get([lanes], element_of(self.sums))
        self.height = next(count for count in range(min(run, _MOST_ROWS), 0, -1) if run % count == 0)
        fitting = max(registers * 9 // 16 // self.height, 1 + (2 * self.height + 3 <= registers))
        self.width = min(1 << fitting.bit_length() - 1, lanes // 2)
        self.depth = dim(self.matrix, 1)
        self.in_pairs = isinstance(element_of(self.matrix), ir.BF16Type) and self.depth.is_multiple_of(2 * lanes)

    def emit(self) -> None:
        """The last block overlaps the one before, so that every row of the matrix lies at a fixed distance."""
        self.rows = self._evens_first(self.rows) if self.in_pairs else self.rows
        count, unfolded = dim(self.matrix, 0), allocate([self.height, self.lanes, self.lanes], self.type.element_type)
        has_a_block = Index(self.lanes).at_most(count)
        with loop(0, select(has_a_block, count, 0), self.lanes) as column:
            self._block(column.index.min(count - self.lanes), unfolded)
        with loop(0, select(has_a_block, 0, count)) as column, self._tops() as top:
            for row, sums in enumerate(self._sums(top, self.height, [column.index], is_written_out=False)):
                total = vector.reduction(
                    self.type.element_type, vector.CombiningKind.ADD, sums, fastmath=arith.FastMathFlags.reassoc
                )
                memref.store(total, self.sums, values([top + row, column.index]))

    @contextmanager
    def _tops(self) -> Iterator[Index]:
        """Loops over the first row of each run. If runs do not divide a static count, the last overlaps too."""
        count = dim(self.rows, 0)
        with loop(0, count, self.height) as top:
            yield top.index.min(count - self.height) if (count.static or 0) % self.height else top.index

    def _evens_first(self, rows: ir.Value) -> ir.Value:
        copy, length = scratch(dims(rows), element_of(rows)), 2 * self.lanes
        with loop(0, dim(rows, 0)) as row, loop(0, self.depth, length) as k:
            both = load_vector(rows, [row.index, k.index], length)
            turned = vector.shuffle(both, both, [*range(0, length, 2), *range(1, length, 2)])
            vector.store(turned, copy, values([row.index, k.index]))
        return copy

    def _block(self, column: Index, unfolded: ir.Value) -> None:
        is_written_out = (self.depth.static or 0) * self.height * self.width <= _MOST_WRITTEN_OUT * self.lanes
        with self._tops() as top:
            with loop(0, self.lanes, self.width) as first:
                columns = [column + first.index + each for each in range(self.width)]
                for position, sums in enumerate(self._sums(top, self.height, columns, is_written_out)):
                    place = position // self.width, first.index + position % self.width, 0
                    vector.store(sums, unfolded, values(place))
            with loop(0, self.height) as row:
                each = [load_vector(unfolded, [row.index, at, 0], self.lanes) for at in range(self.lanes)]
                vector.store(fold_each(arith.AddFOp, each), self.sums, values([top + row.index, column]))

    def _sums(self, top: Index, height: int, columns: list[Index], is_written_out: bool) -> list[ir.Value]:
        """Returns a vector of sums for each row, and within that for each of those rows of the matrix."""
        length, sums = self.lanes * (1 + self.in_pairs), [constant(self.type, 0)] * (height * len(columns))
        whole = self.depth.round_down(length)

        def step(k: Index, sums: list[ir.Value], present: Index | None = None) -> list[ir.Value]:
            for at, loaded in enumerate(zip(*(self._load(each, k, present) for each in columns), strict=True)):
                places = ([top + offset, k + at * self.lanes] for offset in range(height))
                rows, totals = (load_vector(self.rows, each, self.lanes, present) for each in places), iter(sums)
                sums = [vector.fma(a, b, next(totals)) for a in rows for b in loaded]
            return sums

        # Prefetches are spread over the steps, since a burst of them would leave memory idle after it.
        line, ahead = LINE_BYTES // bytes_of(element_of(self.matrix)), self._rows_ahead(columns, is_written_out)
        if is_written_out and (count := (whole.static or 0) // length):
            lines = list(itertools.product(ahead, range(0, self.depth.static or 0, line)))
            for at in range(count):
                self._prefetch(lines[at * len(lines) // count : (at + 1) * len(lines) // count])
                sums = step(Index(at * length), sums)
        else:
            trip = max(length, line) if ahead else length
            with loop(0, done := whole.round_down(trip), trip, sums) as k:
                self._prefetch([(row, k.index) for row in ahead])
                for at in range(0, trip, length):
                    k.carried = step(k.index + at, k.carried)
            sums = k.carried
            for at in range(done.static or 0, whole.static or 0, length):
                sums = step(Index(at), sums)
        return sums if self.depth.is_multiple_of(length) else step(whole, sums, self.depth - whole)

    def _load(self, column: Index, k: Index, present: Index | None) -> list[ir.Value]:
        if not self.in_pairs:
            return [convert(load_vector(self.matrix, [column, k], self.lanes, present), self.type.element_type)]
        pairs = reinterpret(load_vector(self.matrix, [column, k], 2 * self.lanes), integer_type(32))
        halves = arith.shli(pairs, constant(pairs.type, 16)), arith.andi(pairs, constant(pairs.type, -1 << 16))
        return [reinterpret(each, self.type.element_type) for each in halves]

    def _rows_ahead(self, columns: list[Index], is_written_out: bool) -> list[Index]:
        """Lists as many rows of the matrix to prefetch. A loop over K goes through all its rows at once."""
        size = (self.depth.static or 0) * bytes_of(element_of(self.matrix))
        if not 0 < size <= _AHEAD:  # each row is then a stream that the hardware follows
            return []
        return [each + round_up(ceildiv(_AHEAD, size), 1 if is_written_out else len(columns)) for each in columns]

    def _prefetch(self, lines: Sequence[tuple[Index, IndexLike]]) -> None:
        for place in lines:
            memref.prefetch(self.matrix, values(place), False, INTO_L1, True)
