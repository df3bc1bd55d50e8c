"""A micro-kernel's products on Intel's matrix unit, for any of its tiles of sums and any stretch of K."""

from collections.abc import Callable, Sequence

from ..dialect.micro_kernel import MicroKernel
from ..ir.buffers import allocate, load_vector, merge_inner_axes
from ..ir.index import Index, IndexLike, loop, select, values
from ..ir.mlir import ir, vector, x86
from ..ir.scalars import constant, element_of
from ..vector.prefetching import fetcher

Tiles = list[ir.Value]  # of sums, row by row
Fetch = Callable[..., None]  # as `prefetching.fetcher` returns it
Starts = Sequence[IndexLike]  # the first row, or the first column, of each tile


class TileProducts:
    def __init__(self, kernel: MicroKernel) -> None:
        self.kernel, self.instruction = kernel, (instruction := kernel.plan.instruction)
        self.lhs, self.weights = kernel.lhs, merge_inner_axes(kernel.panel)
        self.sum_type = ir.Type.parse(instruction.accumulator)
        # A tile's steps of K must not cross the end of a block.
        in_block = (kernel.block or 0) // instruction.group
        self.steps = next(count for count in range(instruction.depth, 0, -1) if in_block % count == 0)
        self.tile_depth = self.steps * instruction.group

    def fetcher(self, passes: IndexLike = 1) -> Fetch:
        """Returns what fetches the next weights during so many `passes` over K. A lone tile leaves that to the CPU."""
        if not (ahead := self.kernel.ahead):
            return lambda *_: None
        trips = self.kernel.depth.ceildiv(self.tile_depth)
        trips = trips if self.kernel.ahead_bits else select(ahead.tiles.at_most(1), 0, trips)
        return fetcher(ahead, trips, self.kernel.ahead_in(self.steps), passes)

    def start(self, rows: Starts, columns: Starts, earlier: ir.Value | None = None) -> Tiles:
        type = _tile_type(self.instruction.rows, self.instruction.lanes, self.sum_type)
        corners = ([row, column] for row in rows for column in columns)
        return [x86.TileZeroOp(type).result if earlier is None else _load(type, earlier, at) for at in corners]

    def store(self, tiles: Tiles, buffer: ir.Value, rows: Starts, columns: Starts) -> None:
        for tile, place in zip(tiles, ((row, column) for row in rows for column in columns), strict=True):
            x86.TileStoreOp(buffer, values(place), tile)

    def sum(self, start: Index, depth: Index, tiles: Tiles, rows: Starts, columns: Starts, fetch: Fetch) -> Tiles:
        """Adds `depth` of K."""
        group, whole = self.instruction.group, depth.round_down(self.tile_depth)
        with loop(first := start // group, first + whole // group, self.steps, tiles) as main:
            main.carried = self.step(main.index, main.carried, rows, columns)
            fetch(main.index // self.steps)
        if depth.is_multiple_of(self.tile_depth):
            return main.carried
        # A loop of one trip or none. LLVM needs the shape of a tile to be defined where its branches meet.
        with loop(0, (depth - whole).min(1), carried=main.carried) as tail:
            tail.carried = self.step(Index(0), tail.carried, rows, columns, self._padded(start + whole, depth - whole))
        return tail.carried

    def step(
        self, step: Index, tiles: Tiles, rows: Starts, columns: Starts, operands: Sequence[ir.Value] = ()
    ) -> Tiles:
        """Adds one tile's depth of K, from that group on, of the kernel's own operands or of those."""
        lhs, weights = operands or (self.lhs, self.weights)
        instruction, sums, updated = self.instruction, iter(tiles), []
        a_type = _tile_type(instruction.rows, self.tile_depth, element_of(lhs))
        b_type = _tile_type(self.steps, instruction.lanes * instruction.group, element_of(lhs))
        loaded: list[ir.Value] = []
        for row in rows:
            a = _load(a_type, lhs, [row, step * instruction.group])
            for number, column in enumerate(columns):
                if number == len(loaded):
                    loaded.append(_load(b_type, weights, [0, step, Index(column) * instruction.group]))
                updated.append(self._multiply(a, loaded[number], next(sums)))
        return updated

    def _multiply(self, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        if self.instruction.accumulator == "f32":
            return x86.TileMulFOp(a, b, total).result
        lhs, rhs = self.kernel.activations, self.kernel.encoding.codes
        return x86.TileMulIOp(a, b, total, isZextLhs=lhs.is_unsigned, isZextRhs=rhs.is_unsigned).result

    def _padded(self, start: Index, length: Index) -> tuple[ir.Value, ir.Value]:
        """Copies the ends of both operands, and pads them with zeros. Either's could be NaN, so both need them."""
        group, element, width = self.instruction.group, element_of(self.lhs), self.weights.type.shape[2]
        lhs = allocate([self.kernel.plan.tile[0], self.tile_depth], element)
        weights = allocate([1, self.steps, width], element)
        with loop(0, self.kernel.height) as row:
            present = load_vector(self.lhs, [row.index, start], self.tile_depth, length)
            vector.store(present, lhs, values([row.index, 0]))
        steps = length.ceildiv(group)
        with loop(0, steps) as step:
            present = load_vector(self.weights, [0, start // group + step.index, 0], width)
            vector.store(present, weights, values([0, step.index, 0]))
        with loop(steps, self.steps) as step:
            vector.store(constant(ir.VectorType.get([width], element), 0), weights, values([0, step.index, 0]))
        return lhs, weights


def _tile_type(rows: int, columns: int, element: ir.Type) -> ir.Type:
    return ir.Type.parse(f"!x86.amx.tile<{rows}x{columns}x{element}>")


def _load(type: ir.Type, buffer: ir.Value, place: list[IndexLike]) -> ir.Value:
    return x86.TileLoadOp(type, buffer, values(place)).result
