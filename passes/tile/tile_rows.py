"""Divides the rows of the kernels outside the GEMMs between threads.

    %most  = reduce(%x)                    scf.forall (%thread) {
    %codes = quantize(%x, %most)    ->       scf.for a few rows { reduce(%x[rows]); quantize(%x[rows], ...) }
                                           }

The ops that `group-rows` has put together share one loop, and pass a few rows at a time through L1. What
only they read needs memory for no more than those. A lone op with too few rows is divided by columns.
Ops that are in a GEMM's group become its `gemmc.lazy_rows`, and run in that GEMM's own threads.
"""

from ..core.integers import round_up
from ..dialect.lazy_rows import lazy_rows
from ..dialect.ops import GROUP, GemmOp
from ..ir.annotations import target_of
from ..ir.attributes import read_attribute
from ..ir.base import Pass, erase_dead_ops
from ..ir.buffers import subview
from ..ir.index import Span, blocks, dim, dims
from ..ir.mlir import before, find_all, functions, ir, linalg, memref, refuse, users
from ..ir.ordering import operations_of
from ..ir.rows import divided_axis, threads_for, width_of, works_by_rows
from ..ir.scalars import element_of
from ..ir.structured import axes_of, indexing_maps, scratch, tile
from ..ir.taps import Taps
from ..machine import blocking
from ..machine.instruction import ROW_PADDING
from .tasks import part_of, tasks

_GRANULE = 64  # columns, so that only the last thread's part has a ragged edge
_RAGGED_RUNS = 4  # to a cut, where cuts cannot all fall between runs


class TileRows(Pass, needs_target=True):
    """Divide elementwise kernels and reductions between threads, by rows."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            groups: dict[int, list[ir.OpView]] = {}
            for position, op in enumerate(operations_of(function)):
                if isinstance(op, linalg.GenericOp | linalg.FillOp):
                    groups.setdefault(read_attribute(op, GROUP, -1 - position), []).append(op)
            with_gemms = {read_attribute(op, GROUP, -1) for op in find_all(function, GemmOp)}
            for ops in (ops for ops in groups.values() if works_by_rows(ops[-1])):
                if len(ops[-1].results):
                    raise refuse(ops[-1], "is on tensors; run bufferize first")
                with before(ops[-1]):
                    if read_attribute(ops[-1], GROUP) in with_gemms:
                        _leave_to_gemms(ops)
                    else:
                        _tile(ops, target_of(module).threads)
        erase_dead_ops(module)


def _tile(ops: list[ir.OpView], threads: int) -> None:
    run = list(filter(works_by_rows, ops))
    height, count = dim(run[0].outputs[0], 0), threads_for(run, threads)
    if count.static == 1 and (len(run) == 1 or height.static == 1):
        return
    with tasks(count) as task:
        if divided_axis(run, threads):
            width = dim(run[0].outputs[0], 1)
            for op in ops:
                tile(
                    op,
                    [Span.whole(height), part_of(task.number, count, width.ceildiv(count).round_up(_GRANULE), width)],
                    {},
                )
        else:
            rows = part_of(task.number, count, height.ceildiv(count).round_up(_rows_together(ops)), height)
            (_on_rows if len(run) == 1 else _in_turns)(ops, rows, {})
    for op in ops:
        op.erase()


def _rows_together(ops: list[ir.OpView]) -> int:
    """Returns by how many rows to cut, so that few of a depthwise convolution's runs are cut, and summed twice."""
    found = filter(None, map(Taps.of, ops))
    return max((each.run * (1 if each.windows.is_multiple_of(each.run) else _RAGGED_RUNS) for each in found), default=1)


def _leave_to_gemms(ops: list[ir.OpView]) -> None:
    [whole] = ops[-1].outputs
    height, width = dims(whole)

    def compute(rows: Span) -> ir.Value:
        block = scratch([rows.size, width], element_of(whole), [rows.size, width + ROW_PADDING])
        _in_turns(ops, rows, {whole: block})
        return block

    lazy = lazy_rows(whole.type, height, compute)
    for op in ops:
        op.erase()
    whole.replace_all_uses_with(lazy)
    whole.owner.erase()


def _in_turns(ops: list[ir.OpView], rows: Span, parts: dict[ir.Value, ir.Value]) -> None:
    """Passes a few of those rows at a time through all the ops. `parts` stand for those rows of some buffers."""
    width = width_of(list(filter(works_by_rows, ops))).static or blocking.TYPICAL_SIZE
    with blocks(rows.size, round_up(blocking.rows_in_l1(width), _rows_together(ops))) as few:
        own = {whole: subview(part, [few, None]) for whole, part in parts.items()}
        own |= {
            each: scratch([few.size, dim(each, 1)], element_of(each)) for each in _temporaries(ops) if each not in own
        }
        _on_rows(ops, Span(rows.offset + few.offset, few.size), own)


def _temporaries(ops: list[ir.OpView]) -> list[ir.Value]:
    buffers = dict.fromkeys(each for op in ops for each in op.outputs if isinstance(each.owner, memref.AllocOp))
    return [each for each in buffers if all(user in ops or isinstance(user, memref.DimOp) for user in users(each))]


def _on_rows(ops: list[ir.OpView], rows: Span, own: dict[ir.Value, ir.Value]) -> None:
    def part(whole: ir.Value, axes: list[int | None]) -> ir.Value:
        if whole in own or 0 not in axes:
            return own.get(whole, whole)
        return subview(whole, [rows if axis == 0 else None for axis in axes])

    for op in ops:
        tile(op, [rows, Span.whole(0)], dict(enumerate(map(part, op.operands, map(axes_of, indexing_maps(op))))))
