"""The element types, by the names that MLIR and the interface share."""

import functools
from typing import Any

import numpy as np

from .passes.support.errors import Error

_NUMPY_NAMES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
_NAMES = {theirs: ours for ours, theirs in _NUMPY_NAMES.items()}
DTYPES = tuple(_NUMPY_NAMES)


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bf16":
        import ml_dtypes  # only now: importing it can take longer than a compile

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(_NUMPY_NAMES[name])


def dtype_name(dtype: Any) -> str:
    """From one of our names, or anything that NumPy takes for a dtype."""
    if isinstance(dtype, str) and dtype in (*DTYPES, *_NAMES):
        return _NAMES.get(dtype, dtype)
    # NumPy reads None as float64, and "u8" as eight bytes.
    is_misread = dtype is None or (isinstance(dtype, str) and dtype in ("u8", "s8", "s32"))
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
    """The narrowest type that holds them all."""
    return dtypes[0] if len(set(dtypes)) == 1 else "f32"
