"""Fetches the next block of weights while the row tiles work through this one.

    scf.for %tile = 0 to %tiles {            scf.for %tile = 0 to %tiles {
      scf.for %k {                             scf.for %stretch, by %tiles {
        vector.load %panel[%k]        ->         memref.prefetch a few lines of the next block
                                                 scf.for %k in the stretch {
                                                   vector.load %panel[%k]

Otherwise the first row tile waits for memory and the others leave it idle, and a few dozen rows
cost the sum of the two times, not the greater. Each line is asked for once, since a redundant
prefetch costs as much as a load.

The GEMMs of a chain take turns on each panel of columns, so each one fetches for the one after it.

A single tile leaves its streams to the hardware. But in a loop that decodes, so few instructions are
loads that too few misses are in flight, so each line also asks for one a little way ahead.

A prefetch past the end of the weights is harmless.
"""

from collections import Counter
from dataclasses import dataclass

from ..core.integers import ceildiv
from ..dialect.gemm import K_STEPS, PANELS, ROW_TILES, RUNS_AHEAD
from ..ir.base import Pass
from ..ir.buffers import is_temporary, strides_of
from ..ir.index import Index, dim, loop, remembering_constants, select, values
from ..ir.mlir import (
    ancestors,
    arith,
    before,
    bytes_of,
    clone,
    find_all,
    find_each,
    ir,
    is_marked,
    memref,
    read_attribute,
    refuse,
    replace,
    scf,
    vector,
    x86,
)
from ..ir.ordering import move_up
from ..ir.scalars import element_of

_LINE = 64
_INTO_L2, _INTO_L1 = 2, 3
# With more row tiles than this only the last ones prefetch, so that the lines are not evicted before their use.
_MOST_TILES = 16
_MOST_UNROLLED = 16
_LEAST_BURST = 8  # lines; with fewer, a stretch is so short that starting it is much of its time
_STREAMS = 2  # that a tile's share of the block is fetched as


@dataclass(frozen=True)
class PrefetchWeights(Pass):
    """Spread the prefetch of the next block of packed weights over the row tiles."""

    def run(self, module: ir.Module) -> None:
        for k_loop in [op for op in find_all(module, scf.ForOp) if is_marked(op, K_STEPS)]:
            row_loop = next((op for op in ancestors(k_loop) if is_marked(op, ROW_TILES)), None)
            if (panel := _panel_in(k_loop)) is None:
                raise refuse(k_loop, "is marked as a micro-kernel's loop, but does not load packed weights")
            # Weights that were packed just now are in cache already.
            if is_temporary(panel):
                continue
            with before(k_loop), remembering_constants():
                if distance := read_attribute(k_loop, RUNS_AHEAD):
                    _run_ahead(k_loop, panel, distance)
                if row_loop is not None:
                    _fetch_next_block(k_loop, row_loop, panel)


def _panel_in(op: scf.ForOp) -> ir.Value | None:
    loads = find_each(op, (vector.LoadOp, x86.TileLoadOp))
    return next((load.base for load in loads if load.base.type.rank == 3), None)


def _run_ahead(k_loop: scf.ForOp, panel: ir.Value, distance: int) -> None:
    size = bytes_of(element_of(panel))
    loaded: Counter[ir.Block] = Counter()  # bytes, in one trip of each loop
    for load in (load for load in find_all(k_loop, vector.LoadOp) if load.base == panel):
        *outer, column = map(Index, load.indices)
        if loaded[load.operation.block] % _LINE < (length := load.result.type.shape[0] * size):
            with before(load):
                memref.prefetch(panel, values([*outer, column + distance // size]), False, _INTO_L1, True)
        loaded[load.operation.block] += length


def _fetch_next_block(k_loop: scf.ForOp, row_loop: scf.ForOp, panel: ir.Value) -> None:
    step, tiles, tile = Index(k_loop.step), Index(row_loop.upperBound), Index(row_loop.induction_variable)
    trips = Index(k_loop.upperBound) // step
    per_trip = panel.type.shape[2] * read_attribute(k_loop, K_STEPS)
    together = ceildiv(_LEAST_BURST * _LINE // bytes_of(element_of(panel)), per_trip)
    burst = together * per_trip
    sharers = tiles.min(_MOST_TILES)
    takes_part = arith.andi(Index(2).at_most(tiles), tiles.at_most(tile + sharers))
    length = select(takes_part, sharers * together, trips.max(1))
    stretches = trips.ceildiv(length)
    panel, offset = _used_next(row_loop, panel)
    mine = offset + (tile + sharers - tiles) * stretches * burst
    start = select(takes_part, mine, 0)

    with loop(0, stretches, carried=k_loop.initArgs) as stretch:
        for stream in range(_STREAMS):
            _ask_for(panel, start + (stretch.index + stretches * stream) * (burst // _STREAMS), burst // _STREAMS)
        first = stretch.index * length
        operands = [*values([first * step, (first + length).min(trips) * step, step]), *stretch.carried]
        inner = k_loop.operation.clone().opview
        for position, operand in enumerate(operands):
            inner.operands[position] = operand
        del inner.attributes[K_STEPS]
        stretch.carried = list(inner.results)
    replace(k_loop, stretch.carried)


def _ask_for(panel: ir.Value, first: Index, elements: int) -> None:
    line = _LINE // bytes_of(element_of(panel))
    burst = min(elements, _MOST_UNROLLED * line)
    with loop(0, elements, burst) as bursts:
        for offset in range(0, burst, line):
            memref.prefetch(panel, values([0, 0, first + bursts.index + offset]), False, _INTO_L2, True)


def _used_next(row_loop: scf.ForOp, panel: ir.Value) -> tuple[ir.Value, Index]:
    """A panel, and how many elements after its start the block is."""
    chain = [op for op in row_loop.operation.block.operations if is_marked(op, ROW_TILES)]
    panels = [each for each in map(_panel_in, chain) if each and each.type == panel.type and not is_temporary(each)]
    if len(chain) == 1 or len(panels) < len(chain):
        return panel, _next_block(row_loop, panel)
    position = (chain.index(row_loop) + 1) % len(chain)
    following = _view_again(panels[position], chain[position], row_loop)
    return following, Index(0) if position else _next_block(row_loop, following)


def _view_again(view: ir.Value, its_loop: scf.ForOp, here: scf.ForOp) -> ir.Value:
    """What `its_loop` computes to get `view` is computed again, and the rest is moved up to before `here`."""
    if not isinstance(op := view.owner, ir.OpView) or its_loop not in ancestors(op):
        move_up(view, here)
        return view
    operands = {each: _view_again(each, its_loop, here) for each in op.operands}
    return clone(op, operands).results[view.result_number]


def _next_block(row_loop: scf.ForOp, panel: ir.Value) -> Index:
    """How many elements further on it starts. Panels are contiguous, each with its blocks of K in order."""
    size, outer = dim(panel, 1) * panel.type.shape[2], row_loop.operation.parent.opview
    if not is_marked(outer, PANELS):
        return size
    column, stride = Index(outer.induction_variable), strides_of(panel)[0]
    is_last = Index(outer.upperBound).at_most(column + outer.step)
    return select(is_last, size - column // outer.step * stride, stride)
