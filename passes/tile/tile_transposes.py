"""Divides each transpose that stands alone between threads, and into strips that stay in cache.

    %y = transpose(%x : tensor<?x3136x64xf32>)

    scf.forall (%thread) { scf.for a strip of its columns { %y[:, :, strip] = transpose(%x[:, strip, :]) } }

Threads share the longer side, which for an image is its pixels. `lower-transpose` reads a few columns from every row
of its source before it goes on to the next few, so a strip must have no more rows than L1 can keep.
"""

import math
from dataclasses import dataclass

from ..core.signature import PREPARE
from ..ir.annotations import target_of
from ..ir.base import Pass, remark
from ..ir.index import Index, Span, blocks, dims, loop
from ..ir.mlir import before, erase_dead_ops, functions, ir, is_marked, refuse, replace, source_name
from ..ir.ordering import operations_of
from ..ir.structured import DECODE, extract, indexing_maps, insert, swaps_last_axes, tile
from ..machine import blocking
from .tasks import part_of, tasks

_STRIP = 64  # rows of the source
_GRANULE = 16  # so that only the last thread's part has a ragged edge


@dataclass(frozen=True)
class TileTransposes(Pass):
    """Divide transposes outside the GEMMs between threads, and into strips."""

    needs_target = True

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            for op in operations_of(function):
                if swaps_last_axes(op) and indexing_maps(op)[0].n_dims == 3 and not is_marked(op, DECODE):
                    if not op.results:
                        raise refuse(op, "is on memrefs; this pass runs before bufferize")
                    if function.sym_name.value != PREPARE:
                        remark(None, "unfused", source_name(op))
                    with before(op):
                        replace(op, [_in_parallel(op, target_of(module).threads)])
        erase_dead_ops(module)


def _in_parallel(op: ir.OpView, threads: int) -> ir.Value:
    [output] = op.outputs
    spans = list(map(Span.whole, sizes := dims(output)))
    work = math.prod(sizes, start=Index(1)) // blocking.ELEMENTWISE_GRAIN
    if threads == 1 or (count := work.min(threads).max(1)).static == 1:
        return _in_strips(op, spans, output)
    side = max((1, 2), key=lambda axis: sizes[axis].static or math.inf)
    with tasks(count, [output]) as task:
        spans[side] = part_of(task.number, count, sizes[side].ceildiv(count).round_up(_GRANULE), sizes[side])
        task.parts.append((_in_strips(op, spans, extract(task.outputs[0], spans)), spans))
    return task.outputs[0]


def _in_strips(op: ir.OpView, spans: list[Span], output: ir.Value) -> ir.Value:
    """`output` is the part that holds `spans`."""
    batch, rows, columns = spans
    with loop(0, batch.size, carried=[output]) as matrices:
        with blocks(columns.size, _STRIP, matrices.carried) as (strip, strips):
            matrix, [whole] = Span(matrices.index, Index(1)), strips.carried
            place = [matrix, Span.whole(rows.size), strip]
            part = tile(op, [matrix, rows, Span(columns.offset + strip.offset, strip.size)], {1: extract(whole, place)})
            strips.carried = [insert(part.result, whole, place)]
        matrices.carried = strips.carried
    return matrices.carried[0]
