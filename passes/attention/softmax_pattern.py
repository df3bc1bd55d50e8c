"""Finds the tensor that another is the softmax of, along its last axis, however the steps are divided between ops.

    most   = the greatest of each row of x
    powers = exp(x - most)
    result = powers / the sum of each row of powers

The quotient may be a product with a reciprocal, and rows with no finite element may be set to zero.
"""

from __future__ import annotations

from math import inf
from typing import Any, NamedTuple

from ..core.sizes import Size, product
from ..ir.mlir import arith, body_of, ir, linalg, math, terminator
from ..ir.reductions import combiner_of, reduced_loops, term_of
from ..ir.reshapes import behind_reshapes
from ..ir.shapes import Shapes
from ..ir.structured import axes_of, indexing_maps, is_blockwise, is_elementwise
from ..machine.formats import F32_MAX

_MOST_STEPS = 64  # of passing a value on unchanged


class Softmax(NamedTuple):
    scores: ir.Value
    zeroes_empty_rows: bool
    steps: set[ir.OpView]  # the ops from the scores to the result


def in_order(op: ir.OpView, position: int, shapes: Shapes, length: Size | None = None) -> bool:
    """Whether an op's result walks an operand in order or, given the `length` of its rows, one element for each."""
    loops, maps = shapes.loops(op), indexing_maps(op)
    walked, every = (
        [at for at in axes_of(map) if at is not None and loops[at] != 1] for map in (maps[position], maps[-1])
    )
    if product(loops[at] for at in walked) != product(shapes.of(op.operands[position])):
        return False
    return walked == every if length is None else walked == every[:-1] and [loops[at] for at in every[-1:]] == [length]


class _Scalar(NamedTuple):
    """A value in the body of `op`."""

    op: ir.OpView
    value: ir.Value


class _Matcher:
    def __init__(self, shapes: Shapes, length: Size) -> None:
        self.shapes, self.length, self.steps = shapes, length, set[ir.OpView]()

    def element(self, tensor: ir.Value) -> _Scalar | ir.Value:
        """Returns the scalar that computes each element of a tensor or, if no elementwise op does, the tensor."""
        op = (root := behind_reshapes(tensor)).owner
        if not is_elementwise(op) or is_blockwise(op):
            return root
        self.steps.add(op)
        return self.source(_Scalar(op, terminator(op).operands[root.result_number]))

    def source(self, scalar: _Scalar) -> _Scalar | ir.Value:
        """Looks behind conversions, and operands that are only passed on."""
        op, value = scalar
        while isinstance(value.owner, arith.ExtFOp | arith.TruncFOp):
            value = value.owner.operands[0]
        if value.owner != body_of(op) or len(self.steps) > _MOST_STEPS:
            return _Scalar(op, value)
        operand, at = op.operands[value.arg_number], value.arg_number
        if not isinstance(operand.type, ir.ShapedType):
            return _Scalar(op, operand)
        is_passed = product(self.shapes.of(operand)) == 1 or any(
            in_order(op, at, self.shapes, each) for each in (None, self.length)
        )
        return self.element(operand) if is_passed or not is_elementwise(op) else _Scalar(op, value)

    def operands(self, found: _Scalar | ir.Value, kind: Any) -> list[_Scalar | ir.Value]:
        if not isinstance(found, _Scalar) or not isinstance(found.value.owner, kind):
            return []
        return [self.source(_Scalar(found.op, each)) for each in found.value.owner.operands]

    def number(self, found: _Scalar | ir.Value) -> float | None:
        is_literal = isinstance(found, _Scalar) and isinstance(found.value.owner, arith.ConstantOp)
        return float(found.value.owner.value.value) if is_literal else None

    def reduced(self, found: _Scalar | ir.Value, *kinds: type) -> tuple[_Scalar, float | None] | None:
        """Returns the term and the start of a reduction of whole rows, by one of those ops."""
        if isinstance(found, _Scalar) or not isinstance(op := found.owner, linalg.GenericOp) or len(op.results) != 1:
            return None
        loops, (*read, written) = self.shapes.loops(op), map(axes_of, indexing_maps(op))
        if not isinstance(combiner_of(op, 0), kinds) or [loops[at] for at in reduced_loops(op)] != [self.length]:
            return None
        order = [at for at in (*written, *reduced_loops(op)) if at is not None and loops[at] != 1]
        if len(read) != 1 or [at for at in read[0] if at is not None and loops[at] != 1] != order:
            return None
        self.steps.add(op)
        return _Scalar(op, term_of(op, 0)), self.number(self.element(op.outputs[0]))


def softmax_of(result: ir.Value, length: Size, shapes: Shapes) -> Softmax | None:
    match = _Matcher(shapes, length)
    found, is_empty = match.element(result), None
    if (sides := match.operands(found, arith.SelectOp)) and match.number(sides[1]) == 0:
        is_empty, _, found = sides
    powers, total = _quotient(match, found)
    if total is None or not (exponent := match.operands(powers, math.ExpOp)):
        return None
    is_clamped = (unclamped := _before_clamp(match, total)) is not None
    summed = match.reduced(total if unclamped is None else unclamped, arith.AddFOp)
    sides = match.operands(exponent[0], arith.SubFOp)
    most = match.reduced(sides[1], arith.MaximumFOp, arith.MaxNumFOp) if sides else None
    if not summed or not most or summed[1] != 0 or most[1] not in (-inf, -F32_MAX) or match.source(summed[0]) != powers:
        return None
    if match.source(most[0]) != sides[0] or most[0].value != body_of(most[0].op).arguments[0]:
        return None
    is_sound = (
        is_empty is None or _tests_every_element(match, is_empty, sides[0]) or _tests_for_nan(match, is_empty, found)
    )
    if not is_sound:
        return None
    scores = most[0].op.inputs[0]
    if len(shapes.of(scores)) == 2 and shapes.of(behind_reshapes(scores))[-1:] == (length,):
        scores = behind_reshapes(scores)  # whose axes tell the queries from the heads
    return Softmax(scores, is_empty is not None or (is_clamped and most[1] != -inf), match.steps)


def _quotient(match: _Matcher, found: _Scalar | ir.Value) -> tuple[_Scalar | ir.Value, _Scalar | ir.Value | None]:
    if sides := match.operands(found, arith.DivFOp):
        return sides[0], sides[1]
    sides = match.operands(found, arith.MulFOp)
    for powers, factor in (sides, sides[::-1]) if sides else ():
        if (reciprocal := match.operands(factor, arith.DivFOp)) and match.number(reciprocal[0]) == 1:
            return powers, reciprocal[1]
    return found, None


def _before_clamp(match: _Matcher, total: _Scalar | ir.Value) -> _Scalar | ir.Value | None:
    """Returns the sum that `total` keeps from being 0. Any other is at least 1."""
    sides = match.operands(total, arith.MaximumFOp)
    return sides[0] if sides and 0 < (match.number(sides[1]) or 0) <= 1 else None


def _tests_every_element(match: _Matcher, is_empty: _Scalar | ir.Value, scores: _Scalar | ir.Value) -> bool:
    """Whether it says that all the scores of a row are minus infinity."""
    if not (every := match.reduced(is_empty, arith.AndIOp)) or not every[1]:
        return False
    sides = match.operands(test := match.source(every[0]), arith.CmpFOp)
    is_equality = bool(sides) and test.value.owner.predicate.value == arith.CmpFPredicate.OEQ
    return is_equality and sides[0] == scores and match.number(sides[1]) == -inf


def _tests_for_nan(match: _Matcher, is_empty: _Scalar | ir.Value, weights: _Scalar | ir.Value) -> bool:
    """Whether it says that a weight is NaN, which is how ONNX exports find the rows with no finite element."""
    tests = arith.CmpFPredicate.UNE, arith.CmpFPredicate.UNO
    return match.operands(is_empty, arith.CmpFOp) == [weights] * 2 and is_empty.value.owner.predicate.value in tests
