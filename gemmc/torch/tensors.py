"""PyTorch's dtypes and tensors as gemmc's, and back."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from ..arrays.conversion import Array
from ..arrays.dtypes import FLOATS, numpy_dtype
from ..passes.core.errors import Error

DTYPES = {
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "fp8": torch.float8_e4m3fn,
    "u8": torch.uint8,
    "s8": torch.int8,
    "s32": torch.int32,
    "s64": torch.int64,
    "bool": torch.bool,
}
_TRACER = torch._C.DispatchKeySet(torch._C._parse_dispatch_key("Tracer"))
NAMES = {dtype: name for name, dtype in DTYPES.items()}
FLOAT_DTYPES = tuple(DTYPES[name] for name in FLOATS)


@contextmanager
def ordinary_tensors() -> Iterator[None]:
    """Sets aside inference mode, tracers and `torch.func`, for work on weights that outlives them."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch._C._ExcludeDispatchKeyGuard(_TRACER),
    ):
        yield


def to_array(tensor: torch.Tensor) -> Array:
    """Copies a tensor to an array. Lending its own memory to NumPy would hide later writes from `stamps.py`."""
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    if tensor.dtype not in NAMES:
        return copy.numpy()
    return copy.reshape(-1).view(torch.uint8).numpy().view(numpy_dtype(NAMES[tensor.dtype])).reshape(tensor.shape)


def glance_at(tensor: torch.Tensor) -> Array:
    """Returns an array to read at once. It shares a contiguous tensor's memory, and PyTorch is not told."""
    if type(tensor) is not torch.Tensor or not tensor.is_contiguous() or tensor.is_neg() or not tensor.const_data_ptr():
        return to_array(tensor)
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.const_data_ptr())
    vars(memory)["owner"] = tensor
    return np.frombuffer(memory, numpy_dtype(NAMES[tensor.dtype])).reshape(tensor.shape)


def to_tensor(array: Array) -> torch.Tensor:
    """Copies an array to a tensor, in memory of PyTorch's own."""
    return sharing(array).clone(memory_format=torch.contiguous_format)


def sharing(array: Array) -> torch.Tensor:
    """Returns a tensor that shares the array's memory, unless that is read-only."""
    if not isinstance(dtype := getattr(torch, array.dtype.name, None), torch.dtype):
        raise Error(f"PyTorch has no {array.dtype.name}")
    return torch.from_numpy(np.require(array, requirements="W").view(f"i{array.itemsize}")).view(dtype)
