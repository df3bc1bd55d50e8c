"""Other libraries' tensors on a device, and the stream that their library is working on. See DLPack's `dlpack.h`."""

import ctypes
import math
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from ..arrays.conversion import capsule_name, capsule_pointer
from ..arrays.dtypes import numpy_dtype
from ..passes.core.errors import Error

DL_CPU, _DL_CUDA, _DL_CUDA_MANAGED = 1, 2, 13
_ON_HOST = DL_CPU, 3, 11  # the last two are page-locked
_NO_WAITING, _READ_ONLY = -1, 1
_DTYPES = {(2, 32): "f32", (4, 16): "bf16", (2, 16): "f16", (10, 8): "fp8", (1, 8): "u8", (0, 8): "s8", (0, 32): "s32"}


class _Tensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_uint64), ("device", c_int32 * 2), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
    )


class _Versioned(ctypes.Structure):
    _fields_ = ("version", c_uint32 * 2), ("owner", c_void_p * 2), ("flags", c_uint64), ("tensor", _Tensor)


class _ExchangeApi(ctypes.Structure):
    _fields_ = (
        *(("version", c_uint32 * 2), ("others", c_void_p * 5)),
        ("current_work_stream", ctypes.PYFUNCTYPE(ctypes.c_int, c_int32, c_int32, POINTER(c_void_p))),
    )


class DeviceTensor(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: str
    is_writable: bool
    capsule: Any  # which keeps the memory

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize

    def overlaps(self, other: "DeviceTensor") -> bool:
        return max(self.address, other.address) < min(self.address + self.nbytes, other.address + other.nbytes)


def device_of(value: Any) -> tuple[int, int]:
    """Returns a tensor's DLPack device. Anything else counts as on the CPU, whose checks then refuse it."""
    if isinstance(value, type) or not hasattr(value, "__dlpack_device__"):
        return DL_CPU, 0
    try:
        kind, number = map(int, value.__dlpack_device__())
    except (BufferError, RuntimeError, TypeError, ValueError):
        return DL_CPU, 0
    return (DL_CPU, 0) if kind in _ON_HOST else (_DL_CUDA if kind == _DL_CUDA_MANAGED else kind, number)


def current_stream(value: Any, device: tuple[int, int]) -> int | None:
    """Returns the stream that a tensor's library is working on, or None if the library does not say."""
    capsule, stream = getattr(type(value), "__dlpack_c_exchange_api__", None), c_void_p()
    if type(capsule).__name__ != "PyCapsule":
        return None
    api = _ExchangeApi.from_address(capsule_pointer(capsule, b"dlpack_exchange_api"))
    if api.version[0] != 1:
        return None
    api.current_work_stream(*device, stream)
    return stream.value or 0


def borrow(value: Any, what: str, device: tuple[int, int], stream: int) -> DeviceTensor:
    """Takes a tensor through DLPack, without a copy. Its library makes `stream` wait for whatever still writes it."""
    if hasattr(value, "is_neg") and value.is_neg():
        raise Error(f"{what} is a lazily negated view; pass its .resolve_neg()")
    # To DLPack, CUDA's default stream is 1 and HIP's is 0.
    named = _NO_WAITING if current_stream(value, device) == stream else stream or int(device[0] == _DL_CUDA)
    try:
        try:
            capsule = value.__dlpack__(stream=named, max_version=(1, 0))
        except TypeError:  # as DLPack says to ask a library from before its version 1
            capsule = value.__dlpack__(stream=named)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"{what} cannot be read through DLPack: {error}") from None
    name, flags = capsule_name(capsule), 0
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(capsule_pointer(capsule, name))
        tensor, flags = managed.tensor, managed.flags
    else:
        tensor = _Tensor.from_address(capsule_pointer(capsule, name))

    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.lanes != 1 or (dtype := _DTYPES.get((tensor.code, tensor.bits))) is None:
        raise Error(f"{what} has dtype {getattr(value, 'dtype', 'unknown')}, which gemmc does not take")
    if tensor.strides and math.prod(shape):
        for axis, size in enumerate(shape):
            if size > 1 and tensor.strides[axis] != math.prod(shape[axis + 1 :]):
                raise Error(f"{what} is on the device but is not contiguous; pass a contiguous copy")
    return DeviceTensor(tensor.data + tensor.byte_offset, shape, dtype, not flags & _READ_ONLY, capsule)


def empty_like(example: Any, shape: tuple[int, ...], dtype: str) -> Any:
    """Returns an uninitialized tensor of `example`'s library, on its device."""
    name = numpy_dtype(dtype).name
    if hasattr(example, "new_empty"):  # PyTorch, which has no namespace of the array API
        import torch

        return example.new_empty(shape, dtype=getattr(torch, name))
    if not hasattr(example, "__array_namespace__"):
        raise Error(f"gemmc cannot make a {type(example).__name__} for the result; pass one as out=")
    library = example.__array_namespace__()
    return library.empty(shape, dtype=getattr(library, name, numpy_dtype(dtype)), device=example.device)
