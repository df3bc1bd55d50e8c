"""An operand of a contraction as it lies in memory, behind the transposes and reshapes that lead to it."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from ..core.sizes import Shape, Size, product
from ..ir import structured
from ..ir.mlir import body_of, ir, tensor, users
from ..ir.reshapes import behind_reshapes
from ..ir.scalars import element_of
from ..ir.shapes import Shapes
from ..ir.strided import only_moves
from ..ir.structured import axes_of, indexing_maps, iterators, maps_attribute, projection, tile

Order = list[int]  # some of an op's loops, outermost first


class View(NamedTuple):
    tensor: ir.Value  # of any shape
    order: Order  # that walk it, outermost first. Loops of one iteration are left out.


def extents_of(loops: Shape, order: Sequence[int]) -> Shape:
    return tuple(loops[loop] for loop in order)


def varying(loops: Shape, map: ir.AffineMap) -> Order:
    return [loop for loop in axes_of(map) if loop is not None and loops[loop] != 1]


def in_memory(view: View, loops: Shape, shapes: Shapes, spare: Container[int] = ()) -> View:
    """Looks behind transposes, and behind broadcasts along the `spare` loops.

    An op on each element that it passes, such as a scale, is done again there.
    """
    passed: list[tuple[ir.OpView, int]] = []
    found = view, 0
    while True:
        op = behind_reshapes(view.tensor).owner
        if (order := _order_before(op, view.order, loops, shapes, spare)) is not None:
            view = View(op.inputs[0], order)
            found = view, len(passed)
        elif (position := _mapped_operand(op)) is not None:
            passed.append((op, position))
            view = View(op.operands[position], view.order)
        else:
            break
    (source, order), count = found
    for op, position in reversed(passed[:count]):
        source = _again(op, position, source, extents_of(loops, order), shapes)
    return View(source, order)


def _order_before(op: ir.OpView, order: Order, loops: Shape, shapes: Shapes, spare: Container[int]) -> Order | None:
    """Returns the loops that walk the source of a transpose or a broadcast, given those that walk its result."""
    if not only_moves(op) or (runs := _runs(order, loops, shapes.of(op.result))) is None:
        return None
    source_axes, result_axes = map(axes_of, indexing_maps(op))
    if source_axes == result_axes and isinstance(op.inputs[0].owner, tensor.ExtractSliceOp):
        return None  # `normalize-views` has copied it, since it is no view
    walking = [loop for axis in source_axes if axis is not None for loop in runs[result_axes.index(axis)]]
    is_whole = product(shapes.of(op.inputs[0])) == product(extents_of(loops, walking))
    return walking if is_whole and all(loop in spare for loop in order if loop not in walking) else None


def _runs(order: Order, loops: Shape, shape: Shape) -> list[Order] | None:
    """Returns the loops that make up each axis, unless one of them straddles two."""
    runs, remaining = [], list(order)
    for size in shape:
        run: Order = []
        covered: Size = 1
        while covered != size and remaining:
            run.append(remaining.pop(0))
            covered = covered * loops[run[-1]]
        if covered != size:
            return None
        runs.append(run)
    return runs


def _mapped_operand(op: ir.OpView) -> int | None:
    """Finds the one tensor whose elements `op` maps one by one, if nothing else needs the result."""
    if (
        not structured.is_elementwise(op)
        or structured.is_blockwise(op)
        or len(op.results) != 1
        or users(body_of(op).arguments[-1])
    ):
        return None
    *maps, result_map = indexing_maps(op)
    walked = [position for position, map in enumerate(maps) if set(axes_of(map)) - {None}]
    is_read_once = sum(not isinstance(user, tensor.DimOp) for user in users(op.result)) == 1
    return walked[0] if is_read_once and len(walked) == 1 and maps[walked[0]] == result_map else None


def _again(op: ir.OpView, position: int, source: ir.Value, shape: Shape, shapes: Shapes) -> ir.Value:
    operands = dict(enumerate([*op.inputs, shapes.empty(shape, element_of(op.result))]))
    copy = tile(op, [], operands | {position: shapes.reshape(source, shape)})
    maps = [projection(len(shape), axes_of(map)) for map in indexing_maps(op)]
    maps[position] = maps[-1] = ir.AffineMap.get_identity(len(shape))
    copy.attributes["indexing_maps"], copy.attributes["iterator_types"] = maps_attribute(maps), iterators(len(shape))
    return shapes.record(copy.result, shape)
