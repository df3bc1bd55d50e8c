"""For many rows, decodes compressed weights once into a buffer, rather than again in every row tile.

    %y = gemm(%x, %codes)

    %y = scf.if (rows >= 48) {
      %wide = linalg.generic {gemmc.decode} ins(%codes : tensor<4x96x64x1xi32>) -> tensor<4x384x64x2xbf16>
      gemm(%x, %wide)
    } else {
      gemm(%x, %codes)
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
from .support.index import Index, dims
from .support.layout import PackedLayout, nibble_shift
from .support.mlir import arith, before, erase_dead_ops, ir, linalg, mark, replace
from .support.scalars import type_of, widen
from .support.structured import Blocked, empty, generic, indexing_maps, projection


@dataclass(frozen=True)
class DecodePanels(Pass):
    """Decode quantized weights a panel at a time, where enough rows will reuse the panel."""

    needs_target = True

    from_rows: int | None = option("the fewest rows of a thread's block for which to do so")

    def run(self, module: ir.Module) -> None:
        target = target_of(module)
        for gemm in Gemm.all_in(module):
            plan, weights = gemm.require_plan(), formats_of(gemm.contraction)[1]
            steps = plan.instruction.decode_steps(weights)
            if gemm.layout is None or not steps or (gemm.rhs_decode and not plan.instruction.on_tiles):
                continue
            cost = blocking.decode_cost(plan.instruction, weights, target.decode_cost)
            least = self.from_rows or blocking.rows_to_decode_panels(steps, cost, plan.tile[0])
            least = 0 if plan.instruction.on_tiles else least
            rows = gemm.extents()[0]
            if least is None or (rows.upper_bound or least) < least:
                remark(gemm.id, "decoding", "in registers")
                continue
            when = f"in registers, and from {least} rows a thread" if least else "for tiles, into L1,"
            remark(gemm.id, "decoding", f"{when} once for each panel")
            with before(gemm.last):
                many_rows = gemm.branch(Index(least).at_most(rows))[0] if rows.static is None and least else gemm
            with before(many_rows.contraction):
                _read_decoded(many_rows)
        erase_dead_ops(module)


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
