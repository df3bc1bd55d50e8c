"""The operations of a graph. Each takes graph values, or arrays, which it copies as constants.

Arithmetic is in f32. A value is rounded to its dtype only where it is an output, an operand of a
matrix product or a convolution, or the result of `cast`.
"""

from . import operators  # noqa: F401 - which defines `+` and the rest
from .attending import attention
from .convolutions import conv, conv_transpose
from .elementwise import absolute as abs
from .elementwise import (
    broadcast_to,
    cast,
    ceil,
    clamp,
    cos,
    dequantize,
    erf,
    exp,
    floor,
    gelu,
    hardsigmoid,
    hardswish,
    leaky_relu,
    log,
    maximum,
    minimum,
    quantize,
    relu,
    rint,
    rsqrt,
    sigmoid,
    silu,
    sin,
    sqrt,
    tanh,
    where,
)
from .indexing import arange, concatenate, take, update_cache
from .mixtures import chosen_linear, experts
from .pooling import avg_pool, max_pool
from .products import linear, matmul
from .recurrent import lstm
from .reductions import greatest as max
from .reductions import layer_norm, log_softmax, mean, rms_norm, softmax
from .reductions import least as min
from .reductions import total as sum
from .views import reshape, transpose

__all__ = [
    "abs",
    "arange",
    "attention",
    "avg_pool",
    "broadcast_to",
    "cast",
    "ceil",
    "chosen_linear",
    "clamp",
    "concatenate",
    "conv",
    "conv_transpose",
    "cos",
    "dequantize",
    "erf",
    "exp",
    "experts",
    "floor",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log",
    "log_softmax",
    "lstm",
    "matmul",
    "max",
    "max_pool",
    "maximum",
    "mean",
    "min",
    "minimum",
    "quantize",
    "relu",
    "reshape",
    "rint",
    "rms_norm",
    "rsqrt",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "sqrt",
    "sum",
    "take",
    "tanh",
    "transpose",
    "update_cache",
    "where",
]
