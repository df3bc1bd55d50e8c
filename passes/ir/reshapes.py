"""The ops that give a tensor another shape and leave its elements in their order."""

import math
from collections.abc import Sequence

from ..core.sizes import Shape, product
from .attributes import to_attribute
from .index import IndexLike, dims, split_mixed
from .mlir import DYNAMIC, ir, memref, tensor
from .scalars import element_of


def is_reshape(op: object) -> bool:
    return isinstance(op, tensor.CollapseShapeOp | tensor.ExpandShapeOp | tensor.CastOp)


def behind_reshapes(value: ir.Value) -> ir.Value:
    while is_reshape(value.owner):
        value = value.owner.operands[0]
    return value


def tensor_type(shape: Shape, element: ir.Type) -> ir.RankedTensorType:
    return ir.RankedTensorType.get([size if isinstance(size, int) else DYNAMIC for size in shape], element)


def cast_tensor(value: ir.Value, type: ir.Type) -> ir.Value:
    return value if value.type == type else tensor.cast(type, value)


def grouping(fine: Shape, coarse: Shape) -> list[range] | None:
    """Finds the runs of axes of `fine` that merge into each axis of `coarse`, if there are such."""
    if len(coarse) >= len(fine):
        return None
    groups, start = [], 0
    for position, size in enumerate(coarse):
        stops = range(start + 1, len(fine) + 1) if position + 1 < len(coarse) else [len(fine)]
        stop = next((stop for stop in stops if stop > start and product(fine[start:stop]) == size), None)
        if stop is None:
            return None
        groups.append(range(start, stop))
        start = stop
    return groups


def collapse(value: ir.Value, groups: Sequence[range]) -> ir.Value:
    if len(groups) == value.type.rank:
        return value
    merged = [value.type.shape[group.start : group.stop] for group in groups]
    shape = [DYNAMIC if DYNAMIC in sizes else math.prod(sizes) for sizes in merged]
    if isinstance(value.type, ir.MemRefType):
        return memref.collapse_shape(ir.MemRefType.get(shape, element_of(value)), value, to_attribute(groups))
    return tensor.collapse_shape(ir.RankedTensorType.get(shape, element_of(value)), value, to_attribute(groups))


def expand(value: ir.Value, groups: Sequence[range], sizes: Sequence[IndexLike]) -> ir.Value:
    if len(sizes) == value.type.rank:
        return value
    dynamic, static = split_mixed(sizes)
    type = ir.RankedTensorType.get(static, element_of(value))
    return tensor.expand_shape(type, value, to_attribute(groups), dynamic, static)


def reshaped_like(value: ir.Value, model: ir.Value) -> ir.Value:
    """Gives a tensor the type and the sizes of another that has as many elements."""
    if value.type.rank == 0:
        return expand(value, [], dims(model))
    size = math.prod(model.type.shape) if model.type.has_static_shape else DYNAMIC
    flat = collapse(value, [range(value.type.rank)])
    flat = cast_tensor(flat, ir.RankedTensorType.get([size], model.type.element_type))
    return cast_tensor(expand(flat, [range(model.type.rank)], dims(model)), model.type)
