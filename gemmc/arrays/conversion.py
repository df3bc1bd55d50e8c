"""Users' arrays as NumPy arrays, with no copy where their memory can be shared."""

import ctypes
import math
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from ..passes.core.errors import Error
from ..passes.core.limits import MAX_ELEMENTS
from ..passes.core.sizes import spell
from .dtypes import numpy_dtype

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

# From dlpack.h: where the DLTensor lies in each kind of capsule, and its type code in that.
_TENSOR_OFFSET = {b"dltensor": 0, b"dltensor_versioned": 32}
_TYPE_CODE_OFFSET = 20
_UINT = 1
_UNKNOWN_TO_NUMPY = {4: "bf16", 10: "fp8"}


class _AsBits:
    """A wrapper that hands a bfloat16 or float8 tensor over as unsigned integers, since NumPy refuses those types."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.true_dtype = tensor, ""

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.tensor.__dlpack__(**options)
        name = capsule_name(capsule)
        code = ctypes.c_uint8.from_address(capsule_pointer(capsule, name) + _TENSOR_OFFSET[name] + _TYPE_CODE_OFFSET)
        if code.value in _UNKNOWN_TO_NUMPY:
            code.value, self.true_dtype = _UINT, _UNKNOWN_TO_NUMPY[code.value]
        return capsule


def as_array(value: Any, what: str) -> Array:
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if isinstance(value, type) or not hasattr(value, "__dlpack__"):
        raise Error(f"{what} must be a NumPy array or a tensor with DLPack, not {type(value).__name__}")
    if hasattr(value, "is_neg") and value.is_neg():  # PyTorch's DLPack export forgets this
        raise Error(f"{what} is a lazily negated view; pass its .resolve_neg()")
    exporter = _AsBits(value)
    try:
        array = np.from_dlpack(exporter)
    except (BufferError, RuntimeError, TypeError, ValueError, KeyError) as error:
        raise Error(f"{what} cannot be read through DLPack as a tensor on the CPU: {error}") from None
    return array.view(numpy_dtype(exporter.true_dtype)) if exporter.true_dtype else array


def as_constant(value: Any, what: str) -> Array:
    # A model's parameters ask for gradients, which a constant has no use for.
    return as_array(value.detach() if getattr(value, "requires_grad", False) is True else value, what)


def as_reals(value: Any, what: str) -> Array:
    """Converts a scale or a zero point, a number or an array of any real type, to a new array of finite f32."""
    array = np.array(as_number(value, what)) if is_number(value) else as_constant(value, what)
    if array.dtype.kind not in "iuf" and array.dtype.name not in ("bfloat16", "float8_e4m3fn"):
        raise Error(f"{what} must hold real numbers, not {array.dtype.name}")
    if not 0 < array.size <= MAX_ELEMENTS:
        raise Error(f"{what} has shape {spell(array.shape)}; it must hold from 1 to 2^40 values")
    with np.errstate(over="ignore", under="ignore"):
        array = array.astype(np.float32, order="C")
    if not np.isfinite(array).all():
        raise Error(f"{what} must be finite in f32, but it holds {array[~np.isfinite(array)].flat[0]}")
    return array


def is_number(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, np.generic) and value.dtype.name == "bfloat16")


def as_number(value: Any, what: str) -> float:
    """Checks that `value` is a number in the range of f32, and returns it rounded to f32."""
    if not is_number(value):
        raise Error(f"{what} must be a number, not {type(value).__name__}")
    if math.inf > abs(value.item() if isinstance(value, np.generic) else value) > float(np.finfo(np.float32).max):
        raise Error(f"{what} is past the range of f32")
    return float(np.float32(value))


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Returns an uninitialized array.

    Starts on a cache line, so that no vector load straddles two. NumPy promises only 16 bytes.
    """
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
