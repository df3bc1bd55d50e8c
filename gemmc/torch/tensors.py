"""PyTorch's dtypes and tensors as gemmc's, and back."""

import ctypes

import numpy as np
import torch

from ..arrays import Array
from ..dtypes import FLOATS, dtype_name, numpy_dtype

DTYPES = {
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "fp8": torch.float8_e4m3fn,
    "u8": torch.uint8,
    "s8": torch.int8,
    "s32": torch.int32,
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
FLOAT_DTYPES = tuple(DTYPES[name] for name in FLOATS)


def to_array(tensor: torch.Tensor) -> Array:
    """A copy. Lending the tensor's own memory to NumPy would hide later writes to it from `stamps.py`."""
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    return copy.reshape(-1).view(torch.uint8).numpy().view(numpy_dtype(NAMES[tensor.dtype])).reshape(tensor.shape)


def glance_at(tensor: torch.Tensor) -> Array:
    """For reading at once. It is the tensor's own memory if that is contiguous, and PyTorch is not told."""
    if type(tensor) is not torch.Tensor or not tensor.is_contiguous() or tensor.is_neg() or not tensor.const_data_ptr():
        return to_array(tensor)
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.const_data_ptr())
    vars(memory)["owner"] = tensor
    return np.frombuffer(memory, numpy_dtype(NAMES[tensor.dtype])).reshape(tensor.shape)


def to_tensor(array: Array) -> torch.Tensor:
    """A copy, in memory of PyTorch's own."""
    tensor = torch.empty(array.shape, dtype=DTYPES[dtype_name(array.dtype)], device="cpu")
    bits = f"u{array.itemsize}"
    return tensor.copy_(torch.from_numpy(array.view(bits)).view(tensor.dtype))
