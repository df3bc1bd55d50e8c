"""Divides the rows of the kernels outside the GEMMs between threads.

    %most  = reduce(%x)                    scf.forall (%thread) {
    %codes = quantize(%x, %most)    ->       scf.for a few rows { reduce(%x[rows]); quantize(%x[rows], ...) }
                                           }

The ops that `group-rows` has put together share one loop, and pass a few rows at a time through L1.
"""

from ..dialect.ops import GROUP
from ..ir.annotations import target_of
from ..ir.attributes import read_attribute
from ..ir.base import Pass, erase_dead_ops
from ..ir.buffers import subview
from ..ir.index import Span, blocks, dim
from ..ir.mlir import before, functions, ir, linalg, refuse
from ..ir.ordering import operations_of
from ..ir.rows import threads_for, width_of, works_by_rows
from ..ir.structured import axes_of, indexing_maps, tile
from ..machine import blocking
from .tasks import part_of, tasks


class TileRows(Pass, needs_target=True):
    """Divide elementwise kernels and reductions between threads, by rows."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            groups: dict[int, list[ir.OpView]] = {}
            for position, op in enumerate(operations_of(function)):
                if isinstance(op, linalg.GenericOp | linalg.FillOp):
                    groups.setdefault(read_attribute(op, GROUP, -1 - position), []).append(op)
            for ops in (ops for ops in groups.values() if works_by_rows(ops[-1])):
                if len(ops[-1].results):
                    raise refuse(ops[-1], "is on tensors; run bufferize first")
                with before(ops[-1]):
                    _tile(ops, target_of(module).threads)
        erase_dead_ops(module)


def _tile(ops: list[ir.OpView], threads: int) -> None:
    run = list(filter(works_by_rows, ops))
    height, count = dim(run[0].outputs[0], 0), threads_for(run, threads)
    if height.static == 1 or (count.static == 1 and len(run) == 1):
        return
    with tasks(count) as task:
        rows = part_of(task.number, count, height.ceildiv(count), height)
        if len(run) == 1:
            _on_rows(ops, rows)
        else:
            with blocks(rows.size, blocking.rows_in_l1(width_of(run).static or blocking.TYPICAL_SIZE)) as few:
                _on_rows(ops, Span(rows.offset + few.offset, few.size))
    for op in ops:
        op.erase()


def _on_rows(ops: list[ir.OpView], rows: Span) -> None:
    for op in ops:
        walks = zip(op.operands, map(axes_of, indexing_maps(op)), strict=True)
        parts = (subview(x, [rows if axis == 0 else None for axis in axes]) if 0 in axes else x for x, axes in walks)
        tile(op, [rows, Span.whole(0)], dict(enumerate(parts)))
