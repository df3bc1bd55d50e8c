"""Decides which of the ops outside the GEMMs are one kernel: those that walk the same rows, each with its fill.

    %most  = reduce(%x)                            %most  = reduce(%x) {gemmc.group = 1}
    %codes = quantize(%x, %most)          ->       %codes = quantize(%x, %most) {gemmc.group = 1}
    gemmc.gemm(%codes, %w)                         gemmc.gemm(%codes, %w) {fresh_rows}

So a norm and a quantizer wake the threads once, and find their rows still in cache. A GEMM that reads the result is
told so. Within a kernel, a reduction joins the loop of the op that computes its terms. A norm that only one group of
float GEMMs reads joins that group, whose threads each compute the rows that they are about to multiply.
"""

import itertools
from functools import cache

from ..core.signature import PREPARE
from ..dialect.base import K, M, N
from ..dialect.gemm import Gemm
from ..dialect.groups import in_groups
from ..dialect.ops import GROUP, GemmOp
from ..ir.annotations import target_of
from ..ir.attributes import read_attribute, to_attribute
from ..ir.base import Pass, erase_dead_ops, remark
from ..ir.mlir import (
    DYNAMIC,
    before,
    captured_values,
    find_all,
    func,
    functions,
    ir,
    linalg,
    refuse,
    source_name,
    users,
)
from ..ir.ordering import blocks_of, inputs_of, operations_of
from ..ir.reshapes import behind_reshapes, is_reshape
from ..ir.rows import Run, threads_for, works_by_rows
from ..ir.shapes import Shapes
from ..ir.structured import axes_of, indexing_maps, is_elementwise, is_lone_transpose, maps_attribute, projection
from ..machine import blocking
from .row_loops import joined


class GroupRows(Pass, needs_target=True):
    """Group the elementwise ops and reductions that walk the same rows."""

    def run(self, module: ir.Module) -> None:
        threads = target_of(module).threads
        numbers = itertools.count(1 + max((read_attribute(op, GROUP, 0) for op in find_all(module, GemmOp)), default=0))
        for function in functions(module):
            if _skip_reshapes(function):
                erase_dead_ops(module)
            for run in [run for block in blocks_of(function) for run in _runs(block)]:
                names = ", ".join(dict.fromkeys(name for op in run for name in source_name(op).split(", ")))
                _close_up(run)
                run = joined(run)
                gemms = _sole_readers(run, threads)
                number = gemms[0].group if gemms and gemms[0].group is not None else next(numbers)
                for op in run if gemms else ():
                    op.move_before(gemms[0].op)
                _mark(run, number)
                for gemm in gemms:
                    gemm.update(group=number)
                    remark(gemm.id, "fused", f"before it, a block of rows at a time: {names}")
                is_a_kernel = works_by_rows(run[0]) or is_lone_transpose(run[0])
                if not function.sym_name.value.startswith(PREPARE) and is_a_kernel and not gemms:
                    remark(None, "unfused", names)
                _tell_gemms(run, threads)
        erase_dead_ops(module)


def _skip_reshapes(function: func.FuncOp) -> bool:
    """Has the ops that read one matrix, or one column, read the very same value. Returns whether any changed."""
    shapes, has_changed = cache(lambda: Shapes(function)), False
    matrices: dict[tuple[object, ...], ir.Value] = {}

    def key(value: ir.Value) -> tuple[object, ...]:
        sizes = [*value.type.shape, 1][:2]
        return behind_reshapes(value), *(shapes().of(value) if sizes == [DYNAMIC] * 2 else sizes)

    for op in find_all(function, GemmOp):
        root = behind_reshapes(op.operands[0])
        if (
            root != op.operands[0]
            and root.type == op.operands[0].type
            and root.type.rank == 2
            and key(root) == key(op.operands[0])
        ):
            op.operands[0], has_changed = root, True
    for op in filter(works_by_rows, operations_of(function)):
        maps = indexing_maps(op)
        for position, operand in enumerate(op.inputs):
            if is_reshape(operand.owner) and axes_of(maps[position])[:1] == [0]:
                root, block = behind_reshapes(operand), op.operation.block
                is_alike = root.type.rank == 2 and key(root) == key(operand)
                same = root if is_alike else matrices.setdefault((*key(operand), operand.type, block), operand)
                if same != operand:
                    op.operands[position], has_changed = same, True
                if same.type.rank != operand.type.rank:
                    maps[position] = projection(2, [0, None])
                    op.attributes["indexing_maps"] = maps_attribute(maps)
    return has_changed


def _runs(block: ir.Block) -> list[Run]:
    """Divides a block's ops into runs. One moves down to its last op, so it ends where another op needs it."""
    runs: list[Run] = []
    run: Run = []
    results: set[ir.Value] = set()
    same_rows: set[ir.Value] = set()  # what the open run walks by rows
    for op in block.operations:
        if isinstance(op, linalg.GenericOp) and not len(op.results):
            raise refuse(op, "is on memrefs; this pass runs before bufferize")
        if is_reshape(op) and op.operands[0] in results:  # it can wait for the run to end
            results.add(op.result)
            continue
        if not works_by_rows(op):
            runs += [[op]] if isinstance(op, linalg.GenericOp) else []
            if results and results.intersection(inputs_of(op)):
                results, same_rows = set(), set()
            continue
        reads = list(zip(op.inputs, indexing_maps(op), strict=False))
        by_rows = {operand for operand, map in reads if axes_of(map)[:1] == [0]}
        otherwise = (*(operand for operand, map in reads if axes_of(map)[:1] != [0]), *op.outputs, *captured_values(op))
        if not by_rows & same_rows or results.intersection((*otherwise, *(by_rows - same_rows))):
            runs.append(run := [])
            results, same_rows = set(), set()
        run.append(op)
        results.update(op.results)
        same_rows.update(by_rows, op.results)
    return runs


def _close_up(run: Run) -> None:
    """Moves the ops down to the last, with the reshapes of their results."""
    for op in run[:-1]:
        op.move_before(run[-1])
    pending = [result for op in run[:-1] for result in op.results]
    while pending:
        for reshape in filter(is_reshape, users(value := pending.pop())):
            if reshape.operation.block == run[-1].operation.block:
                reshape.move_after(run[-1] if value.owner in run else value.owner)
                pending.append(reshape.result)


def _mark(run: Run, number: int) -> None:
    for op in run:
        for start in op.outputs:
            if isinstance(start.owner, linalg.FillOp) and len(users(start)) == 1:
                start.owner.move_before(op)
                start.owner.attributes[GROUP] = to_attribute(number)
        op.attributes[GROUP] = to_attribute(number)


def _sole_readers(run: Run, threads: int) -> list[Gemm]:
    """Returns the group of GEMMs that can compute a run, which has a reduction, as their activations."""
    if not works_by_rows(run[0]) or all(map(is_elementwise, run)) or len(run[-1].results) != 1:
        return []
    uses = [use for op in run for result in op.results for use in result.uses if use.owner.opview not in run]
    readers = [use.owner.opview for use in uses]
    if not uses or not all(
        isinstance(op, GemmOp) and use.operand_number == 0 for op, use in zip(readers, uses, strict=True)
    ):
        return []
    gemms, result = list(map(Gemm.of, readers)), run[-1].results[0]
    is_plain = all(
        (gemm.lhs, gemm.loops.lhs, gemm.op.operation.block) == (result, (M, K), result.owner.operation.block)
        and gemm.is_one_fixed_matrix
        and not (gemm.windows or gemm.chooses or gemm.activations.is_code or result in captured_values(gemm.op))
        for gemm in gemms
    )
    if not is_plain or not is_elementwise(run[-1]) or len(in_groups(gemms)) > 1:
        return []
    gemms = sorted(gemms, key=lambda gemm: sum(other.op.is_before_in_block(gemm.op) for other in gemms))
    return gemms if blocking.repeats_rows(sum(gemm.shape[N] or 0 for gemm in gemms), threads) else []


def _tell_gemms(run: Run, threads: int) -> None:
    uses = [use for op in run for result in op.results for use in result.uses]
    gemms = [use.owner.opview for use in uses if use.operand_number == 0 and isinstance(use.owner.opview, GemmOp)]
    if gemms and works_by_rows(run[0]):
        with before(run[-1]):
            is_shared = threads_for(run, threads).static != 1
        for op in gemms:
            Gemm.of(op).update(fresh_rows=is_shared)
