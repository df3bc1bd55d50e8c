"""Lowers the decoding of a panel to the vector code that the micro-kernel would otherwise run for each row tile.

linalg.generic {gemmc.decode} ins(%codes : memref<1x96x64x1xi32>) outs(%wide : memref<1x384x64x2xbf16>)

scf.for %step = 0 to 96 { 4 loads, 16 shifts and lookups, 16 stores }
"""

from dataclasses import dataclass

from .support.annotations import target_of
from .support.base import Pass
from .support.buffers import merge_inner_axes, require_buffers
from .support.decoding import decode_step
from .support.gemm import DECODE, Plan
from .support.index import dim, loop, values
from .support.instruction import Instruction
from .support.layout import PackedLayout
from .support.mlir import arith, before, find_all, ir, is_marked, linalg, refuse, terminator, vector
from .support.scalars import unwiden


@dataclass(frozen=True)
class LowerDecode(Pass):
    """Lower the decoding of packed weights into a buffer to vector loads, conversions and stores."""

    needs_target = True

    def run(self, module: ir.Module) -> None:
        for op in find_all(module, linalg.GenericOp):
            if is_marked(op, DECODE) and (plan := Plan.of(op)):
                require_buffers(op)
                with before(op):
                    _emit(op, plan, target_of(module).as_run(plan.instruction))
                op.erase()


def _emit(op: linalg.GenericOp, plan: Plan, instruction: Instruction) -> None:
    [decoded] = terminator(op).operands
    format = unwiden(decoded.owner.operands[0] if isinstance(decoded.owner, arith.TruncFOp) else decoded)[1]
    if format is None or len(op.operands) != 2 or any(each.type.shape[2:3] != [plan.tile[1]] for each in op.operands):
        raise refuse(op, "is not the decoding of a panel as decode-panels writes it")
    codes, wide = map(merge_inner_axes, op.operands)
    steps = PackedLayout.for_weights(format, instruction, plan.tile[1]).group // instruction.group
    with loop(0, dim(op.inputs[0], 0)) as panel, loop(0, dim(op.inputs[0], 1)) as stored:
        for step, vectors in enumerate(decode_step(codes, (panel.index, stored.index), format, instruction)):
            for position, operands in enumerate(vectors):
                place = [panel.index, stored.index * steps + step, position * operands.type.shape[0]]
                vector.store(operands, wide, values(place))
