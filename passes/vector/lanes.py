"""The body of an elementwise op, on a vector of neighbouring elements.

An index that the body computes becomes a broadcast, one or two plain loads, a load and a shuffle, or a gather,
according to how it varies along the row. A loop in the body stays one, and carries vectors.
"""

from functools import partial
from typing import NamedTuple

from ..ir import mlir, structured
from ..ir.index import Index, loop, values
from ..ir.mlir import arith, body_of, clone, ir, linalg, memref, refuse, scf, terminator, vector
from ..ir.reductions import combiner_of
from ..ir.scalars import constant, element_of, integer_type, literal_of
from ..ir.structured import indexing_maps, indices_at, results_of


def folds_of(op: ir.OpView) -> dict[int, ir.OpView]:
    """Returns the combiner of each output that is reduced, by its number."""
    return {
        at: combiner_of(op, at) for at, map in enumerate(indexing_maps(op)[len(op.inputs) :]) if not runs_along(map)
    }


def runs_along(map: ir.AffineMap) -> bool:
    """Whether the innermost loop steps through the operand's last axis, inside one block."""
    sums = (last for last in results_of(map)[-1:] if isinstance(last, ir.AffineAddExpr))
    return structured.runs_along_rows(map) or any(f"d{map.n_dims - 1}" in str(each) for each in sums)


def combined(combiner: ir.OpView, total: ir.Value, term: ir.Value) -> ir.Value:
    if isinstance(combiner, arith.MaxNumFOp):  # one instruction, since a total is never NaN
        return arith.select(arith.cmpf(arith.CmpFPredicate.OGT, term, total), term, total)
    return type(combiner)(total, term).result


def _step_after(op: ir.OpView, step: int) -> int:
    """Returns by how much an op's result counts up, if one operand does by `step`. It is 0 for any but 1 and 2."""
    if isinstance(op, arith.MulIOp):
        return 2 * (step == 1 and 2 in map(literal_of, op.operands))
    is_shortened = isinstance(op, arith.IndexCastOp) and str(op.result.type) in ("i32", "i64")
    return step * (is_shortened or isinstance(op, arith.AddIOp))


class Tail(NamedTuple):
    """The lanes that a row's last vector has."""

    length: Index
    mask: ir.Value
    is_plain: bool = False  # whether it is stored as a shorter vector, which needs a static length


class Lanes:
    """One vector's worth of iterations. Each scalar of the body is the same in all lanes, counts up, or varies."""

    def __init__(self, op: ir.OpView, lanes: int, first: list[Index]) -> None:
        """Loads what is the same throughout the span that starts at `first`."""
        self.op, self.lanes, self.first, self.folds = op, lanes, first, folds_of(op)
        self.uniform: dict[ir.Value, ir.Value] = {}
        self.rows: dict[ir.Value, tuple[ir.Value, list[Index]]] = {}
        for scalar, operand, map in zip(body_of(op).arguments, op.operands, indexing_maps(op), strict=True):
            if runs_along(map):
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

    def emit(self, column: Index, totals: list[ir.Value], tail: Tail | None = None) -> list[ir.Value]:
        """Stores the results, and returns the next `totals` of those that are reduced."""
        self.count, mask, is_plain = tail or (Index(self.lanes), None, False)
        self.position, self.mask = [*self.first[:-1], self.first[-1] + column], mask
        self.scalars = dict(self.uniform)  # lane 0 of what is uniform or counts up
        self.counting: dict[ir.Value, int] = {}  # by so much from lane to lane
        self.swapped: dict[ir.Value, tuple[Index, int]] = {}  # a start, and bits: lane i has `start + (i ^ bits)`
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
            elif is_plain:
                vector.store(vector.shuffle(result, result, list(range(self.count.static or 0))), *places[output])
            else:
                vector.maskedstore(*places[output], mask, result)
        folded = [results[at] for at in self.folds]
        return folded if mask is None else list(map(partial(arith.select, mask), folded, totals))

    def _translate(self, op: ir.OpView) -> None:
        if isinstance(op, linalg.IndexOp):
            self.scalars[op.result] = self.position[-1].value
            self.counting[op.result] = 1
            return
        if isinstance(op, scf.ForOp):
            self._translate_loop(op)
            return
        changing = [value for value in op.operands if self._varies(value)]
        step = self.counting.get(changing[0], 0) if len(changing) == 1 else 0
        if isinstance(op, memref.LoadOp) and changing:
            self.vectors[op.result] = self._load_indexed(op, step * (changing[0] == op.indices[-1]))
        elif op in self.folds.values():
            total, term = sorted(
                op.operands, key=lambda each: each not in list(body_of(self.op).arguments)[len(self.op.inputs) :]
            )
            self.vectors[op.result] = combined(op, self.vectors[total], self._vector(term))
        elif not changing or (step := _step_after(op, step)):
            clone(op, self.scalars)
            self.counting.update({op.result: step} if changing else {})
        else:
            widened = clone(op, {value: self._vector(value) for value in op.operands})
            widened.result.set_type(self._type(op.result.type))
            self.vectors[op.result] = widened.result
            self._note_swap(op, changing)

    def _note_swap(self, op: ir.OpView, changing: list[ir.Value]) -> None:
        """Follows an index that counts up and has had its low bits flipped, if that keeps it within the vector."""
        if len(changing) != 1 or not isinstance(op, arith.XOrIOp | arith.AddIOp) or str(op.result.type) != "index":
            return
        [other] = (Index(self.scalars.get(each, each)) for each in op.operands if each != changing[0])
        if isinstance(op, arith.AddIOp) and changing[0] in self.swapped:
            start, bits = self.swapped[changing[0]]
            self.swapped[op.result] = start + other, bits
        elif isinstance(op, arith.XOrIOp) and self.counting.get(changing[0]) == 1 and (bits := other.static or 0) > 0:
            start, run = Index(self.scalars[changing[0]]), 1 << bits.bit_length()
            if all(each.is_multiple_of(run) for each in (start, Index(self.lanes), self.count)):
                self.swapped[op.result] = start, bits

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
            for _ in range(self.counting.get(value, 0)):
                lanes = arith.addi(lanes, vector.step(lanes.type))
            self.vectors[value] = lanes
        return self.vectors[value]

    def _type(self, element: ir.Type) -> ir.VectorType:
        return ir.VectorType.get([self.lanes], element)

    def _load(self, buffer: ir.Value, indices: list[ir.Value]) -> ir.Value:
        type = self._type(element_of(buffer))
        if self.mask is None:
            return vector.load(type, buffer, indices)
        return vector.maskedload(type, buffer, indices, self.mask, constant(type, 0))

    def _load_indexed(self, op: memref.LoadOp, step: int) -> ir.Value:
        *outer, last = op.indices
        if any(map(self._varies, outer)):
            raise refuse(op, "must stay within one row of its buffer to be vectorized")
        row = [self.scalars.get(index, index) for index in outer]
        if step == 1:
            return self._load(op.memref, [*row, self.scalars[last]])
        if last in self.swapped:
            start, bits = self.swapped[last]
            whole = self._load(op.memref, [*row, start.value])
            return vector.shuffle(whole, whole, [lane ^ bits for lane in range(self.lanes)])
        if step == 2 and self.mask is None and self.lanes > 1:  # the second load ends at the last element needed
            pair = (self._load(op.memref, [*row, (Index(self.scalars[last]) + at).value]) for at in (0, self.lanes - 1))
            return vector.shuffle(*pair, [2 * lane + (2 * lane >= self.lanes) for lane in range(self.lanes)])
        type = self._type(op.result.type)
        mask = constant(self._type(integer_type(1)), 1) if self.mask is None else self.mask
        return vector.gather(type, op.memref, values([*row, 0]), self._vector(last), mask, constant(type, 0))
