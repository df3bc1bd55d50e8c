"""Whether a block of scores can be shown to be masked before its products are computed."""

from ..ir.mlir import arith, ir, math
from ..ir.scalars import literal_of

_RISING = arith.AddFOp | arith.ExtFOp | arith.TruncFOp | arith.MaximumFOp | arith.MinimumFOp | math.TanhOp


def can_mask_blocks(score: ir.Block) -> bool:
    """Whether a score depends on its position, and never falls as its product rises. A huge product then bounds it."""
    *position, product = score.arguments
    rising = {product}
    for op in list(score.operations)[:-1]:
        follows = [each in rising for each in op.operands]
        if any(follows):
            if not _keeps_order(op, follows):
                return False
            rising.add(op.result)
    return any(next(iter(each.uses), None) is not None for each in position)


def _keeps_order(op: ir.OpView, follows: list[bool]) -> bool:
    if isinstance(op, arith.MulFOp | arith.DivFOp):
        is_positive = (literal_of(op.operands[follows[0]]) or 0) > 0
        return is_positive and (follows[0] or isinstance(op, arith.MulFOp))
    if isinstance(op, arith.SubFOp | arith.SelectOp):
        return not follows[isinstance(op, arith.SubFOp)]
    return isinstance(op, _RISING)
