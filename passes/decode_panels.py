"""For many rows, decodes compressed weights once into a buffer, rather than again in every row tile.

    %y = gemm(%x, %codes)

    %y = scf.if (rows < 48) {
      gemm(%x, %codes)
    } else {
      %wide = linalg.generic {gemmc.decode} ins(%codes : tensor<4x96x64x1xi32>) -> tensor<4x384x64x2xbf16>
      gemm(%x, %wide)
    }

The later tiling passes sink the decode to one panel, so the buffer stays in cache. Only the codes
are widened: scales still apply to the sums, and both branches give the same numbers. A matrix
unit reads its operands from memory, so for one the weights are always decoded this way.
"""

from dataclasses import dataclass

from .support import blocking
from .support.annotations import target_of
from .support.base import Pass, option, remark
from .support.formats import Format
from .support.gemm import DECODE, Gemm, K, N, Plan, formats_of
from .support.groups import Group
from .support.index import Index, dims
from .support.layout import PackedLayout, nibble_shift
from .support.mlir import arith, before, erase_dead_ops, ir, linalg, mark, replace
from .support.scalars import type_of, widen
from .support.structured import Blocked, empty, generic, indexing_maps, projection
from .support.target import Target


@dataclass(frozen=True)
class DecodePanels(Pass):
    """Decode quantized weights a panel at a time, where enough rows will reuse the panel."""

    needs_target = True

    from_rows: int | None = option("the fewest rows of a thread's block for which to do so")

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
                when = "for tiles, into L1," if on_tiles else f"in registers, and from {least} rows a thread"
                remark(gemm.id, "decoding", f"{when} once for each panel")
                with before(gemm.contraction):
                    _read_decoded(gemm)
        erase_dead_ops(module)

    def _from_rows(self, gemm: Gemm, target: Target) -> int | None:
        plan, weights = gemm.require_plan(), formats_of(gemm.contraction)[1]
        if plan.instruction.on_tiles:
            return 1
        steps = plan.instruction.decode_steps(weights)
        cost = blocking.decode_cost(plan.instruction, weights, target.decode_cost)
        return self.from_rows or blocking.rows_to_decode_panels(steps, cost, plan.tile[0])


def _needs_decoding(gemm: Gemm) -> bool:
    instruction = gemm.require_plan().instruction
    is_narrow = instruction.decode_steps(formats_of(gemm.contraction)[1])
    return bool(gemm.layout and is_narrow and (instruction.on_tiles or not gemm.rhs_decode))


def _read_decoded(gemm: Gemm) -> None:
    (lhs, codes, start), (lhs_map, _, sums_map) = gemm.contraction.operands, indexing_maps(gemm.contraction)
    plan, (activations, weights) = gemm.require_plan(), formats_of(gemm.contraction)
    layout = PackedLayout(plan.tile[1], plan.instruction.group)
    operands, maps = [lhs, _decode(codes, weights, plan), start], [lhs_map, layout.map(3, N, K), sums_map]
    wide = plan.instruction.decoded(weights)
    if wide.name == "u8" and (activations.name, "s8") in plan.instruction.accepts:
        wide = wide.flipped  # a nibble is the same byte in either
    rebuilt = gemm.rebuild(operands, maps, (activations, wide))
    _without_decoding(plan, weights, wide, bool(gemm.block)).attach_to(rebuilt)
    replace(gemm.contraction, rebuilt.results)


def _without_decoding(plan: Plan, weights: Format, wide: Format, is_blocked: bool) -> Plan:
    """A tile that gave up rows to have registers for decoding gets them back."""
    instruction, (rows, columns) = plan.instruction, plan.tile
    for listed in (tile for tile in instruction.tiles if tile[1] == columns and tile[0] <= blocking.MAX_UNPADDED_ROWS):
        if rows == instruction.tallest(listed, weights, is_blocked)[0]:
            return Plan(instruction, instruction.tallest(listed, wide, is_blocked))
    return plan


def _decode(codes: ir.Value, format: Format, plan: Plan) -> ir.Value:
    instruction = plan.instruction
    steps = PackedLayout.for_weights(format, instruction, plan.tile[1]).group // instruction.group

    def body(stored: ir.Value, wide: ir.Value) -> list[ir.Value]:
        if format.bits == 4:
            k = Index(linalg.IndexOp(1).result) * instruction.group + linalg.IndexOp(3).result
            stored = arith.shrui(stored, nibble_shift(k, instruction))
        return [widen(stored, format, wide.type)]

    panels, depth, columns, _ = dims(codes)
    buffer = empty([panels, depth * steps, columns, instruction.group], type_of(instruction.decoded(format)))
    maps = [projection(4, [0, Blocked(1, steps), 2, None if format.bits == 4 else 3]), ir.AffineMap.get_identity(4)]
    decode = mark(generic([codes], [buffer], maps, body), DECODE)
    plan.attach_to(decode)
    return decode.result
