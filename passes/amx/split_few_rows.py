"""Gives a GEMM that is planned for a matrix unit a vector kernel too, for when a thread has few rows.

    gemmc.gemm(%x, %packed) {plan = tdpbusd, 32x32}

    scf.if (rows <= 8) {
      gemmc.gemm(%x, %packed) {plan = vpdpbusd.512, 8x32}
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
from ..machine.target import Target

# Measured on Sapphire Rapids. Its vector dot is slow for bf16 and for two signed bytes, and tiles wait for a decode.
_FEW_ROWS, _FEW_ROWS_OF_BYTES, _FEW_ROWS_OF_CODES = 4, 8, 24


class SplitFewRows(Pass, needs_target=True):
    """Run few rows on a vector instruction, and only more on the matrix unit."""

    most: int | None = option("the most rows of a thread's block that count as few", least=1)

    def run(self, module: ir.Module) -> None:
        for group in Group.all_in(module):
            if members := _on_tiles(group):
                _split(group, self.most or min(map(_few_rows, members)), target_of(module))
        erase_dead_ops(module)


def _on_tiles(group: Group | None) -> list[Gemm]:
    return [gemm for gemm in group.members if gemm.require_plan().instruction.on_tiles] if group else []


def _few_rows(gemm: Gemm) -> int:
    instruction = gemm.require_plan().instruction
    is_signed = not ((gemm.staged or gemm.activations).is_unsigned or gemm.encoding.numbers.is_unsigned)
    if instruction.operand != "i8" or is_signed:
        return _FEW_ROWS
    return _FEW_ROWS_OF_CODES if instruction.decode_steps(gemm.encoding) else _FEW_ROWS_OF_BYTES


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
    instruction = target.instruction_for(activations, gemm.encoding, with_tiles=False)
    if instruction is None or instruction.group != plan.instruction.group:
        raise refuse(gemm.op, f"is packed for {plan.instruction.name}, which no vector instruction can read")
    tile = min(_few_rows(gemm), _FEW_ROWS_OF_BYTES), plan.tile[1]
    return Plan(instruction, instruction.tallest(tile, gemm.encoding, bool(gemm.block)))
