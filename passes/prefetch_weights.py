"""Fetches the next block of weights while the row tiles work through this one.

    scf.for %tile = 0 to %tiles {               scf.for %tile = 0 to %tiles {
      scf.for %k { vector.load %panel }   ->      scf.for %k {
    }                                               memref.prefetch %panel[end + (%tile * K + %k) / %tiles]
                                                    vector.load %panel

Otherwise the first row tile waits for memory and the others leave it idle, and a few dozen rows
cost the sum of the two times, not the greater. Packed weights are contiguous, so the next block
begins where this one ends; a prefetch past the last one is harmless.
"""

from dataclasses import dataclass

from .support.base import Pass, option
from .support.buffers import root_of
from .support.gemm import K_STEPS, ROW_TILES
from .support.index import Index, dim, select, values
from .support.mlir import (
    ancestors,
    before,
    body_of,
    bytes_of,
    find_all,
    ir,
    is_marked,
    memref,
    read_attribute,
    scf,
    vector,
)
from .support.structured import element_of

_LINE = 64
_INTO_L2 = 2


@dataclass(frozen=True)
class PrefetchWeights(Pass):
    """Spread the prefetch of the next block of packed weights over the row tiles."""

    lines: int | None = option("x", 16)

    def run(self, module: ir.Module) -> None:
        for k_loop in find_all(module, scf.ForOp):
            row_loop = next((op for op in ancestors(k_loop) if is_marked(op, ROW_TILES)), None)
            if is_marked(k_loop, K_STEPS) and row_loop is not None:
                panel = find_all(k_loop, vector.LoadOp)[0].base
                # Weights that were packed just now are in cache already.
                if not isinstance(root_of(panel).owner, memref.AllocOp):
                    _prefetch(k_loop, row_loop, panel, self.lines or 2)


def _prefetch(k_loop: scf.ForOp, row_loop: scf.ForOp, panel: ir.Value, most: int) -> None:
    step, unroll = panel.type.shape[2], read_attribute(k_loop, K_STEPS)
    count = max(step * unroll * bytes_of(element_of(panel)) // _LINE * most // 4, 1)
    with before(k_loop):
        tiles, size = Index(row_loop.upperBound), dim(panel, 1) * step
        alone = tiles.at_most(1)
        start = select(alone, 0, size + Index(row_loop.induction_variable) * size // tiles)
        stride = Index(step * unroll).ceildiv(tiles)
        starts = [start + stride * part // count for part in range(count)]
    with before(body_of(k_loop).operations[0]):
        progress = Index(k_loop.induction_variable) * stride
        for first in starts:
            memref.prefetch(panel, values([0, 0, first + progress]), False, _INTO_L2, True)
