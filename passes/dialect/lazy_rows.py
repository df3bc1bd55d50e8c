"""`gemmc.lazy_rows`: a GEMM's activations that are never stored whole, such as the result of a norm.

    %x = gemmc.lazy_rows(%rows) { ^bb0(%top, %count): those rows, in a buffer of their own } : memref<?x768xf32>

The tiling passes take views of it as of any buffer. Where a thread stages a block of rows, it runs the region instead.
"""

from collections.abc import Callable, Iterator

from ..ir.buffers import root_of, subview
from ..ir.index import Index, Span, values
from ..ir.mlir import DYNAMIC, find_all, inline, ir, memref, users
from ..ir.scalars import element_of
from .base import Op, fill_region


class LazyRowsOp(Op):
    OPERATION_NAME = "gemmc.lazy_rows"
    OPERANDS = ("rows",)
    REGIONS = ("compute",)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        [block], index = self.compute.blocks, ir.IndexType.get()
        [given], [result] = list(block.operations)[-1].operands, self.results
        if [each.type for each in (self.rows, *block.arguments)] != [index] * 3:
            yield "must take a count of rows, and its region a first row and a count"
        if not isinstance(result.type, ir.MemRefType) or (given.type.shape[1:], element_of(given)) != (
            result.type.shape[1:],
            element_of(result),
        ):
            yield "must give a matrix, and its region some rows of that"


def lazy_rows(type: ir.MemRefType, rows: Index, compute: Callable[[Span], ir.Value]) -> ir.Value:
    op = LazyRowsOp.create([[rows.value]], results=[type])
    fill_region(op.compute, lambda top, count: [compute(Span(Index(top), Index(count)))], [ir.IndexType.get()] * 2)
    return op.result


def is_lazy(view: ir.Value) -> bool:
    return isinstance(root_of(view).owner, LazyRowsOp)


def computed(view: ir.Value, height: Index, width: Index) -> ir.Value | None:
    """Computes what a view of that size shows, if it is one of lazy rows."""
    if not is_lazy(view):
        return None
    corner = [Index(0), Index(0)]
    while isinstance(view.owner, memref.SubViewOp):
        moving = iter(view.owner.offsets)
        corner = [
            at + (next(moving) if start == DYNAMIC else start)
            for at, start in zip(corner, view.owner.static_offsets, strict=True)
        ]
        view = view.owner.source
    [rows] = inline(view.owner.compute.blocks[0], *values([corner[0], height]))
    return subview(rows, [Span.whole(height), Span(corner[1], width)])


def erase_unused(module: ir.Module) -> None:
    for op in (op for op in find_all(module, LazyRowsOp) if not users(op.result)):
        op.erase()
