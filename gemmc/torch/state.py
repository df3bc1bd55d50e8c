"""A quantized weight as the plain tensors of a state dict. `gemmc/files/saved.py` has the format."""

from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor

from ..files.saved import PARTS, load_codes, store_codes
from ..passes.core.errors import Error
from ..weights.quantized import QuantizedWeight
from .calls import PLAIN
from .tensors import NAMES, ordinary_tensors, to_array, to_tensor

Parts = dict[str, Tensor]  # by the names in `PARTS`

NOT_THE_WEIGHT = (
    "a quantized layer's `weight` in a state dict only stands for its codes; "
    "use the layer's own `weight` or `named_parameters()`, or give `load_state_dict` floats"
)


def parts_of(weights: QuantizedWeight) -> Parts:
    return {part: to_tensor(array) for part, array in store_codes(weights).items()}


def codes_of(parts: Parts) -> QuantizedWeight:
    for part, tensor in parts.items():
        if not isinstance(tensor, Tensor) or tensor.dtype not in (*NAMES, torch.int64, torch.float64) or tensor.is_meta:
            raise Error(f"the stored weight is damaged: its {part} is not a tensor of numbers")
    return load_codes({part: to_array(tensor.cpu()) for part, tensor in parts.items()})


def take_parts(state: MutableMapping[str, Tensor], weight: str) -> Parts:
    """Removes the parts of the weight with that key from `state`, and returns them."""
    return {part: state.pop(f"{weight}_{part}") for part in PARTS if f"{weight}_{part}" in state}


def placeholder() -> Tensor:
    """Returns the tensor that stands under the weight's own key, since a plain layer would skip a missing key.

    It has too many axes to be copied into any weight, and a value that arithmetic changes.
    """
    with ordinary_tensors():
        return torch.ones([1] * 6, dtype=torch.uint8, device="cpu")


def is_placeholder(tensor: Any) -> bool:
    """Whether it is a placeholder, or what code that took one for the weight has made of it."""
    return type(tensor) in PLAIN and tensor.ndim == 6


def require_unchanged(tensor: Tensor) -> None:
    """Raises if a placeholder has been changed."""
    if tensor.numel() != 1 or tensor.item() != 1:
        raise Error(f"a change to it would be lost: {NOT_THE_WEIGHT}")
