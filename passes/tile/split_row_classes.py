"""Gives each class of M that was tuned apart a GEMM of its own, with the blocks that were chosen for it.

    gemmc.gemm(%x, %packed) {schedule = {classes = [...]}}

    scf.if (rows <= 4) {
      gemmc.gemm(%x, %packed) {choice = {threads = [1, 1, 2]}}
    } else {
      gemmc.gemm(%x, %packed) {choice = {cache = [96, 64, 768]}}
    }

All of them read the one packed copy of the weights. The tiling passes follow the choices.
"""

from ..dialect.groups import Group
from ..ir.base import Pass, erase_dead_ops
from ..ir.mlir import before, ir, refuse
from ..machine.choices import Choice, Plan, Schedule


class SplitRowClasses(Pass):
    """Branch on M wherever a GEMM's schedule has different blocks for different M."""

    def run(self, module: ir.Module) -> None:
        for group in Group.all_in(module):
            rest: Group | None = group
            current = Choice()
            for least, choice in (group.leader.schedule or Schedule()).classes:
                if rest and least > 1 and choice != current:
                    with before(rest.last):
                        fewer, rest = rest.split_rows(least - 1)
                    _attach(current, fewer)
                current = choice
            _attach(current, rest)
        erase_dead_ops(module)


def _attach(choice: Choice, group: Group | None) -> None:
    for gemm in group.members if group else ():
        plan = gemm.require_plan()
        plan = Plan(plan.instruction, (choice.mr or plan.tile[0], plan.tile[1]))
        if choice.mr and not plan.instruction.can_run(plan.tile, gemm.encoding):
            raise refuse(gemm.op, f"is tuned to {choice.mr} rows, which {plan.instruction.name} cannot hold")
        gemm.update(plan=plan, schedule=None, choice=None if choice == Choice() else choice)
