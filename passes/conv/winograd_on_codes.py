"""Gives a 3x3 convolution of 8-bit codes Winograd's form, on a CPU that multiplies those in 16 bits anyway.

    %sums = gemmc.gemm(windows(%x), %w : tensor<64x288xi8>)

    %u    = linalg.generic { sums and differences of %w's taps, never halved } -> tensor<64x512xi16>
    %four = gemmc.gemm(windows(%x) {winograd} : tensor<?x512xi16>, %u)
    %sums = %four >> 2

A sum of four pixels or of nine taps fits in 16 bits, so the sums are exactly those of the plain form. Whatever
`factor-scales` has done about scales and zero points therefore stands.
"""

from dataclasses import replace

from ..core import winograd
from ..dialect.base import K, N
from ..dialect.gemm import Gemm, emit_product
from ..ir import mlir
from ..ir.annotations import target_of
from ..ir.base import Pass, erase_dead_ops
from ..ir.generics import Read, elementwise
from ..ir.mlir import arith, before, functions, ir, refuse
from ..ir.ordering import constant_values
from ..ir.reshapes import cast_tensor
from ..ir.scalars import constant
from ..ir.shapes import Shapes
from ..ir.windows import Windows
from ..machine import blocking
from ..machine.encodings import Encoding
from ..machine.formats import FORMATS
from ..machine.target import Target
from .choose_winograd import sums_of_taps

_S16, _S32 = FORMATS["s16"], FORMATS["s32"]


class WinogradOnCodes(Pass, needs_target=True):
    """Rewrite each wide 3x3 convolution of 8-bit integers in Winograd's form, if there is no dot of bytes."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            if not any(Windows.of(gemm.lhs.owner) for gemm in Gemm.all_in(function)):
                continue
            shapes, constants = Shapes(function), constant_values(function)
            for gemm in Gemm.all_in(function):
                if gemm.epilogue:
                    raise refuse(gemm.op, "is fused already; this pass runs between factor-scales and fuse")
                windows = Windows.of(gemm.lhs.owner)
                if windows and gemm.rhs in constants and _gains(gemm, windows, target_of(module)):
                    with before(gemm.op), gemm.op.location:
                        mlir.replace(gemm.op, [_rewritten(gemm, windows, shapes)])
            erase_dead_ops(module)


def _gains(gemm: Gemm, windows: Windows, target: Target) -> bool:
    (pixels, filters, depth), pixel, tap = gemm.shape, gemm.activations, gemm.encoding
    is_plain = winograd.takes(windows.slides) and not (gemm.is_batched or gemm.block or tap.table)
    if not is_plain or gemm.loops.rhs != (N, K) or not {pixel.name, tap.codes.name} <= {"u8", "s8"}:
        return False
    instruction = target.instruction_for(pixel, tap)
    # Each of the 16 products must start a group of K.
    is_wide = instruction is not None and instruction.operand == _S16.type and windows.channels % instruction.group == 0
    most = (depth or 0) * pixel.magnitude * tap.codes.magnitude
    return is_wide and 4 * most <= _S32.high and blocking.gains_by_winograd(pixels, windows.channels, filters or 0)


def _rewritten(gemm: Gemm, windows: Windows, shapes: Shapes) -> ir.Value:
    rows = replace(windows, is_winograd=True).whole(shapes)
    weights = sums_of_taps(gemm.rhs, gemm.encoding.codes, windows.channels, shapes)
    (m, _), (n, k) = shapes.of(rows), shapes.of(weights)
    kinds = {"activations": _S16, "encoding": Encoding(_S16), "accumulator": _S32}
    fourfold = emit_product(shapes, [rows, weights], gemm.loops, (m, n, k), id=gemm.id, **kinds)
    reads = {"sums": Read(fourfold, [0, 1], _S32, "s32")}
    sums = elementwise(shapes, (m, n), _S32, reads, lambda sums: arith.shrsi(sums, constant(sums.type, 2)))
    return shapes.record(cast_tensor(sums, gemm.outputs[0].type), (m, n))
