"""Gives each class of M that was tuned apart a GEMM of its own, with the blocks that were chosen for it.

    %y = gemm(%x, %packed)

    %y = scf.if (rows <= 4) {
      gemm(%x, %packed) {gemmc.choice = {threads = [1, 1, 2]}}
    } else {
      gemm(%x, %packed) {gemmc.choice = {cache = [96, 64, 768]}}
    }

All of them read the one packed copy of the weights. The tiling passes follow the choices.
"""

from dataclasses import dataclass

from ..dialect.gemm import Plan, formats_of
from ..dialect.groups import Group
from ..ir.annotations import schedule_of
from ..ir.base import Pass
from ..ir.mlir import before, erase_dead_ops, ir, refuse, to_attribute
from ..machine.choices import CHOICE, Choice


@dataclass(frozen=True)
class SplitRowClasses(Pass):
    """Branch on M wherever the module's gemmc.tuned has different blocks for different M."""

    def run(self, module: ir.Module) -> None:
        for group in Group.all_in(module):
            rest: Group | None = group
            current = Choice()
            for least, choice in schedule_of(module, group.leader.id).classes:
                if rest and least > 1 and choice != current:
                    with before(rest.last):
                        fewer, rest = rest.split_rows(least - 1)
                    _attach(current, fewer)
                current = choice
            _attach(current, rest)
        erase_dead_ops(module)


def _attach(choice: Choice, group: Group | None) -> None:
    for gemm in group.members if group and choice != Choice() else ():
        gemm.contraction.attributes[CHOICE] = to_attribute(choice.to_fields())
        if choice.mr:
            plan = gemm.require_plan()
            instruction, tile = plan.instruction, (choice.mr, plan.tile[1])
            if not instruction.can_run(tile, formats_of(gemm.contraction)[1]):
                raise refuse(gemm.contraction, f"is tuned to {choice.mr} rows, which {instruction.name} cannot hold")
            Plan(instruction, tile).attach_to(gemm.contraction)
