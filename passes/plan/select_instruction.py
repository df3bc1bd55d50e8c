"""Chooses each contraction's instruction and register tile, and notes them on it.

linalg.generic ins(%x, %w : tensor<?x768xbf16>, tensor<3072x768xbf16>)

linalg.generic {gemmc.plan = {instruction = "vdpbf16ps.512", tile = [6, 64]}} ins(%x, %w)
"""

from dataclasses import dataclass
from functools import partial

from ..core.errors import Error
from ..dialect.gemm import Gemm, M, N, Plan, formats_of
from ..ir.annotations import schedule_of, target_of
from ..ir.base import Pass, option, remark
from ..ir.mlir import ir, refuse
from ..ir.scalars import element_of
from ..ir.structured import axes_of, indexing_maps
from ..machine import blocking
from ..machine.choices import Schedule
from ..machine.formats import Format
from ..machine.instruction import Instruction, Tile
from ..machine.instructions import INSTRUCTIONS
from ..machine.target import Target


@dataclass(frozen=True)
class SelectInstruction(Pass):
    """Choose the multiply-accumulate instruction and the register tile from the target's table."""

    needs_target = True

    mr: int | None = option("rows of the register tile")
    nr: int | None = option("columns of the register tile, a multiple of the instruction's lanes")

    def run(self, module: ir.Module) -> None:
        target = target_of(module)
        for gemm in Gemm.all_in(module):
            (lhs, rhs), sums = formats_of(gemm.contraction), str(element_of(gemm.contraction.result))
            instruction = target.instruction_for(lhs.name, rhs.name)
            if instruction is None or sums != instruction.accumulator:
                hint = "; run factor-scales first" if lhs.is_integer and rhs.is_integer else ""
                raise refuse(
                    gemm.contraction, f"sums {lhs} x {rhs} in {sums}; {target.name} has no instruction for that{hint}"
                )
            if gemm.layout:
                raise refuse(gemm.contraction, "already has packed weights")
            plan, why = _tuned(gemm, schedule_of(module, gemm.id), target), "as tuned"
            if plan is None or self.settings():
                plan, why = self._by_the_rules(gemm, plan.instruction if plan else instruction, target)
            plan.attach_to(gemm.contraction)
            _explain(gemm, plan, why)

    def _by_the_rules(self, gemm: Gemm, instruction: Instruction, target: Target) -> tuple[Plan, str]:
        (m, n, _), formats = gemm.shape, formats_of(gemm.contraction)
        tiles = self._candidates(instruction, target, formats, is_blocked=bool(gemm.block))
        extra_slots = partial(_extra_slots, gemm, instruction, target)
        threads = target.threads if gemm.is_one_fixed_matrix else 1
        columns = n or blocking.TYPICAL_SIZE
        tile = blocking.register_tile(instruction, tiles, m, columns, threads, extra_slots, target.has_slow_loads)
        why = f"the least padding and loads for N = {n}" if n else "the fewest loads"
        return Plan(instruction, tile), "as asked" if self.settings() else why

    def _candidates(
        self, instruction: Instruction, target: Target, formats: tuple[Format, Format], is_blocked: bool
    ) -> list[Tile]:
        if self.nr and self.nr % instruction.lanes:
            raise Error(
                f"the register tile's {self.nr} columns must be a multiple of {instruction.lanes}, "
                f"the lanes of {instruction.name}"
            )
        if self.mr and self.mr % instruction.rows:
            raise Error(
                f"the register tile's {self.mr} rows must be a multiple of {instruction.rows}, "
                f"the rows of {instruction.name}"
            )
        needed = partial(instruction.registers_for, weights=formats[1])
        rows_are_padded = formats[0].type != instruction.operand or instruction.on_tiles
        usable = [tile for tile in instruction.tiles if rows_are_padded or tile[0] <= blocking.MAX_UNPADDED_ROWS]
        choices = (False, True) if is_blocked and not instruction.on_tiles else (False,)
        usable = [instruction.tallest(tile, formats[1], is_blocked, totals) for totals in choices for tile in usable]
        tiles = [(self.mr or rows, self.nr or columns) for rows, columns in usable]
        fitting = [tile for tile in tiles if needed(tile) <= instruction.registers]
        if not fitting:
            rows, columns = smallest = min(tiles, key=needed)
            kind = "tile" if instruction.on_tiles else "vector"
            raise Error(
                f"a {rows}x{columns} register tile needs {needed(smallest)} {kind} registers, "
                f"and {target.name} has {instruction.registers}; try {usable[0]}"
            )
        return fitting


def _extra_slots(gemm: Gemm, instruction: Instruction, target: Target, tile: Tile) -> float:
    slots = blocking.quantized_slots(instruction, formats_of(gemm.contraction)[1], target.decode_cost, gemm.block, tile)
    if not gemm.rescale or not gemm.block:
        return slots
    parameters = [axes_of(map) for map in indexing_maps(gemm.rescale)[1:-1]]
    by_row, by_column = (sum(loop in axes for axes in parameters) for loop in (M, N))
    return slots + blocking.rescale_slots(instruction, gemm.block, by_row, by_column, tile)


def _tuned(gemm: Gemm, schedule: Schedule, target: Target) -> Plan | None:
    if schedule.instruction is None or schedule.tile is None:
        return None
    lhs, rhs = formats_of(gemm.contraction)
    record = INSTRUCTIONS[schedule.instruction] if schedule.instruction in target.instructions else None
    if not record or (lhs.name, rhs.name) not in record.accepts or not record.can_run(schedule.tile, rhs):
        asked = f"{schedule.instruction!r:.40} in {schedule.tile}"
        raise refuse(gemm.contraction, f"is tuned to {asked}, which {target.name} cannot run on it")
    return Plan(record, schedule.tile)


def _explain(gemm: Gemm, plan: Plan, why: str) -> None:
    (lhs, rhs), instruction, (rows, columns) = formats_of(gemm.contraction), plan.instruction, plan.tile
    remark(gemm.id, "shape", gemm.spell(gemm.shape))
    converted = f"; {lhs} x {rhs} is widened to it" if {lhs.type, rhs.type} != {instruction.operand} else ""
    kind = f"{instruction.name}, on {instruction.operand} with {instruction.accumulator} sums"
    remark(gemm.id, "instruction", kind + converted)
    used = f"{instruction.registers_for(plan.tile, rhs)} of {instruction.registers} registers"
    remark(gemm.id, "registers", f"{rows}x{columns} in {used}: {why}")
