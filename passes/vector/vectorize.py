"""Turns the elementwise ops that are left (epilogues, decodes, fills) into loops over vectors.

    linalg.generic ins(%sums, %bias) outs(%y) { addf }

    scf.for %row {
      scf.for %column, by 16 { vector.load, vector.load, arith.addf, vector.store }
      scf.if the row has a tail { the same, masked }
    }

The loops stay rolled: the code for an epilogue is emitted once, however large the register tile.
An index that the body computes becomes a broadcast, a plain load or a gather, according to how it
varies along the row. A loop in the body stays one, and carries vectors. The columns are then taken a strip at a time,
so that what the loop reads for one row is still in L1 for the next.

If an operand has one element for each block of a row, a loop over the blocks goes round the loop
over vectors. A reduction keeps a vector of totals through its block, and folds the lanes at the end.
A long row is summed a stretch at a time, which keeps the sum's digits. Short blocks are folded four at a time, so that
each shuffle serves several.
"""

from contextlib import ExitStack
from functools import partial
from math import gcd, prod

from ..ir import mlir, structured
from ..ir.annotations import target_of
from ..ir.attributes import is_marked
from ..ir.base import Pass
from ..ir.buffers import fold_neighbours, fold_pairs, halves, require_buffers
from ..ir.index import Index, Span, blocks, dim, loop, remembering_constants, values, when
from ..ir.mlir import arith, body_of, clone, find_all, ir, linalg, math, memref, refuse, scf, terminator, vector
from ..ir.reductions import COMBINATIONS, combiner_of
from ..ir.scalars import bytes_of, constant, element_of, integer_type
from ..ir.structured import UNTUNED, axes_of, blocks_in, indexing_maps, indices_at, results_of
from ..machine.blocking import columns_in_l1
from ..machine.target import Target

_STRETCH = 1 << 14  # columns that are summed by themselves
_LONG = math.LogOp, math.ErfOp, math.ExpOp, math.TanhOp, arith.DivFOp
_SUMS = 4  # vectors that a loop in a body carries at once, which hides the latency of its adds
_UNROLLED = 2  # vectors; a block as short as this needs no loop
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


def _restore_combiners(op: ir.OpView) -> None:
    """Upstream folds the combiner away where every term is neutral, which leaves a total that is only passed on."""
    for at, total in enumerate(list(body_of(op).arguments)[len(op.inputs) :]):
        if terminator(op).operands[at] == total and not _runs_along(indexing_maps(op)[len(op.inputs) + at]):
            with mlir.before(terminator(op)):
                add = arith.addf if isinstance(total.type, ir.FloatType) else arith.addi
                terminator(op).operands[at] = add(total, constant(total.type, -0.0 if add is arith.addf else 0))


def _check(op: ir.OpView) -> None:
    require_buffers(op)
    maps = indexing_maps(op)
    inner = maps[0].n_dims - 1
    is_rowwise = all(inner not in axes_of(map)[:-1] for map in maps) and not any("mod" in str(map) for map in maps)
    if inner < 0 or not is_rowwise or not all(_folds(op).values()):
        advice = "transpose its result in an op of its own" if blocks_in(*maps) else "run fuse first"
        raise refuse(op, f"does not walk all its operands along their rows; {advice}")


def _folds(op: ir.OpView) -> dict[int, ir.OpView]:
    """Returns the combiner of each output that is reduced, by its number."""
    return {
        at: combiner_of(op, at) for at, map in enumerate(indexing_maps(op)[len(op.inputs) :]) if not _runs_along(map)
    }


def _runs_along(map: ir.AffineMap) -> bool:
    """Whether the innermost loop steps through the operand's last axis, inside one block."""
    sums = (last for last in results_of(map)[-1:] if isinstance(last, ir.AffineAddExpr))
    return structured.runs_along_rows(map) or any(f"d{map.n_dims - 1}" in str(each) for each in sums)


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
            span = nest.enter_context(blocks(width, columns_in_l1(trips, _SUMS * target.lanes)))
        outer = [nest.enter_context(loop(0, height)).index for height in heights]
        lanes, folds = _lanes_for(op, width, block, target), _folds(op)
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
        widths = (
            [_SUMS, _SUMS // 2] if loops else [_SUMS // 2 if _is_long(op) else _SUMS] if folds and not block else []
        )
        for at_once in (vectors * target.lanes for vectors in widths):
            wide = span.size.round_down(at_once)
            if wide.static != 0 and (span.size.upper_bound or at_once) >= at_once:
                starts = [_neutral(each, at_once) for each in folds.values()]
                sums = _emit_span(_Lanes(op, at_once, [*outer, span.offset]), wide, starts, target)
                totals = [_narrowed(each, total, lanes) for each, total in zip(folds.values(), sums, strict=True)]
                span = Span(span.offset + wide, span.size - wide)
        totals = _emit_span(_Lanes(op, lanes, [*outer, span.offset]), span.size, totals, target)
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


def _lanes_for(op: ir.OpView, width: Index, block: int, target: Target) -> int:
    if block or width.static == 1:
        return min(target.lanes, 1 << ((block or 1) - 1).bit_length())
    is_paired = _is_long(op) and not _folds(op) and (width.upper_bound or 0) % (2 * target.lanes) == 0
    return target.lanes * (1 + is_paired)


def _combined(combiner: ir.OpView, total: ir.Value, term: ir.Value) -> ir.Value:
    if isinstance(combiner, arith.MaxNumFOp):  # one instruction, since a total is never NaN
        return arith.select(arith.cmpf(arith.CmpFPredicate.OGT, term, total), term, total)
    return type(combiner)(total, term).result


def _narrowed(combiner: ir.OpView, total: ir.Value, lanes: int) -> ir.Value:
    while total.type.shape[0] > lanes:
        total = _combined(combiner, *halves(total))
    return total


def _fold_short_blocks(
    op: ir.OpView, folds: list[ir.OpView], outer: list[Index], width: Index, block: int, lanes: int, target: Target
) -> int:
    """Returns how many of the row's columns have been reduced."""
    maps, step = indexing_maps(op)[len(op.inputs) :], _FOLDED_TOGETHER * block
    is_short = block <= _UNROLLED * lanes and all(dict(blocks_in(map)).get(len(outer)) == block for map in maps)
    if not is_short or not (done := (width.static or 0) // step * step):
        return 0
    with loop(0, done, step) as group:
        bodies = (_Lanes(op, lanes, [*outer, group.index + start]) for start in range(0, step, block))
        starts = [_neutral(each, lanes) for each in folds]
        by_block = [_emit_span(body, Index(block), starts, target) for body in bodies]
        for combiner, totals, output, map in zip(folds, zip(*by_block, strict=True), op.outputs, maps, strict=True):
            folded, place = _fold_each(combiner, list(totals)), values(indices_at(map, [*outer, group.index]))
            vector.store(type(combiner)(vector.load(folded.type, output, place), folded).result, output, place)
    return done


def _fold_each(combiner: ir.OpView, totals: list[ir.Value]) -> ir.Value:
    """Folds each of `totals` to one lane of a vector."""
    folded = fold_neighbours(type(combiner), totals)
    while folded.type.shape[0] > len(totals):
        folded = fold_pairs(type(combiner), folded)
    return folded


def _is_long(op: ir.OpView) -> bool:
    """Whether the body is too long for a core to overlap, so that LLVM is given two vectors to interleave."""
    return any(isinstance(inner, _LONG) for inner in body_of(op).operations)


def _neutral(combiner: ir.OpView, lanes: int) -> ir.Value:
    element = combiner.result.type
    return constant(ir.VectorType.get([lanes], element), COMBINATIONS[type(combiner)].neutral(element.width))


def _emit_span(body: "_Lanes", size: Index, totals: list[ir.Value], target: Target) -> list[ir.Value]:
    op, lanes, whole = body.op, body.lanes, size.round_down(body.lanes)
    if whole.static is not None and whole.static <= _UNROLLED * lanes and blocks_in(*indexing_maps(op)):
        for column in range(0, whole.static, lanes):
            totals = body.emit(Index(column), totals, None)
    elif whole.static != 0:
        with loop(0, whole, lanes, totals) as columns:
            columns.carried = body.emit(columns.index, columns.carried, None)
        totals = columns.carried
    if size.is_multiple_of(lanes):
        return totals

    def tail() -> list[ir.Value]:
        count = (size - whole).value
        if "avx512f" in target.features and any(bytes_of(element_of(output)) < 4 for output in op.outputs):
            count = _hidden(count)
        mask = vector.create_mask(ir.VectorType.get([lanes], integer_type(1)), [count])
        return body.emit(whole, totals, mask)

    return when((whole + 1).at_most(size), tail, totals)


def _hidden(count: ir.Value) -> ir.Value:
    """Hides the count. If LLVM 22 sees that a narrowing masked store has one lane, it stores its full width."""
    return arith.index_cast(count.type, mlir.opaque(arith.index_cast(integer_type(64), count)))


class _Lanes:
    """One vector's worth of iterations. Each scalar of the body is the same in all lanes, counts up, or varies."""

    def __init__(self, op: ir.OpView, lanes: int, first: list[Index]) -> None:
        """Loads what is the same throughout the span that starts at `first`."""
        self.op, self.lanes, self.first, self.folds = op, lanes, first, _folds(op)
        self.uniform: dict[ir.Value, ir.Value] = {}
        self.rows: dict[ir.Value, tuple[ir.Value, list[Index]]] = {}
        for scalar, operand, map in zip(body_of(op).arguments, op.operands, indexing_maps(op), strict=True):
            if _runs_along(map):
                self.rows[scalar] = operand, indices_at(map, first)
            elif mlir.users(scalar) and scalar.arg_number < len(op.inputs):
                is_buffer = isinstance(operand.type, ir.MemRefType)
                self.uniform[scalar] = memref.load(operand, values(indices_at(map, first))) if is_buffer else operand
        self.by_element = [inner for inner in list(body_of(op).operations)[:-1] if not self._hoisted(inner)]

    def _hoisted(self, op: ir.OpView) -> bool:
        """Computes a scalar that does not change along the row. An index's divisions would outlast the vector work."""
        if isinstance(op, linalg.IndexOp):
            if op.dim.value < len(self.first) - 1:
                self.uniform[op.result] = self.first[op.dim.value].value
        elif not isinstance(op, memref.LoadOp | scf.ForOp) and all(map(self._is_uniform, op.operands)):
            clone(op, self.uniform)
        return op.results[0] in self.uniform

    def _is_uniform(self, value: ir.Value) -> bool:
        block = value.owner if isinstance(value.owner, ir.Block) else value.owner.operation.block
        return value in self.uniform or block != body_of(self.op)

    def emit(self, column: Index, totals: list[ir.Value], mask: ir.Value | None) -> list[ir.Value]:
        """Stores the results, and returns the next `totals` of those that are reduced."""
        self.position, self.mask = [*self.first[:-1], self.first[-1] + column], mask
        self.scalars = dict(self.uniform)  # lane 0 of what is uniform or counts up
        self.counting: set[ir.Value] = set()
        places = {x: (buffer, values([*at[:-1], at[-1] + column])) for x, (buffer, at) in self.rows.items()}
        outputs = list(body_of(self.op).arguments)[len(self.op.inputs) :]
        self.vectors = {scalar: self._load(*place) for scalar, place in places.items() if mlir.users(scalar)}
        self.vectors.update(zip((outputs[at] for at in self.folds), totals, strict=True))
        for inner in self.by_element:
            self._translate(inner)
        results = [self._vector(result) for result in terminator(self.op).operands]
        # Every load is above every store, which is what lets an output be an input.
        for result, output in (
            pair for at, pair in enumerate(zip(results, outputs, strict=True)) if at not in self.folds
        ):
            if mask is None:
                vector.store(result, *places[output])
            else:
                vector.maskedstore(*places[output], mask, result)
        folded = [results[at] for at in self.folds]
        return folded if mask is None else list(map(partial(arith.select, mask), folded, totals))

    def _translate(self, op: ir.OpView) -> None:
        if isinstance(op, linalg.IndexOp):
            self.scalars[op.result] = self.position[-1].value
            self.counting.add(op.result)
            return
        if isinstance(op, scf.ForOp):
            self._translate_loop(op)
            return
        changing = [value for value in op.operands if self._varies(value)]
        counts_up = len(changing) == 1 and changing[0] in self.counting
        is_shortened = isinstance(op, arith.IndexCastOp) and str(op.result.type) in ("i32", "i64")
        if isinstance(op, memref.LoadOp) and changing:
            self.vectors[op.result] = self._load_indexed(op, counts_up and changing[0] == op.indices[-1])
        elif op in self.folds.values():
            total, term = sorted(
                op.operands, key=lambda each: each not in list(body_of(self.op).arguments)[len(self.op.inputs) :]
            )
            self.vectors[op.result] = _combined(op, self.vectors[total], self._vector(term))
        elif not changing or (counts_up and (is_shortened or isinstance(op, arith.AddIOp))):
            clone(op, self.scalars)
            self.counting.update([op.result] if changing else [])
        else:
            widened = clone(op, {value: self._vector(value) for value in op.operands})
            widened.result.set_type(self._type(op.result.type))
            self.vectors[op.result] = widened.result

    def _translate_loop(self, op: scf.ForOp) -> None:
        bounds = op.lowerBound, op.upperBound, op.step
        if any(map(self._varies, bounds)):
            raise refuse(op, "must have the same bounds all along a row to be vectorized")
        starts, outside = list(map(self._vector, op.initArgs)), dict(self.vectors)
        first, stop, step = (self.scalars.get(each, each) for each in bounds)
        with loop(first, stop, step, starts) as inner:
            self.scalars[op.induction_variable] = inner.index.value
            self.vectors.update(zip(op.inner_iter_args, inner.carried, strict=True))
            for each in list(op.body.operations)[:-1]:
                self._translate(each)
            inner.carried = list(map(self._vector, terminator(op).operands))
        self.vectors = outside | dict(zip(op.results, inner.carried, strict=True))

    def _varies(self, value: ir.Value) -> bool:
        return value in self.counting or (value in self.vectors and value not in self.scalars)

    def _vector(self, value: ir.Value) -> ir.Value:
        if value not in self.vectors:
            scalar = self.scalars.setdefault(value, value)
            lanes = vector.broadcast(self._type(value.type), scalar)
            self.vectors[value] = arith.addi(lanes, vector.step(lanes.type)) if value in self.counting else lanes
        return self.vectors[value]

    def _type(self, element: ir.Type) -> ir.VectorType:
        return ir.VectorType.get([self.lanes], element)

    def _load(self, buffer: ir.Value, indices: list[ir.Value]) -> ir.Value:
        type = self._type(element_of(buffer))
        if self.mask is None:
            return vector.load(type, buffer, indices)
        return vector.maskedload(type, buffer, indices, self.mask, constant(type, 0))

    def _load_indexed(self, op: memref.LoadOp, is_contiguous: bool) -> ir.Value:
        *outer, last = op.indices
        if any(map(self._varies, outer)):
            raise refuse(op, "must stay within one row of its buffer to be vectorized")
        row = [self.scalars.get(index, index) for index in outer]
        if is_contiguous:
            return self._load(op.memref, [*row, self.scalars[last]])
        type = self._type(op.result.type)
        mask = constant(self._type(integer_type(1)), 1) if self.mask is None else self.mask
        return vector.gather(type, op.memref, values([*row, 0]), self._vector(last), mask, constant(type, 0))
