"""Turns the elementwise ops that are left (epilogues, decodes, fills) into loops over vectors.

    linalg.generic ins(%sums, %bias) outs(%y) { addf }

    scf.for %row {
      scf.for %column, by 16 { vector.load, vector.load, arith.addf, vector.store }
      scf.if the row has a tail { the same, masked }
    }

The loops stay rolled: the code for an epilogue is emitted once, however large the register tile.
`lanes.py` translates the body. If that has a loop, the columns are taken a strip at a time, so that what the loop reads
for one row is still in L1 for the next.

If an operand has one element for each block of a row, a loop over the blocks goes round the loop
over vectors. A reduction keeps a vector of totals through its block, and folds the lanes at the end.
A long row is summed a stretch at a time, which keeps the sum's digits. Short blocks are folded four at a time, so that
each shuffle serves several.
"""

from contextlib import ExitStack
from math import gcd, prod

from ..ir import mlir
from ..ir.annotations import target_of
from ..ir.attributes import is_marked
from ..ir.base import Pass
from ..ir.buffers import halves, require_buffers
from ..ir.index import Index, Span, blocks, dim, loop, remembering_constants, values, when
from ..ir.mlir import arith, body_of, find_all, ir, linalg, math, memref, refuse, scf, terminator, vector
from ..ir.reductions import COMBINATIONS
from ..ir.scalars import bytes_of, constant, element_of, integer_type
from ..ir.structured import UNTUNED, axes_of, blocks_in, indexing_maps, indices_at
from ..machine.blocking import columns_in_l1
from ..machine.target import Target
from .byte_tables import shuffle_byte_tables
from .folds import fold_each
from .lanes import Lanes, Tail, combined, folds_of, runs_along

_STRETCH = 1 << 14  # columns that are summed by themselves
_LONG = math.LogOp, math.ErfOp, math.ExpOp, math.TanhOp, arith.DivFOp
_SUMS = 4  # vectors that a loop in a body carries at once, which hides the latency of its adds
_MOST_INTERLEAVED = 5  # vectors of a long body
_SHORT_BLOCK = 32  # columns that need no loop
_SHORT_BODY, _FEW_VECTORS = 6, 4  # so many ops need none for so many vectors
_FOLDED_TOGETHER = 4  # blocks; more save little


class Vectorize(Pass, needs_target=True):
    """Vectorize elementwise ops and reductions along their innermost loop."""

    def run(self, module: ir.Module) -> None:
        target = target_of(module)
        for op in find_all(module, linalg.FillOp, linalg.GenericOp):
            if is_marked(op, UNTUNED):
                continue
            _restore_combiners(op)
            _check(op)
            with mlir.instead_of(op), remembering_constants():
                _emit_loops(op, target)
        shuffle_byte_tables(module, target)


def _restore_combiners(op: ir.OpView) -> None:
    """Upstream folds the combiner away where every term is neutral, which leaves a total that is only passed on."""
    for at, total in enumerate(list(body_of(op).arguments)[len(op.inputs) :]):
        if terminator(op).operands[at] == total and not runs_along(indexing_maps(op)[len(op.inputs) + at]):
            with mlir.before(terminator(op)):
                add = arith.addf if isinstance(total.type, ir.FloatType) else arith.addi
                terminator(op).operands[at] = add(total, constant(total.type, -0.0 if add is arith.addf else 0))


def _check(op: ir.OpView) -> None:
    require_buffers(op)
    maps = indexing_maps(op)
    inner = maps[0].n_dims - 1
    is_rowwise = all(inner not in axes_of(map)[:-1] for map in maps) and not any("mod" in str(map) for map in maps)
    if inner < 0 or not is_rowwise or not all(folds_of(op).values()):
        advice = "transpose its result in an op of its own" if blocks_in(*maps) else "run fuse first"
        raise refuse(op, f"does not walk all its operands along their rows; {advice}")


def _extent(op: ir.OpView, axis: int) -> Index:
    walks = zip(op.operands, map(axes_of, indexing_maps(op)), strict=True)
    return next(dim(operand, axes.index(axis)) for operand, axes in reversed(list(walks)) if axis in axes)


def _emit_loops(op: ir.OpView, target: Target) -> None:
    maps = indexing_maps(op)
    *heights, width = (_extent(op, axis) for axis in range(maps[0].n_dims))
    block = gcd(*(size for axis, size in blocks_in(*maps) if axis == len(heights)))
    loops, span = find_all(op, scf.ForOp), Span.whole(width)
    with ExitStack() as nest:
        if loops:
            trips = prod(Index(each.upperBound).upper_bound or 1 for each in loops)
            trips *= max(len(find_all(loops[0], math.FmaOp)), 1)  # each reads a weight
            span = nest.enter_context(blocks(width, columns_in_l1(trips, _SUMS * target.lanes)))
        outer = [nest.enter_context(loop(0, height)).index for height in heights]
        lanes, folds = _lanes_for(op, width, block, target), folds_of(op)
        if block:
            done = _fold_short_blocks(op, list(folds.values()), outer, width, block, lanes, target) if folds else 0
            if width.static == done:
                return
            rest = nest.enter_context(blocks(width - done, block))
            span = Span(rest.offset + done, rest.size)
        elif folds:
            span = nest.enter_context(blocks(width, _STRETCH))
        totals = [_neutral(each, lanes) for each in folds.values()]
        # Several vectors at once hide the latency of the adds.
        widths = _carried_at_once(loops[0]) if loops else _sums_at_once(op, target) if folds and not block else []
        for at_once in (vectors * target.lanes for vectors in widths):
            wide = span.size.round_down(at_once)
            if wide.static != 0 and (span.size.upper_bound or at_once) >= at_once:
                starts = [_neutral(each, at_once) for each in folds.values()]
                sums = _emit_span(Lanes(op, at_once, [*outer, span.offset]), wide, starts, target)
                totals = [_narrowed(each, total, lanes) for each, total in zip(folds.values(), sums, strict=True)]
                span = Span(span.offset + wide, span.size - wide)
        totals = _emit_span(Lanes(op, lanes, [*outer, span.offset]), span.size, totals, target)
        for (at, combiner), total in zip(folds.items(), totals, strict=True):
            output, place = op.outputs[at], values(indices_at(maps[len(op.inputs) + at], [*outer, span.offset]))
            if isinstance(combiner, arith.MaxNumFOp):
                folded = arith.maxnumf(
                    memref.load(output, place), vector.extract(_narrowed(combiner, total, 1), [], [0])
                )
            else:
                kind = ir.Attribute.parse(f"#vector.kind<{COMBINATIONS[type(combiner)].kind}>")
                freely = ir.Attribute.parse("#arith.fastmath<reassoc>")
                folded = vector.reduction(
                    element_of(total), kind, total, acc=memref.load(output, place), fastmath=freely
                )
            memref.store(folded, output, place)


def _carried_at_once(inner: scf.ForOp) -> list[int]:
    """Lists how many vectors a loop in a body takes at once, if several. One with many sums needs no more."""
    return [_SUMS, _SUMS // 2] if len(inner.results) < _SUMS else []


def _sums_at_once(op: ir.OpView, target: Target) -> list[int]:
    """Lists how many vectors of totals a reduction carries, if several. A long body's constants fill 16 registers."""
    if not _is_long(op):
        return [_SUMS]
    return [_SUMS // 2] if target.registers > 16 else []


def _lanes_for(op: ir.OpView, width: Index, block: int, target: Target) -> int:
    if (filling := _lanes_that_fill(op, target)) and block % filling == 0 and width.is_multiple_of(filling):
        return filling
    if block or width.static == 1:
        return min(target.lanes, 1 << ((block or 1) - 1).bit_length())
    if not _is_long(op) or folds_of(op):
        return target.lanes
    is_a_tiles_row = width.static in range(target.lanes, _MOST_INTERLEAVED * target.lanes + 1, target.lanes)
    if width.static and is_a_tiles_row and not find_all(op, scf.ForOp):
        return width.static
    return target.lanes * (1 + ((width.upper_bound or 0) % (2 * target.lanes) == 0))


def _lanes_that_fill(op: ir.OpView, target: Target) -> int | None:
    """Returns how many narrow integers fill a register, if it gives such. Only AVX-512 narrows one vector cheaply."""
    [element, *others] = set(map(element_of, op.outputs))
    is_plain = not (others or folds_of(op) or _is_long(op) or find_all(op, scf.ForOp))
    is_narrow = isinstance(element, ir.IntegerType) and element.width in (8, 16)
    return target.lanes * 32 // element.width if is_plain and is_narrow and "avx512f" not in target.features else None


def _narrowed(combiner: ir.OpView, total: ir.Value, lanes: int) -> ir.Value:
    while total.type.shape[0] > lanes:
        total = combined(combiner, *halves(total))
    return total


def _fold_short_blocks(
    op: ir.OpView, folds: list[ir.OpView], outer: list[Index], width: Index, block: int, lanes: int, target: Target
) -> int:
    """Returns how many of the row's columns have been reduced."""
    maps, step = indexing_maps(op)[len(op.inputs) :], _FOLDED_TOGETHER * block
    is_short = block <= _SHORT_BLOCK and all(dict(blocks_in(map)).get(len(outer)) == block for map in maps)
    has_room = lanes >= _FOLDED_TOGETHER  # each block's total takes a lane
    if not (is_short and has_room) or not (done := (width.static or 0) // step * step):
        return 0
    with loop(0, done, step) as group:
        bodies = (Lanes(op, lanes, [*outer, group.index + start]) for start in range(0, step, block))
        starts = [_neutral(each, lanes) for each in folds]
        by_block = [_emit_span(body, Index(block), starts, target) for body in bodies]
        for combiner, totals, output, map in zip(folds, zip(*by_block, strict=True), op.outputs, maps, strict=True):
            folded, place = fold_each(type(combiner), list(totals)), values(indices_at(map, [*outer, group.index]))
            vector.store(type(combiner)(vector.load(folded.type, output, place), folded).result, output, place)
    return done


def _is_long(op: ir.OpView) -> bool:
    """Whether the body is too long for a core to overlap, so that LLVM is given several vectors to interleave."""
    return any(isinstance(inner, _LONG) for inner in body_of(op).operations)


def _neutral(combiner: ir.OpView, lanes: int) -> ir.Value:
    element = combiner.result.type
    return constant(ir.VectorType.get([lanes], element), COMBINATIONS[type(combiner)].neutral(element.width))


def _columns_written_out(body: Lanes) -> int:
    """Returns how many columns need no loop. To enter one would take as long as a few steps of a short body."""
    if blocks_in(*indexing_maps(body.op)):
        return _SHORT_BLOCK
    is_short = len(body.by_element) <= _SHORT_BODY and not (_is_long(body.op) or find_all(body.op, scf.ForOp))
    return _FEW_VECTORS * body.lanes * is_short


def _emit_span(body: Lanes, size: Index, totals: list[ir.Value], target: Target) -> list[ir.Value]:
    op, lanes, whole = body.op, body.lanes, size.round_down(body.lanes)
    if whole.static is not None and whole.static <= _columns_written_out(body):
        for column in range(0, whole.static, lanes):
            totals = body.emit(Index(column), totals)
    elif whole.static != 0:
        with loop(0, whole, lanes, totals) as columns:
            columns.carried = body.emit(columns.index, columns.carried)
        totals = columns.carried
    if size.is_multiple_of(lanes):
        return totals

    def tail() -> list[ir.Value]:
        count = size - whole
        if "avx512f" in target.features and any(bytes_of(element_of(output)) < 4 for output in op.outputs):
            count = count.hidden()  # if LLVM 22 sees that a narrowing masked store has one lane, it stores them all
        mask = vector.create_mask(ir.VectorType.get([lanes], integer_type(1)), [count.value])
        # AVX2's masked store takes Zen as long as a dozen plain ones, and other targets store lane by lane.
        is_plain = count.static is not None and "avx512f" not in target.features
        return body.emit(whole, totals, Tail(size - whole, mask, is_plain))

    return when((whole + 1).at_most(size), tail, totals)
