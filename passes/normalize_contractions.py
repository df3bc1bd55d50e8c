"""Gives every contraction one form: M x N x K, summing from zero in f32 or i32.

    %y = linalg.generic (b, s, n, k) ins(%x, %w) outs(%c : tensor<?x?x4xbf16>)

    %rows = tensor.collapse_shape %x [[0, 1], [2]]
    %sums = linalg.generic (m, n, k) ins(%rows, %w) outs(%zeros : tensor<?x4xf32>)
    %y    = linalg.generic ins(expand_shape %sums, %c) { truncf(sum + extf(c)) }

What is split off is elementwise, and `fuse` puts it in the epilogue. Transposed weights are read
in place, since they are about to be packed anyway. Reductions of rows stay as they are.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from .support.base import Pass
from .support.formats import Format
from .support.gemm import ID, K, M, N, contract
from .support.mlir import (
    arith,
    before,
    body_of,
    erase_dead_ops,
    functions,
    ir,
    linalg,
    math,
    refuse,
    replace,
    tensor,
    terminator,
    to_attribute,
)
from .support.scalars import add, convert, element_of, is_integer, type_of, unwiden
from .support.shapes import Shapes, behind_reshapes, cast_tensor
from .support.sizes import Shape, Size, product
from .support.structured import (
    axes_of,
    blocks_in,
    combiners,
    generic,
    indexing_maps,
    is_blockwise,
    is_copy,
    is_structured,
    maps_attribute,
    projection,
    zeros,
)

Axes = list[int | None]


@dataclass(frozen=True)
class NormalizeContractions(Pass):
    """Fold each contraction to M x N x K, with f32 or i32 sums that start at zero."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            shapes = Shapes(function)
            reductions = [op for op in function.entry_block.operations if is_structured(op) and _reduces(op)]
            for op in list(function.entry_block.operations):
                if is_blockwise(op) and (op not in reductions or _reduces_rows(op)):
                    with before(op):
                        _turn_inputs(op, shapes)
                        if op in reductions:
                            _start_from_fills(op, shapes)
            for number, op in enumerate([op for op in reductions if not _reduces_rows(op)]):
                with before(op):
                    result = _normalize(op, number, shapes)
                    replace(op, [shapes.record(cast_tensor(result, op.result.type), shapes.of(result))])
        erase_dead_ops(module)


def _reduces(op: ir.OpView) -> bool:
    output = indexing_maps(op)[-1]
    return len(set(axes_of(output)) - {None}) < output.n_dims or "reduction" in str(getattr(op, "iterator_types", ""))


def _reduces_rows(op: ir.OpView) -> bool:
    """As a quantizer does: each row of a matrix, or each block of a row, to its sum or its greatest element."""
    maps = indexing_maps(op)
    if not isinstance(op, linalg.GenericOp) or maps[0].n_dims != 2 or not combiners(op):
        return False
    is_matrix_by_vector = len(maps) == 3 and _factors(op) and not all(0 in axes_of(map) for map in maps)
    is_wide_enough = all(str(element_of(result)) in ("f32", "i32", "i8") for result in op.results)
    writes_rows = all(axes_of(map) in ([0], [0, None]) for map in maps[len(op.inputs) :])
    return writes_rows and is_wide_enough and not (is_matrix_by_vector and not blocks_in(*maps))


def _turn_inputs(op: ir.OpView, shapes: Shapes) -> None:
    """`fuse` leaves this op alone, so an input that it would walk down a column is transposed first."""
    maps = indexing_maps(op)
    for position, (source, map) in enumerate(zip(op.inputs, maps, strict=False)):
        axes = axes_of(map)
        if map.n_dims - 1 in axes[:-1]:
            order = sorted(range(len(axes)), key=lambda axis: axes[axis] == map.n_dims - 1)
            places = [order.index(axis) for axis in range(len(axes))]
            op.operands[position] = shapes.copy(source, places, _pick(shapes.of(source), order))
            maps[position] = ir.AffineMap.get(map.n_dims, 0, [map.results[axis] for axis in order])
    op.attributes["indexing_maps"] = maps_attribute(maps)


def _start_from_fills(op: ir.OpView, shapes: Shapes) -> None:
    """A `linalg.fill` is tiled together with the op that it starts, where a generic would be a kernel of its own."""
    for position, start in enumerate(op.outputs, len(op.inputs)):
        if _is_zero(start):
            fill = zeros(cast_tensor(shapes.empty(shapes.of(start), element_of(start)), start.type))
            op.operands[position] = shapes.record(fill, shapes.of(start))


def _normalize(op: ir.OpView, number: int, shapes: Shapes) -> ir.Value:
    if len(op.operands) != 3 or len(op.results) != 1 or (formats := _factors(op)) is None:
        raise refuse(
            op,
            "is a reduction but not a contraction; its body must be `sum + a * b`, with no operand narrowed, "
            "unless it reduces the rows of a matrix into f32 or integers by addf, addi, maxsi or maxui",
        )
    lhs, rhs, init = op.operands
    if str(element_of(init)) not in ("f32", "bf16", "f16", "i32") or any(f.is_integer and f.bits > 8 for f in formats):
        raise refuse(op, "must multiply floats or 8-bit integers, and sum them in f32, bf16, f16 or i32")
    lhs_axes, rhs_axes, out_axes = (axes_of(map) for map in indexing_maps(op))
    loops = shapes.loops(op)
    if not _is_static(loops, rhs_axes) and _is_static(loops, lhs_axes):  # the weights are on the left
        lhs, rhs, lhs_axes, rhs_axes, formats = rhs, lhs, rhs_axes, lhs_axes, formats[::-1]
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
            value = shapes.copy(value, [order.index(axis) for axis in axes], _pick(loops, order))
        return shapes.reshape(value, shape)

    activations = matrix(lhs, lhs_axes, rows + depth, (m, k))
    if _behind_transposes(rhs, rhs_axes)[1] == depth + columns:
        weights, weight_axes = matrix(rhs, rhs_axes, depth + columns, (k, n)), [K, N]
    else:
        weights, weight_axes = matrix(rhs, rhs_axes, columns + depth, (n, k)), [N, K]

    start = zeros(shapes.empty((m, n), type_of("s32" if is_integer(init) else "f32")))
    maps = [projection(3, axes) for axes in ([M, K], weight_axes, [M, N])]
    contraction = contract([activations, weights, start], maps, formats)
    contraction.attributes[ID] = to_attribute(number)
    sums = shapes.reshape(shapes.record(contraction.result, (m, n)), _pick(loops, rows + columns))
    return _add_and_round(sums, [out_axes.index(axis) for axis in rows + columns], init, shapes)


def _add_and_round(sums: ir.Value, axes: list[int], init: ir.Value, shapes: Shapes) -> ir.Value:
    """The original result: the sums in its order of axes, plus what it started from, in its type."""
    addends = [] if _is_zero(init) else [init]
    if not addends and axes == sorted(axes) and element_of(init) == element_of(sums):
        return sums

    def body(total: ir.Value, *rest: ir.Value) -> list[ir.Value]:
        total = add(total, convert(rest[0], total.type)) if addends else total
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


def _factors(op: ir.OpView) -> list[Format] | None:
    """The formats of a and b, if the body is `sum + a * b`."""
    a, b, total, *others = body_of(op).arguments
    last = terminator(op).operands[0].owner
    if isinstance(last, math.FmaOp) and last.c == total:
        term = last
    elif isinstance(last, arith.AddFOp | arith.AddIOp) and total in (last.lhs, last.rhs):
        term = last.rhs if last.lhs == total else last.lhs
        term = (term.owner.operands[0] if isinstance(term.owner, arith.ExtFOp) else term).owner
    else:
        return None
    if others or not (term is last or isinstance(term, arith.MulFOp | arith.MulIOp)):
        return None
    found = dict(map(unwiden, list(term.operands)[:2]))
    formats = [format for format in (found.get(a), found.get(b)) if format]
    return formats if len(formats) == 2 else None


def _is_zero(value: ir.Value) -> bool:
    """Zeros, or `tensor.empty`, whose contents may be anything and so may be zero."""
    producer = behind_reshapes(value).owner
    if not is_structured(producer) or len(producer.results) != 1:
        return isinstance(producer, tensor.EmptyOp)
    yielded = terminator(producer).operands[0]
    if yielded.owner == body_of(producer):
        yielded = producer.operands[yielded.arg_number]
    is_scalar_constant = isinstance(yielded.owner, arith.ConstantOp) and not isinstance(yielded.type, ir.ShapedType)
    return is_scalar_constant and yielded.owner.value.value == 0
