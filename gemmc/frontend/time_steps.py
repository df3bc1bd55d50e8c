"""A loop over time, in the form that `Shapes` can follow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..passes.core.sizes import Shape, Size
from ..passes.ir.index import Index, Span, values
from ..passes.ir.mlir import arith, ir, scf, tensor
from ..passes.ir.reshapes import cast_tensor, tensor_type
from ..passes.ir.scalars import element_of
from ..passes.ir.shapes import Shapes
from ..passes.ir.structured import slice_arguments


@contextmanager
def over_time(
    shapes: Shapes, steps: Size, starts: Sequence[ir.Value], is_reversed: bool
) -> Iterator[tuple[Index, list[ir.Value]]]:
    """Opens a loop over the time steps, and yields the time and a list of the state.

    The body puts the next state in that list. After the loop, the list holds the last state.
    """
    layouts = list(map(shapes.of, starts))
    first, count, one = values([0, shapes.index(steps), 1])
    loop = scf.ForOp(first, count, one, list(starts))
    state = list(map(shapes.record, loop.inner_iter_args, layouts))
    with ir.InsertionPoint(loop.body):
        counter = loop.induction_variable
        yield Index(arith.subi(arith.subi(count, counter), one) if is_reversed else counter), state
        scf.YieldOp([cast_tensor(value, start.type) for value, start in zip(state, starts, strict=True)])
    state[:] = map(shapes.record, loop.results, layouts)


def slice_at(shapes: Shapes, whole: ir.Value, time: Index, shape: Shape, block: int) -> ir.Value:
    """Extracts the `block`th block of columns from the matrix at that time."""
    place = slice_arguments(_spans(shapes, time, shape, block))
    return shapes.record(tensor.ExtractSliceOp(tensor_type(shape, element_of(whole)), whole, *place).result, shape)


def with_slice_at(shapes: Shapes, whole: ir.Value, time: Index, part: ir.Value) -> ir.Value:
    return tensor.InsertSliceOp(part, whole, *slice_arguments(_spans(shapes, time, shapes.of(part), 0))).result


def _spans(shapes: Shapes, time: Index, shape: Shape, block: int) -> list[Span]:
    rows, columns = map(shapes.index, shape)
    return [Span(time, Index(1)), Span.whole(rows), Span(columns * block, columns)]
