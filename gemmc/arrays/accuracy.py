"""How the commands and the autotuner judge a result."""

import math

import numpy as np

from .conversion import Array

# In relative Frobenius error: a few roundings to the dtype, or f32 sums taken in another order.
TOLERANCES = {"f32": 1e-5, "bf16": 5e-3, "f16": 1e-3}
_ROUNDING = {"f32": 2**-24, "bf16": 2**-8, "f16": 2**-11}


def summation_error(dtype: str, terms: int) -> float:
    """Returns the largest relative error to expect from adding that many random terms one after another."""
    return _ROUNDING[dtype] * math.sqrt(terms)


def relative_error(actual: Array, expected: Array) -> float:
    """Returns the relative L2 error. It is infinite unless both have their infinities and NaNs in the same places."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if actual.shape != expected.shape or not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    difference, size = (float(np.linalg.norm(x)) for x in (actual[finite] - expected[finite], expected[finite]))
    return math.inf if not math.isfinite(difference) or (difference and not size) else difference / (size or 1)
