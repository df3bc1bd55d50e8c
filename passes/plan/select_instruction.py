"""Chooses each GEMM's instruction and register tile, and notes them on it.

    gemmc.gemm(%x, %w : tensor<?x768xbf16>, tensor<3072x768xbf16>)

    gemmc.gemm(%x, %w) {plan = {instruction = "vdpbf16ps.512", tile = [6, 64]}}

What the tuner chose for each class of M moves from the module to the op too, so that a kernel holds all of its choices.
"""

from functools import partial

from ..core.errors import Error
from ..core.integers import round_up
from ..dialect.base import M, N
from ..dialect.gemm import Gemm
from ..ir.annotations import schedule_of, target_of
from ..ir.base import Pass, option, remark
from ..ir.mlir import ir, refuse
from ..ir.packed import known_packing
from ..ir.structured import inner_axes
from ..machine import blocking, costs
from ..machine.choices import Plan, Schedule
from ..machine.instruction import Instruction, Tile
from ..machine.instructions import INSTRUCTIONS
from ..machine.target import Target

_LEAST_TILE_BLOCK = 32  # of integers; shorter blocks are all rescale, which a matrix unit only slows
_LEAST_ROWS = 3  # of a tile that is as wide as a small N, and so pads no panel


class SelectInstruction(Pass, needs_target=True):
    """Choose the multiply-accumulate instruction and the register tile from the target's table."""

    mr: int | None = option("rows of the register tile", least=1)
    nr: int | None = option("columns of the register tile, a multiple of the instruction's lanes", least=1)

    def run(self, module: ir.Module) -> None:
        target = target_of(module)
        for gemm in Gemm.all_in(module):
            lhs, rhs, sums = gemm.activations, gemm.encoding, gemm.accumulator.type
            is_short = lhs.is_integer and rhs.integers and (gemm.block or _LEAST_TILE_BLOCK) < _LEAST_TILE_BLOCK
            instruction = target.instruction_for(lhs, rhs, with_tiles=bool(self.mr or not is_short))
            if instruction is None or sums != instruction.accumulator:
                hint = "; run factor-scales first" if lhs.is_integer and rhs.is_integer else ""
                raise refuse(gemm.op, f"sums {lhs} x {rhs} in {sums}; {target.name} has no instruction for that{hint}")
            if rhs.layout:
                raise refuse(gemm.op, "already has packed weights")
            schedule = Schedule() if gemm.chooses else schedule_of(module, gemm.id)
            plan, why = _tuned(gemm, schedule, target), "as tuned"
            if plan is None or self.settings():
                plan, why = self._by_the_rules(gemm, plan.instruction if plan else instruction, target)
            (m, n, k), classes = gemm.shape, Schedule(classes=schedule.classes) if schedule.classes else None
            last = blocking.last_columns(plan.instruction, plan.tile, m, n or 0, k or 0)
            gemm.update(plan=plan, schedule=classes, last_columns=last)
            _explain(gemm, plan, why + f"; the last panel multiplies only {last} columns" * bool(last))

    def _by_the_rules(self, gemm: Gemm, instruction: Instruction, target: Target) -> tuple[Plan, str]:
        (m, n, _), tiles = gemm.shape, self._candidates(gemm, instruction, target)
        if not self.nr and (known := known_packing(gemm.rhs)) and known.encoding.layout:
            tiles = [tile for tile in tiles if tile[1] == known.encoding.layout.columns] or tiles  # no second copy then
        threads = target.threads if gemm.is_one_fixed_matrix else 1
        slots = partial(_slots_in_a_step, gemm, instruction, target)
        tile = blocking.register_tile(tiles, m, n or blocking.TYPICAL_SIZE, threads, slots)
        why = f"the least padding and loads for N = {n}" if n else "the fewest loads"
        return Plan(instruction, tile), "as asked" if self.settings() else why

    def _candidates(self, gemm: Gemm, instruction: Instruction, target: Target) -> list[Tile]:
        name, lanes, rows = instruction.name, instruction.lanes, instruction.rows
        for asked, side, step, own in (self.nr, "columns", lanes, "lanes"), (self.mr, "rows", rows, "rows"):
            if asked and asked % step:
                raise Error(f"the register tile's {asked} {side} must be a multiple of {step}, the {own} of {name}")
        needed = partial(instruction.registers_for, weights=gemm.encoding)
        usable = instruction.usable_tiles(gemm.activations, gemm.encoding, bool(gemm.block))
        whole = _LEAST_ROWS, round_up(gemm.shape[N] or lanes, lanes)
        is_wider = rows == 1 and not gemm.block and whole[1] > max(columns for _, columns in usable)
        usable += [whole] * (is_wider and needed(whole) < instruction.registers)
        tiles = [(self.mr or rows, self.nr or columns) for rows, columns in usable]
        fitting = [tile for tile in tiles if needed(tile) <= instruction.registers]
        if not fitting:
            rows, columns = smallest = min(tiles, key=needed)
            kind = "tile" if instruction.on_tiles else "vector"
            need = f"a {rows}x{columns} register tile needs {needed(smallest)} {kind} registers"
            raise Error(f"{need}, and {target.name} has {instruction.registers}; try {usable[0]}")
        return fitting


def _slots_in_a_step(gemm: Gemm, instruction: Instruction, target: Target, tile: Tile) -> float:
    slots = costs.step_slots(instruction, tile, target.has_slow_loads)
    slots += costs.quantized_slots(instruction, gemm.encoding, target.decode_cost, gemm.block, tile)
    slots += _slots_on_decoded_panels(gemm, instruction, target, tile)
    if not gemm.block:
        return slots
    parameters = [inner_axes(each.map, 3) for each in gemm.parameters]
    by_row, by_column = (sum(loop in axes for axes in parameters) for loop in (M, N))
    return slots + costs.rescale_slots(instruction, gemm.block, by_row, by_column, tile)


def _slots_on_decoded_panels(gemm: Gemm, instruction: Instruction, target: Target, tile: Tile) -> float:
    """Counts what the tile's rows cost in the plain kernel that many rows get. A slow decode must not narrow that."""
    least = blocking.rows_to_decode_panels(instruction, gemm.encoding, target.decode_cost, tile[0])
    is_plain = instruction.operand == "f32" and instruction.has_short_vectors  # wider tiles differ little there
    if not (is_plain and least and (gemm.shape[M] or least) >= least):
        return 0
    taller = instruction.after_decoding(tile, gemm.encoding, gemm.block, stays_blocked=False)
    return costs.step_slots(instruction, taller, target.has_slow_loads) * tile[0] / taller[0]


def _tuned(gemm: Gemm, schedule: Schedule, target: Target) -> Plan | None:
    if schedule.instruction is None or schedule.tile is None:
        return None
    lhs, rhs = gemm.activations, gemm.encoding
    record = INSTRUCTIONS[schedule.instruction] if schedule.instruction in target.instructions else None
    if not record or not record.takes(lhs, rhs) or not record.can_run(schedule.tile, rhs):
        asked = f"{schedule.instruction!r:.40} in {schedule.tile}"
        raise refuse(gemm.op, f"is tuned to {asked}, which {target.name} cannot run on it")
    return Plan(record, schedule.tile)


def _explain(gemm: Gemm, plan: Plan, why: str) -> None:
    lhs, rhs, instruction, (rows, columns) = gemm.activations, gemm.encoding, plan.instruction, plan.tile
    remark(gemm.id, "shape", gemm.spell(gemm.shape))
    converted = f"; {lhs} x {rhs} is widened to it" if {lhs.type, rhs.codes.type} != {instruction.operand} else ""
    kind = f"{instruction.name}, on {instruction.operand} with {instruction.accumulator} sums"
    remark(gemm.id, "instruction", kind + converted)
    used = f"{instruction.registers_for(plan.tile, rhs)} of {instruction.registers} registers"
    remark(gemm.id, "registers", f"{rows}x{columns} in {used}: {why}")
