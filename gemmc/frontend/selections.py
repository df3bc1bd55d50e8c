"""The linalg for the operations that pick elements or put them side by side."""

import math
from collections.abc import Callable, Sequence

from ..passes.core.sizes import Shape
from ..passes.dialect.attention import BAND, Band
from ..passes.ir.attributes import to_attribute
from ..passes.ir.index import Index, Span
from ..passes.ir.mlir import arith, ir, tensor
from ..passes.ir.reshapes import tensor_type
from ..passes.ir.scalars import constant, convert, element_of, type_of
from ..passes.ir.shapes import Shapes
from ..passes.ir.structured import counters, generic, projection, slice_arguments


def _place(shapes: Shapes, starts: Shape, shape: Shape, steps: Sequence[int]) -> list[object]:
    spans = [Span(shapes.index(start), shapes.index(size)) for start, size in zip(starts, shape, strict=True)]
    return [*slice_arguments(spans)[:-1], list(steps)]


def slice_of(shapes: Shapes, whole: ir.Value, starts: Shape, shape: Shape, steps: Sequence[int]) -> ir.Value:
    return tensor.ExtractSliceOp(
        tensor_type(shape, element_of(whole)), whole, *_place(shapes, starts, shape, steps)
    ).result


def with_slice(shapes: Shapes, whole: ir.Value, part: ir.Value, starts: Shape) -> ir.Value:
    return tensor.InsertSliceOp(part, whole, *_place(shapes, starts, shapes.of(part), [1] * len(starts))).result


def taken(
    shapes: Shapes, table: ir.Value, indices: ir.Value, axis: int, within: Callable[[ir.Value], ir.Value]
) -> ir.Value:
    """Emits a gather along an axis. `within` makes an element of the indices a position along that."""
    whole, count = shapes.of(table), indices.type.rank
    shape = *whole[:axis], *shapes.of(indices), *whole[axis + 1 :]

    def body(index: ir.Value, _: ir.Value) -> list[ir.Value]:
        position = [each.value for each in counters(len(shape))]
        position[axis : axis + count] = [arith.index_cast(ir.IndexType.get(), within(index))]
        return [tensor.extract(table, position)]

    maps = [projection(len(shape), range(axis, axis + count)), ir.AffineMap.get_identity(len(shape))]
    return generic([indices], [shapes.empty(shape, element_of(table))], maps, body).result


def from_the_end(index: ir.Value, is_unsigned: bool, size: Index) -> ir.Value:
    """Counts a negative index from the end of an axis."""
    index = convert(index, type_of("s64"), is_unsigned)
    is_negative = arith.cmpi(arith.CmpIPredicate.slt, index, constant(index.type, 0))
    return arith.select(is_negative, arith.addi(index, arith.index_cast(index.type, size.value)), index)


def banded(shapes: Shapes, scores: ir.Value, band: Band) -> ir.Value:
    """Masks the scores outside a band."""
    shape = shapes.of(scores)
    queries, keys = (arith.index_cast(type_of("s64"), shapes.index(size).value) for size in shape[-2:])

    def body(score: ir.Value, _: ir.Value) -> list[ir.Value]:
        query, key = (arith.index_cast(keys.type, each.value) for each in counters(len(shape))[-2:])
        ahead = arith.addi(key, arith.subi(arith.subi(queries, keys), query))
        for predicate, bound in (
            (arith.CmpIPredicate.sge, band.behind and -band.behind),
            (arith.CmpIPredicate.sle, band.ahead),
        ):
            if bound is not None:
                score = arith.select(
                    arith.cmpi(predicate, ahead, constant(ahead.type, bound)), score, constant(score.type, -math.inf)
                )
        return [score]

    op = generic([scores], [shapes.empty(shape, element_of(scores))], [ir.AffineMap.get_identity(len(shape))] * 2, body)
    op.attributes[BAND] = to_attribute(band.to_fields())
    return op.result
