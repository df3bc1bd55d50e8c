"""Gives a GEMM that is planned for a matrix unit a vector kernel too, for when a thread has few rows.

    gemmc.gemm(%x, %packed) {plan = tdpbusd, 32x32}

    scf.if (rows <= 4) {
      gemmc.gemm(%x, %packed) {plan = vpdpbusd.512, 4x32}
    } else {
      gemmc.gemm(%x, %packed) {plan = tdpbusd, 32x32, staged = "u8"}
    }

A tile costs the same for one row as for 16, and takes only decoded weights. Both kernels read the
same packed ones. The matrix unit's branch always stages its activations, in a buffer that has room for whole tiles.
"""

from ..dialect.gemm import Gemm
from ..dialect.groups import Group
from ..ir.annotations import target_of
from ..ir.base import Pass, erase_dead_ops, option, remark
from ..ir.mlir import before, ir, refuse
from ..machine.choices import Plan
from ..machine.instructions import INSTRUCTIONS
from ..machine.target import Target

_FEW_ROWS = 4


class SplitFewRows(Pass, needs_target=True):
    """Run few rows on a vector instruction, and only more on the matrix unit."""

    most: int | None = option(f"the most rows of a thread's block that count as few (default {_FEW_ROWS})", least=1)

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
        gemm.update(plan=plan)
        remark(gemm.id, "instruction", f"{plan.instruction.name}, for up to {most} rows a thread")
    for gemm in _on_tiles(many):
        gemm.update(staged=gemm.staged or gemm.activations)


def _vector_plan(gemm: Gemm, target: Target) -> Plan:
    plan, activations = gemm.require_plan(), gemm.staged or gemm.activations
    listed = map(INSTRUCTIONS.__getitem__, target.instructions)
    instruction = next((each for each in listed if not each.on_tiles and each.takes(activations, gemm.encoding)), None)
    if instruction is None or instruction.group != plan.instruction.group:
        raise refuse(gemm.op, f"is packed for {plan.instruction.name}, which no vector instruction can read")
    return Plan(instruction, (_FEW_ROWS, plan.tile[1]))
