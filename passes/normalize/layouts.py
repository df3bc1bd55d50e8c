"""Ops that only lay a tensor out anew, as the pads, reshapes and transposes that the other passes look behind."""

from collections.abc import Sequence

from ..ir.attributes import integers
from ..ir.index import Index, IndexLike, Span, dims, split_mixed
from ..ir.lookups import less
from ..ir.mlir import body_of, inline, ir, linalg, tensor, users
from ..ir.reshapes import cast_tensor, collapse, expand
from ..ir.scalars import element_of
from ..ir.structured import Body, copy, empty, extract, projection


def packed(op: linalg.PackOp) -> ir.Value:
    """Pads each tiled axis, splits it in two, and moves the tiles last."""
    order, groups = _tiling(op, op.source.type.rank)
    split = [dims(op.dest)[axis] for axis in order]
    whole, source = [Index.product(split[axis] for axis in group) for group in groups], op.source
    if op.padding_value is not None:
        high = [
            _gap(size, own) if len(group) > 1 else 0
            for size, own, group in zip(whole, dims(source), groups, strict=True)
        ]
        source = _padded(source, [0] * len(whole), high, whole, lambda *_: [op.padding_value])
    source = expand(cast_tensor(source, _type(whole, source)), groups, split)
    return copy(source, empty(dims(op.dest), element_of(source)), [projection(len(order), order), _identity(order)])


def unpacked(op: linalg.UnPackOp) -> ir.Value:
    """Moves each tile beside its axis, merges the two, and cuts the padding off."""
    order, groups = _tiling(op, op.dest.type.rank)
    split = empty([dims(op.source)[axis] for axis in order], element_of(op.source))
    places = [order.index(axis) for axis in range(len(order))]
    whole = collapse(copy(op.source, split, [projection(len(order), places), _identity(order)]), groups)
    return extract(whole, list(map(Span.whole, dims(op.dest))))


def _tiling(op: ir.OpView, rank: int) -> tuple[list[int], list[range]]:
    """Returns the packed tensor's axes in the order of the plain one, and those that make up each of its axes."""
    outer = integers(op.outer_dims_perm) if op.outer_dims_perm else []
    tiled, order, groups = integers(op.inner_dims_pos), list[int](), []
    for axis in range(rank):
        own = [outer.index(axis) if outer else axis, *(rank + at for at, each in enumerate(tiled) if each == axis)]
        groups.append(range(len(order), len(order) + len(own)))
        order += own
    return order, groups


def padded_last(op: tensor.ExpandShapeOp) -> ir.Value | None:
    """Splits a padded tensor's other axes first, so that a convolution in groups finds the pad next to itself."""
    pad, groups = op.src.owner, [integers(each) for each in op.reassociation]
    if not isinstance(pad, tensor.PadOp) or len(pad.low) + len(pad.high) or any(map(users, body_of(pad).arguments)):
        return None
    sizes, inner = dims(op.result), dims(op.result)
    low, high = [0] * len(sizes), [0] * len(sizes)
    for group, own, *margins in zip(
        groups, dims(pad.source), integers(pad.static_low), integers(pad.static_high), strict=True
    ):
        if any(margins) and len(group) > 1:
            return None
        if len(group) == 1:
            inner[group[0]], low[group[0]], high[group[0]] = own, *margins
    source = cast_tensor(
        pad.source, _type([Index.product(inner[axis] for axis in group) for group in groups], pad.source)
    )
    source = expand(source, [range(group[0], group[-1] + 1) for group in groups], inner)
    unused = [Index(0).value] * len(groups)
    return _padded(source, low, high, sizes, lambda *_: inline(body_of(pad), *unused))


def _gap(size: Index, smaller: Index) -> Index:
    return less(size, smaller) if size.static is None or smaller.static is None else size - smaller


def _padded(
    source: ir.Value, low: Sequence[int], high: Sequence[IndexLike], sizes: Sequence[Index], filler: Body
) -> ir.Value:
    dynamic, static = split_mixed(high)
    if not any((*low, *static)):
        return source
    op = tensor.PadOp(_type(sizes, source), source, [], dynamic, low, static)
    with ir.InsertionPoint(op.region.blocks.append(*[ir.IndexType.get()] * len(sizes))):
        tensor.YieldOp(*filler())
    return op.result


def _type(sizes: Sequence[Index], like: ir.Value) -> ir.Type:
    return ir.RankedTensorType.get(split_mixed(sizes)[1], element_of(like))


def _identity(axes: Sequence[int]) -> ir.AffineMap:
    return ir.AffineMap.get_identity(len(axes))
