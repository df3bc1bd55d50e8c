"""Building an `scf.forall` whose threads each write their own part of shared tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .index import Index, Span
from .mlir import ir, scf, tensor
from .structured import slice_arguments

Parts = list[tuple[ir.Value, Sequence[Span]]]  # for each shared output, a thread's part and where it goes


@contextmanager
def forall(count: Index, shared: Sequence[ir.Value]) -> Iterator[tuple[scf.ForallOp, Parts]]:
    op = scf.ForallOp([0], [count.value if count.static is None else count.static], [1], list(shared))
    parts: Parts = []
    with ir.InsertionPoint(op.body):
        yield op, parts
        arguments = [slice_arguments(spans) for _, spans in parts]
    with ir.InsertionPoint(op.terminator().block):
        for (part, _), whole, where in zip(parts, op.inner_iter_args, arguments, strict=True):
            tensor.ParallelInsertSliceOp(part, whole, *where)


def part_of(position: Index, parts: Index, share: Index, extent: Index) -> Span:
    if parts.static == 1:
        return Span.whole(extent)
    span = Span(position * share, share)
    return span if extent.static is not None and (parts * share).static == extent.static else span.within(extent)
