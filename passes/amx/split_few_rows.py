"""Gives a GEMM that is planned for a matrix unit a vector kernel too, for when a thread has few rows.

    %y = gemm(%x, %packed) {plan = tdpbusd, 32x32}

    %y = scf.if (rows <= 4) {
      gemm(%x, %packed) {plan = vpdpbusd.512, 4x32}
    } else {
      %a = linalg.generic {gemmc.decode} ins(%x)
      gemm(%a, %packed) {plan = tdpbusd, 32x32}
    }

A tile costs the same for one row as for 16, and takes only decoded weights. Both kernels read the
same packed ones. The matrix unit's branch copies its activations, if nothing does so yet: the later
passes sink that copy to a block of rows, in a buffer that has room for whole tiles.
"""

from dataclasses import dataclass

from ..dialect.gemm import Gemm, Plan, formats_of
from ..dialect.groups import Group
from ..ir.annotations import target_of
from ..ir.base import Pass, option, remark
from ..ir.index import dims
from ..ir.mlir import before, erase_dead_ops, ir, mark, refuse
from ..ir.scalars import element_of
from ..ir.structured import DECODE, empty, generic
from ..machine.target import Target

_FEW_ROWS = 4


@dataclass(frozen=True)
class SplitFewRows(Pass):
    """Run few rows on a vector instruction, and only more on the matrix unit."""

    needs_target = True

    most: int | None = option(f"the most rows of a thread's block that count as few (default {_FEW_ROWS})")

    def run(self, module: ir.Module) -> None:
        for group in Group.all_in(module):
            if _on_tiles(group):
                _split(group, self.most or _FEW_ROWS, target_of(module))
        erase_dead_ops(module)


def _on_tiles(group: Group | None) -> list[Gemm]:
    return [gemm for gemm in group.members if gemm.require_plan().instruction.on_tiles] if group else []


def _split(group: Group, most: int, target: Target) -> None:
    with before(group.last):
        few, many = group.split_rows(most)
    for gemm in _on_tiles(few):
        plan = _vector_plan(gemm, target)
        plan.attach_to(gemm.contraction)
        remark(gemm.id, "instruction", f"{plan.instruction.name}, for up to {most} rows a thread")
    copies: dict[ir.Value, ir.Value] = {}
    for gemm in (gemm for gemm in _on_tiles(many) if not gemm.lhs_decode):
        lhs, maps = gemm.contraction.operands[0], [ir.AffineMap.get_identity(2)] * 2
        if lhs not in copies:
            with before(gemm.contraction):
                copy = generic([lhs], [empty(dims(lhs), element_of(lhs))], maps, lambda item, _: [item])
            copies[lhs] = mark(copy, DECODE).result
        gemm.contraction.operands[0] = copies[lhs]


def _vector_plan(gemm: Gemm, target: Target) -> Plan:
    plan, (lhs, rhs) = gemm.require_plan(), formats_of(gemm.contraction)
    instruction = target.instruction_for(lhs.name, rhs.name, tiles=False)
    if instruction is None or instruction.group != plan.instruction.group:
        raise refuse(gemm.contraction, f"is packed for {plan.instruction.name}, which no vector instruction can read")
    return Plan(instruction, (_FEW_ROWS, plan.tile[1]))
