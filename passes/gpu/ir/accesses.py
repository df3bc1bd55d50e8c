"""Views of memrefs, and aligned vector accesses to them."""

import math
from collections.abc import Sequence

from ...ir.attributes import integers
from ...ir.index import Index, IndexLike, dim, values
from ...ir.mlir import DYNAMIC, arith, ir, memref, tensor, vector
from ...ir.scalars import bytes_of, element_of
from ..machine.instances import VECTOR_BYTES, alignment

_SLICES = memref.SubViewOp | tensor.ExtractSliceOp
_RESHAPES = (
    *(memref.CollapseShapeOp, memref.ExpandShapeOp, memref.CastOp),
    *(tensor.CollapseShapeOp, tensor.ExpandShapeOp, tensor.CastOp),
)


def offset_of(view: ir.Value, axis: int) -> Index:
    """Returns where a subview or a slice starts."""
    starts = integers(view.owner.static_offsets)
    axis %= len(starts)
    return Index(view.owner.offsets[starts[:axis].count(DYNAMIC)] if starts[axis] == DYNAMIC else starts[axis])


def split_constant(index: Index) -> tuple[Index, int]:
    """Splits a sum into its varying terms and its constant ones."""
    if index.static is not None:
        return Index(0), index.static
    if not isinstance(index.value.owner, arith.AddIOp):
        return index, 0
    (left, first), (right, second) = (split_constant(Index(each)) for each in index.value.owner.operands)
    return (left + right, first + second) if first or second else (index, 0)


def alignment_of(view: ir.Value, row_multiple: int | None = None) -> int:
    """Returns a number of elements that divides both the length and the place of each row."""
    found = alignment(row_multiple or (1 if view.type.is_dynamic_dim(view.type.rank - 1) else view.type.shape[-1]))
    while isinstance(view.owner, _RESHAPES):
        view = view.owner.operands[0]
    if isinstance(view.owner, _SLICES):
        start = offset_of(view, -1)
        found = max(size for size in (1, 2, 4, 8, 16) if not found % size and start.is_multiple_of(size))
        return math.gcd(found, alignment_of(view.owner.operands[0]))
    if isinstance(getattr(view.type, "layout", None), ir.StridedLayoutAttr):  # a kernel's argument
        strides, offset = view.type.get_strides_and_offset()
        return math.gcd(found, *(1 if each == DYNAMIC else each for each in (offset, *strides[:-1])))
    return found


def _aligned(type: ir.VectorType) -> int:
    return min(VECTOR_BYTES, type.shape[0] * bytes_of(type.element_type))


def load(view: ir.Value, indices: Sequence[IndexLike], length: int) -> ir.Value:
    """Loads a vector, or a scalar if the length is 1. The place must be a multiple of the length."""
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
    split = (vector.ToElementsOp(each).results if isinstance(each.type, ir.VectorType) else [each] for each in pieces)
    return [scalar for each in split for scalar in each]


def joined(scalars: Sequence[ir.Value], shape: Sequence[int] = ()) -> ir.Value:
    """Builds a vector of the scalars."""
    if len(scalars) == 1:
        return scalars[0]
    return vector.from_elements(ir.VectorType.get(list(shape) or [len(scalars)], scalars[0].type), list(scalars))


def clamped(index: Index, view: ir.Value, axis: int, length: int = 1) -> Index:
    """Keeps an index inside the axis. A branch would hold up the loads after it."""
    return index.min(dim(view, axis) - length)
