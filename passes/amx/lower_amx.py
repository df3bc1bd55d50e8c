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

`rescaled_tiles.py` has the kernel that sums K in blocks.
"""

from collections.abc import Callable
from functools import partial

from ..core.integers import ceildiv
from ..dialect.micro_kernel import MicroKernel
from ..ir.attributes import mark
from ..ir.base import Pass
from ..ir.buffers import allocate, load_vector, root_of
from ..ir.index import Index, branch, loop, select, values
from ..ir.mlir import DYNAMIC, arith, instead_of, ir, memref, refuse, scf, vector
from ..ir.scalars import element_of
from .rescaled_tiles import RescaledTiles
from .tile_products import TileProducts

ON_TILES = "gemmc.on_tiles"  # on the region that holds a matrix unit's micro-kernel


class LowerAmx(Pass):
    """Lower each register tile that is planned for AMX to upstream's tile ops."""

    def run(self, module: ir.Module) -> None:
        for kernel in (kernel for kernel in MicroKernel.all_in(module) if kernel.plan.instruction.on_tiles):
            with instead_of(kernel.op):
                _lower(kernel)


def _lower(kernel: MicroKernel) -> None:
    operand = kernel.plan.instruction.operand
    if kernel.encoding.codes.type != operand:
        raise refuse(kernel.op, f"has weights that are not {operand}; run decode-panels first")
    if not isinstance(root_of(kernel.lhs).owner, memref.AllocOp):
        raise refuse(kernel.op, "has activations with no room for whole tiles; run split-few-rows first")
    products, (rows, columns) = TileProducts(kernel), kernel.plan.tile
    staged = allocate([rows, max(columns, 2 * kernel.plan.instruction.lanes)], products.sum_type)
    region = mark(scf.ExecuteRegionOp([], no_inline=True), ON_TILES)
    with ir.InsertionPoint(region.region.blocks.append()):
        if not kernel.block:
            _for_each_height(kernel, partial(_plain, products, staged))
        elif kernel.block == products.tile_depth and kernel.tallest >= products.instruction.rows:
            RescaledTiles(products, staged).emit_overlapped()
        else:
            _for_each_height(kernel, RescaledTiles(products, staged).emit_in_turns)
        scf.YieldOp([])


def _for_each_height(kernel: MicroKernel, emit: Callable[[range], None], count: int = 1) -> None:
    """Emits a kernel for each number of tiles in height from `count` on. `emit` takes their first rows."""
    height = kernel.plan.instruction.rows
    most = ceildiv(kernel.tallest, height)
    rows = range(0, (count if kernel.height.static is None else most) * height, height)
    if len(rows) >= most:
        emit(rows)
        return
    branch(kernel.height.at_most(rows.stop), lambda: emit(rows), lambda: _for_each_height(kernel, emit, count + 1))


def _plain(products: TileProducts, staged: ir.Value, rows: range) -> None:
    kernel = products.kernel
    is_whole, columns = Index(rows.stop).at_most(kernel.height), kernel.columns
    home = arith.select(is_whole, _any_strides(kernel.sums), _any_strides(staged))
    staged_rows = select(is_whole, 0, kernel.height)
    if kernel.accumulates:
        _copy_rows(kernel.sums, staged, staged_rows, columns)
    tiles = products.start(rows, columns, home if kernel.accumulates else None)
    products.store(products.sum(Index(0), kernel.depth, tiles, rows, columns, products.fetcher()), home, rows, columns)
    _copy_rows(staged, kernel.sums, staged_rows, columns)


def _any_strides(matrix: ir.Value) -> ir.Value:
    anywhere = ir.StridedLayoutAttr.get(DYNAMIC, [DYNAMIC, 1])
    return memref.cast(ir.MemRefType.get([DYNAMIC, DYNAMIC], element_of(matrix), anywhere), matrix)


def _copy_rows(source: ir.Value, destination: ir.Value, count: Index, columns: range) -> None:
    with loop(0, count) as row, loop(0, columns.stop, columns.step) as column:
        place = [row.index, column.index]
        vector.store(load_vector(source, place, columns.step), destination, values(place))
