"""Gives every contraction one form: M x N x K, summing from zero in f32.

    %y = linalg.generic (b, s, n, k) ins(%x, %w) outs(%c : tensor<?x?x4xbf16>)

    %rows = tensor.collapse_shape %x [[0, 1], [2]]
    %sums = linalg.generic (m, n, k) ins(%rows, %w) outs(%zeros : tensor<?x4xf32>)
    %y    = linalg.generic ins(expand_shape %sums, %c) { truncf(sum + extf(c)) }

What is split off is elementwise, and `fuse` puts it in the epilogue. Transposed weights are read
in place, since they are about to be packed anyway.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from .support.base import Pass
from .support.gemm import ID, K, M, N
from .support.mlir import (
    arith,
    before,
    body_of,
    erase_dead_ops,
    functions,
    ir,
    math,
    refuse,
    replace,
    tensor,
    terminator,
    to_attribute,
)
from .support.shapes import Shapes, behind_reshapes, cast_tensor
from .support.sizes import Shape, Size, product
from .support.structured import (
    axes_of,
    convert,
    element_of,
    generic,
    indexing_maps,
    is_copy,
    is_float_tensor,
    is_structured,
    projection,
    zeros,
)

Axes = list[int | None]


@dataclass(frozen=True)
class NormalizeContractions(Pass):
    """Fold each contraction to M x N x K, with f32 sums that start at zero."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            shapes = Shapes(function)
            reductions = [op for op in function.entry_block.operations if is_structured(op) and _reduces(op)]
            for number, op in enumerate(reductions):
                with before(op):
                    result = _normalize(op, number, shapes)
                    replace(op, [shapes.record(cast_tensor(result, op.result.type), shapes.of(result))])
        erase_dead_ops(module)


def _reduces(op: ir.OpView) -> bool:
    output = indexing_maps(op)[-1]
    return len(set(axes_of(output)) - {None}) < output.n_dims or "reduction" in str(getattr(op, "iterator_types", ""))


def _normalize(op: ir.OpView, number: int, shapes: Shapes) -> ir.Value:
    if len(op.operands) != 3 or len(op.results) != 1 or not _multiplies_and_adds(op):
        raise refuse(
            op, "is a reduction but not a contraction; its body must be `sum + a * b`, with no operand narrowed"
        )
    if not all(is_float_tensor(operand.type) for operand in op.operands):
        raise refuse(op, "must multiply and sum tensors of f32, bf16 or f16")
    lhs, rhs, init = op.operands
    lhs_axes, rhs_axes, out_axes = (axes_of(map) for map in indexing_maps(op))
    loops = shapes.loops(op)
    if not _is_static(loops, rhs_axes) and _is_static(loops, lhs_axes):  # the weights are on the left
        lhs, rhs, lhs_axes, rhs_axes = rhs, lhs, rhs_axes, lhs_axes
    rows = [axis for axis in out_axes if axis in lhs_axes and axis not in rhs_axes]
    columns = [axis for axis in out_axes if axis in rhs_axes and axis not in lhs_axes]
    depth = [axis for axis in lhs_axes if axis in rhs_axes and axis not in out_axes]
    if None in lhs_axes + rhs_axes + out_axes or len(rows + columns + depth) != len(loops):
        raise refuse(op, "has a batch loop, or one that only one operand uses; only M, N and K loops are supported")
    m, n, k = (product(_pick(loops, axes)) for axes in (rows, columns, depth))
    if not isinstance(n, int) or not isinstance(k, int):
        raise refuse(op, f"has N = {n} and K = {k}; both must be static")

    def matrix(value: ir.Value, axes: Axes, order: Axes, shape: tuple[Size, Size]) -> ir.Value:
        value, axes = _behind_transposes(value, axes)
        if axes != order:
            copy = shapes.empty(_pick(loops, order), element_of(value))
            maps = [projection(len(order), [order.index(axis) for axis in axes]), ir.AffineMap.get_identity(len(order))]
            value = shapes.record(generic([value], [copy], maps, lambda item, _: [item]).result, shapes.of(copy))
        return shapes.reshape(value, shape)

    activations = matrix(lhs, lhs_axes, rows + depth, (m, k))
    if _behind_transposes(rhs, rhs_axes)[1] == depth + columns:
        weights, weight_axes = matrix(rhs, rhs_axes, depth + columns, (k, n)), [K, N]
    else:
        weights, weight_axes = matrix(rhs, rhs_axes, columns + depth, (n, k)), [N, K]

    f32 = ir.F32Type.get()
    contraction = generic(
        [activations, weights],
        [zeros(shapes.empty((m, n), f32))],
        [projection(3, axes) for axes in ([M, K], weight_axes, [M, N])],
        lambda a, b, total: [arith.addf(total, arith.mulf(convert(a, f32), convert(b, f32)))],
    )
    contraction.attributes[ID] = to_attribute(number)
    sums = shapes.reshape(shapes.record(contraction.result, (m, n)), _pick(loops, rows + columns))
    return _add_and_round(sums, [out_axes.index(axis) for axis in rows + columns], init, shapes)


def _add_and_round(sums: ir.Value, axes: list[int], init: ir.Value, shapes: Shapes) -> ir.Value:
    """The original result: the sums in its order of axes, plus what it started from, in its type."""
    addends = [] if _is_zero(init) else [init]
    if not addends and axes == sorted(axes) and element_of(init) == element_of(sums):
        return sums

    def body(total: ir.Value, *rest: ir.Value) -> list[ir.Value]:
        total = arith.addf(total, convert(rest[0], total.type)) if addends else total
        return [convert(total, element_of(init))]

    maps = [projection(len(axes), axes), *[ir.AffineMap.get_identity(len(axes))] * (len(addends) + 1)]
    result = generic([sums, *addends], [shapes.empty(shapes.of(init), element_of(init))], maps, body).result
    return shapes.record(result, shapes.of(init))


def _pick(loops: Shape, axes: Sequence[int | None]) -> Shape:
    return tuple(loops[axis] for axis in axes if axis is not None)


def _is_static(loops: Shape, axes: Axes) -> bool:
    return isinstance(product(_pick(loops, axes)), int)


def _behind_transposes(value: ir.Value, axes: Axes) -> tuple[ir.Value, Axes]:
    while is_copy(value.owner) and all(map.is_permutation for map in indexing_maps(value.owner)):
        source_axes, result_axes = (axes_of(map) for map in indexing_maps(value.owner))
        if not source_axes:
            break
        value, axes = value.owner.operands[0], [axes[result_axes.index(axis)] for axis in source_axes]
    return value, axes


def _multiplies_and_adds(op: ir.OpView) -> bool:
    def exact(value: ir.Value) -> ir.Value:
        return value.owner.operands[0] if isinstance(value.owner, arith.ExtFOp) else value

    a, b, total = body_of(op).arguments
    last = terminator(op).operands[0].owner
    if isinstance(last, math.FmaOp):
        return bool({exact(last.a), exact(last.b)} == {a, b} and last.c == total)
    if not isinstance(last, arith.AddFOp) or total not in (last.lhs, last.rhs):
        return False
    term = exact(last.rhs if last.lhs == total else last.lhs).owner
    return isinstance(term, arith.MulFOp) and {exact(term.lhs), exact(term.rhs)} == {a, b}


def _is_zero(value: ir.Value) -> bool:
    """Zeros, or `tensor.empty`, whose contents may be anything and so may be zero."""
    producer = behind_reshapes(value).owner
    if not is_structured(producer) or len(producer.results) != 1:
        return isinstance(producer, tensor.EmptyOp)
    yielded = terminator(producer).operands[0]
    if yielded.owner == body_of(producer):
        yielded = producer.operands[yielded.arg_number]
    is_scalar_constant = isinstance(yielded.owner, arith.ConstantOp) and isinstance(yielded.type, ir.FloatType)
    return is_scalar_constant and yielded.owner.value.value == 0
