"""The linalg for the operations that pick elements or put them side by side."""

import math
from collections.abc import Callable, Sequence

from ..passes.core.sizes import Shape, product
from ..passes.dialect.attention import BAND, Band
from ..passes.ir.attributes import to_attribute
from ..passes.ir.index import Index, Span
from ..passes.ir.mlir import arith, ir, linalg, tensor
from ..passes.ir.reshapes import tensor_type
from ..passes.ir.scalars import constant, convert, element_of, type_of, widen
from ..passes.ir.shapes import Shapes
from ..passes.ir.structured import counters, generic, projection, slice_arguments, zeros
from ..passes.machine.formats import Format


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


def chosen_product(
    shapes: Shapes, x: ir.Value, stack: ir.Value, choices: ir.Value, format: Format, shape: Shape
) -> ir.Value:
    """Emits each row of x times the matrices that it chose, in the form that `recognize-experts` reads."""
    rows, f32 = product(shapes.of(x)[:-1]), type_of("f32")
    width = 1 if x.type.rank > choices.type.rank else shape[-2]

    def body(item: ir.Value, choice: ir.Value, total: ir.Value) -> list[ir.Value]:
        expert = arith.index_cast(ir.IndexType.get(), widen(choice, format, type_of("s64")))
        weight = tensor.extract(stack, [expert, *(linalg.IndexOp(loop).result for loop in (2, 3))])
        return [arith.addf(total, arith.mulf(convert(item, f32), convert(weight, f32)))]

    inputs = [shapes.reshape(x, (rows, shapes.of(x)[-1])), shapes.reshape(choices, (rows, width))]
    maps, sums = [projection(4, axes) for axes in ([0, 3], [0, 1], [0, 1, 2])], (rows, width, shape[-1])
    op = generic(inputs, [zeros(shapes.empty(sums, f32))], maps, body, [3])
    return shapes.reshape(shapes.record(op.result, sums), shape)


def from_the_end(index: ir.Value, is_unsigned: bool, size: Index) -> ir.Value:
    """Counts a negative index from the end of an axis."""
    index = convert(index, type_of("s64"), is_unsigned)
    is_negative = arith.cmpi(arith.CmpIPredicate.slt, index, constant(index.type, 0))
    return arith.select(is_negative, arith.addi(index, arith.index_cast(index.type, size.value)), index)


def at_most(index: ir.Value, last: Index) -> ir.Value:
    """Clamps an s64 as if it were unsigned, in the form that `guard-bodies` knows to be safe."""
    return arith.minui(index, arith.index_cast(index.type, last.value))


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
