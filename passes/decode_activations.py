"""Converts activations to the instruction's type ahead of the contraction.

    linalg.generic ins(%x : tensor<?x768xf16>, %w) { extf a, extf b, mulf, addf }

    %wide = linalg.generic {gemmc.decode} ins(%x) { extf }
    linalg.generic ins(%wide : tensor<?x768xf32>, %w) { extf b, mulf, addf }

The micro-kernel broadcasts activations one by one, so converting them there would cost an
instruction each time. The tiling passes sink this op to one block of rows. Weights are loaded as
whole vectors and stay narrow in memory, so the micro-kernel converts those itself.
"""

from dataclasses import dataclass

from .support.base import Pass
from .support.gemm import DECODE, Gemm, formats_of
from .support.mlir import before, ir, mark, replace
from .support.scalars import type_of, widen
from .support.structured import empty, generic, indexing_maps


@dataclass(frozen=True)
class DecodeActivations(Pass):
    """Widen activations that the chosen instruction cannot multiply as they are stored."""

    def run(self, module: ir.Module) -> None:
        for gemm in Gemm.all_in(module):
            with before(gemm.contraction):
                _decode(gemm)


def _decode(gemm: Gemm) -> None:
    stored, weights = formats_of(gemm.contraction)
    wanted = gemm.require_plan().instruction.decoded(stored)
    if wanted == stored:
        return
    activations, *others = gemm.contraction.operands
    (m, _, k), element = gemm.extents(), type_of(wanted)
    maps = [ir.AffineMap.get_identity(2)] * 2
    decode = generic([activations], [empty([m, k], element)], maps, lambda item, _: [widen(item, stored, element)])
    operands = [mark(decode, DECODE).result, *others]
    replace(gemm.contraction, gemm.rebuild(operands, indexing_maps(gemm.contraction), (wanted, weights)).results)
