"""Cuts each cache block into the tiles whose sums fit in registers.

    gemmc.gemm(%x, %w) outs(%y)

    scf.for columns, by Nr {
      %panel = %w[columns], packed or decoded here if it needs that
      scf.for %tile = 0 to ceildiv(M, Mr) {
        memref.prefetch %y[rows, columns]
        gemmc.micro_kernel(%x[rows], %panel, %sums, the weights after %panel)
        linalg.generic ins(%sums) outs(%y[rows, columns])         the epilogue
      }
    }

A panel of weights is reused for all the rows before the next is touched. Narrow ones that are decoded may go in pairs,
so that rows come from L3 half as often. Rows are divided evenly: 14 rows in tiles of up to 6 are 5 + 5 + 4, which
hides latency better than 6 + 6 + 2. But where a panel is decoded, the 2 may go first and do that in their registers,
since their products hide the stores. Then the other tiles have one height, and so less code. A last panel that is much
padding has a micro-kernel of its own, which leaves those vectors out.

Tiles go down a column of the output, a few lines from each row, which no hardware prefetcher follows. Where K is
short, the stores would wait as long as the sums took, and so would the loads of a residual. Hence the prefetch.
It is one for writing, since the lines were last read by the next kernel, often on another core.
Sums that have no epilogue, as attention's scores, get it too with short vectors, where it was measured to gain.
A matrix unit's many rows would only evict each other from L1, so it has none.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..dialect.base import K, M, N
from ..dialect.gemm import Gemm
from ..dialect.groups import in_groups
from ..dialect.lazy_rows import erase_unused
from ..dialect.micro_kernel import Ahead, MicroKernel
from ..ir.annotations import target_of
from ..ir.base import Pass, erase_dead_ops, remark
from ..ir.buffers import INTO_L1, LINE_BYTES, strided_view, strides_of
from ..ir.index import Index, Span, blocks, branch, dim, loop, select, values
from ..ir.mlir import DYNAMIC, before, ir, memref, refuse
from ..ir.ordering import move_up
from ..ir.scalars import bytes_of, element_of
from ..ir.structured import scratch
from ..machine import blocking
from ..machine.choices import Plan
from .staging import decode_panels, on_decoded_panels, pack_panels, stage_activations

_WIDEST_TILE = 512  # bytes


class TileRegisters(Pass):
    """Tile each GEMM down to micro-kernels, on the register tile that select-instruction chose."""

    def run(self, module: ir.Module) -> None:
        for members in in_groups(Gemm.on_buffers(module)):
            turns = members if _take_turns(members) else []
            for gemm in turns:
                move_up(gemm.rhs, members[0].op)
            for position, gemm in enumerate(members):
                with before(gemm.op):
                    _tile(stage_activations(gemm, {}), _width(gemm, module), turns, position)
            for gemm in members:
                gemm.op.erase()
        erase_dead_ops(module)
        erase_unused(module)


def _take_turns(members: list[Gemm]) -> bool:
    """Whether each has one panel of the same kind, so that what comes after a member's is the next member's."""
    type = members[0].rhs.type
    return type.shape[0] == 1 and all(gemm.rhs.type == type and gemm.encoding.layout for gemm in members)


def _width(gemm: Gemm, module: ir.Module) -> int:
    """Returns how many columns are made ready at once."""
    nr = gemm.require_plan().tile[1]
    if not gemm.panels:
        return nr
    budgets = blocking.Budgets(*target_of(module).budgets)
    count = blocking.panels_together(nr, gemm.extents[K].upper_bound, gemm.panels.bits, budgets)
    if count > 1 and gemm.extents[N].upper_bound != nr:
        remark(gemm.id, "decoding", f"{count} panels at a time, which each tile of rows meets in turn")
    return nr * count


def _tile(gemm: Gemm, width: int, turns: list[Gemm], position: int) -> None:
    plan, (m, n, k) = gemm.require_plan(), gemm.extents
    (mr, nr), depth = plan.tile, Span.whole(k)
    if not n.is_multiple_of(nr) or (gemm.decode and not gemm.panels):
        raise refuse(gemm.op, "is not in whole panels that its instruction can decode; run pack-weights first")
    if gemm.loops.lhs[-1] != K or gemm.activations.type != plan.instruction.operand:
        operand = plan.instruction.operand
        raise refuse(gemm.op, f"has activations that are not rows of {operand}; run decode-activations first")
    decoding = _decoding_plan(gemm)
    count, height = (m.less(int(decoding.tile[0] == mr)) // mr, Index(mr)) if decoding else _evenly(gemm)
    left_over = (m - count * mr).min(decoding.tile[0]) if decoding else Index(0)
    with blocks(n, width) as columns:
        packed = pack_panels(stored := gemm.part(Span.whole(m), columns, depth))
        ready = on_decoded_panels(packed) if gemm.panels else packed
        if gemm.panels:
            _decode(packed, ready, decoding, left_over)
        following = _following(gemm, stored.rhs, columns, turns, position)
        with loop(0, count) as row, blocks(columns.size, nr) as panel:
            top = row.index * height
            rows = Span(left_over + top, height if decoding or m.is_multiple_of(height) else height.min(m - top))
            ahead = following and Ahead(following(panel.offset // nr), row.index, count)
            _emit_tile(gemm, ready.part(rows, panel, depth), ahead)


def _evenly(gemm: Gemm) -> tuple[Index, Index]:
    """Returns how many tiles the rows are divided into, and the height of all but the last."""
    plan, m = gemm.require_plan(), gemm.extents[M]
    count = m.ceildiv(plan.tile[0])
    height = m.ceildiv(count.max(1))
    if least := blocking.least_rows(plan.instruction, gemm.panels or gemm.encoding, plan.tile):
        height = height.max(m.min(least))
    return count, height.round_up(plan.instruction.rows).min(plan.tile[0])


def _decoding_plan(gemm: Gemm) -> Plan | None:
    """Returns the plan of a tile that decodes the panel for the others, if it has one."""
    plan = gemm.require_plan()
    if not gemm.panels or gemm.decode or not gemm.encoding.layout:
        return None
    tile = blocking.decoding_tile(plan.instruction, gemm.encoding, bool(gemm.rescale), plan.tile)
    return tile and Plan(plan.instruction, tile)


def _decode(packed: Gemm, ready: Gemm, plan: Plan | None, left_over: Index) -> None:
    """Fills the buffer of decoded panels, while it multiplies the rows that are left over if there are any."""
    rows, (_, n, k) = Span.whole(left_over), packed.extents

    def in_a_tile() -> None:
        with blocks(n, packed.granules[N]) as panel:
            codes, tile = (each.part(rows, panel, Span.whole(k)) for each in (packed, ready))
            _emit_tile(packed, replace(tile, rhs=codes.rhs, encoding=codes.encoding, plan=plan), None, tile.rhs)

    by_itself = partial(decode_panels, packed, ready)
    if left_over.static is None:
        branch(left_over.at_most(0), by_itself, in_a_tile)
    else:
        (in_a_tile if left_over.static else by_itself)()


def _emit_tile(gemm: Gemm, tile: Gemm, ahead: Ahead | None, wide: ir.Value | None = None) -> None:
    """Emits the micro-kernel and the epilogue for a tile of `gemm`. It keeps what it decodes in `wide`, if given."""
    instruction = tile.require_plan().instruction
    sums = scratch(tile.extents[:K], tile.total) if tile.epilogue else tile.outputs[0]
    only_stores = not tile.accumulates and instruction.has_short_vectors
    if (tile.epilogue or only_stores) and not instruction.on_tiles:
        _prefetch_outputs(tile)
    kernel = replace(MicroKernel.of(tile.only_sums(sums, tile.accumulates)), ahead=ahead, wide=wide)
    if ahead and gemm.panels:
        kernel = replace(kernel, ahead_bits=gemm.encoding.bits)
    if gemm.choice:
        kernel = replace(kernel, streams=gemm.choice.streams, run_ahead=gemm.choice.run_ahead)
    kernel = replace(kernel, cached=(gemm.stages_weights and not wide) or gemm.cached)
    narrow, real = replace(kernel, only_columns=gemm.last_columns), tile.place.columns
    if wide or not gemm.last_columns:
        kernel.emit()
    elif real.static is None:
        branch(real.at_most(gemm.last_columns), narrow.emit, kernel.emit)
    else:
        (narrow if real.static <= gemm.last_columns else kernel).emit()
    if tile.epilogue:
        tile.finish(sums)


def _following(
    gemm: Gemm, panels: ir.Value, columns: Span, turns: list[Gemm], position: int
) -> Callable[[Index], ir.Value] | None:
    """Returns what views the stored weights that come after `panels`, by the number of a panel among those.

    Panels are contiguous, with their K in order. After the last comes the first one's next block of K, if it has one.
    """
    if not gemm.encoding.layout or gemm.cached or gemm.resident or (stride := strides_of(panels)[0]) == DYNAMIC:
        return None
    size, (_, n, _), nr = dim(panels, 1) * math.prod(panels.type.shape[2:]), gemm.extents, gemm.granules[N]
    start = dim(panels, 0) * stride
    if len(turns) > 1:
        panels, start = turns[(position + 1) % len(turns)].rhs, Index(0) if position + 1 < len(turns) else size
    elif size.static != stride:
        is_whole, back = Index(stride).at_most(size), size - columns.offset // nr * stride
        start = select(n.at_most(columns.offset + columns.size), select(is_whole, start, back), start)
    return lambda number: strided_view(panels, start + number * stride, [size], [Index(1)])


def _prefetch_outputs(tile: Gemm) -> None:
    """Prefetches a tile's lines from each row's end back. If they are not aligned, the last panel had the first."""
    matrices = [value for value, map in tile.inputs if map == ir.AffineMap.get_identity(2)]
    for matrix, is_written in (*((each, False) for each in matrices), *((each, True) for each in tile.outputs)):
        size = bytes_of(element_of(matrix))
        width = min(dim(matrix, 1).upper_bound or _WIDEST_TILE, _WIDEST_TILE // size)
        with loop(0, tile.extents[M]) as row:
            for column in reversed(range(width - 1, -1, -LINE_BYTES // size)):
                memref.prefetch(matrix, values([row.index, column]), is_written, INTO_L1, True)
