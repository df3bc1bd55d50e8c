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
from .support.gemm import DECODE, Gemm
from .support.mlir import arith, before, body_of, ir, mark, refuse, replace, users
from .support.structured import convert, element_of, empty, generic


@dataclass(frozen=True)
class DecodeActivations(Pass):
    """Widen activations that the chosen instruction cannot multiply as they are stored."""

    def run(self, module: ir.Module) -> None:
        for gemm in Gemm.all_in(module):
            with before(gemm.contraction):
                _decode(gemm, ir.Type.parse(gemm.require_plan().instruction.operand))


def _decode(gemm: Gemm, wanted: ir.Type) -> None:
    activations, scalar = gemm.contraction.operands[0], body_of(gemm.contraction).arguments[0]
    if element_of(activations) == wanted:
        return
    extensions = users(scalar)
    if not all(isinstance(op, arith.ExtFOp) and op.result.type == wanted for op in extensions):
        raise refuse(gemm.contraction, f"does not extend its activations to {wanted}; run normalize-contractions first")
    m, _, k = gemm.extents()
    identity = ir.AffineMap.get_identity(2)
    decode = generic([activations], [empty([m, k], wanted)], [identity] * 2, lambda item, _: [convert(item, wanted)])
    gemm.contraction.operands[0] = mark(decode, DECODE).result
    scalar.set_type(wanted)
    for op in extensions:
        replace(op, [scalar])
