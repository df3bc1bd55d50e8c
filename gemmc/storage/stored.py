"""What every stored format shares: its version, and arrays that load without the library that defines their dtype.

A change to what a pickle or a tuning result holds needs a new version, a migration from each earlier one, and a
sample in `tests/stored/`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..arrays.conversion import Array
from ..arrays.dtypes import dtype_name, numpy_dtype
from ..passes.core.errors import Error

FORMAT = 2

State = dict[str, Any]


class NewerFormat(Error):
    """What a later release stored."""


@contextmanager
def reading(state: Any, what: str) -> Iterator[None]:
    """Checks the version, and names `what` if the body finds the state damaged."""
    version = state.get("format") if isinstance(state, dict) else None
    if type(version) is not int or version < 1:
        raise Error(f"{what} is damaged: it has no format version")
    if version > FORMAT:
        raise NewerFormat(f"{what} has format version {version}, and this gemmc reads up to {FORMAT}; upgrade gemmc")
    try:
        yield
    except (Error, LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise Error(f"{what} is damaged: {error if isinstance(error, Error) else repr(error)}") from None


def store_array(array: Array) -> tuple[str, Array]:
    return dtype_name(array.dtype), array.view(f"u{array.itemsize}")


def load_array(stored: tuple[str, Array]) -> Array:
    dtype, bits = stored
    return np.require(bits.view(numpy_dtype(dtype)), requirements=("C", "A"))
