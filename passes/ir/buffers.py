"""Memrefs: their views, their lanes in vectors, and their descriptors in LLVM."""

from collections.abc import Callable, Sequence

from .attributes import to_attribute
from .index import Index, IndexLike, Span, dim, split_mixed, values
from .mlir import DYNAMIC, cast, ir, llvm, memref, refuse, vector
from .scalars import constant, element_of, integer_type

LINE_BYTES = 64
FOR_ONE_USE, INTO_L2, INTO_L1 = 0, 2, 3  # the locality of a `memref.prefetch`
VIEWS = memref.SubViewOp | memref.CastOp | memref.CollapseShapeOp | memref.ExpandShapeOp | memref.ReinterpretCastOp


def allocate(sizes: Sequence[IndexLike], element: ir.Type) -> ir.Value:
    dynamic, static = split_mixed(sizes)
    return memref.alloc(ir.MemRefType.get(static, element), dynamic, [])


def subview(whole: ir.Value, places: Sequence[Span | Index | None]) -> ir.Value:
    """Emits a view. It drops an axis that is given an index, and keeps whole one that is given None."""
    places = [Span.whole(dim(whole, axis)) if each is None else each for axis, each in enumerate(places)]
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


def strided_view(view: ir.Value, start: Index, sizes: Sequence[Index], strides: Sequence[Index]) -> ir.Value:
    """Views the buffer behind `view` with those sizes and strides, from `start` elements after its first."""
    base, offset, *_ = memref.ExtractStridedMetadataOp(view).results
    return _view_at(base, start + offset, sizes, strides)


def hidden_view(view: ir.Value) -> ir.Value:
    """Returns the same view, at an offset of which LLVM knows nothing."""
    base, *fields = memref.ExtractStridedMetadataOp(view).results
    known = zip(fields, descriptor_fields(view.type), strict=True)
    offset, *rest = (Index(value if static == DYNAMIC else static) for value, static in known)
    return _view_at(base, offset.hidden(), rest[: view.type.rank], rest[view.type.rank :])


def _view_at(base: ir.Value, offset: Index, sizes: Sequence[Index], strides: Sequence[Index]) -> ir.Value:
    (sized, shape), (moving, steps) = split_mixed(sizes), split_mixed(strides)
    type = ir.MemRefType.get(shape, element_of(base), ir.StridedLayoutAttr.get(DYNAMIC, steps))
    return memref.reinterpret_cast(type, base, [offset.value], sized, moving, [DYNAMIC], shape, steps)


def root_of(view: ir.Value) -> ir.Value:
    while isinstance(view.owner, VIEWS):
        view = view.owner.operands[0]
    return view


def strides_of(view: ir.Value) -> list[int]:
    return list(view.type.get_strides_and_offset()[0])


def require_buffers(op: ir.OpView) -> None:
    """Refuses a structured op unless its operands are memrefs with contiguous rows."""
    if len(op.results):
        raise refuse(op, "is on tensors; run bufferize first")
    for operand in op.operands:
        if isinstance(operand.type, ir.MemRefType) and strides_of(operand)[-1:] not in ([], [1]):
            raise refuse(op, f"has an operand whose rows are not contiguous: {operand.type}")


def merge_inner_axes(view: ir.Value) -> ir.Value:
    """Views packed weights with `[columns][group]` as the one axis that vectors are loaded along."""
    *outer, columns, group = view.type.shape
    strides, offset = view.type.get_strides_and_offset()
    is_identity = isinstance(view.type.layout, ir.AffineMapAttr)
    layout = None if is_identity else ir.StridedLayoutAttr.get(offset, [*strides[:-2], 1])
    type = ir.MemRefType.get([*outer, columns * group], element_of(view), layout)
    groups = [*([axis] for axis in range(len(outer))), [len(outer), len(outer) + 1]]
    return memref.collapse_shape(type, view, to_attribute(groups))


def load_vector(view: ir.Value, indices: Sequence[IndexLike], length: int, present: Index | None = None) -> ir.Value:
    """Loads a vector. Given `present`, it reads only that many elements, and the rest are zero."""
    type = ir.VectorType.get([length], element_of(view))
    if present is None:
        return vector.load(type, view, values(indices))
    mask = vector.create_mask(ir.VectorType.get([length], integer_type(1)), [present.value])
    return vector.maskedload(type, view, values(indices), mask, constant(type, 0))


def reinterpret(lanes: ir.Value, element: ir.Type) -> ir.Value:
    """Reads the bits of a vector as another element type."""
    if element_of(lanes) == element:
        return lanes
    length = lanes.type.shape[0] * element_of(lanes).width // element.width
    return vector.bitcast(ir.VectorType.get([length], element), lanes)


def halves(lanes: ir.Value) -> list[ir.Value]:
    half = lanes.type.shape[0] // 2
    return [vector.shuffle(lanes, lanes, list(range(start, start + half))) for start in (0, half)]


def zip_words(one: ir.Value, other: ir.Value, bits: int) -> ir.Value:
    """Joins two vectors: `bits` of the one, `bits` of the other, and so on."""
    length, run = one.type.shape[0], bits // element_of(one).width
    order = [side + start + i for start in range(0, length, run) for side in (0, length) for i in range(run)]
    return vector.shuffle(one, other, order)


def interleave(rows: list[ir.Value], parts: int = 1) -> list[ir.Value]:
    """Takes element 0 of every row, then element 1 of every row, and so on. Each of a vector's `parts` stays apart."""
    lanes, half = rows[0].type.shape[0], len(rows) // 2
    length = lanes // parts
    zipped = [lane + side * lanes for lane in range(length) for side in (0, 1)]
    masks = [
        [start + at for start in range(0, lanes, length) for at in own] for own in (zipped[:length], zipped[length:])
    ]
    for _ in range(len(rows).bit_length() - 1):
        rows = [vector.shuffle(rows[i], rows[i + half], mask) for i in range(half) for mask in masks]
    return rows


def transposed(square: list[ir.Value]) -> list[ir.Value]:
    """Transposes as many vectors as they have lanes. AVX2 has no shuffle that both zips and crosses its halves."""
    lanes, half = len(square), len(square) // 2
    if lanes * element_of(square[0]).width != 256:
        return interleave(square)
    pairs = list(zip(interleave(square[:half], parts=2), interleave(square[half:], parts=2), strict=True))
    masks = ([side + start + at for side in (0, lanes) for at in range(half)] for start in (0, half))
    return [vector.shuffle(*pair, mask) for mask in masks for pair in pairs]


def pointer_type() -> ir.Type:
    return llvm.PointerType.get()


def address_of(view: ir.Value) -> ir.Value:
    """Emits the address of the buffer behind `view`, with no offset."""
    return llvm.inttoptr(pointer_type(), cast(memref.extract_aligned_pointer_as_index(view), integer_type(64)))


def offset_pointer(pointer: ir.Value, bytes: IndexLike) -> ir.Value:
    offset, no_flags = Index(bytes), ir.IntegerAttr.get(integer_type(32), 0)
    is_dynamic = offset.static is None or offset.static >> 28
    dynamic, static = ([cast(offset.value, integer_type(64))], -(2**31)) if is_dynamic else ([], offset.static)
    return llvm.getelementptr(pointer.type, pointer, dynamic, [static], integer_type(8), no_flags)


def llvm_type(type: ir.Type) -> ir.Type:
    """Returns what upstream's conversion turns `type` into."""
    if isinstance(type, ir.IndexType):
        return integer_type(64)
    return _descriptor_type(type, pointer_type()) if isinstance(type, ir.MemRefType) else type


def _descriptor_type(type: ir.MemRefType, pointer: ir.Type) -> ir.Type:
    i64 = integer_type(64)
    sizes_and_strides = [llvm.ArrayType.get(i64, type.rank)] * 2 if type.rank else []
    return llvm.StructType.get_literal([pointer, pointer, i64, *sizes_and_strides])


def descriptor_fields(type: ir.MemRefType) -> list[int]:
    """Lists the offset, the sizes and the strides."""
    strides, offset = type.get_strides_and_offset()
    return [offset, *type.shape, *strides]


def memref_at(pointer: ir.Value, sizes: Sequence[Index], type: ir.MemRefType) -> ir.Value:
    """Builds a row-major memref over the memory at `pointer`."""
    assert all(declared in (DYNAMIC, size.static) for declared, size in zip(type.shape, sizes, strict=True))
    strides = [Index(1)] * len(sizes)
    for axis in reversed(range(1, len(sizes))):
        strides[axis - 1] = strides[axis] * sizes[axis]
    return memref_from(pointer, [Index(0), *sizes, *strides], type)


def memref_from(pointer: ir.Value, fields: Sequence[Index], type: ir.MemRefType) -> ir.Value:
    """Builds a memref at `pointer` from its offset, its sizes and its strides."""
    i64, descriptor = integer_type(64), llvm.mlir_poison(_descriptor_type(type, pointer.type))
    words = (cast(each.value, i64) if each.static is None else constant(i64, each.static) for each in fields)
    paths = [0], [1], [2], *([array, axis] for array in (3, 4) for axis in range(type.rank))
    for path, value in zip(paths, (pointer, pointer, *words), strict=True):
        descriptor = llvm.insertvalue(descriptor, value, path)
    return cast(descriptor, type)


def words_of(value: ir.Value, address: Callable[[ir.Value], ir.Value]) -> list[ir.Value]:
    """Emits what a call passes for a value: for a memref, its address and its dynamic fields."""
    if not isinstance(value.type, ir.MemRefType):
        return [value]
    known = descriptor_fields(value.type)
    start, fields = address(value), memref.ExtractStridedMetadataOp(value).results[1:] if DYNAMIC in known else []
    return [start, *(each for each, static in zip(fields, known, strict=False) if static == DYNAMIC)]
