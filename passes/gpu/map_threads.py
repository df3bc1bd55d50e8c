"""Makes a kernel of each op that is no part of a GEMM. A thread takes a vector, or reduces to one element.

linalg.generic ins(%x) outs(%y)      ->      gpu.launch blocks(%count) threads(256) {
                                               scf.for %i = %block * 256 + %thread to %vectors step %count * 256
"""

import math
from collections.abc import Sequence

from ..dialect.gemm import Gemm
from ..ir import structured
from ..ir.base import Pass
from ..ir.buffers import allocate
from ..ir.index import Index, dim, loop, remembering_constants
from ..ir.lookups import unravel
from ..ir.mlir import body_of, find_all, functions, instead_of, ir, memref, refuse, users
from ..ir.scalars import bytes_of, element_of
from ..ir.structured import Blocked, axes_of, blocked, indexing_maps, indices_at, results_of, runs_along_rows
from .ir.accesses import alignment_of, load, store
from .ir.attributes import gpu_of
from .ir.bodies import compute_run, read_run, used_operands
from .ir.launches import launch
from .machine.instances import VECTOR_BYTES

_THREADS = 256
_MOST_BLOCKS = 1 << 16  # which fill any GPU many times over


class MapThreads(Pass):
    """Spread every remaining structured op over the threads of a kernel."""

    def run(self, module: ir.Module) -> None:
        gpu_of(module)
        for gemm in Gemm.all_in(module):
            raise refuse(gemm.op, "is a GEMM; run tile-warps first")
        for function in functions(module):
            for literal in find_all(function, memref.GetGlobalOp):
                _send_to_device(literal)
            for op in [op for op in find_all(function) if structured.is_structured(op)]:
                if len(op.results):
                    raise refuse(op, "is on tensors; run bufferize first")
                with instead_of(op), remembering_constants():
                    _map(op)


def _send_to_device(literal: memref.GetGlobalOp) -> None:
    """Copies a literal, which lies in the host's code, to a buffer that a kernel can read."""
    if not all(isinstance(op, memref.CopyOp) for op in users(literal.result)):
        with ir.InsertionPoint.after(literal), literal.location:
            copy = allocate(literal.result.type.shape, element_of(literal.result))
            literal.result.replace_all_uses_with(copy)
            memref.copy(literal.result, copy)


def _extents(op: ir.OpView) -> list[Index]:
    """Returns the extent of each loop, from a static axis where there is one."""
    operands = zip(op.operands, indexing_maps(op), strict=True)
    axes = [(loop, view, axis) for view, map in operands for axis, loop in enumerate(axes_of(map)) if loop is not None]
    static_last = sorted(axes, key=lambda each: not each[1].type.is_dynamic_dim(each[2]))
    sources = {loop: (view, axis) for loop, view, axis in static_last}
    return [dim(*sources[loop]) for loop in range(len(sources))]


def _map(op: ir.OpView) -> None:
    extents, result_map = _extents(op), indexing_maps(op)[-1]
    blocks = [blocked(each) or Blocked(each.position, 1) for each in results_of(result_map) if str(each) != "0"]
    is_reduction = sorted(blocks) != [Blocked(each, 1) for each in range(len(extents))]
    if not is_reduction and (length := _vector_length(op)) > 1:
        blocks[-1] = Blocked(blocks[-1].loop, length)
    counts = [extents[each].ceildiv(size) for each, size in blocks]
    total = Index.product(counts)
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
    """Emits one thread's reduction. `spans` has its start and size in each loop that indexes the result."""
    maps, operands, used = indexing_maps(op), list(op.operands), used_operands(op)
    arguments, count = list(body_of(op).arguments), len(op.inputs)
    corner = [spans[each][0] if each in spans else Index(0) for each in range(len(extents))]
    results = [(view, indices_at(map, corner)) for view, map in zip(op.outputs, maps[count:], strict=True)]

    def over(position: Sequence[Index], totals: list[ir.Value]) -> list[ir.Value]:
        if (depth := len(position)) == len(extents):
            scalars = {arguments[at]: read_run(operands[at], maps[at], position, 1)[0] for at in used if at < count}
            return structured.inline_body(
                op, scalars | dict(zip(arguments[count:], totals, strict=True)), position.__getitem__
            )
        if depth in spans and spans[depth][1] == 1:
            return over([*position, corner[depth]], totals)
        stop = (corner[depth] + spans[depth][1]).min(extents[depth]) if depth in spans else extents[depth]
        with loop(corner[depth], stop, carried=totals) as step:
            step.carried = over([*position, step.index], step.carried)
        return step.carried

    for total, (view, place) in zip(over([], [load(*each, 1) for each in results]), results, strict=True):
        store(total, view, place)
