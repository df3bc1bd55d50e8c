"""Lowers the decoding of a panel to the vector code that the micro-kernel would otherwise run for each row tile.

linalg.generic {gemmc.decode} ins(%codes : memref<1x96x64x1xi32>) outs(%wide : memref<1x384x64x2xbf16>)

scf.for %step = 0 to 96 { 4 loads, 16 shifts and lookups, 16 stores }

If it applies scales too, a loop over their blocks goes round that one, and loads them.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from math import gcd

from ..dialect.gemm import Plan
from ..ir.annotations import target_of
from ..ir.base import Pass
from ..ir.buffers import load_vector, merge_inner_axes, require_buffers
from ..ir.index import Index, Span, blocks, dim, loop, values
from ..ir.layout import PackedLayout
from ..ir.mlir import arith, before, body_of, clone, find_all, ir, is_marked, linalg, memref, refuse, vector
from ..ir.scalars import unwiden
from ..ir.structured import DECODE, blocks_in, indexing_maps, indices_at
from ..machine.instruction import Instruction
from .decoding import decode_step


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
    code, scaling = _split_body(op)
    format = unwiden(code.owner.operands[0] if isinstance(code.owner, arith.TruncFOp) else code)[1]
    if format is None or any(each.type.shape[2:3] != [plan.tile[1]] for each in (op.inputs[0], op.outputs[0])):
        raise refuse(op, "is not the decoding of a panel as decode-panels writes it")
    codes, wide = merge_inner_axes(op.inputs[0]), merge_inner_axes(op.outputs[0])
    steps = PackedLayout.for_weights(format, instruction, plan.tile[1]).group // instruction.group
    depth, block = dim(op.inputs[0], 1), gcd(*(size for _, size in blocks_in(*indexing_maps(op)[1:]))) // steps
    with loop(0, dim(op.inputs[0], 0)) as panel, ExitStack() as nest:
        span = nest.enter_context(blocks(depth, block, []))[0] if block else Span.whole(depth)
        columns = range(0, plan.tile[1], instruction.lanes)
        scales = [
            _scales(op, [panel.index, span.offset * steps, Index(each), Index(0)], instruction) for each in columns
        ]
        stored = nest.enter_context(loop(span.offset, span.offset + span.size)).index
        for step, vectors in enumerate(decode_step(codes, (panel.index, stored), format, instruction)):
            for position, operands in enumerate(vectors):
                place = [panel.index, stored * steps + step, position * operands.type.shape[0]]
                weights = _scaled(scaling, scales[position] | {code: operands}, instruction) if scaling else operands
                vector.store(weights, wide, values(place))


def _split_body(op: linalg.GenericOp) -> tuple[ir.Value, list[ir.OpView]]:
    """The widened code, and the ops that apply scales to it."""
    code, *parameters, wide = body_of(op).arguments
    scaled, scaling = set(parameters), []
    for inner in list(body_of(op).operations)[:-1]:
        reads_code = code in list(inner.operands)
        if scaled.intersection(inner.operands) or (reads_code and code.type == wide.type):
            scaled.add(inner.result)
            scaling.append(inner)
        elif reads_code:
            code = inner.result
    return code, scaling


def _scales(op: linalg.GenericOp, position: list[Index], instruction: Instruction) -> dict[ir.Value, ir.Value]:
    found = {}
    for scalar, buffer, map in list(zip(body_of(op).arguments, op.inputs, indexing_maps(op), strict=False))[1:]:
        indices = indices_at(map, position)
        is_panel = len(indices) == 4
        found[scalar] = (
            load_vector(merge_inner_axes(buffer), indices[:-1], instruction.lanes)
            if is_panel
            else memref.load(buffer, values(indices))
        )
    return found


def _scaled(scaling: list[ir.OpView], known: dict[ir.Value, ir.Value], instruction: Instruction) -> ir.Value:
    """What does not depend on the code is hoisted later."""

    def in_lanes(scalar: ir.Value) -> ir.Value:
        value = (
            clone(scalar.owner, {}).result if isinstance(scalar.owner, arith.ConstantOp) else known.get(scalar, scalar)
        )
        return vector.broadcast(ir.VectorType.get([instruction.lanes], scalar.type), value)

    for op in scaling:
        known[op.result] = clone(op, {each: in_lanes(each) for each in op.operands}).result
        known[op.result].set_type(ir.VectorType.get([instruction.lanes], op.result.type))
    return known[scaling[-1].result]
