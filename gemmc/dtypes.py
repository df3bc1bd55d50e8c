"""The element types, by the names that MLIR and the interface share."""

from typing import Any

import ml_dtypes
import numpy as np

from .passes.support.errors import Error

DTYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype(np.float32),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f16": np.dtype(np.float16),
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def dtype_name(dtype: Any) -> str:
    """From one of our names, or anything that NumPy takes for a dtype."""
    if isinstance(dtype, str) and dtype in DTYPES:
        return dtype
    # NumPy reads None as float64, and "u8" as eight bytes.
    if dtype is not None and dtype not in ("u8", "s8", "s32"):
        try:
            dtype = np.dtype(dtype).newbyteorder("=")
        except (TypeError, ValueError, SyntaxError):
            dtype = f"{dtype!r:.60}"
    if dtype not in _NAMES:
        raise Error(
            f"the dtype {dtype} is not supported; use {', '.join(DTYPES)}, converting with .astype() if need be"
        )
    return _NAMES[dtype]


def promote(*dtypes: str) -> str:
    """The narrowest type that holds them all."""
    return dtypes[0] if len(set(dtypes)) == 1 else "f32"
