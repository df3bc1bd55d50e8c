"""Decides which of the ops outside the GEMMs are one kernel: those that walk the same rows, each with its fill.

    %most  = reduce(%x)                            %most  = reduce(%x) {gemmc.group = 1}
    %codes = quantize(%x, %most)          ->       %codes = quantize(%x, %most) {gemmc.group = 1}
    gemmc.gemm(%codes, %w)                         gemmc.gemm(%codes, %w) {fresh_rows}

So a quantizer wakes the threads once, and finds its rows still in cache. A GEMM that reads the result is told so.
"""

import itertools

from ..core.signature import PREPARE
from ..dialect.gemm import Gemm
from ..dialect.ops import GROUP, GemmOp
from ..ir.annotations import target_of
from ..ir.attributes import read_attribute, to_attribute
from ..ir.base import Pass, erase_dead_ops, remark
from ..ir.mlir import before, captured_values, find_all, functions, ir, linalg, refuse, source_name, users
from ..ir.ordering import blocks_of, inputs_of
from ..ir.rows import Run, threads_for, works_by_rows
from ..ir.structured import axes_of, indexing_maps, is_lone_transpose, is_zero_fill


class GroupRows(Pass, needs_target=True):
    """Group the elementwise ops and reductions that walk the same rows."""

    def run(self, module: ir.Module) -> None:
        threads = target_of(module).threads
        numbers = itertools.count(1 + max((read_attribute(op, GROUP, 0) for op in find_all(module, GemmOp)), default=0))
        for function in functions(module):
            for run in [run for block in blocks_of(function) for run in _runs(block)]:
                _gather(run, next(numbers))
                if function.sym_name.value != PREPARE and (works_by_rows(run[0]) or is_lone_transpose(run[0])):
                    remark(None, "unfused", ", ".join(dict.fromkeys(map(source_name, run))))
                _tell_gemms(run, threads)
        erase_dead_ops(module)


def _runs(block: ir.Block) -> list[Run]:
    """Divides a block's ops into runs. One moves down to its last op, so it ends where another op needs it."""
    runs: list[Run] = []
    run: Run = []
    results: set[ir.Value] = set()
    same_rows: set[ir.Value] = set()  # what the open run walks by rows
    for op in block.operations:
        if isinstance(op, linalg.GenericOp) and not len(op.results):
            raise refuse(op, "is on memrefs; this pass runs before bufferize")
        if not works_by_rows(op):
            runs += [[op]] if isinstance(op, linalg.GenericOp) else []
            if results and results.intersection(inputs_of(op)):
                results, same_rows = set(), set()
            continue
        reads = list(zip(op.inputs, indexing_maps(op), strict=False))
        by_rows = {operand for operand, map in reads if axes_of(map)[:1] == [0]}
        otherwise = (*(operand for operand, map in reads if axes_of(map)[:1] != [0]), *op.outputs, *captured_values(op))
        if not by_rows & same_rows or results.intersection(otherwise):
            runs.append(run := [])
            results, same_rows = set(), set()
        run.append(op)
        results.update(op.results)
        same_rows.update(by_rows, op.results)
    return runs


def _gather(run: Run, number: int) -> None:
    for op in run:
        if op != run[-1]:
            op.move_before(run[-1])
        for start in op.outputs:
            if is_zero_fill(start.owner) and len(users(start)) == 1:
                start.owner.move_before(op)
                start.owner.attributes[GROUP] = to_attribute(number)
        op.attributes[GROUP] = to_attribute(number)


def _tell_gemms(run: Run, threads: int) -> None:
    uses = [use for op in run for result in op.results for use in result.uses]
    gemms = [use.owner.opview for use in uses if use.operand_number == 0 and isinstance(use.owner.opview, GemmOp)]
    if gemms and works_by_rows(run[0]):
        with before(run[-1]):
            is_shared = threads_for(run, threads).static != 1
        for op in gemms:
            Gemm.of(op).update(fresh_rows=is_shared)
