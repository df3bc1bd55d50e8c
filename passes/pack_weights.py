"""Lays the weights out as the micro-kernel reads them: N padded to whole panels, K in groups.

    %sums = linalg.generic ins(%x, %w : tensor<19x7xbf16>) -> tensor<?x19xf32>

    %packed = linalg.generic {gemmc.decode} ins(%w) outs(%zeros : tensor<1x4x32x2xbf16>)
    %padded = linalg.generic ins(%x, %packed) -> tensor<?x32xf32>
    %sums   = tensor.extract_slice %padded [0, 0] [%m, 19]

Both ops index `%packed` by `(n floordiv 32, k floordiv 2, n mod 32, k mod 2)`, so the loops stay
(m, n, k). Constant weights are packed once (`hoist-constants`); others a block at a time.

4-bit codes are first gathered eight to a word. A rescale's scales are cut into the same panels.
"""

from dataclasses import dataclass

from .support.base import Pass
from .support.formats import FORMATS
from .support.gemm import DECODE, Gemm, K, N, Plan, formats_of
from .support.index import Index, Span, dim
from .support.layout import NIBBLES, WORD_BITS, PackedLayout, nibble_shift
from .support.mlir import arith, before, erase_dead_ops, integer_type, ir, linalg, mark, refuse, replace
from .support.scalars import element_of, widen
from .support.structured import (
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


@dataclass(frozen=True)
class PackWeights(Pass):
    """Pack each contraction's weights for its instruction and register tile."""

    def run(self, module: ir.Module) -> None:
        for gemm in Gemm.all_in(module):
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
    (m, n, k), (lhs, weights, init) = gemm.extents(), gemm.contraction.operands
    lhs_map, weights_map, sums_map = indexing_maps(gemm.contraction)
    is_k_last = axes_of(weights_map) == [N, K]
    is_aligned = is_k_last and k.is_multiple_of(layout.group) and (gemm.block or 0) % layout.group == 0
    if (layout.in_words or gemm.block) and not is_aligned:
        raise refuse(gemm.contraction, f"needs N x K weights in whole steps of {layout.group}; run factor-scales first")

    if layout.in_words:
        packed = _panels(_words(weights, plan), PackedLayout(layout.columns, 1))
    else:
        packed = mark(_panels(weights, layout, is_k_last).owner, DECODE).result
    shape = [m, n.round_up(layout.columns)]
    start = zeros(empty([dim(init, 0), *shape] if gemm.block else shape, element_of(init)))
    sums = gemm.rebuild([lhs, packed, start], [lhs_map, layout.map(3, N, K), sums_map], formats).result
    if gemm.rescale:
        sums = _rescale_panels(gemm.rescale, sums, zeros(empty(shape, element_of(gemm.init))), layout.columns)
    replace(gemm.summing, [extract(sums, [Span.whole(m), Span.whole(n)])])


def _panels(matrix: ir.Value, layout: PackedLayout, is_k_last: bool = True) -> ir.Value:
    axes = [0, 1] if is_k_last else [1, 0]
    n, k = (dim(matrix, axis) for axis in axes)
    buffer = empty(
        [n.ceildiv(layout.columns), k.ceildiv(layout.group), layout.columns, layout.group], element_of(matrix)
    )
    if not (n.is_multiple_of(layout.columns) and k.is_multiple_of(layout.group)):
        buffer = zeros(buffer)
    return generic([matrix], [buffer], [projection(2, axes), layout.map(2, 0, 1)], lambda item, _: [item]).result


def _words(codes: ir.Value, plan: Plan) -> ir.Value:
    def body(code: ir.Value, word: ir.Value) -> list[ir.Value]:
        shift = nibble_shift(Index(linalg.IndexOp(1).result), plan.instruction)
        return [arith.addi(word, arith.shli(widen(code, FORMATS["u4"], word.type), shift))]

    start = zeros(empty([dim(codes, 0), dim(codes, 1) // NIBBLES], integer_type(WORD_BITS)))
    return generic(
        [codes], [start], [projection(2, [0, 1]), projection(2, [0, Blocked(1, NIBBLES)])], body, reduced=1
    ).result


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
