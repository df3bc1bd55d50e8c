"""One product out of a batch of them.

A batched contraction has the loops (b..., m, n, k). Each of its tensors is read as one matrix, with the axes
of the batch merged into the axis that follows them, and a product is then a block of that matrix:

    %q : [B, S, H, D]  is  [B * S, H * D],  where the product (b, h) has the rows from b * S and the columns from h * D

So a batch may lie anywhere but in the last axis and still be read, or written, in place. The epilogue
covers the whole matrix of sums.
"""

import math
from collections.abc import Sequence

from ..dialect.gemm import Gemm
from ..ir.index import Index, Span, dim, dims
from ..ir.lookups import unravel
from ..ir.mlir import ir, is_marked, refuse
from ..ir.reshapes import collapse
from ..ir.scalars import element_of
from ..ir.structured import (
    DECODE,
    axes_of,
    empty,
    extract,
    indexing_maps,
    is_zero_fill,
    iterators,
    maps_attribute,
    tile,
    zeros,
)
from ..ir.windows import Windows


def batch_extents(gemm: Gemm) -> list[Index]:
    outer = range(3 - indexing_maps(gemm.contraction)[0].n_dims, 0)
    return [dim(gemm.init, gemm.sums_axes.index(loop)) for loop in outer]


def products_in(gemm: Gemm) -> Index:
    return math.prod(batch_extents(gemm), start=Index(1))


def one_product(gemm: Gemm, number: Index) -> Gemm:
    """A plain GEMM that finishes into its own block of the destinations of `gemm`."""
    if gemm.epilogue is None:
        raise refuse(gemm.contraction, "has a batch loop but no epilogue; run fuse first")
    position = unravel(number, batch_extents(gemm))
    product = Gemm(_without_batch(gemm.contraction, position, reduced=[2]))
    product.epilogue = product.last = gemm.epilogue
    product.unpadded = gemm.unpadded
    real_sums = gemm.init if gemm.unpadded is None else gemm.unpadded
    rows, columns = _block(real_sums, indexing_maps(gemm.contraction)[2], position)[1]
    product.corner = rows.offset, columns.offset
    return product


def _without_batch(op: ir.OpView, position: Sequence[Index], reduced: Sequence[int] = ()) -> ir.OpView:
    """`op` at `position` in its leading loops, with a destination of its own."""
    maps = indexing_maps(op)
    operands = [_operand(source, map, position) for source, map in zip(op.inputs, maps, strict=False)]
    [whole] = op.outputs
    start = empty([span.size for span in _block(whole, maps[-1], position)[1]], element_of(whole))
    copy = tile(op, [], dict(enumerate([*operands, zeros(start) if is_zero_fill(whole.owner) else start])))

    rank = maps[0].n_dims - len(position)
    renumbered = [ir.AffineConstantExpr.get(0)] * len(position) + [ir.AffineDimExpr.get(i) for i in range(rank)]
    inner = ir.AffineMap.get(rank, 0, renumbered)

    def reduce(map: ir.AffineMap) -> ir.AffineMap:
        own = (result for result, loop in zip(map.results, axes_of(map), strict=True) if not _is_outer(loop, position))
        return ir.AffineMap.get(rank, 0, [result.compose(inner) for result in own])

    copy.attributes["indexing_maps"] = maps_attribute([reduce(map) for map in maps])
    copy.attributes["iterator_types"] = iterators(rank, reduced)
    return copy


def _operand(source: ir.Value, map: ir.AffineMap, position: Sequence[Index]) -> ir.Value:
    if windows := Windows.of(source.owner):
        return windows.of_group(source, position[0])
    if is_marked(source.owner, DECODE):
        own = [position[loop] for loop in axes_of(map) if loop is not None and _is_outer(loop, position)]
        return _without_batch(source.owner, own).result
    groups, spans = _block(source, map, position)
    return extract(collapse(source, groups), spans)


def _block(tensor: ir.Value, map: ir.AffineMap, position: Sequence[Index]) -> tuple[list[range], list[Span]]:
    """The axes to merge, and the block at `position` once they are."""
    groups: list[range] = []
    spans, number = [], Index(0)
    for axis, (loop, size) in enumerate(zip(axes_of(map), dims(tensor), strict=True)):
        if loop is not None and _is_outer(loop, position):
            number = number * size + position[loop]
        else:
            groups.append(range(groups[-1].stop if groups else 0, axis + 1))
            spans.append(Span(number * size, size))
            number = Index(0)
    return groups, spans


def _is_outer(loop: int | None, position: Sequence[Index]) -> bool:
    return loop is not None and loop < len(position)
