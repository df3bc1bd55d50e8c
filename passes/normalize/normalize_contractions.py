"""Makes every contraction a `gemmc.gemm`: M x N x K, perhaps in a batch, summing from zero in f32 or i32.

    %y = linalg.generic (b, s, n, k) ins(%x, %w) outs(%c : tensor<?x?x4xbf16>)

    %rows = tensor.collapse_shape %x [[0, 1], [2]]
    %sums = gemmc.gemm(%rows, %w) {loops = "mk,nk->mn"} : tensor<?x4xf32>
    %y    = linalg.generic ins(expand_shape %sums, %c) { truncf(sum + extf(c)) }

What is split off is elementwise, and `fuse` puts it in the epilogue. Transposes go into the
GEMM's loops: those of its operands, and one that moves the batch of its result.
Reductions of rows stay as they are.
"""

from ..conv.convolution import is_convolution
from ..core.sizes import product
from ..dialect.ops import GemmOp
from ..ir import structured
from ..ir.attributes import is_marked
from ..ir.base import Pass, erase_dead_ops
from ..ir.mlir import before, find_all, functions, ir, linalg, refuse, replace, users
from ..ir.ordering import constant_values, operations_of
from ..ir.reshapes import cast_tensor
from ..ir.rows import works_by_rows
from ..ir.scalars import element_of
from ..ir.shapes import Shapes
from ..ir.structured import axes_of, indexing_maps, projection, zeros
from ..ir.sums import accumulator_of, add_and_round, factor_formats, is_zero
from .contractions import is_reduction, why_no_contraction
from .folding import Folding
from .views import View, extents_of, in_memory, varying


class NormalizeContractions(Pass):
    """Fold each contraction to a GEMM, with f32 or i32 sums that start at zero."""

    def run(self, module: ir.Module) -> None:
        erase_dead_ops(module)  # which would not erase a GEMM
        for function in functions(module):
            shapes = Shapes(function)
            contractions = []
            for op in operations_of(function):
                if is_convolution(op):
                    raise refuse(op, "is a convolution; run gather-windows first")
                if is_reduction(op) and not why_no_contraction(op):
                    contractions.append(op)
                elif is_reduction(op) and not works_by_rows(op):
                    raise refuse(op, "is a reduction but not a contraction; run normalize-reductions first")
                elif structured.is_blockwise(op) and not is_marked(op, structured.UNTUNED):
                    with before(op):
                        _turn_inputs(op, shapes)
                        if is_reduction(op):
                            _start_from_fills(op, shapes)
            constants = constant_values(function)
            for number, op in enumerate(contractions, len(find_all(function, GemmOp))):
                with before(op):
                    _normalize(op, number, shapes, constants)
        erase_dead_ops(module)


def _turn_inputs(op: ir.OpView, shapes: Shapes) -> None:
    """Transposes first any input that the op would walk down a column, since `fuse` leaves this op alone."""
    for position, map in enumerate(indexing_maps(op)[: len(op.inputs)]):
        axes = axes_of(map)
        if map.n_dims - 1 in axes[:-1]:
            shapes.turn_operand(op, position, sorted(range(len(axes)), key=lambda axis: axes[axis] == map.n_dims - 1))


def _start_from_fills(op: ir.OpView, shapes: Shapes) -> None:
    """Starts the sums from a `linalg.fill`, which is tiled with the op where a generic would be a kernel."""
    for position, start in enumerate(op.outputs, len(op.inputs)):
        if is_zero(start) and not isinstance(start.owner, linalg.FillOp):
            fill = zeros(cast_tensor(shapes.empty(shapes.of(start), element_of(start)), start.type))
            op.operands[position] = shapes.record(fill, shapes.of(start))


def _normalize(op: ir.OpView, number: int, shapes: Shapes, constants: set[ir.Value]) -> None:
    formats = factor_formats(op)
    assert formats is not None
    *factors, init = op.operands
    accumulator, loops, maps = accumulator_of(op), shapes.loops(op), indexing_maps(op)
    *orders, result = (varying(loops, map) for map in maps)
    rhs = in_memory(View(factors[1], orders[1]), loops, shapes, {*orders[0]} & {*result})
    lhs = in_memory(View(factors[0], orders[0]), loops, shapes, {*rhs.order} & {*result})
    is_constant = [
        not constants.isdisjoint((factor, view.tensor)) for factor, view in zip(factors, (lhs, rhs), strict=True)
    ]
    has_batch = any(loop in lhs.order and loop in rhs.order for loop in result)
    is_static = [isinstance(product(extents_of(loops, view.order)), int) for view in (lhs, rhs)]
    if not has_batch and is_static == [True, False] and (is_constant[0] or set(result[-1:]) <= set(lhs.order)):
        lhs, rhs, formats, is_constant = rhs, lhs, formats[::-1], is_constant[::-1]  # the weights were on the left

    last, result_axes = op, axes_of(maps[2])
    sides = [loop in rhs.order for loop in result]
    if (has_batch or sides != sorted(sides)) and is_zero(init) and (transpose := _transpose_of_batch(op)):
        source_axes, turned_axes = map(axes_of, indexing_maps(transpose))
        last, result_axes = transpose, [result_axes[source_axes.index(axis)] for axis in turned_axes]
        result = varying(loops, projection(len(loops), result_axes))
    folding = Folding(lhs, rhs, result, loops, shapes, is_constant[1])
    sums = folding.sums(formats, accumulator, number)

    shape, addend = shapes.of(last.result), None if is_zero(init) else init
    if addend is None and sums.order == result and element_of(init) == element_of(sums.tensor):
        value = shapes.reshape(sums.tensor, shape)
    else:
        unfolded = shapes.reshape(sums.tensor, extents_of(loops, sums.order))
        value = add_and_round(unfolded, list(map(result_axes.index, sums.order)), addend, last.result, shapes)
    value = shapes.record(cast_tensor(value, last.result.type), shape)
    if last.result in constants:
        constants.add(value)
    replace(last, [value])
    if last is not op:
        op.erase()


def _transpose_of_batch(op: ir.OpView) -> ir.OpView | None:
    """Finds a transpose that alone reads the result and keeps its last axis, so the GEMM can write in its order."""
    match users(op.result):
        case [reader] if structured.is_transpose(reader) and reader.inputs[0] == op.result:
            return reader if len({axes_of(map)[-1] for map in indexing_maps(reader)}) == 1 else None
    return None
