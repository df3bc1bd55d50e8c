"""Leaves each contraction and convolution with the body `sum + a * b`. Other tools fuse more into it.

    linalg.generic (m, n, k) ins(%x, %w) {           %a = linalg.generic (m, k) ins(%x) { tanh(x) }
      sum + tanh(x) * w                        ->    linalg.generic (m, n, k) ins(%a, %w) { sum + a * w }
    }

Bytes with zero points, as in `linalg.quantized_matmul`, stay bytes. This holds even where the sums wrap round:

    sum((a - p) * (b - q)) = sum(a * b) - q * sum(a) - p * sum(b - q)
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from ..ir.base import Pass, run_upstream
from ..ir.index import dim, dims
from ..ir.mlir import arith, before, body_of, clone, find_all, ir, linalg, refuse, replace
from ..ir.ordering import inputs_of, needed_for
from ..ir.reductions import reduced_loops
from ..ir.reshapes import cast_tensor
from ..ir.scalars import add, constant, convert, integer_type, is_integer, multiply, subtract, unwiden
from ..ir.structured import Body, axes_of, composed, empty, filled, generic, indexing_maps, loops_in, projection, zeros
from ..ir.sums import factor_formats, factors_of, is_zero


class IsolateContractions(Pass):
    """Move out of each contraction's body whatever it computes from one operand alone."""

    def run(self, module: ir.Module) -> None:
        fused = list(filter(_has_more_than_a_product, find_all(module, linalg.GenericOp)))
        for op in fused:
            if not len(op.results):
                raise refuse(op, "is on memrefs; this pass runs before bufferize")
            with before(op):
                if (result := _Fused(op).isolated()) is not None:
                    replace(op, [cast_tensor(result, op.result.type)])
        if fused:
            run_upstream(module, "trivial-dce", "linalg-generalize-named-ops")


def _has_more_than_a_product(op: linalg.GenericOp) -> bool:
    if len(op.outputs) != 1 or not factors_of(op) or factor_formats(op) or not reduced_loops(op):
        return False
    return not find_all(op, linalg.IndexOp, "cf.assert") and None not in axes_of(indexing_maps(op)[-1])


class _Stored(NamedTuple):
    """A tensor that holds a value of the body, and the map by which the loops read it."""

    tensor: ir.Value
    map: ir.AffineMap
    scalar: ir.Value


class _Fused:
    def __init__(self, op: linalg.GenericOp) -> None:
        self.op, self.block, self.reduced = op, body_of(op), set(reduced_loops(op))
        *self.inputs, self.start = map(_Stored, op.operands, indexing_maps(op), self.block.arguments)

    def isolated(self) -> ir.Value | None:
        """Emits the ops that take its place, if each factor leaves out a loop of the other's."""
        factors = factors_of(self.op)
        walked = list(map(self._loops_of, factors))
        if walked[0] == walked[1] or not self.reduced <= walked[0] & walked[1]:
            return None
        if self.start.scalar in needed_for(factors, self.block):
            return None
        (a, p), (b, q) = map(self._centred, factors)
        left, right = self._stored(a), self._stored(b)
        if left is None or right is None or not any(self.reduced <= set(axes_of(each.map)) for each in (left, right)):
            return None
        result = self._summed(
            [left, right], self.start.tensor, lambda *scalars: multiply(*self._computed([a, b], [left, right], scalars))
        )
        if q is not None:
            result = self._less(result, q, self._sums([left], a, right))
        if p is not None:
            given, factor = ([right], b) if q is None else ([right, *self._read_by(q)], factors[1])
            result = self._less(result, p, self._sums(given, factor, left))
        return result.tensor

    def _read_by(self, scalar: ir.Value) -> list[_Stored]:
        needed = needed_for([scalar], self.block)
        return [each for each in self.inputs if each.scalar in needed]

    def _loops_of(self, scalar: ir.Value) -> set[int]:
        return {loop for each in self._read_by(scalar) for loop in loops_in(each.map)}

    def _centred(self, factor: ir.Value) -> tuple[ir.Value, ir.Value | None]:
        """Returns the codes and their zero point, if that is the same for a whole sum. A literal 0 is none."""
        if not isinstance(factor.owner, arith.SubIOp):
            return factor, None
        codes, point = factor.owner.operands
        if self._loops_of(point) & self.reduced or not self._loops_of(point) <= self._loops_of(codes):
            return factor, None
        given = next((each.tensor for each in self.inputs if each.scalar == unwiden(point)[0]), point)
        return codes, None if is_zero(given) else point

    def _computed(
        self, wanted: Sequence[ir.Value], given: Sequence[_Stored], scalars: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """Emits the part of the old body that leads from the `given` values, which are `scalars` now, to those."""
        mapping, needed = {each.scalar: new for each, new in zip(given, scalars, strict=False)}, set(wanted)
        steps = []
        for inner in reversed(list(self.block.operations)):
            if any(each in needed and each not in mapping for each in inner.results):
                steps.append(inner)
                needed.update(inputs_of(inner))
        for inner in reversed(steps):
            clone(inner, mapping)
        return [mapping.get(each, each) for each in wanted]

    def _stored(self, factor: ir.Value) -> _Stored | None:
        """Emits a factor as a tensor, in the shape of the input that walks all of its loops."""
        narrow, format = unwiden(factor)
        scalar = narrow if format and (format.is_code or not is_integer(narrow)) else factor
        inputs = self._read_by(scalar)
        frame = max(inputs, key=lambda each: (len(loops_in(each.map)), each.map.is_projected_permutation))
        if scalar == frame.scalar:
            return frame
        given = [frame, *(each for each in inputs if each.scalar != frame.scalar)]
        if not all(loops_in(each.map) <= set(axes_of(frame.map)) for each in given[1:]):
            return None
        return _elementwise(given, scalar, lambda *scalars: self._computed([scalar], given, scalars))

    def _sums(self, given: Sequence[_Stored], factor: ir.Value, other: _Stored) -> _Stored:
        """Emits the sums of one factor. They have one element along each loop that only the `other` walks."""
        walked, byte = self._loops_of(factor), integer_type(8)

        def tensor_like(model: _Stored, element: ir.Type) -> ir.Value:
            sized = enumerate(axes_of(model.map))
            return empty([dim(model.tensor, axis) if loop in walked else 1 for axis, loop in sized], element)

        def term(*scalars: ir.Value) -> ir.Value:
            ones = (convert(one, factor.type) for one in scalars[len(given) :])
            return reduce(multiply, ones, *self._computed([factor], given, scalars))

        operands = list(given)
        if not self.reduced <= set(axes_of(given[0].map)):  # an image, which is convolved with ones
            operands.append(other._replace(tensor=filled(tensor_like(other, byte), constant(byte, 1))))
        sums = self._summed(operands, zeros(tensor_like(self.start, factor.type)), term)
        kept = [loop if loop in walked else None for loop in axes_of(sums.map)]
        return _Stored(sums.tensor, projection(sums.map.n_dims, kept), factor)

    def _summed(self, operands: Sequence[_Stored], start: ir.Value, term: Callable[..., ir.Value]) -> _Stored:
        def body(*scalars: ir.Value) -> list[ir.Value]:
            *elements, total = scalars
            return [add(total, convert(term(*elements), total.type))]

        maps = [each.map for each in (*operands, self.start)]
        op = generic([each.tensor for each in operands], [start], maps, body, self.reduced)
        return self.start._replace(tensor=op.result)

    def _less(self, result: _Stored, point: ir.Value, sums: _Stored) -> _Stored:
        """Emits `result - point * sums`."""
        given = self._read_by(point)

        def body(total: ir.Value, sum: ir.Value, *scalars: ir.Value) -> list[ir.Value]:
            return [subtract(total, multiply(sum, *self._computed([point], given, scalars)))]

        return _elementwise([result, sums, *given], result.scalar, body)


def _elementwise(inputs: Sequence[_Stored], scalar: ir.Value, body: Body) -> _Stored:
    """Emits an op whose loops are the axes of its first input."""
    frame, axes = inputs[0], axes_of(inputs[0].map)
    old_loops = projection(len(axes), [axes.index(loop) if loop in axes else None for loop in range(frame.map.n_dims)])
    whole = ir.AffineMap.get_identity(len(axes))
    maps = [whole, *(composed(each.map, old_loops) for each in inputs[1:]), whole]
    op = generic([each.tensor for each in inputs], [empty(dims(frame.tensor), scalar.type)], maps, body)
    return _Stored(op.result, frame.map, scalar)
