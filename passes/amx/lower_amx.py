"""Writes the micro-kernel for Intel's matrix unit: a register tile of a contraction as 2x2 tiles of sums.

    linalg.fill outs(%sums)                       %c:4 = scf.for %k, by 32 iter_args(x86.amx.tile_zero) {
    linalg.generic ins(%a, %b) outs(%sums)          %a0, %a1 = x86.amx.tile_load %a[0 and 16, %k]
                                         ->         %b0, %b1 = x86.amx.tile_load %b[%k, 0 and 16]
                                                    x86.amx.tile_mulf %a_i, %b_j, %c_ij
                                                  }
                                                  x86.amx.tile_store %sums, %c_ij

The shapes of the tiles never change, since a new configuration is slow and clears them all. So:

- Missing rows are read from the slack in the activations' buffer, and their sums are dropped on
  the way through a buffer of full size. Up to 16 rows use only the upper two tiles.
- Missing columns are the zeros that pad the packed weights.
- What is left of K is copied, from both operands, into tiles' worth of zeros.

If the contraction sums K in blocks, each block's sums go through that buffer to the rescale.
"""

from dataclasses import dataclass

from ..core.integers import ceildiv
from ..dialect.gemm import K_STEPS, ON_TILES, Plan, contractions
from ..dialect.micro_kernel import RegisterTile
from ..ir.base import Pass
from ..ir.buffers import load_vector, merge_inner_axes, root_of
from ..ir.index import Index, IndexLike, dim, loop, select, values
from ..ir.mlir import DYNAMIC, arith, before, constant, ir, mark, memref, refuse, scf, to_attribute, vector, x86
from ..ir.scalars import add, element_of
from ..vector.rescaling import Rescaler

Tiles = list[ir.Value]  # of sums, row by row


@dataclass(frozen=True)
class LowerAmx(Pass):
    """Lower each register tile that is planned for AMX to upstream's tile ops."""

    def run(self, module: ir.Module) -> None:
        for op in contractions(module):
            if (plan := Plan.of(op)) and plan.instruction.on_tiles:
                kernel = _TileKernel(op)
                with before(kernel.summing):
                    kernel.emit()
                kernel.erase()


class _TileKernel(RegisterTile):
    def __init__(self, op: ir.OpView) -> None:
        super().__init__(op)
        instruction, buffer = self.instruction, root_of(self.lhs)
        if self.formats[1].type != instruction.operand:
            raise refuse(op, f"has weights that are not {instruction.operand}; run decode-panels first")
        if not isinstance(buffer.owner, memref.AllocOp):
            raise refuse(op, "has activations with no room for whole tiles; run split-few-rows first")
        # A tile's steps of K must not cross the end of a block.
        in_block = (self.block or 0) // instruction.group
        self.steps = next(count for count in range(instruction.depth, 0, -1) if in_block % count == 0)
        self.tile_depth = self.steps * instruction.group

    def emit(self) -> None:
        self.weights = merge_inner_axes(self.panel)
        self.staged = _buffer([self.full_height, self.layout.columns], element_of(self.partial))
        self.rescaler = Rescaler(self.summing, self.instruction.lanes) if self.block else None
        region = mark(scf.ExecuteRegionOp([], no_inline=True), ON_TILES)
        with ir.InsertionPoint(region.region.blocks.append()):
            most = ceildiv(self.tallest, self.instruction.rows)
            self._emit_from(1 if self.height.static is None else most, most)
            scf.YieldOp([])

    def _emit_from(self, count: int, most: int) -> None:
        """A kernel for each number of tiles in height from `count` on."""
        rows = range(0, count * self.instruction.rows, self.instruction.rows)
        if count >= most:
            self._emit(rows)
            return
        branch = scf.IfOp(self.height.at_most(rows.stop), has_else=True)
        with ir.InsertionPoint(branch.then_block):
            self._emit(rows)
            scf.YieldOp([])
        with ir.InsertionPoint(branch.else_block):
            self._emit_from(count + 1, most)
            scf.YieldOp([])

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
        type = _tile_type(self.instruction.rows, self.instruction.lanes, element_of(self.partial))
        return [
            x86.TileZeroOp(type).result if earlier is None else _load(type, earlier, [row, column])
            for row in rows
            for column in self.columns
        ]

    def _store(self, tiles: Tiles, buffer: ir.Value, rows: range) -> None:
        for tile, place in zip(tiles, ((row, column) for row in rows for column in self.columns), strict=True):
            x86.TileStoreOp(buffer, values(place), tile)

    def _sum(self, start: Index, depth: Index, tiles: Tiles, rows: range) -> Tiles:
        group, whole = self.instruction.group, depth.round_down(self.tile_depth)
        first = start // group
        with loop(first, first + whole // group, self.steps, tiles) as main:
            main.carried = self._step(self.lhs, self.weights, main.index, main.carried, rows)
        if main.op and not self.block:
            main.op.attributes[K_STEPS] = to_attribute(self.steps)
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
        lhs, rhs = self.formats
        return x86.TileMulIOp(a, b, total, isZextLhs=lhs.is_unsigned, isZextRhs=rhs.is_unsigned).result

    def _padded(self, start: Index, length: Index) -> tuple[ir.Value, ir.Value]:
        """Both operands from `start` to their end, then zeros. Either's could be NaN, so both need them."""
        group, element, width = self.instruction.group, element_of(self.lhs), self.weights.type.shape[2]
        lhs, weights = _buffer([self.full_height, self.tile_depth], element), _buffer([1, self.steps, width], element)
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
