"""Makes a kernel of each op that is no part of a GEMM. A thread takes a vector, or reduces to one element.

linalg.generic ins(%x) outs(%y)      ->      gpu.launch blocks(%count) threads(256) {
                                               scf.for %i = %block * 256 + %thread to %vectors step %count * 256
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..core.signature import LAYER
from ..dialect.gemm import is_contraction
from ..ir.base import Pass, remark
from ..ir.index import Index, dim, loop, remembering_constants
from ..ir.lookups import unravel
from ..ir.mlir import before, bytes_of, find_all, func, functions, ir, memref, refuse, source_name, users
from ..ir.scalars import element_of
from ..ir.structured import Blocked, axes_of, blocked, indexing_maps, indices_at, is_structured, results_of
from .ir.accesses import alignment_of, allocate, load, store
from .ir.attributes import gpu_of
from .ir.bodies import compute_run, inline_body, read_run, runs_along_rows, used_operands
from .ir.launches import launch
from .machine.instances import VECTOR_BYTES

_THREADS = 256
_MOST_BLOCKS = 1 << 16  # which fill any GPU many times over


@dataclass(frozen=True)
class MapThreads(Pass):
    """Spread every remaining structured op over the threads of a kernel."""

    def run(self, module: ir.Module) -> None:
        gpu_of(module)
        for function in functions(module):
            for literal in find_all(function, memref.GetGlobalOp):
                _send_to_device(literal)
            for op in [op for op in find_all(function) if is_structured(op)]:
                if len(op.results) or is_contraction(op):
                    raise refuse(op, "is on tensors, or is a GEMM; run tile-warps first")
                with before(op), remembering_constants():
                    _map(op, function)
                op.erase()


def _send_to_device(literal: memref.GetGlobalOp) -> None:
    """It lies in the host's code."""
    if not all(isinstance(op, memref.CopyOp) for op in users(literal.result)):
        with ir.InsertionPoint.after(literal), literal.location:
            copy = allocate(literal.result.type.shape, element_of(literal.result))
            literal.result.replace_all_uses_with(copy)
            memref.copy(literal.result, copy)


def _extents(op: ir.OpView) -> list[Index]:
    """Of its loops, from a static axis where there is one."""
    operands = zip(op.operands, indexing_maps(op), strict=True)
    axes = [(loop, view, axis) for view, map in operands for axis, loop in enumerate(axes_of(map)) if loop is not None]
    static_last = sorted(axes, key=lambda each: not each[1].type.is_dynamic_dim(each[2]))
    sources = {loop: (view, axis) for loop, view, axis in static_last}
    return [dim(*sources[loop]) for loop in range(len(sources))]


def _map(op: ir.OpView, function: func.FuncOp) -> None:
    if function.sym_name.value == LAYER and source_name(op) != "linalg.fill":
        remark(None, "unfused", source_name(op))
    extents, result_map = _extents(op), indexing_maps(op)[-1]
    blocks = [blocked(each) or Blocked(each.position, 1) for each in results_of(result_map) if str(each) != "0"]
    is_reduction = sorted(blocks) != [Blocked(each, 1) for each in range(len(extents))]
    if not is_reduction and (length := _vector_length(op)) > 1:
        blocks[-1] = Blocked(blocks[-1].loop, length)
    counts = [extents[each].ceildiv(size) for each, size in blocks]
    total = math.prod(counts, start=Index(1))
    grid = total.ceildiv(_THREADS).min(_MOST_BLOCKS)
    with launch(grid, _THREADS) as (_, block, thread), loop(block * _THREADS + thread, total, grid * _THREADS) as item:
        numbers = zip(blocks, unravel(item.index, counts), strict=False)
        spans = {each: (number * size, size) for (each, size), number in numbers}
        if is_reduction:
            _reduce(op, extents, spans)
        else:
            compute_run(op, [spans[each][0] for each in range(len(extents))], length, {})


def _vector_length(op: ir.OpView) -> int:
    operands = list(zip(op.operands, indexing_maps(op), strict=True))
    if not all(runs_along_rows(map) for _, map in operands[len(op.inputs) :]):
        return 1
    most = min(VECTOR_BYTES // bytes_of(element_of(op.outputs[0])), 8)
    return math.gcd(most, *(alignment_of(view) for view, map in operands if runs_along_rows(map)))


def _reduce(op: ir.OpView, extents: list[Index], spans: dict[int, tuple[Index, int]]) -> None:
    """`spans` has the start and the size of this thread's part of each loop that the result depends on."""
    maps, operands, used = indexing_maps(op), list(op.operands), used_operands(op)
    corner = [spans[each][0] if each in spans else Index(0) for each in range(len(extents))]
    results = [(view, indices_at(map, corner)) for view, map in zip(op.outputs, maps[len(op.inputs) :], strict=True)]

    def over(position: Sequence[Index], totals: list[ir.Value]) -> list[ir.Value]:
        if (depth := len(position)) == len(extents):
            inputs = range(len(op.inputs))
            scalars = [read_run(operands[at], maps[at], position, 1)[0] if at in used else None for at in inputs]
            return inline_body(op, [*scalars, *totals], position)
        if depth in spans and spans[depth][1] == 1:
            return over([*position, corner[depth]], totals)
        stop = (corner[depth] + spans[depth][1]).min(extents[depth]) if depth in spans else extents[depth]
        with loop(corner[depth], stop, carried=totals) as step:
            step.carried = over([*position, step.index], step.carried)
        return step.carried

    for total, (view, place) in zip(over([], [load(*each, 1) for each in results]), results, strict=True):
        store(total, view, place)
