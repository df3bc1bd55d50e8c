"""Elementwise ops on matrices whose bodies work out where to read, as the rewrites of convolutions need.

An index in the padding wraps round to a huge one, so one unsigned comparison finds either end of an axis.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce

from ..core.geometry import Slide
from ..core.sizes import Shape, product
from .index import Index, IndexLike, select
from .mlir import arith, ir, tensor
from .shapes import Shapes
from .structured import counters, generic

BYTE_VALUES = 256


def computed(shapes: Shapes, shape: Shape, element: ir.Type, body: Callable[[Index, Index], ir.Value]) -> ir.Value:
    """Emits a matrix whose elements `body` gives, from the row and the column."""

    def emit(_: ir.Value) -> list[ir.Value]:
        return [body(*counters(2))]

    op = generic([], [shapes.empty(shape, element)], [ir.AffineMap.get_identity(2)], emit)
    return shapes.record(op.result, shape)


def flattened(shapes: Shapes, value: ir.Value) -> ir.Value:
    return shapes.reshape(value, (product(shapes.of(value)),))


def unravel(number: Index, extents: Sequence[IndexLike]) -> list[Index]:
    """Returns the position of an element in a row-major tensor. The first extent is not needed."""
    position: list[Index] = []
    for extent in reversed(extents[1:]):
        number, position = number // extent, [number % extent, *position]
    return [number, *position]


def ravel(position: Sequence[IndexLike], extents: Sequence[IndexLike]) -> Index:
    number = Index(position[0])
    for index, extent in zip(position[1:], extents[1:], strict=True):
        number = number * extent + index
    return number


def less(minuend: IndexLike, subtrahend: IndexLike) -> Index:
    """Emits a difference that may wrap round."""
    if Index(subtrahend).static == 0:
        return Index(minuend)
    return Index(arith.subi(Index(minuend).value, Index(subtrahend).value))


def is_below(index: IndexLike, extent: IndexLike) -> ir.Value:
    return arith.cmpi(arith.CmpIPredicate.ult, Index(index).value, Index(extent).value)


def all_of(conditions: Iterable[ir.Value]) -> ir.Value:
    return reduce(arith.andi, conditions)


def tap_of(slide: Slide, window: Index, tap: IndexLike) -> Index:
    return less(window * slide.stride + Index(tap) * slide.dilation, slide.before)


def windows_along(slide: Slide, size: Index) -> Index:
    return less(size + max(reach := slide.before + slide.after - slide.span, 0), max(-reach, 0)) // slide.stride + 1


def read_if(conditions: list[ir.Value], flat: ir.Value, start: Index, column: Index, otherwise: ir.Value) -> ir.Value:
    """Reads `flat[start + column]`. Unless the conditions hold, it reads `flat[column]` and gives `otherwise`."""
    holds = all_of(conditions)
    return arith.select(holds, tensor.extract(flat, [(select(holds, start, 0) + column).value]), otherwise)
