"""For many rows, decodes compressed weights once into a buffer, rather than again in every row tile.

    gemmc.gemm(%x, %codes)

    scf.if (rows < 48) {
      gemmc.gemm(%x, %codes)
    } else {
      gemmc.gemm(%x, %codes) {panels = {codes = "bf16", layout = [64, 2, 0]}}
    }

`tile-registers` emits the decoding, for one panel, so the buffer stays in cache. For an instruction that reads its
operands from memory, the weights are always decoded this way.

A panel of f32 takes in the scales of its blocks too, and then needs no rescale. Narrower operands
would round them, so there only the codes are widened, and scales still apply to the sums.
"""

from collections.abc import Sequence
from typing import Any

from ..dialect.base import M
from ..dialect.gemm import Gemm
from ..dialect.groups import Group
from ..ir.annotations import target_of
from ..ir.base import Pass, erase_dead_ops, option, remark
from ..ir.mlir import before, ir
from ..ir.scalars import constant
from ..ir.structured import axes_of
from ..machine import blocking
from ..machine.choices import Plan
from ..machine.target import Target


class DecodePanels(Pass, needs_target=True):
    """Decode quantized weights a panel at a time, where enough rows will reuse the panel."""

    from_rows: int | None = option("the fewest rows of a thread's block for which to do so", least=1)

    def run(self, module: ir.Module) -> None:
        target = target_of(module)
        for group in Group.all_in(module):
            wanted = {gemm.id: self._from_rows(gemm, target) for gemm in group.members if _needs_decoding(gemm)}
            # A group has one branch, so that its code does not double with each member.
            least = min((rows for rows in wanted.values() if rows is not None), default=None)
            with before(group.last):
                many_rows = None if least is None else group.split_rows(least - 1)[1]
            for gemm in (gemm for gemm in (many_rows or group).members if gemm.id in wanted):
                if not many_rows or not wanted[gemm.id]:
                    remark(gemm.id, "decoding", "in registers")
                    continue
                on_tiles = gemm.require_plan().instruction.on_tiles
                when = "for tiles," if on_tiles else f"in registers, and from {least} rows a thread"
                remark(gemm.id, "decoding", f"{when} once for each panel")
                _decode_panels(gemm)
        erase_dead_ops(module)

    def _from_rows(self, gemm: Gemm, target: Target) -> int | None:
        plan = gemm.require_plan()
        if not plan.instruction.decodes_in_registers:
            return 1
        rule = blocking.rows_to_decode_panels(plan.instruction, gemm.encoding, target.decode_cost, plan.tile[0])
        return self.from_rows or rule


def _needs_decoding(gemm: Gemm) -> bool:
    instruction = gemm.require_plan().instruction
    is_narrow = instruction.decode_steps(gemm.encoding) and not gemm.panels
    return bool(is_narrow and (gemm.encoding.layout or not instruction.decodes_in_registers))


def _decode_panels(gemm: Gemm) -> None:
    instruction, tile = (plan := gemm.require_plan()).instruction, plan.tile
    wide = instruction.widened(gemm.encoding)
    is_small = gemm.encoding.numbers.bits < 8
    if is_small and wide.codes.is_unsigned and instruction.takes(gemm.staged or gemm.activations, wide.flipped):
        wide = wide.flipped  # a code of under 8 bits is the same byte in either
    scales = _as_decode(gemm) if gemm.scales_weights and instruction.operand == "f32" else {}
    plan = Plan(instruction, instruction.after_decoding(tile, gemm.encoding, gemm.block, not scales))
    gemm.rewrite(plan=plan, panels=wide.packed(tile[1], instruction.group), **scales)


def _as_decode(gemm: Gemm) -> dict[str, Any]:
    """Restates the rescale for each weight. It is linear, so that is its result for a lone activation of 1."""
    has_rows = [M in axes_of(each.map) for each in gemm.parameters]

    def decode(weight: ir.Value, *own: ir.Value) -> Sequence[ir.Value]:
        assert gemm.rescale is not None
        remaining = iter(own)
        scalars = [constant(weight.type, 1) if is_sum else next(remaining) for is_sum in has_rows]
        return gemm.rescale(weight, *scalars, constant(weight.type, -0.0))

    parameters = tuple(each for each, is_sum in zip(gemm.parameters, has_rows, strict=True) if not is_sum)
    return {"decode": decode, "parameters": parameters, "rescale": None, "scales_weights": False}
