"""For many rows, decodes compressed weights once into a buffer, rather than again in every row tile.

    %y = gemm(%x, %codes)

    %y = scf.if (rows < 48) {
      gemm(%x, %codes)
    } else {
      %wide = linalg.generic {gemmc.decode} ins(%codes : tensor<4x96x64x1xi32>) -> tensor<4x384x64x2xbf16>
      gemm(%x, %wide)
    }

The later tiling passes sink the decode to one panel, so the buffer stays in cache. A matrix unit
reads its operands from memory, so for one the weights are always decoded this way.

A panel of f32 takes in the scales of its blocks too, and then needs no rescale. Narrower operands
would round them, so there only the codes are widened, and scales still apply to the sums.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..dialect.gemm import OF_WEIGHTS, Gemm, K, M, N, Plan, formats_of
from ..dialect.groups import Group
from ..ir.annotations import target_of
from ..ir.base import Pass, option, remark
from ..ir.index import Index, dims
from ..ir.layout import PackedLayout, nibble_shift
from ..ir.mlir import (
    arith,
    before,
    body_of,
    clone,
    constant,
    erase_dead_ops,
    ir,
    is_marked,
    linalg,
    mark,
    replace,
    terminator,
)
from ..ir.scalars import type_of, widen
from ..ir.structured import (
    DECODE,
    Axis,
    Blocked,
    axes_of,
    blocked,
    empty,
    generic,
    indexing_maps,
    projection,
    results_of,
)
from ..machine import blocking
from ..machine.formats import Format
from ..machine.target import Target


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
                with before(gemm.summing if _takes_in_scales(gemm) else gemm.contraction):
                    _read_decoded(gemm)
        erase_dead_ops(module)

    def _from_rows(self, gemm: Gemm, target: Target) -> int | None:
        plan, weights = gemm.require_plan(), formats_of(gemm.contraction)[1]
        if plan.instruction.on_tiles:
            return 1
        return self.from_rows or blocking.rows_to_decode_panels(
            plan.instruction, weights, target.decode_cost, plan.tile[0]
        )


def _needs_decoding(gemm: Gemm) -> bool:
    instruction = gemm.require_plan().instruction
    is_narrow = instruction.decode_steps(formats_of(gemm.contraction)[1])
    return bool(gemm.layout and is_narrow and (instruction.on_tiles or not gemm.rhs_decode))


def _read_decoded(gemm: Gemm) -> None:
    plan, (activations, weights) = gemm.require_plan(), formats_of(gemm.contraction)
    scaling = _Scaling(gemm) if _takes_in_scales(gemm) else None
    replaced = gemm.summing if scaling else gemm.contraction
    (lhs, codes, _), layout = gemm.contraction.operands, PackedLayout(plan.tile[1], plan.instruction.group)
    operands = [lhs, _decode(codes, weights, plan, scaling), replaced.outputs[0]]
    maps = [indexing_maps(gemm.contraction)[0], layout.map(3, N, K), indexing_maps(replaced)[-1]]
    wide = plan.instruction.decoded(weights)
    if wide.name == "u8" and (activations.name, "s8") in plan.instruction.accepts:
        wide = wide.flipped  # a nibble is the same byte in either
    rebuilt = gemm.rebuild(operands, maps, (activations, wide))
    _without_decoding(plan, weights, wide, bool(gemm.block), not scaling).attach_to(rebuilt)
    replace(replaced, rebuilt.results)


def _takes_in_scales(gemm: Gemm) -> bool:
    return is_marked(gemm.rescale, OF_WEIGHTS) and gemm.require_plan().instruction.operand == "f32"


class _Scaling:
    """What a rescale does to one weight. It is linear, so that is its result for a lone activation of 1."""

    def __init__(self, gemm: Gemm) -> None:
        self.rescale, self.block = gemm.summing, gemm.block or 1
        reads = list(
            zip(body_of(self.rescale).arguments, self.rescale.inputs, indexing_maps(self.rescale), strict=False)
        )
        reads = [(scalar, tensor, map) for scalar, tensor, map in reads if M not in axes_of(map)]
        self.scalars, self.tensors = [scalar for scalar, _, _ in reads], [tensor for _, tensor, _ in reads]
        self.maps = [projection(4, self._axes(results_of(map))) for _, _, map in reads]

    def _axes(self, results: list[ir.AffineExpr]) -> list[Axis]:
        """From the loops (m, n, block) to those of a decode."""
        if len(results) == 4:
            return [0, *self._axes(results[1:2]), 2, None]
        blocks = ((blocked(each) or Blocked(K, 1), isinstance(each, ir.AffineConstantExpr)) for each in results)
        return [None if is_fixed else Blocked(1, self.block * block.size) for block, is_fixed in blocks]

    def apply(self, code: ir.Value, parameters: Sequence[ir.Value]) -> ir.Value:
        partial, *inputs, total = body_of(self.rescale).arguments
        known = dict.fromkeys(inputs, constant(code.type, 1)) | dict(zip(self.scalars, parameters, strict=True))
        known |= {partial: code, total: constant(code.type, -0.0)}
        for op in list(body_of(self.rescale).operations)[:-1]:
            clone(op, known)
        return known[terminator(self.rescale).operands[0]]


def _without_decoding(plan: Plan, weights: Format, wide: Format, is_blocked: bool, stays_so: bool) -> Plan:
    """A tile that gave up rows to have registers for decoding and rescaling gets them back."""
    instruction, (rows, columns) = plan.instruction, plan.tile
    for listed in (tile for tile in instruction.tiles if tile[1] == columns and tile[0] <= blocking.MAX_UNPADDED_ROWS):
        with_totals = (False,) if stays_so else (False, True)
        if any(rows == instruction.tallest(listed, weights, is_blocked, each)[0] for each in with_totals):
            return Plan(instruction, instruction.tallest(listed, wide, is_blocked and stays_so))
    return plan


def _decode(codes: ir.Value, format: Format, plan: Plan, scaling: _Scaling | None) -> ir.Value:
    instruction = plan.instruction
    steps = PackedLayout.for_weights(format, instruction, plan.tile[1]).group // instruction.group

    def body(stored: ir.Value, *rest: ir.Value) -> list[ir.Value]:
        if format.bits == 4:
            k = Index(linalg.IndexOp(1).result) * instruction.group + linalg.IndexOp(3).result
            stored = arith.shrui(stored, nibble_shift(k, instruction))
        code = widen(stored, format, rest[-1].type)
        return [scaling.apply(code, rest[:-1]) if scaling else code]

    panels, depth, columns, _ = dims(codes)
    buffer = empty([panels, depth * steps, columns, instruction.group], type_of(instruction.decoded(format)))
    inputs, maps = [codes], [projection(4, [0, Blocked(1, steps), 2, None if format.bits == 4 else 3])]
    if scaling:
        inputs, maps = inputs + scaling.tensors, maps + scaling.maps
    decode = mark(generic(inputs, [buffer], [*maps, ir.AffineMap.get_identity(4)], body), DECODE)
    plan.attach_to(decode)
    return decode.result
