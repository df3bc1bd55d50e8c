"""Builds `linalg.generic` ops on tensors from named operands, any of which may be absent."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..core.sizes import Shape
from ..machine.formats import Format
from .mlir import arith, ir
from .scalars import constant, multiply, type_of, widen
from .shapes import Shapes
from .structured import Axis, generic, projection, zeros

Axes = Sequence[Axis]


class Read(NamedTuple):
    tensor: ir.Value
    axes: Axes
    format: Format
    to: str = "f32"  # the format in which the body gets it
    times: "Read | None" = None  # a second level, by which the body gets it multiplied
    shift: int = 0  # of its bits within an element


Reads = Mapping[str, Read | None]
NamedBody = Callable[..., ir.Value]  # takes each operand by its name; an absent one is None


def elementwise(shapes: Shapes, shape: Shape, format: Format | str, reads: Reads, body: NamedBody) -> ir.Value:
    start = shapes.empty(shape, type_of(format))
    op = _generic(len(shape), reads, start, range(len(shape)), lambda _, **scalars: body(**scalars), ())
    return shapes.record(op.result, shape)


def reduction(
    shapes: Shapes, shape: Shape, format: Format | str, axes: Axes, reads: Reads, body: NamedBody, along: int = 1
) -> ir.Value:
    """Reduces one of two loops, starting at zero. `body` takes the total so far first."""
    start = zeros(shapes.empty(shape, type_of(format)))
    return shapes.record(_generic(2, reads, start, axes, body, [along]).result, shape)


def by_name(reads: Reads, elements: Sequence[ir.Value]) -> dict[str, ir.Value | None]:
    """Widens the elements of the operands that are present, as each asks."""
    remaining = iter(elements)

    def value(read: Read) -> ir.Value:
        stored = next(remaining)
        stored = arith.shrui(stored, constant(stored.type, read.shift)) if read.shift else stored
        number = widen(stored, read.format, type_of(read.to))
        return multiply(number, value(read.times)) if read.times else number

    return {name: read and value(read) for name, read in reads.items()}


def operands_of(reads: Reads) -> list[Read]:
    """Lists those that are present, each followed by any second level."""
    return [level for read in reads.values() if read for level in (read, read.times) if level]


def _generic(
    rank: int, reads: Reads, start: ir.Value, axes: Axes, body: NamedBody, reduced: Sequence[int]
) -> ir.OpView:
    present = operands_of(reads)

    def emit(*arguments: ir.Value) -> list[ir.Value]:
        return [body(arguments[-1], **by_name(reads, arguments[:-1]))]

    maps = [projection(rank, each) for each in (*(read.axes for read in present), axes)]
    return generic([read.tensor for read in present], [start], maps, emit, reduced)
