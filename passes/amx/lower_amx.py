"""Writes the micro-kernel for Intel's matrix unit: a register tile as 2x2 tiles of sums.

                                                  %c:4 = scf.for %k, by 32 iter_args(x86.amx.tile_zero) {
    gemmc.micro_kernel(%a, %b, %sums)               %a0, %a1 = x86.amx.tile_load %a[0 and 16, %k]
                                         ->         %b0, %b1 = x86.amx.tile_load %b[%k, 0 and 16]
                                                    x86.amx.tile_mulf %a_i, %b_j, %c_ij
                                                  }
                                                  x86.amx.tile_store %sums, %c_ij

The shapes of the tiles never change, since a new configuration is slow and clears them all. So:

- Missing rows are read from the slack in the activations' buffer, and their sums are dropped on
  the way through a buffer of full size. Up to 16 rows use only the upper two tiles.
- Missing columns are the zeros that pad the packed weights.
- What is left of K is copied, from both operands, into tiles' worth of zeros.

If it sums K in blocks, each block's sums go through that buffer to the rescale.
"""

from ..core.integers import ceildiv
from ..dialect.micro_kernel import MicroKernel
from ..ir.attributes import mark
from ..ir.base import Pass
from ..ir.buffers import load_vector, merge_inner_axes, root_of
from ..ir.index import Index, IndexLike, branch, dim, loop, select, values
from ..ir.mlir import DYNAMIC, arith, instead_of, ir, memref, refuse, scf, vector, x86
from ..ir.scalars import add, constant, element_of
from ..vector.prefetching import fetching_loop
from ..vector.rescaling import Rescaler

ON_TILES = "gemmc.on_tiles"  # on the region that holds a matrix unit's micro-kernel

Tiles = list[ir.Value]  # of sums, row by row


class LowerAmx(Pass):
    """Lower each register tile that is planned for AMX to upstream's tile ops."""

    def run(self, module: ir.Module) -> None:
        for kernel in (kernel for kernel in MicroKernel.all_in(module) if kernel.plan.instruction.on_tiles):
            with instead_of(kernel.op):
                _TileKernel(kernel).emit()


class _TileKernel:
    def __init__(self, kernel: MicroKernel) -> None:
        instruction = self.instruction = kernel.plan.instruction
        if kernel.encoding.codes.type != instruction.operand:
            raise refuse(kernel.op, f"has weights that are not {instruction.operand}; run decode-panels first")
        if not isinstance(root_of(kernel.lhs).owner, memref.AllocOp):
            raise refuse(kernel.op, "has activations with no room for whole tiles; run split-few-rows first")
        self.kernel, self.lhs, self.sums, self.block = kernel, kernel.lhs, kernel.sums, kernel.block
        self.height, self.depth, self.columns = kernel.height, kernel.depth, kernel.columns
        self.starts_at_zero, self.sum_type = not kernel.accumulates, ir.Type.parse(instruction.accumulator)
        # A tile's steps of K must not cross the end of a block.
        in_block = (self.block or 0) // instruction.group
        self.steps = next(count for count in range(instruction.depth, 0, -1) if in_block % count == 0)
        self.tile_depth = self.steps * instruction.group

    def emit(self) -> None:
        self.weights = merge_inner_axes(self.kernel.panel)
        self.staged = _buffer(list(self.kernel.plan.tile), self.sum_type)
        rescale = self.kernel.op.rescale, self.kernel.parameters
        self.rescaler = Rescaler(*rescale, self.instruction.lanes) if self.block else None
        region = mark(scf.ExecuteRegionOp([], no_inline=True), ON_TILES)
        with ir.InsertionPoint(region.region.blocks.append()):
            most = ceildiv(self.kernel.tallest, self.instruction.rows)
            self._emit_from(1 if self.height.static is None else most, most)
            scf.YieldOp([])

    def _emit_from(self, count: int, most: int) -> None:
        """Emits a kernel for each number of tiles in height from `count` on."""
        rows = range(0, count * self.instruction.rows, self.instruction.rows)
        if count >= most:
            self._emit(rows)
            return
        branch(self.height.at_most(rows.stop), lambda: self._emit(rows), lambda: self._emit_from(count + 1, most))

    def _emit(self, rows: range) -> None:
        if self.rescaler and self.block:
            self._sum_blocks(self.rescaler, self.block, rows)
            return
        is_whole = Index(rows.stop).at_most(self.height)
        home = arith.select(is_whole, _any_strides(self.sums), _any_strides(self.staged))
        staged_rows = select(is_whole, 0, self.height)
        if not self.starts_at_zero:
            _copy_rows(self.sums, self.staged, staged_rows, self.instruction.lanes)
        tiles = self._start(rows, None if self.starts_at_zero else home)
        self._store(self._sum(Index(0), self.depth, tiles, rows), home, rows)
        _copy_rows(self.staged, self.sums, staged_rows, self.instruction.lanes)

    def _sum_blocks(self, rescaler: Rescaler, block: int, rows: range) -> None:
        lanes = self.instruction.lanes
        if self.starts_at_zero:
            _zero_rows(self.sums, self.height, lanes)
        with loop(0, self.depth.ceildiv(block)) as blocks:
            start = blocks.index * block
            depth = Index(block) if self.depth.is_multiple_of(block) else (self.depth - start).min(block)
            self._store(self._sum(start, depth, self._start(rows, None), rows), self.staged, rows)
            known = rescaler.by_column(blocks.index, self.columns)
            with loop(0, self.height) as row:
                for column in self.columns:
                    place = row.index, column
                    part, total = (load_vector(buffer, place, lanes) for buffer in (self.staged, self.sums))
                    for addend in rescaler.starts(blocks.index, [place]) or []:
                        part = add(part, addend)
                    vector.store(rescaler.apply(blocks.index, place, part, total, known), self.sums, values(place))

    def _start(self, rows: range, earlier: ir.Value | None) -> Tiles:
        type = _tile_type(self.instruction.rows, self.instruction.lanes, self.sum_type)
        corners: list[list[IndexLike]] = [[row, column] for row in rows for column in self.columns]
        return [x86.TileZeroOp(type).result if earlier is None else _load(type, earlier, at) for at in corners]

    def _store(self, tiles: Tiles, buffer: ir.Value, rows: range) -> None:
        for tile, place in zip(tiles, ((row, column) for row in rows for column in self.columns), strict=True):
            x86.TileStoreOp(buffer, values(place), tile)

    def _sum(self, start: Index, depth: Index, tiles: Tiles, rows: range) -> Tiles:
        group, whole = self.instruction.group, depth.round_down(self.tile_depth)
        first = start // group
        if self.block:
            main_loop = loop(first, first + whole // group, self.steps, tiles)
        else:
            per_trip = self.kernel.ahead_in(self.steps)
            main_loop = fetching_loop(whole // group, self.steps, tiles, self.kernel.ahead, per_trip, streams=2)
        with main_loop as main:
            main.carried = self._step(self.lhs, self.weights, main.index, main.carried, rows)
        if depth.is_multiple_of(self.tile_depth):
            return main.carried
        # A loop of one trip or none. LLVM needs the shape of a tile to be defined where its branches meet.
        with loop(0, (depth - whole).min(1), carried=main.carried) as tail:
            tail.carried = self._step(*self._padded(start + whole, depth - whole), Index(0), tail.carried, rows)
        return tail.carried

    def _step(self, lhs: ir.Value, weights: ir.Value, step: Index, tiles: Tiles, rows: range) -> Tiles:
        instruction, element, sums, updated = self.instruction, element_of(lhs), iter(tiles), []
        a_type = _tile_type(instruction.rows, self.tile_depth, element)
        b_type = _tile_type(self.steps, instruction.lanes * instruction.group, element)
        loaded: dict[int, ir.Value] = {}
        for row in rows:
            a = _load(a_type, lhs, [row, step * instruction.group])
            for column in self.columns:
                if column not in loaded:
                    loaded[column] = _load(b_type, weights, [0, step, column * instruction.group])
                updated.append(self._multiply(a, loaded[column], next(sums)))
        return updated

    def _multiply(self, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        if self.instruction.accumulator == "f32":
            return x86.TileMulFOp(a, b, total).result
        lhs, rhs = self.kernel.activations, self.kernel.encoding.codes
        return x86.TileMulIOp(a, b, total, isZextLhs=lhs.is_unsigned, isZextRhs=rhs.is_unsigned).result

    def _padded(self, start: Index, length: Index) -> tuple[ir.Value, ir.Value]:
        """Copies the ends of both operands, and pads them with zeros. Either's could be NaN, so both need them."""
        group, element, width = self.instruction.group, element_of(self.lhs), self.weights.type.shape[2]
        lhs = _buffer([self.kernel.plan.tile[0], self.tile_depth], element)
        weights = _buffer([1, self.steps, width], element)
        with loop(0, self.height) as row:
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


def _buffer(shape: list[int], element: ir.Type) -> ir.Value:
    return memref.alloc(ir.MemRefType.get(shape, element), [], [])


def _any_strides(matrix: ir.Value) -> ir.Value:
    anywhere = ir.StridedLayoutAttr.get(DYNAMIC, [DYNAMIC, 1])
    return memref.cast(ir.MemRefType.get([DYNAMIC, DYNAMIC], element_of(matrix), anywhere), matrix)


def _copy_rows(source: ir.Value, destination: ir.Value, count: Index, lanes: int) -> None:
    with loop(0, count) as row, loop(0, dim(source, 1), lanes) as column:
        place = [row.index, column.index]
        vector.store(load_vector(source, place, lanes), destination, values(place))


def _zero_rows(matrix: ir.Value, count: Index, lanes: int) -> None:
    with loop(0, count) as row, loop(0, dim(matrix, 1), lanes) as column:
        zero = constant(ir.VectorType.get([lanes], element_of(matrix)), 0)
        vector.store(zero, matrix, values([row.index, column.index]))
