"""Sorts a GEMM's rows by the expert that they chose, at run time."""

from typing import NamedTuple

from ..ir.buffers import allocate
from ..ir.index import Index, Span, blocks, dim, loop, loops, values
from ..ir.mlir import arith, ir, memref


class Batch(NamedTuple):
    """Some rows that chose one expert."""

    expert: Index
    places: Span  # in the sorted order


class Routing:
    """A counting sort, which keeps each expert's rows in their order. It cuts them into even batches of at most `most`.

    A row here is one choice: row `r` is choice `r % width` for the activations' row `r // width`.
    """

    def __init__(self, choices: ir.Value, height: Index, experts: int, most: int) -> None:
        self.width, index = dim(choices, 1), ir.IndexType.get()
        self.rows, self._most = height * self.width, most
        self._order, cursors = allocate([self.rows], index), allocate([experts], index)
        self._batches = allocate([self.rows // most + experts, 3], index)

        def advance(row: Index, column: Index) -> Index:
            expert = arith.index_cast(index, memref.load(choices, values([row, column])))
            _store((before := _load(cursors, expert)) + 1, cursors, expert)
            return before

        with loop(0, experts) as each:
            _store(Index(0), cursors, each.index)
        with loops(height, self.width) as (row, column):
            advance(row, column)
        with loop(0, experts, carried=values([0, 0])) as each:
            (start, listed), count = map(Index, each.carried), _load(cursors, each.index)
            size = count.ceildiv(count.ceildiv(most).max(1)).max(1)
            with blocks(count, size) as span:
                for field, value in enumerate([each.index, start + span.offset, span.size]):
                    _store(value, self._batches, listed + span.offset // size, field)
            _store(start, cursors, each.index)
            each.carried = values([start + count, listed + count.ceildiv(size)])
        self.count = Index(each.carried[1])
        with loops(height, self.width) as (row, column):
            _store(row * self.width + column, self._order, advance(row, column))

    def batch(self, number: Index) -> Batch:
        expert, start, size = (_load(self._batches, number, field) for field in range(3))
        return Batch(expert, Span(start, size.min(min(self._most, self.rows.upper_bound or self._most))))

    def row_at(self, place: Index) -> Index:
        return _load(self._order, place)


def _load(buffer: ir.Value, *position: Index | int | ir.Value) -> Index:
    return Index(memref.load(buffer, values(position)))


def _store(value: Index, buffer: ir.Value, *position: Index | int | ir.Value) -> None:
    memref.store(value.value, buffer, values(position))
