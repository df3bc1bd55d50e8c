"""Makes each convolution a contraction whose left operand is gathered.

    %padded = tensor.pad %x
    %y = linalg.conv_2d_nhwc_fhwc ins(%padded, %w : tensor<?x10x10x8xf32>, tensor<16x3x3x8xf32>)

    %rows = linalg.generic {gemmc.decode, gemmc.windows = {...}} ins(%x) -> tensor<?x72xf32>
    %y    = linalg.generic (m, n, k) ins(%rows, collapse_shape %w) -> tensor<?x16xf32>

From here on it is a GEMM like any other, and groups are its batch. The tiling passes sink the gather to a block of
rows, so neither the padded image nor the whole matrix is ever stored. If each window is one pixel, the image is that
matrix already.
"""

from dataclasses import dataclass

from ..core.geometry import Slide
from ..core.sizes import product
from ..dialect.gemm import contract_in_groups
from ..ir.base import Pass
from ..ir.mlir import before, erase_dead_ops, find_all, functions, ir, refuse, tensor
from ..ir.shapes import Shapes
from ..ir.windows import Windows
from .convolution import Convolution, convolutions


@dataclass(frozen=True)
class GatherWindows(Pass):
    """Rewrite each convolution as a matrix of its image's windows, times its weights."""

    def run(self, module: ir.Module) -> None:
        for function in filter(convolutions, functions(module)):
            shapes = Shapes(function)
            for op in convolutions(function):
                with before(op):
                    _gather(Convolution(op, shapes), shapes)
        erase_dead_ops(module)
        for op in find_all(module, tensor.PadOp):
            raise refuse(op, "is supported only on the axes that a convolution slides along, just before it")


def _gather(convolution: Convolution, shapes: Shapes) -> None:
    if convolution.is_transposed:
        raise refuse(convolution.op, "is a transposed convolution; run split-transposed first")
    image, slides = convolution.image(), tuple(convolution.slides)
    if convolution.groups == 1 and all(slide._replace(dilation=1) == Slide(1) for slide in slides):
        rows = shapes.reshape(image, (product(shapes.of(image)[:-1]), convolution.channels))
    else:
        rows = Windows(image, slides, convolution.groups, convolution.formats[0].is_unsigned).whole(shapes)
    sums = contract_in_groups(shapes, rows, convolution.weights(), convolution.formats, convolution.accumulator)
    convolution.replace_with(sums)
