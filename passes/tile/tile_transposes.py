"""Divides each transpose that stands alone between threads, and into strips that stay in cache.

    %y = transpose(%x : tensor<?x3136x64xf32>)

    scf.forall (%thread) { scf.for a strip of its columns { %y[:, :, strip] = transpose(%x[:, strip, :]) } }

Threads share the longer side, which for an image is its pixels. `lower-transpose` reads a few columns from every row
of its source before it goes on to the next few, so a strip must have no more rows than L1 can keep.
"""

import math

from ..ir.annotations import target_of
from ..ir.base import Pass, erase_dead_ops
from ..ir.buffers import require_buffers
from ..ir.index import Index, Span, blocks, dims, loop
from ..ir.mlir import functions, instead_of, ir
from ..ir.ordering import operations_of
from ..ir.structured import is_lone_transpose, tile
from ..machine import blocking
from .tasks import part_of, tasks

_STRIP = 64  # rows of the source
_GRANULE = 16  # so that only the last thread's part has a ragged edge


class TileTransposes(Pass, needs_target=True):
    """Divide transposes outside the GEMMs between threads, and into strips."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            for op in filter(is_lone_transpose, operations_of(function)):
                require_buffers(op)
                with instead_of(op):
                    _tile(op, target_of(module).threads)
        erase_dead_ops(module)


def _tile(op: ir.OpView, threads: int) -> None:
    spans = list(map(Span.whole, sizes := dims(op.outputs[0])))
    work = Index.product(sizes) // blocking.ELEMENTWISE_GRAIN
    count = work.min(threads).max(1) if threads > 1 else Index(1)
    side = max((1, 2), key=lambda axis: sizes[axis].static or math.inf)
    with tasks(count) as task:
        spans[side] = part_of(task.number, count, sizes[side].ceildiv(count).round_up(_GRANULE), sizes[side])
        batch, rows, columns = spans
        with loop(0, batch.size) as matrix, blocks(columns.size, _STRIP) as strip:
            tile(op, [Span(matrix.index, Index(1)), rows, Span(columns.offset + strip.offset, strip.size)], {})
