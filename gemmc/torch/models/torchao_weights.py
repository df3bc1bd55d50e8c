"""Takes the codes of torchao's int8 and int4 tensors, so that their layers convert as those from a quantized file do.

It recognizes the tensors without importing torchao.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...arrays.conversion import Array
from ...passes.core.errors import Error
from ...weights.kinds import weight_encodings
from ...weights.quantized import QuantizedWeight
from ..kinds import FOR_THE_BACKEND, why_not_convertible
from ..matrix import TensorForm, WeightMatrix
from ..parameter import PackedWeight
from ..store import Store
from .choice import Reasons, left_alone


def has_torchao_weights(model: nn.Module) -> bool:
    return any(map(_reader_for, model.modules()))


def adopt_torchao_weights(model: nn.Module, skipped: Reasons) -> None:
    """Gives a packed weight to each linear layer that only its torchao tensor keeps from being converted."""
    packed = dict[int, PackedWeight]()  # by the tensor's id, so that layers go on sharing a weight
    for layer, reason in left_alone(model, skipped).items():
        if reason != FOR_THE_BACKEND or not (read := _reader_for(layer)):
            continue
        weight = layer.weight
        try:
            if id(weight) not in packed:
                layout = TensorForm.of(weight, 0)
                packed[id(weight)] = PackedWeight(Store(WeightMatrix.of_codes(read(weight), layout)))
        except Error as error:
            warnings.warn(f"gemmc leaves a layer of torchao's as it is: {error}", stacklevel=3)
            continue
        layer._parameters["weight"] = packed[id(weight)]
        if why_not_convertible(layer):
            layer._parameters["weight"] = weight
        else:
            vars(layer).pop("extra_repr", None)  # torchao's, which describes its tensor


def _reader_for(layer: nn.Module) -> Callable[[Any], QuantizedWeight] | None:
    kind = type(layer._parameters.get("weight"))
    return _READERS.get(kind.__name__) if isinstance(layer, nn.Linear) and kind.__module__[:8] == "torchao." else None


def _from_bytes(weight: Any) -> QuantizedWeight:
    """Reads a tensor that has one code to an int8, and a scale for each block of rows and columns."""
    _require_none_of(weight, "act_pre_scale")
    (rows, columns), n = weight.block_size, weight.shape[0]
    needed = int(str(getattr(weight, "target_dtype", torch.int8)).removeprefix("torch.int"))
    bits = min(each.bits for each in weight_encodings().values() if each.is_integer and each.bits >= needed)
    scale, zero_point = (
        None if each is None else _floats(each).reshape(n // rows, -1).repeat(rows if rows < n else 1, 0)
        for each in (weight.scale, weight.zero_point)
    )
    return QuantizedWeight(weight.qdata.numpy(), scale, zero_point, bits=bits, group_size=columns)


def _from_tinygemm(weight: Any) -> QuantizedWeight:
    _require_none_of(weight, "act_pre_scale", "compensation")
    return QuantizedWeight.from_tinygemm(weight.qdata.numpy(), _floats(weight.scale_and_zero), weight.block_size[1])


def _require_none_of(weight: Any, *names: str) -> None:
    for name in names:
        if getattr(weight, name, None) is not None:
            raise Error(f"its {type(weight).__name__} uses {name}")


def _floats(tensor: torch.Tensor) -> Array:
    return tensor.detach().float().numpy()


_READERS = {"Int8Tensor": _from_bytes, "IntxUnpackedToInt8Tensor": _from_bytes, "Int4OpaqueTensor": _from_tinygemm}
