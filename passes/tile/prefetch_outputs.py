"""Asks for the lines that a register tile will be stored to, before its sums are computed.

    contraction ins(%x, %panel) outs(%sums)            scf.for %row { memref.prefetch %y[%row], write }
    epilogue ins(%sums) outs(%y)                 ->    contraction ins(%x, %panel) outs(%sums)
                                                       epilogue ins(%sums) outs(%y)

Tiles go down a column of the output, a few lines from each row, which no hardware prefetcher follows.
Where K is short, as in attention's scores, the stores would wait as long as the sums took. The same goes for
the loads of a residual.
"""

from dataclasses import dataclass

from ..dialect.gemm import EPILOGUE, contractions
from ..ir.base import Pass
from ..ir.buffers import require_buffers
from ..ir.index import dim, loop, values
from ..ir.mlir import before, bytes_of, ir, is_marked, memref
from ..ir.ordering import move_up
from ..ir.scalars import element_of
from ..ir.structured import indexing_maps

_LINE = 64
_INTO_L1 = 3
_WIDEST_TILE = 512  # bytes


@dataclass(frozen=True)
class PrefetchOutputs(Pass):
    """Prefetch each register tile's part of the output, and of a residual, ahead of its micro-kernel."""

    def run(self, module: ir.Module) -> None:
        for contraction in contractions(module):
            require_buffers(contraction)
            block = list(contraction.operation.block.operations)
            later = block[block.index(contraction) + 1 :]
            epilogue = next((op for op in later if is_marked(op, EPILOGUE)), None)
            if epilogue is None:
                continue
            for position, tile in enumerate(epilogue.operands):
                if position and indexing_maps(epilogue)[position] == ir.AffineMap.get_identity(2):
                    move_up(tile, contraction)
                    with before(contraction):
                        _ask_for(tile, is_written=position >= len(epilogue.inputs))


def _ask_for(tile: ir.Value, is_written: bool) -> None:
    size = bytes_of(element_of(tile))
    width = min(dim(tile, 1).upper_bound or _WIDEST_TILE, _WIDEST_TILE // size)
    with loop(0, dim(tile, 0)) as row:
        for column in range(0, width, _LINE // size):
            memref.prefetch(tile, values([row.index, column]), is_written, _INTO_L1, True)
