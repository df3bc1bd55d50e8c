"""How the threads of a block share the work of bringing a tile of an operand to shared memory."""

from collections.abc import Iterator, Sequence

from ...ir.index import Index
from ...ir.mlir import ir
from .shared_tiles import SharedTile
from .sources import Matrix, Source

Fetched = list[list[ir.Value]]  # for each of a thread's spans


class Staging:
    """Brings a tile to shared memory. Neighbouring threads take neighbouring spans, and so whole lines."""

    def __init__(self, source: Source, tile: SharedTile, thread: Index, threads: int) -> None:
        self.source, self.tile, self.can_copy = source, tile, source.is_plain
        self.span = min(source.span, tile.columns, tile.rows * tile.columns // threads)
        self.places = list(spread(tile.rows, tile.columns, 1, self.span, thread, threads))
        for row, _ in self.places:
            source.before_loop(row)

    def fetch(self, k: Index) -> Fetched:
        return [self.source.fetch(*self._moved(place, k), self.span) for place in self.places]

    def commit(self, fetched: Fetched, k: Index, buffer: Index) -> None:
        for registers, place in zip(fetched, self.places, strict=True):
            self.tile.write(buffer, *place, self.source.finish(registers, *self._moved(place, k), self.span))

    def copy(self, k: Index, buffer: Index) -> None:
        """Starts asynchronous copies, in place of `fetch` and `commit`."""
        assert isinstance(self.source, Matrix)
        for row, column in self.places:
            for at in range(0, self.span, self.source.vector):
                place = row, column + at
                self.source.copy(*self._moved(place, k), self.tile.view, self.tile.place(buffer, *place))

    def _moved(self, place: Sequence[Index], k: Index) -> tuple[Index, Index]:
        row, column = place
        return (row, column + k) if self.source.k_axis else (row + k, column)


class TurnedStaging(Staging):
    """Turns K x N to N x K on the way. A thread reads the same span of a few rows, and writes their columns."""

    def __init__(self, source: Source, tile: SharedTile, thread: Index, threads: int) -> None:
        self.source, self.tile, self.can_copy, self.span = source, tile, False, source.span
        self.height = min(tile.chunk, tile.columns, tile.rows * tile.columns // threads // self.span)
        self.corners = list(spread(tile.rows, tile.columns, self.span, self.height, thread, threads))
        self.places = [(k + down, n) for n, k in self.corners for down in range(self.height)]

    def commit(self, fetched: Fetched, k: Index, buffer: Index) -> None:
        spans = zip(fetched, self.places, strict=True)
        rows = [self.source.finish(registers, *self._moved(place, k), self.span) for registers, place in spans]
        for number, (n, depth) in enumerate(self.corners):
            for across, column in enumerate(zip(*rows[number * self.height :][: self.height], strict=True)):
                self.tile.write(buffer, n + across, depth, column)


def spread(
    rows: int, columns: int, height: int, width: int, thread: Index, threads: int
) -> Iterator[tuple[Index, Index]]:
    """Yields the corners of this thread's patches. Sizes are powers of two, so they differ by constants."""
    across = columns // width
    row, column = thread // across * height, thread % across * width
    for first in range(0, rows // height * across, threads):
        yield row + first // across * height, column + first % across * width
