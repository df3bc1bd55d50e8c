"""What lies between the products of a transformer's block. They serve `gemmc.torch`, and are not public."""

from collections.abc import Sequence

import numpy as np

from ..graph.values import Value
from ..passes.core.sizes import factors
from .elementwise import cast
from .operands import constant
from .views import reshape


def rms_norm(x: Value, weight: Value, epsilon: float) -> Value:
    """Divides each row of a matrix by its root mean square, and multiplies it by `weight`."""
    spread = _mean(x, of_squares=True) + epsilon
    return x * Value(spread.shape, x.dtype, "rsqrt", (spread,)) * weight


def layer_norm(x: Value, weight: Value, bias: Value, epsilon: float) -> Value:
    return rms_norm(x - _mean(x, of_squares=False), weight, epsilon) + bias


def rotate(values: Sequence[Value], cos: Value, sin: Value) -> list[Value]:
    """Applies the rotary embedding by `[M, D]` angles to each `[M, heads, D]`, pairing element i with i + D/2.

    Both halves of the result are a sum of the two halves of the head, so that one pass writes all of it.
    """
    rows, dtype = cos.shape[0], cos.dtype
    cos, sin = (reshape(each, (rows, 1, 2, -1)) for each in (cos, sin))
    first, second = (cast(constant(each.reshape(2, 1)), dtype) for each in np.eye(2, dtype=np.int8))
    of_low, of_high = cos * first + sin * second, cos * second - sin * first

    def rotated(x: Value) -> Value:
        pairs = reshape(x, (*x.shape[:2], 2, -1))
        shape = *x.shape[:2], 1, pairs.shape[3]
        low, high = (Value(shape, x.dtype, "rows", (pairs,), (half,)) for half in (0, 1))
        return reshape(low * of_low + high * of_high, x.shape)

    return list(map(rotated, values))


def _mean(x: Value, of_squares: bool) -> Value:
    rows, width = x.shape
    return Value((rows, 1), x.dtype, "row_sums", (x,), (of_squares,)) * (1 / factors(width)[0])
