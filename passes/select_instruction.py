"""Chooses each contraction's instruction and register tile, and notes them on it.

linalg.generic ins(%x, %w : tensor<?x768xbf16>, tensor<3072x768xbf16>)

linalg.generic {gemmc.plan = {instruction = "vdpbf16ps.512", tile = [6, 64]}} ins(%x, %w)
"""

from dataclasses import dataclass
from functools import partial

from .support import blocking
from .support.annotations import target_of
from .support.base import Pass, option, remark
from .support.errors import Error
from .support.formats import Format
from .support.gemm import Gemm, Plan, formats_of
from .support.instruction import Instruction, Tile
from .support.mlir import DYNAMIC, ir, refuse
from .support.scalars import element_of
from .support.target import Target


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
            (m, n), k = gemm.init.type.shape, gemm.contraction.operands[0].type.shape[1]
            instruction = target.instruction_for(lhs.name, rhs.name)
            if instruction is None or sums != instruction.accumulator:
                hint = "; run factor-scales first" if lhs.is_integer and rhs.is_integer else ""
                raise refuse(
                    gemm.contraction, f"sums {lhs} x {rhs} in {sums}; {target.name} has no instruction for that{hint}"
                )
            if DYNAMIC in (n, k):
                raise refuse(gemm.contraction, "has a dynamic N or K; both must be static")
            if gemm.layout:
                raise refuse(gemm.contraction, "already has packed weights")

            tiles = self._candidates(instruction, target, (lhs, rhs), is_blocked=bool(gemm.block))
            extra_slots = partial(blocking.quantized_slots, instruction, rhs, target.decode_cost, gemm.block)
            rows = None if m == DYNAMIC else m
            tile = blocking.register_tile(instruction, tiles, rows, n, target.threads, extra_slots)
            Plan(instruction, tile).attach_to(gemm.contraction)

            converted = f"; {lhs} x {rhs} is widened to it" if {lhs.type, rhs.type} != {instruction.operand} else ""
            why = "as asked" if self.mr or self.nr else f"the least padding and loads for N = {n}"
            remark(gemm.id, "shape", f"M = {'dynamic' if rows is None else rows}, N = {n}, K = {k}")
            remark(gemm.id, "instruction", f"{instruction.name}, on {instruction.operand} with {sums} sums{converted}")
            used = f"{instruction.registers_for(tile, rhs)} of {instruction.registers} registers"
            remark(gemm.id, "registers", f"{tile[0]}x{tile[1]} in {used}: {why}")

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
