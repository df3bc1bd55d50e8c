"""The element types of the interface, and their names in NumPy."""

import functools
from typing import Any

import numpy as np

from ..passes.core.errors import Error
from ..passes.core.signature import SIZE

_NUMPY_NAMES = {
    "f32": "float32",
    "bf16": "bfloat16",
    "f16": "float16",
    "fp8": "float8_e4m3fn",
    "u8": "uint8",
    "s8": "int8",
    "s32": "int32",
    "s64": "int64",
    "bool": "bool",
}
_NOT_IN_GRAPHS = {"f64": "float64", "s16": "int16", SIZE: "int8"}  # MLIR text may have the first two
_NAMES = {theirs: ours for ours, theirs in _NUMPY_NAMES.items()}
DTYPES = tuple(_NUMPY_NAMES)
FLOATS = ("f32", "bf16", "f16")  # those that arithmetic takes
CODES = ("u8", "s8", "fp8")


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name in ("bf16", "fp8"):
        import ml_dtypes  # only now: importing it can take longer than a compile

        return np.dtype(getattr(ml_dtypes, _NUMPY_NAMES[name]))
    return np.dtype((_NUMPY_NAMES | _NOT_IN_GRAPHS)[name])


def dtype_name(dtype: Any) -> str:
    """Returns gemmc's name for a dtype, given that name or anything that NumPy takes for a dtype."""
    if isinstance(dtype, str) and dtype in (*DTYPES, *_NAMES):
        return _NAMES.get(dtype, dtype)
    # NumPy reads None as float64, and "i8" as eight bytes.
    is_misread = dtype is None or (isinstance(dtype, str) and dtype in ("i8", "f8", "i4", "u4"))
    try:
        found = str(dtype) if is_misread else np.dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        found = f"{dtype!r:.60}"
    if found not in _NAMES:
        raise Error(
            f"the dtype {found} is not supported; use {', '.join(DTYPES)}, converting with .astype() if need be"
        )
    return _NAMES[found]


def promote(*dtypes: str) -> str:
    """Returns the narrowest type that holds them all."""
    return dtypes[0] if len(set(dtypes)) == 1 else "f32"
