"""Cuts each cache block into the tiles whose sums fit in registers.

    %y = gemm(%x, %w)

    scf.for columns, by Nr {
      %panel = decode(%w[columns])
      scf.for %tile = 0 to ceildiv(M, Mr) { %y[rows, columns] = gemm(%x[rows], %panel) }
    }

A panel of weights is reused for all the rows before the next is touched. Rows are divided evenly:
8 rows in tiles of up to 6 are 4 + 4, which loads less for each multiply than 6 + 2.
"""

from dataclasses import dataclass

from ..dialect.gemm import PANELS, ROW_TILES, Gemm, contractions
from ..ir.base import Pass
from ..ir.index import Span, blocks, loop
from ..ir.mlir import before, erase_dead_ops, ir, mark, replace
from ..ir.structured import extract, insert


@dataclass(frozen=True)
class TileRegisters(Pass):
    """Tile each contraction down to the register tile that select-instruction chose."""

    def run(self, module: ir.Module) -> None:
        for contraction in contractions(module):
            gemm = Gemm(contraction)
            with before(gemm.last):
                _tile(gemm)
        erase_dead_ops(module)


def _tile(gemm: Gemm) -> None:
    plan = gemm.require_plan()
    mr, nr = plan.tile
    m, n, k = gemm.extents()
    depth = Span.whole(k)
    count = m.ceildiv(mr)
    height = m.ceildiv(count.max(1)).round_up(plan.instruction.rows).min(mr)
    lhs = gemm.lhs(Span.whole(m), depth)
    with blocks(n, nr, gemm.destinations) as (columns, column_loop):
        panel = gemm.rhs(columns, depth)
        with loop(0, count, carried=column_loop.carried) as row_loop:
            top = row_loop.index * height
            rows = Span(top, height if m.is_multiple_of(height) else height.min(m - top))
            start = gemm.start(rows, columns, row_loop.carried)
            sums = gemm.accumulate([rows, columns, depth], extract(lhs, [rows, depth]), panel, start)
            stored = gemm.stored(rows, columns)
            parts = gemm.finish(sums, stored, row_loop.carried, {})
            row_loop.carried = [
                insert(part, whole, stored) for part, whole in zip(parts, row_loop.carried, strict=True)
            ]
        if row_loop.op:
            mark(row_loop.op, ROW_TILES)
        column_loop.carried = row_loop.carried
    if column_loop.op:
        mark(column_loop.op, PANELS)
    replace(gemm.last, column_loop.carried)
