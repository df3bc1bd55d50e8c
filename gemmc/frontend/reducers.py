"""The linalg for reductions over axes, and for pooling."""

import math
from collections.abc import Sequence
from functools import reduce

from ..passes.conv.convolution import padded
from ..passes.core.geometry import Slide
from ..passes.core.sizes import Shape
from ..passes.ir.index import Index
from ..passes.ir.mlir import arith, ir
from ..passes.ir.reductions import COMBINATIONS
from ..passes.ir.scalars import constant, convert, element_of, type_of
from ..passes.ir.shapes import Shapes
from ..passes.ir.structured import Axis, Sliding, counters, filled, generic, projection
from .bodies import as_type

# For floats, for signed integers and for unsigned ones.
_COMBINERS = {
    "sum": (arith.AddFOp, arith.AddIOp, arith.AddIOp),
    "max": (arith.MaximumFOp, arith.MaxSIOp, arith.MaxUIOp),
    "min": (arith.MinimumFOp, arith.MinSIOp, arith.MinUIOp),
    "peak": (arith.MaxNumFOp,),
}
_OF_MASKS = {"max": arith.OrIOp, "min": arith.AndIOp}


class Reducer:
    """A way to combine a tensor's elements into totals of one type."""

    def __init__(self, kind: str, element: ir.Type, is_unsigned: bool, start: float | None = None) -> None:
        self.element, self.is_unsigned = element, is_unsigned
        position = 0 if isinstance(element, ir.FloatType) else 1 + is_unsigned
        self.combiner = _OF_MASKS[kind] if element.width == 1 else _COMBINERS[kind][position]
        self.start = COMBINATIONS[self.combiner].neutral(element.width) if start is None else start

    def emit(
        self, shapes: Shapes, inputs: Sequence[ir.Value], shape: Shape, axes: Sequence[Sequence[Axis]], rank: int
    ) -> ir.Value:
        """Reduces the first input. `axes` has those of each input, and then the result's."""

        def body(x: ir.Value, *rest: ir.Value) -> list[ir.Value]:
            return [self.combiner(rest[-1], as_type(x, self.element, self.is_unsigned)).result]

        totals = filled(shapes.empty(shape, self.element), constant(self.element, self.start))
        reduced = [loop for loop in range(rank) if loop not in axes[-1]]
        return shapes.record(
            generic(inputs, [totals], [projection(rank, each) for each in axes], body, reduced).result, shape
        )


def over_axes(shapes: Shapes, x: ir.Value, axes: Sequence[int], shape: Shape, reducer: Reducer) -> ir.Value:
    kept = [None if axis in axes else axis for axis in range(len(shape))]
    return reducer.emit(shapes, [x], shape, [range(len(shape)), kept], len(shape))


def over_windows(
    shapes: Shapes, x: ir.Value, slides: Sequence[Slide], first: int, shape: Shape, reducer: Reducer
) -> ir.Value:
    """Reduces each window of an image, whose spatial axes start at `first`."""
    rank, read = len(shape), list[Axis](range(len(shape)))
    slides = [each.within(size) for each, size in zip(slides, shapes.of(x)[first:], strict=False)]
    read[first : first + len(slides)] = (
        Sliding((first + at, rank + at), (each.stride, each.dilation)) for at, each in enumerate(slides)
    )
    window = shapes.empty(tuple(each.taps for each in slides), reducer.element)  # which gives only the loops' extents
    image, taps = padded(shapes, x, slides, first, reducer.start), range(rank, rank + len(slides))
    return reducer.emit(shapes, [image, window], shape, [read, taps, range(rank)], taps.stop)


def window_means(shapes: Shapes, sums: ir.Value, slides: Sequence[Slide], first: int, image: Shape | None) -> ir.Value:
    """Divides the sum of each window by its taps or, given the image's shape, by those that lie in that."""
    shape = shapes.of(sums)
    sizes = [shapes.index(size) for size in (image or ())[first:][: len(slides)]]

    def body(total: ir.Value, _: ir.Value) -> list[ir.Value]:
        if image is None:
            return [arith.divf(total, constant(total.type, math.prod(each.taps for each in slides)))]
        counts = []
        for slide, window, size in zip(slides, counters(len(shape))[first:], sizes, strict=False):
            start = arith.muli(window.value, Index(slide.stride).value)
            ends = (
                arith.subi(end.value, arith.minui(end.value, start))
                for end in (Index(slide.before), size + slide.before)
            )
            low, high = (
                arith.minui(
                    arith.divui(arith.addi(end, Index(slide.dilation - 1).value), Index(slide.dilation).value),
                    Index(slide.taps).value,
                )
                for end in ends
            )
            counts.append(convert(arith.index_cast(type_of("s32"), arith.subi(high, low)), total.type))
        return [arith.divf(total, reduce(arith.mulf, counts))]

    return generic(
        [sums], [shapes.empty(shape, element_of(sums))], [ir.AffineMap.get_identity(len(shape))] * 2, body
    ).result
