"""Builds `linalg.generic` ops on tensors from named operands, any of which may be absent."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..core.sizes import Shape
from ..machine.formats import Format
from .mlir import ir
from .scalars import type_of, widen
from .shapes import Shapes
from .structured import Axis, generic, projection, zeros


class Read(NamedTuple):
    tensor: ir.Value
    axes: Sequence[Axis]
    format: Format
    to: str = "f32"  # the format in which the body gets it


Reads = Mapping[str, Read | None]
Body = Callable[..., ir.Value]  # takes each operand by its name; an absent one is None


def elementwise(shapes: Shapes, shape: Shape, format: Format | str, reads: Reads, body: Body) -> ir.Value:
    start = shapes.empty(shape, type_of(format))
    op = _kernel(len(shape), reads, start, range(len(shape)), lambda _, **scalars: body(**scalars), ())
    return shapes.record(op.result, shape)


def reduction(
    shapes: Shapes,
    shape: Shape,
    format: Format | str,
    axes: Sequence[Axis],
    reads: Reads,
    body: Body,
    loops: tuple[int, int] = (2, 1),
) -> ir.Value:
    """Starts at zero. `body` takes the total so far first. `loops` is how many there are, and which is reduced."""
    start = zeros(shapes.empty(shape, type_of(format)))
    return shapes.record(_kernel(loops[0], reads, start, axes, body, loops[1:]).result, shape)


def _kernel(
    rank: int, reads: Reads, start: ir.Value, axes: Sequence[Axis], body: Body, reduced: Sequence[int]
) -> ir.OpView:
    present = {name: read for name, read in reads.items() if read}

    def emit(*arguments: ir.Value) -> list[ir.Value]:
        named = zip(present.items(), arguments, strict=False)
        scalars = {name: widen(stored, read.format, type_of(read.to)) for (name, read), stored in named}
        return [body(arguments[-1], **dict.fromkeys(reads) | scalars)]

    maps = [projection(rank, each) for each in (*(read.axes for read in present.values()), axes)]
    return generic([read.tensor for read in present.values()], [start], maps, emit, reduced)
