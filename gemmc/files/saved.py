"""A quantized weight as the arrays that gemmc saves, in a state dict or a folder.

Beside a placeholder, `weight`, there are `weight_codes`, `weight_scale`, any of `weight_zero_point`, `weight_offset`
and `weight_group_index`, and `weight_format`: the version, the bits, the exponent's bits, K and the group size.
FP8 codes are stored as bytes, since PyTorch cannot unpickle a tensor of them.
"""

import re
from collections.abc import Mapping
from functools import partial

import numpy as np

from ..arrays.conversion import Array
from ..arrays.dtypes import numpy_dtype
from ..passes.core.errors import Error
from ..storage.stored import FORMAT, reading
from ..weights import nibbles
from ..weights.quantized import QuantizedWeight
from .contents import Entry, ModelWeights, refusing

PARTS = "format", "codes", "scale", "zero_point", "offset", "group_index"

_FORMAT_KEY = re.compile(r"((?:.*\.)?weight(?:_[ih]h_l\d+(?:_reverse)?)?)_format")


def store_codes(weights: QuantizedWeight) -> dict[str, Array]:
    """By the names in `PARTS`. The codes are signed."""
    codes, exponent_bits = weights._as_given(weights._centred_codes()), 0 if weights._format.is_integer else 4
    codes = nibbles.pack(codes) if weights.bits == 4 else codes.view("u1") if exponent_bits else codes
    format = np.array([FORMAT, weights.bits, exponent_bits, weights.shape[1], weights.group_size], np.int64)
    order = {} if weights.group_index is None else {"group_index": weights.group_index}
    return {"format": format, "codes": codes, **weights._centred_parameters(), **order}


def load_codes(parts: Mapping[str, Array]) -> QuantizedWeight:
    """The reverse of `store_codes`."""
    arrays = dict(parts)
    numbers = _numbers_in(arrays.pop("format", np.empty(0)))
    with reading({"format": numbers[0] if numbers else None}, "the stored weight"):
        _, bits, exponent_bits, k, group_size = numbers
        if (codes := arrays.pop("codes")).itemsize != 1:
            raise Error(f"its codes are {codes.dtype}, not bytes")
        codes = nibbles.unpack(codes, signed=True)[:, :k] if bits == 4 else codes
        codes = codes.view(numpy_dtype("fp8")) if exponent_bits else codes
        return QuantizedWeight(codes, **arrays, bits=bits, group_size=group_size)


def saved_weights(file: ModelWeights) -> list[str]:
    """The names of the weights that it holds in this form."""
    return [found[1] for name in file if (found := _FORMAT_KEY.fullmatch(name))]


def with_codes_joined(file: ModelWeights) -> ModelWeights:
    """The same tensors, with the parts of each such weight as one `QuantizedWeight` under the weight's name."""
    entries = dict(file._entries)
    for weight in saved_weights(file):
        parts = {part: entries.pop(f"{weight}_{part}") for part in PARTS if f"{weight}_{part}" in entries}
        with refusing(f"{weight!r:.200} in {file._path} cannot be read"):
            if missing := [f"{weight}_{part}" for part in ("codes", "scale") if part not in parts]:
                raise Error(f"it lacks {' and '.join(missing)}")
            _, bits, exponent_bits, k, _ = _numbers_in(parts["format"].read())
            shape, kind = (parts["codes"].shape[0], k), f"{'FP' if exponent_bits else 'INT'}{bits}"
        entries[weight] = Entry(shape, kind, partial(_read, parts), is_quantized=True)
    return ModelWeights(file._path, entries, file._metadata, file._uses)


def _numbers_in(format: Array) -> list[int]:
    """In a folder of format 1 they are repeated for each of the layers that Transformers joined as it saved."""
    numbers = format.flatten()
    is_repeated = numbers.size % 5 == 0 and (numbers.reshape(-1, 5) == numbers[:5]).all() if numbers.size else False
    return numbers[: 5 if is_repeated else 8].tolist()


def _read(parts: dict[str, Entry]) -> QuantizedWeight:
    return load_codes({part: entry.read() for part, entry in parts.items()})
