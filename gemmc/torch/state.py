"""A converted layer's weights as the plain tensors of a state dict.

Floats are `weight`, as in the layer that was replaced. Quantized weights are `weight_codes`, `weight_scale`, any of
`weight_zero_point`, `weight_offset` and `weight_group_index`, and `weight_format`: version, bits, exponent bits, K and
group size. An LSTM's have its weights' names for `weight`.
FP8 codes are stored as bytes, since PyTorch cannot unpickle a tensor of them.
"""

from collections.abc import Mapping

import torch

from .. import nibbles
from ..dtypes import numpy_dtype
from ..passes.support.errors import Error
from ..stored import FORMAT, reading
from ..weights import QuantizedWeight
from .tensors import to_array, to_tensor

_OPTIONAL = ("zero_point", "offset", "group_index")


def quantized_keys(weight: str) -> tuple[str, ...]:
    return tuple(f"{weight}_{name}" for name in ("format", "codes", "scale", *_OPTIONAL))


def store_quantized(weights: QuantizedWeight, weight: str) -> dict[str, torch.Tensor]:
    """Of signed codes, as `Packed.weights` gives."""
    codes, exponent_bits = weights.codes, 0 if weights._format.is_integer else 4
    codes = nibbles.pack(codes) if weights.bits == 4 else codes.view("u1") if exponent_bits else codes
    arrays = {"codes": codes, **weights._parameters}
    if weights.group_index is not None:
        arrays["group_index"] = weights.group_index
    format = torch.tensor([FORMAT, weights.bits, exponent_bits, weights.shape[1], weights.group_size], device="cpu")
    return {f"{weight}_format": format} | {f"{weight}_{name}": to_tensor(array) for name, array in arrays.items()}


def load_quantized(tensors: Mapping[str, torch.Tensor], weight: str) -> QuantizedWeight:
    stored = tensors.get(f"{weight}_format")
    numbers = stored.flatten()[:8].tolist() if isinstance(stored, torch.Tensor) else []
    with reading({"format": numbers[0] if numbers else None}, f"the stored {weight}"):
        _, bits, exponent_bits, k, group_size = numbers
        keys = (key for key in quantized_keys(weight)[1:] if key in tensors)
        arrays = {key.removeprefix(f"{weight}_"): to_array(tensors[key].cpu()) for key in keys}
        if (codes := arrays.pop("codes")).itemsize != 1:
            raise Error(f"its codes are {codes.dtype}, not bytes")
        codes = nibbles.unpack(codes, signed=True)[:, :k] if bits == 4 else codes
        codes = codes.view(numpy_dtype("fp8")) if exponent_bits else codes
        return QuantizedWeight(codes, **arrays, bits=bits, group_size=group_size)
