"""Makes each convolution a contraction whose left operand is gathered.

    %padded = tensor.pad %x
    %y = linalg.conv_2d_nhwc_fhwc ins(%padded, %w : tensor<?x10x10x8xf32>, tensor<16x3x3x8xf32>)

    %rows = linalg.generic {gemmc.windows = {...}} ins(%x) -> tensor<?x72xf32>
    %y    = linalg.generic (m, n, k) ins(%rows, collapse_shape %w) -> tensor<?x16xf32>

From here on it is a GEMM like any other, and groups are its batch. The tiling passes sink the gather to a block of
rows, so neither the padded image nor the whole matrix is ever stored. If each window is one pixel, the image is that
matrix already.
"""

from ..core.geometry import Slide
from ..core.sizes import product
from ..ir.base import Pass, erase_dead_ops
from ..ir.mlir import before, functions, ir, refuse
from ..ir.scalars import type_of
from ..ir.shapes import Shapes
from ..ir.structured import projection, zeros
from ..ir.sums import contract
from ..ir.windows import Windows
from .convolution import Convolution, convolutions, read_convolution


class GatherWindows(Pass):
    """Rewrite each convolution as a matrix of its image's windows, times its weights."""

    def run(self, module: ir.Module) -> None:
        for function in filter(convolutions, functions(module)):
            shapes = Shapes(function)
            for op in convolutions(function):
                with before(op):
                    _gather(read_convolution(op, shapes), shapes)
        erase_dead_ops(module)


def _gather(convolution: Convolution, shapes: Shapes) -> None:
    if convolution.is_transposed:
        raise refuse(convolution.op, "is a transposed convolution; run split-transposed first")
    image, slides = convolution.image(), tuple(convolution.slides)
    if convolution.groups == 1 and all(slide._replace(dilation=1) == Slide(1) for slide in slides):
        rows = shapes.reshape(image, (product(shapes.of(image)[:-1]), convolution.channels))
    else:
        rows = Windows(image, slides, convolution.groups, convolution.formats[0].is_unsigned).whole(shapes)
    convolution.replace_with(multiply_rows(convolution, rows, convolution.weights()))


def multiply_rows(convolution: Convolution, rows: ir.Value, weights: ir.Value) -> ir.Value:
    """Multiplies `[M, K]` by `[N, K]`, or does so for each group, which then has a part of N."""
    *groups, m, k = (shapes := convolution.shapes).of(rows)
    *batch, m_loop, n_loop, k_loop = range(len(groups) + 3)
    n = weights.type.shape[0] // convolution.groups
    start = zeros(shapes.empty((m, *groups, n), type_of(convolution.accumulator)))
    axes = [*batch, m_loop, k_loop], [*batch, n_loop, k_loop], [m_loop, *batch, n_loop]
    maps = [projection(k_loop + 1, each) for each in axes]
    op = contract([rows, shapes.reshape(weights, (*groups, n, k)), start], maps, convolution.formats)
    return shapes.record(op.result, (m, *groups, n))
