"""A micro-kernel on the matrix unit that sums K in blocks. Each block's sums go through a buffer to the rescale.

If a block is one instruction, the rescale is most of the work, and would wait long for each tile's sums. So a whole
band of rows takes one tile at a time, whose totals fit the vector registers, and two blocks in a trip:

    multiply k,    rescale k - 2,    multiply k + 1,    store k,    rescale k - 1,    store k + 1

A partial band, and longer blocks, take turns with the rescale, and keep their totals in L1.
"""

from collections.abc import Sequence
from functools import partial

from ..ir.buffers import load_vector, subview
from ..ir.index import Index, Span, loop, select, values
from ..ir.mlir import ir, vector
from ..ir.scalars import add, constant, element_of
from ..vector.rescaling import Cell, Rescaler
from .tile_products import Fetch, Starts, TileProducts, Tiles


class RescaledTiles:
    def __init__(self, products: TileProducts, staged: ir.Value) -> None:
        """`staged` has room for all the tiles of sums, and for two side by side."""
        self.kernel = kernel = products.kernel
        self.products, self.staged, self.block = products, staged, kernel.block or 1
        self.rows, self.lanes = products.instruction.rows, products.instruction.lanes
        self.rescaler = Rescaler(kernel.op.rescale, kernel.parameters, self.lanes)

    def emit_in_turns(self, rows: range) -> None:
        """Emits the kernel for the tiles that start at those rows."""
        self._clear()
        self._in_turns(Index(0), Span.whole(self.kernel.height), rows, self.products.fetcher())

    def emit_overlapped(self) -> None:
        """Emits the kernel for any height, band by band."""
        height, width, pairs = self.kernel.height, len(self.kernel.columns), self.kernel.depth // (2 * self.block)
        fetch = self.products.fetcher((bands := height.ceildiv(self.rows)) * width)
        self._clear()
        with loop(0, bands) as band:
            top = band.index * self.rows
            is_whole = (top + self.rows).at_most(height)
            with loop(0, select(is_whole, pairs.min(1) * width, 0)) as tile:
                fetch_two = partial(fetch, number=band.index * width + tile.index, count=2)
                self._overlapped(Span(top, Index(self.rows)), tile.index * self.lanes, pairs * 2, fetch_two)

            def fetch_for_all(trip: Index) -> None:
                for number in range(width):
                    fetch(trip, band.index * width + number)

            present = Span(top, Index(self.rows)).within(height)
            self._in_turns(select(is_whole, pairs * 2, 0), present, [top], fetch_for_all)

    def _clear(self) -> None:
        if self.kernel.accumulates:
            return
        zero = constant(ir.VectorType.get([self.lanes], element_of(self.kernel.sums)), 0)
        with loop(0, self.kernel.height) as row:
            for column in self.kernel.columns:
                vector.store(zero, self.kernel.sums, values([row.index, column]))

    def _in_turns(self, first: Index, band: Span, rows: Starts, fetch: Fetch) -> None:
        """Adds the blocks from `first` on."""
        depth, columns, block = self.kernel.depth, self.kernel.columns, self.block
        with loop(first, depth.ceildiv(block)) as blocks:
            start = blocks.index * block
            length = Index(block) if depth.is_multiple_of(block) else (depth - start).min(block)
            tiles = self.products.sum(start, length, self.products.start(rows, columns), rows, columns, fetch)
            self.products.store(tiles, self.staged, range(0, len(rows) * self.rows, self.rows), columns)
            self._rescale_in_memory(blocks.index, band, columns, columns)

    def _overlapped(self, band: Span, column: Index, count: Index, fetch: Fetch) -> None:
        """Adds an even `count` of blocks to one tile's totals."""
        kernel, products, lanes = self.kernel, self.products, self.lanes
        # On views of the band, each row is at a constant offset. Otherwise LLVM keeps an address for each.
        spans = band, Span.whole(Index(kernel.plan.tile[1])), Span.whole(kernel.depth.ceildiv(self.block))
        rescaler = Rescaler(kernel.op.rescale, [each.part(spans) for each in kernel.parameters], lanes)
        sums = subview(kernel.sums, [band, Span(column, Index(lanes))])

        def multiply(block: Index) -> Tiles:
            return products.step(block * products.steps, products.start([0], [0]), [band.offset], [column])

        def rescale(block: Index, half: int, totals: Sequence[ir.Value]) -> list[ir.Value]:
            total = partial(self._total, rescaler, block, rescaler.by_column(block, [column]))
            return [total((row, half * lanes), (row, column), each) for row, each in enumerate(totals)]

        products.store([*multiply(Index(0)), *multiply(Index(1))], self.staged, [0], [0, lanes])
        with loop(2, count, 2, [load_vector(sums, [row, 0], lanes) for row in range(self.rows)]) as main:
            even, totals = multiply(main.index), rescale(main.index - 2, 0, main.carried)
            odd = multiply(main.index + 1)
            products.store(even, self.staged, [0], [0])
            main.carried = rescale(main.index - 1, 1, totals)
            products.store(odd, self.staged, [0], [lanes])
            fetch(main.index - 2)
        for row, total in enumerate(main.carried):
            vector.store(total, sums, values([row, 0]))
        with loop(0, 2) as half:
            self._rescale_in_memory(count - 2 + half.index, band, [half.index * lanes], [column])
        fetch(count - 2)

    def _rescale_in_memory(self, block: Index, band: Span, staged_columns: Starts, columns: Starts) -> None:
        total = partial(self._total, self.rescaler, block, self.rescaler.by_column(block, columns))
        with loop(0, band.size) as row:
            at = band.offset + row.index
            for staged, place in zip(staged_columns, ((at, column) for column in columns), strict=True):
                updated = total((row.index, staged), place, load_vector(self.kernel.sums, place, self.lanes))
                vector.store(updated, self.kernel.sums, values(place))

    def _total(
        self, rescaler: Rescaler, block: Index, known: dict[object, ir.Value], staged: Cell, place: Cell, old: ir.Value
    ) -> ir.Value:
        part = load_vector(self.staged, staged, self.lanes)
        for addend in rescaler.starts(block, [place]) or []:
            part = add(part, addend)
        return rescaler.apply(block, place, part, old, known)
