"""A fused GEMM on memrefs, where its ops are tied by the buffers that they share.

linalg.generic {gemmc.codes} ins(%words, %scales...) outs(%weights)       only if the weights are quantized
linalg.fill outs(%sums)
linalg.generic {gemmc.id = 0} ins(%x, %weights) outs(%sums)
linalg.generic {gemmc.epilogue} ins(%sums, ...) outs(%out)
"""

from collections.abc import Iterator
from typing import Self

from ...dialect.gemm import EPILOGUE, ID
from ...ir.buffers import VIEWS, root_of
from ...ir.index import Index, dim
from ...ir.mlir import find_all, ir, is_marked, linalg, read_attribute, refuse, users
from ...ir.structured import indexing_maps, inner_axes
from .attributes import CODES


def _ops_on(buffer: ir.Value) -> Iterator[ir.OpView]:
    for user in users(buffer):
        yield from _ops_on(user.result) if isinstance(user, VIEWS) else [user]


class BufferedGemm:
    def __init__(self, contraction: ir.OpView) -> None:
        if len(contraction.results):
            raise refuse(contraction, "is on tensors; run bufferize first")
        self.contraction, self.id = contraction, read_attribute(contraction, ID)
        self.lhs, self.rhs, self.sums = contraction.operands
        self.lhs_axes, self.rhs_axes, self.sums_axes = (inner_axes(map, 3) for map in indexing_maps(contraction))
        self.is_split = self.sums_axes[0] is None  # then their first axis is the slice of K
        neighbours = list(_ops_on(root_of(self.sums)))
        fills = [op for op in neighbours if isinstance(op, linalg.FillOp)]
        epilogues = [op for op in neighbours if is_marked(op, EPILOGUE)]
        if len(fills) != 1 or len(epilogues) != 1:
            raise refuse(contraction, "must have sums of its own, with a fill and an epilogue; run fuse first")
        [self.fill], [self.epilogue], weights = fills, epilogues, root_of(self.rhs)
        writers = (op for op in _ops_on(weights) if is_marked(op, CODES) and root_of(op.outputs[0]) == weights)
        self.decode = next(writers, None)

    @classmethod
    def all_in(cls, root: ir.OpView | ir.Module) -> list[Self]:
        return [cls(op) for op in find_all(root, linalg.GenericOp) if is_marked(op, ID)]

    @property
    def ops(self) -> list[ir.OpView]:
        return [*([self.decode] if self.decode is not None else []), self.fill, self.contraction, self.epilogue]

    def extent(self, loop: int) -> Index:
        """Of M, N or K, or of a loop of the batch, which are numbered below M."""
        operand, axes = (self.sums, self.sums_axes) if loop in self.sums_axes else (self.lhs, self.lhs_axes)
        return dim(operand, axes.index(loop))
