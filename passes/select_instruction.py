"""Chooses each contraction's instruction and register tile, and notes them on it.

linalg.generic ins(%x, %w : tensor<?x768xbf16>, tensor<3072x768xbf16>)

linalg.generic {gemmc.plan = {instruction = "vdpbf16ps.512", tile = [6, 64]}} ins(%x, %w)
"""

from dataclasses import dataclass

from .support import blocking
from .support.annotations import target_of
from .support.base import Pass, option, remark
from .support.errors import Error
from .support.gemm import Gemm, Plan
from .support.instructions import Instruction, Tile
from .support.mlir import DYNAMIC, ir, refuse
from .support.structured import element_of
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
            lhs, rhs, sums = (str(element_of(operand)) for operand in gemm.contraction.operands)
            (m, n), k = gemm.contraction.result.type.shape, gemm.contraction.operands[0].type.shape[1]
            instruction = target.instruction_for(lhs, rhs)
            if instruction is None or sums != instruction.accumulator:
                raise refuse(
                    gemm.contraction, f"sums {lhs} x {rhs} in {sums}; {target.name} has no instruction for that"
                )
            if DYNAMIC in (n, k):
                raise refuse(gemm.contraction, "has a dynamic N or K; both must be static")
            if gemm.layout:
                raise refuse(gemm.contraction, "already has packed weights")

            tiles = self._candidates(instruction, target, rows_are_padded=lhs != instruction.operand)
            decode_cost = target.decode_cost if rhs != instruction.operand else 0
            rows = None if m == DYNAMIC else m
            tile = blocking.register_tile(instruction, tiles, rows, n, target.threads, decode_cost)
            Plan(instruction, tile).attach_to(gemm.contraction)

            converted = f"; {lhs} x {rhs} is widened to it" if {lhs, rhs} != {instruction.operand} else ""
            why = "as asked" if self.mr or self.nr else f"the least padding and loads for N = {n}"
            remark(gemm.id, "shape", f"M = {'dynamic' if rows is None else rows}, N = {n}, K = {k}")
            remark(gemm.id, "instruction", f"{instruction.name}, on {instruction.operand} with {sums} sums{converted}")
            used = f"{instruction.registers_for(tile)} of {target.registers} registers"
            remark(gemm.id, "registers", f"{tile[0]}x{tile[1]} in {used}: {why}")

    def _candidates(self, instruction: Instruction, target: Target, rows_are_padded: bool) -> list[Tile]:
        if self.nr and self.nr % instruction.lanes:
            raise Error(
                f"the register tile's {self.nr} columns must be a multiple of {instruction.lanes}, "
                f"the lanes of {instruction.name}"
            )
        usable = [tile for tile in instruction.tiles if rows_are_padded or tile[0] <= blocking.MAX_UNPADDED_ROWS]
        tiles = [(self.mr or rows, self.nr or columns) for rows, columns in usable]
        fitting = [tile for tile in tiles if instruction.registers_for(tile) <= target.registers]
        if not fitting:
            rows, columns = smallest = min(tiles, key=instruction.registers_for)
            raise Error(
                f"a {rows}x{columns} register tile needs {instruction.registers_for(smallest)} vector registers, "
                f"and {target.name} has {target.registers}; try {instruction.tiles[0]}"
            )
        return fitting
