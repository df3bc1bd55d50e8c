"""Views of memrefs, and aligned vector accesses to them."""

import math
from collections.abc import Sequence

from ...ir.index import Index, IndexLike, Span, dim, split_mixed, values
from ...ir.mlir import DYNAMIC, arith, bytes_of, integers, ir, memref, tensor, to_attribute, vector
from ...ir.scalars import element_of
from ..machine.instances import VECTOR_BYTES, alignment

_SLICES = memref.SubViewOp | tensor.ExtractSliceOp
_RESHAPES = (
    *(memref.CollapseShapeOp, memref.ExpandShapeOp, memref.CastOp),
    *(tensor.CollapseShapeOp, tensor.ExpandShapeOp, tensor.CastOp),
)


def allocate(sizes: Sequence[IndexLike], element: ir.Type) -> ir.Value:
    dynamic, static = split_mixed(sizes)
    return memref.alloc(ir.MemRefType.get(static, element), dynamic, [])


def subview(whole: ir.Value, places: Sequence[Span | Index]) -> ir.Value:
    """An axis that is given an index, and not a span, is dropped."""
    spans = [each if isinstance(each, Span) else Span(each, Index(1)) for each in places]
    (offsets, starts), (sizes, extents) = split_mixed(s.offset for s in spans), split_mixed(s.size for s in spans)
    strides, offset = whole.type.get_strides_and_offset()
    for start, stride in zip(starts, strides, strict=True):
        if start and offset != DYNAMIC:
            offset = DYNAMIC if DYNAMIC in (start, stride) else offset + start * stride
    kept = [axis for axis, each in enumerate(places) if isinstance(each, Span)]
    layout = ir.StridedLayoutAttr.get(offset, [strides[axis] for axis in kept])
    type = ir.MemRefType.get([extents[axis] for axis in kept], element_of(whole), layout, whole.type.memory_space)
    return memref.SubViewOp(type, whole, offsets, sizes, [], starts, extents, [1] * len(spans)).result


def offset_of(view: ir.Value, axis: int) -> Index:
    """Where a subview or a slice starts."""
    starts = integers(view.owner.static_offsets)
    axis %= len(starts)
    return Index(view.owner.offsets[starts[:axis].count(DYNAMIC)] if starts[axis] == DYNAMIC else starts[axis])


def split_constant(index: Index) -> tuple[Index, int]:
    """A sum, as its varying terms and its constant ones."""
    if index.static is not None:
        return Index(0), index.static
    if not isinstance(index.value.owner, arith.AddIOp):
        return index, 0
    (left, first), (right, second) = (split_constant(Index(each)) for each in index.value.owner.operands)
    return (left + right, first + second) if first or second else (index, 0)


def as_matrix(whole: ir.Value, row_axes: int) -> ir.Value:
    groups = [range(row_axes), range(row_axes, whole.type.rank)]
    merged = [whole.type.shape[group.start : group.stop] for group in groups]
    type = ir.MemRefType.get([DYNAMIC if DYNAMIC in each else math.prod(each) for each in merged], element_of(whole))
    return whole if whole.type.rank == 2 else memref.collapse_shape(type, whole, to_attribute(list(map(list, groups))))


def alignment_of(view: ir.Value, row_multiple: int | None = None) -> int:
    """A number of elements that divides the length of each row of a tensor or memref, and its place."""
    found = alignment(row_multiple or (1 if view.type.is_dynamic_dim(view.type.rank - 1) else view.type.shape[-1]))
    while isinstance(view.owner, _RESHAPES):
        view = view.owner.operands[0]
    if isinstance(view.owner, _SLICES):
        start = offset_of(view, -1)
        found = max(size for size in (1, 2, 4, 8, 16) if not found % size and start.is_multiple_of(size))
        return math.gcd(found, alignment_of(view.owner.operands[0]))
    return found


def _aligned(type: ir.VectorType) -> int:
    return min(VECTOR_BYTES, type.shape[0] * bytes_of(type.element_type))


def load(view: ir.Value, indices: Sequence[IndexLike], length: int) -> ir.Value:
    """A vector, or a scalar if the length is 1. The place must be a multiple of the length."""
    if length == 1:
        return memref.load(view, values(indices))
    type = ir.VectorType.get([length], element_of(view))
    return vector.load(type, view, values(indices), alignment=_aligned(type))


def store(value: ir.Value, view: ir.Value, indices: Sequence[IndexLike]) -> None:
    if isinstance(value.type, ir.VectorType):
        vector.store(value, view, values(indices), alignment=_aligned(value.type))
    else:
        memref.store(value, view, values(indices))


def scalars_of(*pieces: ir.Value) -> list[ir.Value]:
    return [
        scalar
        for each in pieces
        for scalar in (vector.ToElementsOp(each).results if isinstance(each.type, ir.VectorType) else [each])
    ]


def joined(scalars: Sequence[ir.Value], shape: Sequence[int] = ()) -> ir.Value:
    """The inverse of `scalars_of`."""
    if len(scalars) == 1:
        return scalars[0]
    return vector.from_elements(ir.VectorType.get(list(shape) or [len(scalars)], scalars[0].type), list(scalars))


def clamped(index: Index, view: ir.Value, axis: int, length: int = 1) -> Index:
    """Past the end of the axis, the last place that can be read. A branch would hold up the loads after it."""
    return index.min(dim(view, axis) - length)
