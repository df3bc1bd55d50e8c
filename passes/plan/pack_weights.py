"""Lays the weights out as the micro-kernel reads them: N padded to whole panels, K in groups.

    %sums = linalg.generic ins(%x, %w : tensor<19x7xbf16>) -> tensor<?x19xf32>

    %packed = linalg.generic {gemmc.decode} ins(%w) outs(%zeros : tensor<1x4x32x2xbf16>)
    %padded = linalg.generic ins(%x, %packed) -> tensor<?x32xf32>
    %sums   = tensor.extract_slice %padded [0, 0] [%m, 19]

Both ops index `%packed` by `(n floordiv 32, k floordiv 2, n mod 32, k mod 2)`, so the loops stay
(m, n, k). Constant weights are packed once (`hoist-constants`); others a block at a time.

4-bit codes are first gathered eight to a word. A rescale's scales are cut into the same panels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..dialect.gemm import Gemm, K, N, Plan, contractions, formats_of
from ..ir.base import Pass
from ..ir.index import Index, Span, dim, dims
from ..ir.layout import NIBBLES, SHIFTS, WORD_BITS, PackedLayout, nibble_position, nibble_shift
from ..ir.mlir import arith, before, erase_dead_ops, integer_type, ir, linalg, mark, refuse, replace, to_attribute
from ..ir.scalars import element_of, widen
from ..ir.structured import (
    DECODE,
    Blocked,
    axes_of,
    empty,
    extract,
    generic,
    indexing_maps,
    maps_attribute,
    projection,
    tile,
    zeros,
)
from ..machine.formats import FORMATS


@dataclass(frozen=True)
class PackWeights(Pass):
    """Pack each contraction's weights for its instruction and register tile."""

    def run(self, module: ir.Module) -> None:
        for gemm in map(Gemm, contractions(module)):
            if gemm.layout is None:
                with before(gemm.summing):
                    _pack(gemm)
        erase_dead_ops(module)


def _pack(gemm: Gemm) -> None:
    plan = gemm.require_plan()
    if not gemm.starts_at_zero:
        raise refuse(gemm.contraction, "does not start from zero; run normalize-contractions first")
    if not isinstance(gemm.contraction, linalg.GenericOp):
        raise refuse(gemm.contraction, "is a named op; run generalize first")
    formats = formats_of(gemm.contraction)
    layout = PackedLayout.for_weights(formats[1], plan.instruction, columns=plan.tile[1])
    (_, n, k), (lhs, weights, init) = gemm.extents(), gemm.contraction.operands
    lhs_map, weights_map, sums_map = indexing_maps(gemm.contraction)
    is_aligned = gemm.rhs_axes == [N, K] and k.is_multiple_of(layout.group) and (gemm.block or 0) % layout.group == 0
    if (layout.in_words or gemm.block) and not is_aligned:
        raise refuse(gemm.contraction, f"needs N x K weights in whole steps of {layout.group}; run factor-scales first")

    walked = [axis for axis in axes_of(weights_map) if axis is not None]
    *batch, n_loop, k_loop = loops = sorted(walked)
    if layout.in_words:
        packed = _panels(_words(weights, plan), PackedLayout(layout.columns, 1))
    else:
        packed = mark(_panels(weights, layout, list(map(loops.index, walked))).owner, DECODE).result
    start = zeros(empty([*dims(init)[:-1], n.round_up(layout.columns)], element_of(init)))
    maps = [lhs_map, layout.map(lhs_map.n_dims, n_loop, k_loop, batch), sums_map]
    sums = gemm.rebuild([lhs, packed, start], maps, formats).result
    if gemm.rescale:
        sums = _rescale_panels(gemm.rescale, sums, zeros(empty(dims(start)[1:], element_of(gemm.init))), layout.columns)
    replace(gemm.summing, [extract(sums, list(map(Span.whole, [*dims(sums)[:-1], n])))])


def _panels(matrices: ir.Value, layout: PackedLayout, axes: Sequence[int] = (0, 1)) -> ir.Value:
    """`axes` has the loop of each axis, of the loops (b..., n, k)."""
    rank = len(axes)
    *batch, n, k = (dim(matrices, axes.index(loop)) for loop in range(rank))
    shape = [*batch, n.ceildiv(layout.columns), k.ceildiv(layout.group), layout.columns, layout.group]
    buffer = empty(shape, element_of(matrices))
    if not (n.is_multiple_of(layout.columns) and k.is_multiple_of(layout.group)):
        buffer = zeros(buffer)
    maps = [projection(rank, axes), layout.map(rank, rank - 2, rank - 1, range(rank - 2))]
    return generic([matrices], [buffer], maps, lambda item, _: [item]).result


def _words(codes: ir.Value, plan: Plan) -> ir.Value:
    def body(code: ir.Value, word: ir.Value) -> list[ir.Value]:
        shift = nibble_shift(Index(linalg.IndexOp(1).result), plan.instruction)
        return [arith.addi(word, arith.shli(widen(code, FORMATS["u4"], word.type), shift))]

    start = zeros(empty([dim(codes, 0), dim(codes, 1) // NIBBLES], integer_type(WORD_BITS)))
    op = generic([codes], [start], [projection(2, [0, 1]), projection(2, [0, Blocked(1, NIBBLES)])], body, reduced=[1])
    op.attributes[SHIFTS] = to_attribute([nibble_position(Index(k), plan.instruction).static for k in range(NIBBLES)])
    return op.result


def _rescale_panels(rescale: ir.OpView, partial: ir.Value, start: ir.Value, columns: int) -> ir.Value:
    layout, maps = PackedLayout(columns, 1), indexing_maps(rescale)
    operands = [partial, *list(rescale.inputs)[1:], start]
    for position, map in enumerate(maps[:-1]):
        if axes_of(map)[:1] == [N]:
            panel, _, column, only = layout.map(3, N, K).results
            operands[position] = _panels(operands[position], layout)
            maps[position] = ir.AffineMap.get(3, 0, [panel, map.results[1], column, only])
    padded = tile(rescale, [], dict(enumerate(operands)))
    padded.attributes["indexing_maps"] = maps_attribute(maps)
    return padded.result
