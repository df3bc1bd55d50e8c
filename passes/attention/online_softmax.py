"""A softmax that sees its rows a block of keys at a time, as linalg on a thread's buffers.

Each row keeps the greatest score so far, and the sum of its weights relative to that. When the greatest rises, what has
been summed shrinks to match.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..ir.buffers import allocate, subview
from ..ir.index import Index, Span, dim
from ..ir.mlir import arith, ir, math, memref
from ..ir.scalars import constant, convert, softmax_term, type_of
from ..ir.structured import Body, copy, counters, filled, generic, projection, scratch, zeros
from ..machine.formats import F32_MAX

Score = Callable[[Index, Index, ir.Value], ir.Value]  # from a row, a column and their product
_LARGEST_PRODUCT = 1e30  # of a query and a key, for which a block can be shown to be masked
_VANISHING = 128  # a score this far below its row's greatest has the weight 0


def by_rows(inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], body: Body) -> None:
    """Emits a generic on matrices, and on vectors that have an element for each of their rows."""
    rank = max(each.type.rank for each in (*inputs, *outputs))
    maps = [projection(rank, range(each.type.rank)) for each in (*inputs, *outputs)]
    generic(inputs, outputs, maps, body, [1] * any(each.type.rank < rank for each in outputs))


def weight_of(score: ir.Value, most: ir.Value) -> ir.Value:
    return softmax_term(arith.subf(score, most))


class Running(NamedTuple):
    """The state of some rows."""

    most: ir.Value
    total: ir.Value
    sums: ir.Value  # of the values, by their weights

    @classmethod
    def allocated(cls, rows: Index, width: Index) -> "Running":
        f32 = type_of("f32")
        return cls(allocate([rows], f32), allocate([rows], f32), allocate([rows, width], f32))

    def part(self, rows: Span) -> "Running":
        return Running(subview(self.most, [rows]), subview(self.total, [rows]), subview(self.sums, [rows, None]))

    def clear(self) -> None:
        filled(self.most, constant(type_of("f32"), -F32_MAX))
        zeros(self.total)
        zeros(self.sums)

    def is_changed_by(self, scores: ir.Value, score: Score) -> ir.Value:
        """Emits whether any weight of a block could be other than 0. `score` must never fall as its product rises."""
        i32 = type_of("s32")
        found = zeros(allocate([1], i32))

        def body(_: ir.Value, most: ir.Value, any_yet: ir.Value) -> list[ir.Value]:
            row, column = counters(2)
            highest = score(row, column, constant(most.type, _LARGEST_PRODUCT))
            counts = arith.cmpf(arith.CmpFPredicate.UGE, arith.subf(highest, most), constant(most.type, -_VANISHING))
            return [arith.ori(any_yet, arith.extsi(i32, counts))]

        generic([scores, self.most], [found], [projection(2, axes) for axes in ([0, 1], [0], [None])], body, [0, 1])
        return arith.cmpi(arith.CmpIPredicate.ne, memref.load(found, [Index(0).value]), constant(i32, 0))

    def raise_most(self, scores: ir.Value, score: Score) -> None:
        """Turns a block of products into scores."""

        def body(product: ir.Value, most: ir.Value) -> list[ir.Value]:
            row, column = counters(2)
            return [value := score(row, column, product), arith.maxnumf(most, value)]

        by_rows([], [scores, self.most], body)

    def old_most(self) -> ir.Value:
        rows = dim(self.most, 0)
        return copy(self.most, scratch([rows], type_of("f32"), [rows.at_its_bound()]))

    def shrink(self, old: ir.Value) -> None:
        """Makes what has been summed relative to the greatest score, where it was relative to `old`."""
        by_rows(
            [self.most], [old, self.total], lambda most, old, total: [by := weight_of(old, most), arith.mulf(total, by)]
        )
        by_rows([old], [self.sums], lambda by, total: [arith.mulf(total, by)])

    def weigh(self, scores: ir.Value, weights: ir.Value) -> None:
        def body(score: ir.Value, most: ir.Value, stored: ir.Value, total: ir.Value) -> list[ir.Value]:
            weight = weight_of(score, most)
            return [convert(weight, stored.type), arith.addf(total, weight)]

        by_rows([scores, self.most], [weights, self.total], body)

    def take_in(self, other: "Running") -> None:
        """Adds the state that the same rows have for other keys."""
        old = self.old_most()
        by_rows([other.most], [self.most], lambda theirs, own: [arith.maxnumf(own, theirs)])
        self.shrink(old)
        for own, theirs in (self.total, other.total), (self.sums, other.sums):
            by_rows(
                [theirs, other.most, self.most],
                [own],
                lambda x, old, most, total: [math.fma(x, weight_of(old, most), total)],
            )
