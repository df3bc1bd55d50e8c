"""`expand-math` for a GPU. AMD and NVIDIA convert 16-bit floats themselves; OpenCL need not even have such types.

%y = math.erf %x                         ->   a clamp, two polynomials and a division
%h = arith.truncf %y to f16              ->   on OpenCL, integer rounding
%q = arith.extsi (arith.trunci to i4)    ->   two shifts, since SPIR-V has no such integer
"""

from ..ir.base import Pass
from ..ir.mlir import arith, before, find_all, ir, replace, users
from ..ir.scalars import WIDENINGS, constant, convert, integer_type, is_sub_byte
from ..vector.expand_math import expand_math
from ..vector.soft_float import conversion_in_integers
from .ir.attributes import gpu_of


class ExpandKernelMath(Pass):
    """Expand what a GPU has no instruction for."""

    def run(self, module: ir.Module) -> None:
        gpu, resizings = gpu_of(module), find_all(module, arith.TruncIOp, arith.ExtSIOp, arith.ExtUIOp)
        for op in [op for op in resizings if is_sub_byte(op.result)]:
            for widening in [each for each in users(op.result) if isinstance(each, WIDENINGS)]:
                with before(widening):
                    stored = convert(op.operands[0], integer_type(32), isinstance(op, arith.ExtUIOp))
                    replace(widening, [_from_low_bits(stored, widening)])
        expand_math(module, conversion_in_integers if gpu.family == "opencl" else lambda *_: None)


def _from_low_bits(stored: ir.Value, widening: ir.OpView) -> ir.Value:
    i32, is_unsigned = integer_type(32), isinstance(widening, arith.ExtUIOp | arith.UIToFPOp)
    spare = constant(i32, 32 - widening.operands[0].type.width)
    top = arith.shli(stored, spare)
    code = (arith.shrui if is_unsigned else arith.shrsi)(top, spare)
    is_narrower = isinstance(widening.result.type, ir.IntegerType) and widening.result.type.width < 32
    return arith.trunci(widening.result.type, code) if is_narrower else convert(code, widening.result.type)
