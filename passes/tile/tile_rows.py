"""Divides the rows of the kernels outside the GEMMs between threads.

    %most  = reduce(%x)                    scf.forall (%thread) {
    %codes = quantize(%x, %most)    ->       scf.for a few rows { reduce(%x[rows]); quantize(%x[rows], ...) }
                                           }

Kernels that walk the same rows share one loop, so that a quantizer wakes the threads once
and finds its rows still in cache.
"""

from dataclasses import dataclass

from ..core.limits import MAX_DIMENSION
from ..core.signature import PREPARE
from ..dialect.gemm import EPILOGUE
from ..ir.annotations import target_of
from ..ir.base import Pass, remark
from ..ir.index import Index, Span, blocks, dim
from ..ir.mlir import (
    before,
    captured_values,
    erase_dead_ops,
    functions,
    ir,
    is_marked,
    linalg,
    mark,
    replace,
    source_name,
)
from ..ir.ordering import blocks_of
from ..ir.structured import DECODE, axes_of, blocks_in, extract, indexing_maps, insert, is_zero_fill, tile, zeros
from ..machine import blocking
from .tasks import BY_ROWS, part_of, tasks

Run = list[linalg.GenericOp]


@dataclass(frozen=True)
class TileRows(Pass):
    """Divide elementwise kernels and reductions between threads, by rows."""

    needs_target = True

    def run(self, module: ir.Module) -> None:
        threads = target_of(module).threads
        for function in functions(module):
            for run in [run for block in blocks_of(function) for run in _runs(block)]:
                if function.sym_name.value != PREPARE:
                    remark(None, "unfused", ", ".join(dict.fromkeys(map(source_name, run))))
                with before(run[-1]):
                    _tile(run, threads)
        erase_dead_ops(module)


def _works_by_rows(op: ir.OpView) -> bool:
    if not isinstance(op, linalg.GenericOp) or not len(op.results) or is_marked(op, EPILOGUE) or is_marked(op, DECODE):
        return False
    maps = indexing_maps(op)
    writes_rows = all(axes_of(map)[:1] == [0] and len(map.results) == 2 for map in maps[len(op.inputs) :])
    return maps[0].n_dims == 2 and writes_rows and all(block.loop != 0 for block in blocks_in(*maps))


def _runs(block: ir.Block) -> list[Run]:
    """A run moves down to its last op, so it ends where anything else needs one of its results."""
    runs: list[Run] = []
    results: set[ir.Value] = set()
    same_rows: set[ir.Value] = set()  # what the open run walks by rows
    for op in block.operations:
        if not _works_by_rows(op):
            if results.intersection((*op.operands, *captured_values(op))):
                results, same_rows = set(), set()
            continue
        reads = list(zip(op.inputs, indexing_maps(op), strict=False))
        by_rows = {operand for operand, map in reads if axes_of(map)[:1] == [0]}
        otherwise = (*(operand for operand, map in reads if axes_of(map)[:1] != [0]), *op.outputs, *captured_values(op))
        if not by_rows & same_rows or results.intersection(otherwise):
            runs.append([])
            results, same_rows = set(), set()
        runs[-1].append(op)
        results.update(op.results)
        same_rows.update(by_rows, op.results)
    return runs


def _tile(run: Run, threads: int) -> None:
    height, width = dim(run[0].outputs[0], 0), _width(run)
    count = (height * width // blocking.ELEMENTWISE_GRAIN).min(height).min(threads).max(1) if threads > 1 else Index(1)
    if height.static == 1 or (count.static == 1 and len(run) == 1):
        return
    outputs = [output.owner.outputs[0] if is_zero_fill(output.owner) else output for op in run for output in op.outputs]
    if count.static == 1:
        results = _in_turn(run, Span.whole(height), width, outputs)
    else:
        with tasks(count, outputs) as task:
            rows = part_of(task.number, count, height.ceildiv(count), height)
            mine = [_spans(whole, 0, rows) for whole in outputs]
            shares = list(map(extract, task.outputs, mine))
            task.parts += zip(_in_turn(run, rows, width, shares), mine, strict=True)
        results = task.outputs
        mark(results[0].owner, BY_ROWS)
    for op in reversed(run):
        replace(op, [results.pop() for _ in op.results][::-1])


def _width(run: Run) -> Index:
    widths = (
        dim(operand, axes_of(map).index(1))
        for op in run
        for operand, map in zip(op.operands, indexing_maps(op), strict=True)
        if 1 in axes_of(map)
    )
    return max(widths, key=lambda width: width.static or MAX_DIMENSION)


def _in_turn(run: Run, rows: Span, width: Index, outputs: list[ir.Value]) -> list[ir.Value]:
    """`outputs` are the parts that hold `rows`."""
    if len(run) == 1:
        return _on_rows(run, rows, outputs)
    with blocks(rows.size, blocking.rows_in_l1(width.static or blocking.TYPICAL_SIZE), outputs) as (few, state):
        spans = [_spans(whole, 0, few) for whole in outputs]
        parts = _on_rows(run, Span(rows.offset + few.offset, few.size), list(map(extract, state.carried, spans)))
        state.carried = list(map(insert, parts, state.carried, spans))
    return state.carried


def _on_rows(run: Run, rows: Span, outputs: list[ir.Value]) -> list[ir.Value]:
    computed: dict[ir.Value, ir.Value] = {}
    for op in run:
        given = {}
        for position, (operand, map) in enumerate(zip(op.inputs, indexing_maps(op), strict=False)):
            is_sliced = operand not in computed and 0 in axes_of(map)
            given[position] = (
                extract(operand, _spans(operand, axes_of(map).index(0), rows))
                if is_sliced
                else computed.get(operand, operand)
            )
        for position, (old, new) in enumerate(zip(op.outputs, outputs[len(computed) :], strict=False), len(given)):
            given[position] = zeros(new) if is_zero_fill(old.owner) else new
        computed.update(zip(op.results, tile(op, [rows, Span.whole(0)], given).results, strict=True))
    return list(computed.values())


def _spans(whole: ir.Value, axis: int, rows: Span) -> list[Span]:
    return [rows if each == axis else Span.whole(dim(whole, each)) for each in range(whole.type.rank)]
