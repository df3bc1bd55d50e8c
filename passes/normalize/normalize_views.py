"""Rewrites padding, concatenation and computed indices as elementwise ops and slices.

A concatenation is a destination. The elementwise ops after it are done for each piece, which then goes straight to its
place. So a rotary embedding reads and writes each element once:

    %turned = tensor.concat %negated, %low         %first  = %x[:, :32] * %cos[:, :32] + %negated * %sin[:, :32]
    %y = %x * %cos + %turned * %sin          ->    %second = %x[:, 32:] * %cos[:, 32:] + %low * %sin[:, 32:]
                                                   %y = insert_slice %second into (insert_slice %first into empty)

A slice is a view, unless the neighbours in its rows lie apart. Then it is followed by a copy, which `fuse` merges with
the ops that read it.
"""

from ..core.sizes import Shape, Size, product
from ..ir.attributes import integers, is_marked
from ..ir.base import Pass, erase_dead_ops
from ..ir.index import Index, Span
from ..ir.mlir import DYNAMIC, before, body_of, find_all, func, functions, ir, linalg, tensor, users
from ..ir.ordering import operations_of
from ..ir.reshapes import cast_tensor, tensor_type
from ..ir.scalars import element_of
from ..ir.shapes import Shapes, kept_axes
from ..ir.strided import read_in_body, reader_of
from ..ir.structured import (
    axes_of,
    counters,
    generic,
    has_computed_indices,
    indexing_maps,
    is_blockwise,
    is_copy,
    is_elementwise,
    slice_arguments,
    tile,
)
from ..ir.windows import WINDOWS
from ..quantize.quantized import is_dequantized

_MOST_PIECES = 4  # for each of which the ops after a concatenation are compiled
_MOST_DEPTH = 8  # of the ops before those that are divided with them


class NormalizeViews(Pass):
    """Turn pads, concatenations and computed indices into elementwise ops and slices."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            kinds = tensor.PadOp | tensor.ConcatOp | tensor.ExtractSliceOp
            ops = [
                op
                for op in operations_of(function)
                if isinstance(op, kinds) or (is_elementwise(op) and has_computed_indices(op))
            ]
            ops = [op for op in ops if not is_marked(op, WINDOWS)]
            if not ops:
                continue
            shapes = Shapes(function)
            for op in (op for op in ops if isinstance(op, linalg.GenericOp)):
                read_in_body(
                    op,
                    [
                        at
                        for at, map in enumerate(indexing_maps(op)[: len(op.inputs)])
                        if not map.is_projected_permutation
                    ],
                    shapes,
                )
            for op in reversed(find_all(function, tensor.PadOp)):
                _pad(op, shapes)
            for op in find_all(function, tensor.ConcatOp):
                _concatenate(op, shapes)
            for op in find_all(function, tensor.ExtractSliceOp):
                steps = zip(integers(op.static_strides), integers(op.static_sizes), strict=True)
                op.static_strides = ir.DenseI64ArrayAttr.get(
                    [1 if size == 1 and step != DYNAMIC else step for step, size in steps]
                )
                if not _is_a_view(op, shapes):
                    _copy(op, shapes)
            erase_dead_ops(module)


def _pad(op: tensor.PadOp, shapes: Shapes) -> None:
    shape = shapes.of(op.result)
    with before(op):
        read, result = reader_of(op.result, shapes), shapes.empty(shape, element_of(op.result))
        new = generic([], [result], [ir.AffineMap.get_identity(len(shape))], lambda _: [read(counters(len(shape)))])
    shapes.replace(op, new.results)


def _is_a_view(op: tensor.ExtractSliceOp, shapes: Shapes) -> bool:
    whole = shapes.of(op.source)
    sizes = dict(zip(kept_axes(op, op.result), shapes.of(op.result), strict=True))
    last = max((axis for axis, size in enumerate(whole) if size != 1), default=None)
    has_rows = last is None or sizes.get(last, 1) != 1
    is_result = any(isinstance(user, func.ReturnOp) for user in users(op.result))  # whose copy is then threaded
    return has_rows and set(integers(op.static_strides)) <= {1} and not is_result


def _copy(op: tensor.ExtractSliceOp, shapes: Shapes) -> None:
    shape, uses = shapes.of(op.result), [(use.owner, use.operand_number) for use in op.result.uses]
    with ir.InsertionPoint.after(op), op.location:
        copy = cast_tensor(shapes.copy(op.result, range(len(shape)), shape), op.result.type)
    for user, position in uses:
        user.operands[position] = shapes.record(copy, shape)


def _concatenate(op: tensor.ConcatOp, shapes: Shapes) -> None:
    pieces, axis, last = list(op.inputs), op.dim.value, op
    while len(pieces) <= _MOST_PIECES and (reader := _reader_by_pieces(last.result, shapes)) is not None:
        with before(reader):
            starts = [sum(shapes.of(each)[axis] for each in pieces[:count]) for count in range(len(pieces))]
            pieces = [
                _part(reader.result, axis, start, shapes.of(each)[axis], {last.result: each}, shapes)
                for start, each in zip(starts, pieces, strict=True)
            ]
        last = reader
    shape = shapes.of(last.result)
    rows, start = product(shape[:axis]), Index(0)
    with before(last):
        matrix = rows, product(shape[axis:])
        whole = shapes.empty(matrix, element_of(last.result))
        for piece in pieces:
            width = product(shapes.of(piece)[axis:])
            place = slice_arguments([Span.whole(shapes.index(rows)), Span(start, shapes.index(width))])
            whole = tensor.InsertSliceOp(shapes.reshape(piece, (rows, width)), whole, *place).result
            start += shapes.index(width)
    shapes.replace(last, [shapes.record(whole, matrix)])


def _can_be_divided(op: object) -> bool:
    if (
        not isinstance(op, linalg.GenericOp)
        or is_blockwise(op)
        or len(op.results) != 1
        or users(body_of(op).arguments[-1])
    ):
        return False
    return bool(indexing_maps(op)[-1] == ir.AffineMap.get_identity(op.result.type.rank))


def _reader_by_pieces(value: ir.Value, shapes: Shapes) -> ir.OpView | None:
    """Finds the one elementwise op that reads all of `value`, element by element."""
    match list(dict.fromkeys(users(value))):
        case [reader] if _can_be_divided(reader) and is_dequantized(reader.result):
            return None  # a product after it must still find the codes
        case [reader] if _can_be_divided(reader) and reader.operation.block == value.owner.operation.block:
            *maps, whole = indexing_maps(reader)
            return (
                reader
                if {map for each, map in zip(reader.inputs, maps, strict=True) if each == value} == {whole}
                else None
            )
    return None


def _part(
    value: ir.Value, axis: int, start: Size, size: Size, known: dict[ir.Value, ir.Value], shapes: Shapes, depth: int = 0
) -> ir.Value:
    """Emits part of a tensor. It computes that part, if an elementwise op makes the tensor for nothing else."""
    if value in known:
        return known[value]
    op, whole = value.owner, shapes.of(value)
    shape: Shape = (*whole[:axis], size, *whole[axis + 1 :])
    spans = [Span(shapes.index(start if at == axis else 0), shapes.index(each)) for at, each in enumerate(shape)]
    if depth and not (depth < _MOST_DEPTH and _can_be_divided(op) and len(users(value)) == 1 and not is_copy(op)):
        return shapes.record(
            tensor.ExtractSliceOp(tensor_type(shape, element_of(value)), value, *slice_arguments(spans)).result, shape
        )
    parts = [
        _part(each, axes_of(map).index(axis), start, size, known, shapes, depth + 1) if axis in axes_of(map) else each
        for each, map in zip(op.inputs, indexing_maps(op), strict=False)
    ]
    return shapes.record(
        tile(op, spans, dict(enumerate([*parts, shapes.empty(shape, element_of(value))]))).result, shape
    )
