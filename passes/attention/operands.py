"""Where attention's keys, values and result lie: as strides along loops that they all share."""

from collections.abc import Sequence
from typing import NamedTuple

from ..core.sizes import Shape, Size, factors, quotient
from ..ir.mlir import ir, users
from ..ir.reshapes import is_reshape
from ..ir.scalars import element_of, type_of
from ..ir.shapes import Shapes
from ..ir.strided import Run, Strided, merged
from ..ir.structured import (
    axes_of,
    indexing_maps,
    is_conversion,
    is_transpose,
)

Loop = tuple[Size, list[Size]]  # a size, and each operand's stride


class Rows(NamedTuple):
    """An operand, as rows that are contiguous."""

    view: Strided
    leading: list[Run]  # for the rows of the scores
    key: Run | None


def rows_of(
    view: Strided, axes: list[int | None], loops: Shape, leading: list[int], key: int | None, last: int
) -> Rows | None:
    """Describes an operand of a product, whose `axes` are those loops."""
    runs = dict(zip(axes, view.axes, strict=True))
    if runs[last] not in ((), (Run(loops[last], 1),)) or (key is not None and len(runs[key]) != 1):
        return None
    ahead = [run for loop in leading if loops[loop] != 1 for run in runs.get(loop, [Run(loops[loop], 0)])]
    return Rows(view, merged(ahead), None if key is None else runs[key][0])


def operand_rows(
    op: ir.OpView, at: int, leading: list[int], key: int | None, last: int, shapes: Shapes, in_place: bool
) -> Rows:
    """Reads an operand in place, if that is asked for and it can, and otherwise copies it into rows."""
    value, axes, loops = op.operands[at], axes_of(indexing_maps(op)[at]), shapes.loops(op)
    view = Strided.of(value, shapes, may_be_narrower=True) if in_place else Strided.whole(value, shapes)
    if (rows := rows_of(view, axes, loops, leading, key, last)) and not any(
        factors(run.stride)[0] < 0 for axis in view.axes for run in axis
    ):
        return rows
    order = [loop for loop in (*leading, key, last) if loop is not None and loop in axes]
    copy = shapes.copy(
        value, [None if loop is None else order.index(loop) for loop in axes], tuple(loops[loop] for loop in order)
    )
    rows = rows_of(Strided.whole(copy, shapes), list(order), loops, leading, key, last)
    assert rows is not None
    return rows


def destination(result: ir.Value, shapes: Shapes, is_followed: bool) -> tuple[ir.Value, Strided]:
    """Follows a result through ops that only move or round it. Returns the last, and the result as a view of that."""
    chain = [result]
    while (
        is_followed
        and len(readers := users(chain[-1])) == 1
        and readers[0].operation.block == result.owner.operation.block
    ):
        [op] = readers
        is_moved = (
            is_conversion(op) and all(map.is_permutation for map in indexing_maps(op)) and op.inputs[0] == chain[-1]
        )
        if not (is_reshape(op) or (is_moved and (is_transpose(op) or element_of(chain[-1]) == type_of("f32")))):
            break
        chain.append(op.result)
    while is_reshape(chain[-1].owner):
        chain.pop()
    view: Strided | None = Strided.whole(chain[-1], shapes)
    for value in reversed(chain[1:]):
        assert view is not None
        if is_reshape(op := value.owner):
            if (view := view.regrouped(shapes.of(op.operands[0]))) is None:
                return destination(result, shapes, is_followed=False)
        else:
            read, written = map(axes_of, indexing_maps(op))
            view = view._replace(axes=tuple(view.axes[written.index(loop)] for loop in read))
    assert view is not None
    return chain[-1], view


def common_loops(operands: Sequence[Sequence[Run]]) -> list[Loop] | None:
    """Splits runs until all the operands have the same. Returns each loop's size and strides, the innermost first."""
    stacks, loops = [[run for run in runs if run.size != 1] for runs in operands], []
    while all(stacks):
        sizes = [stack[-1].size for stack in stacks]
        if (size := next((one for one in sizes if all(quotient(other, one) for other in sizes)), None)) is None:
            return None
        loops.append((size, [stack[-1].stride for stack in stacks]))
        for stack in stacks:
            whole, stride = stack.pop()
            stack += [Run(whole // size, stride * size)] * (whole != size)  # type: ignore[operator]
    return loops
