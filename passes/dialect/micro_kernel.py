"""A contraction that has been tiled down to registers and bufferized, as the passes that lower it see it."""

from ..ir.buffers import require_buffers
from ..ir.index import dim
from ..ir.layout import PackedLayout
from ..ir.mlir import ir, memref, refuse, users
from ..ir.structured import indexing_maps, is_zero_fill
from .gemm import RESCALE, Plan, block_of, formats_of, rescale_of


class RegisterTile:
    def __init__(self, op: ir.OpView) -> None:
        """Refuses any other contraction. Erases the fills that zero its sums, since registers can start at zero."""
        require_buffers(op)
        self.contraction = op
        self.lhs, self.panel, self.partial = op.operands
        plan, self.formats = Plan.of(op), formats_of(op)
        layout = PackedLayout.of(self.panel, indexing_maps(op)[1])
        if (
            not plan
            or not layout
            or layout != PackedLayout.for_weights(self.formats[1], plan.instruction, plan.tile[1])
        ):
            raise refuse(op, "has no packed weights; run select-instruction and pack-weights first")
        self.instruction, (self.full_height, width), self.layout = plan.instruction, plan.tile, layout
        if self.formats[0].type != self.instruction.operand:
            raise refuse(op, f"has activations that are not {self.instruction.operand}; run decode-activations first")
        self.block = block_of(op)
        summing = rescale_of(self.partial) if self.block else op
        if summing is None or (self.block and not _take_zero_fill(op, self.partial)):
            raise refuse(op, f"sums blocks of K apart, so it must start from zero and have a {RESCALE}")
        self.summing, self.sums = summing, list(summing.operands)[-1]
        self.height, self.depth = dim(self.sums, 0), dim(self.lhs, 1)
        tallest = self.height.upper_bound
        if tallest is None or tallest > self.full_height or dim(self.sums, 1).static != width:
            raise refuse(op, "is larger than its register tile; run tile-registers first")
        self.tallest = tallest
        self.columns = range(0, width, self.instruction.lanes)
        self.starts_at_zero = _take_zero_fill(self.summing, self.sums)

    def erase(self) -> None:
        for lowered in dict.fromkeys((self.summing, self.contraction)):
            lowered.erase()


def _take_zero_fill(op: ir.OpView, sums: ir.Value) -> bool:
    earlier = [u for u in users(sums) if u.operation.block == op.operation.block and u.operation.is_before_in_block(op)]
    writers = [user for user in earlier if not isinstance(user, memref.SubViewOp | memref.DimOp)]
    if len(writers) != 1 or not is_zero_fill(writers[0]):
        return False
    writers[0].erase()
    return True
