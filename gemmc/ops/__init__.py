"""The operations of a graph. Each takes graph values, or arrays, which it copies as constants.

Arithmetic is in f32. A value is rounded to its dtype only where it is an output, an operand of a
matrix product or a convolution, or the result of `cast`.
"""

from . import operators  # noqa: F401 - which defines `+` and the rest
from .convolutions import conv, conv_transpose
from .elementwise import (
    cast,
    clamp,
    dequantize,
    gelu,
    hardsigmoid,
    hardswish,
    leaky_relu,
    quantize,
    relu,
    sigmoid,
    silu,
    tanh,
)
from .products import linear, matmul
from .recurrent import lstm
from .views import reshape, transpose

__all__ = [
    "cast",
    "clamp",
    "conv",
    "conv_transpose",
    "dequantize",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "leaky_relu",
    "linear",
    "lstm",
    "matmul",
    "quantize",
    "relu",
    "reshape",
    "sigmoid",
    "silu",
    "tanh",
    "transpose",
]
