"""A quantized weight as the arrays that gemmc saves, in a state dict or a folder.

Beside a placeholder, `weight`, there are `weight_codes`, `weight_scale`, any of `weight_zero_point`, `weight_offset`,
`weight_group_index`, `weight_table` and a second level of parameters, and `weight_format`: the version, the bits, the
exponent's bits, K and the group size. The exponent's bits are 0 for integers, and -1 for codes that index the table.
FP8 codes are stored as bytes, since PyTorch cannot unpickle a tensor of them.
"""

import re
from collections.abc import Mapping
from functools import partial

import numpy as np

from ..arrays.conversion import Array
from ..arrays.dtypes import numpy_dtype
from ..passes.core.errors import Error, require_count
from ..passes.core.sizes import check_shape, spell
from ..passes.machine.encodings import Encoding
from ..storage.stored import FORMAT, reading
from ..weights import subbytes
from ..weights.kinds import bits_of, encoding_named, encoding_with_table, scheme_of
from ..weights.parameters import SECOND_LEVEL
from ..weights.placed import PlacedCodes
from ..weights.quantized import QuantizedWeight
from .contents import Entry, ModelWeights, refusing

PARTS = "format", "codes", "scale", "zero_point", "offset", "group_index", "table", *SECOND_LEVEL

_INTEGER, _FP8, _TABLE = 0, 4, -1  # as the exponent's bits
_FORMAT_KEY = re.compile(r"((?:.*\.)?(?:weight(?:_[ih]h_l\d+(?:_reverse)?)?|(?:gate_up|up|down)_proj))_format")


def store_codes(weights: QuantizedWeight) -> dict[str, Array]:
    """Returns the arrays to save for a weight, by the names in `PARTS`. Integer codes are stored signed."""
    encoding = (weights := weights._with_sign(is_unsigned=False))._encoding
    kind = _TABLE if encoding.table else _INTEGER if encoding.is_integer else _FP8
    codes = subbytes.pack(weights.codes, encoding.codes)
    format = np.array([FORMAT, weights.bits, kind, weights.shape[-1], weights.group_size], np.int64)
    parts = {"format": format, "codes": codes.view("u1") if kind == _FP8 else codes, **weights._parameters}
    order = {} if weights.group_index is None else {"group_index": weights.group_index}
    return parts | order | ({"table": np.array(encoding.table, np.float32)} if encoding.table else {})


def load_codes(parts: Mapping[str, Array]) -> QuantizedWeight:
    """Rebuilds a weight from the arrays that `store_codes` gave."""
    arrays = dict(parts)
    numbers = _numbers_in(arrays.pop("format", np.empty(0)))
    with reading({"format": numbers[0] if numbers else None}, "the stored weight"):
        _, bits, kind, k, group_size = numbers
        encoding = _encoding(bits, kind, arrays.pop("table", None))
        if (codes := arrays.pop("codes")).itemsize != 1 or codes.ndim < 2:
            raise Error(f"its codes are {spell(codes.shape)} {codes.dtype}, not a matrix of bytes")
        codes = subbytes.unpack(codes, encoding.codes, k)
        codes = codes.view(numpy_dtype("fp8")) if kind == _FP8 else codes
        if not arrays.keys().isdisjoint(SECOND_LEVEL):
            check_shape(codes.shape)
            parameters = {name: np.array(each) for name, each in arrays.items()}
            return QuantizedWeight._of_parts(
                PlacedCodes.of(codes, encoding), parameters, require_count("its group size", group_size, k)
            )
        return QuantizedWeight(codes, **arrays, bits=bits_of(encoding), group_size=group_size)


def _encoding(bits: int, kind: int, table: Array | None) -> Encoding:
    if (kind == _TABLE) != (table is not None):
        raise Error("it lacks its table" if table is None else "it has a table that its codes do not index")
    if table is None:
        return encoding_named(f"{'s' if kind == _INTEGER else 'fp'}{bits}")
    if (encoding := encoding_with_table(table)).bits != bits:
        raise Error(f"its table is for codes of {encoding.bits} bits, not {bits}")
    return encoding


def saved_weights(file: ModelWeights) -> list[str]:
    """Returns the names of the weights that the file holds in this form."""
    return [found[1] for name in file if (found := _FORMAT_KEY.fullmatch(name))]


def with_codes_joined(file: ModelWeights) -> ModelWeights:
    """Returns the file's tensors, with each saved weight's parts joined into one `QuantizedWeight` under its name."""
    entries = dict(file._entries)
    for weight in saved_weights(file):
        parts = {part: entries.pop(f"{weight}_{part}") for part in PARTS if f"{weight}_{part}" in entries}
        with refusing(f"{weight!r:.200} in {file._path} cannot be read"):
            if missing := [f"{weight}_{part}" for part in ("codes", "scale") if part not in parts]:
                raise Error(f"it lacks {' and '.join(missing)}")
            _, bits, kind, k, _ = _numbers_in(parts["format"].read())
            encoding = _encoding(bits, kind, parts["table"].read() if "table" in parts else None)
            shape = *parts["codes"].shape[:-1], k
        entries[weight] = Entry(shape, scheme_of(encoding).upper(), partial(_read, parts), is_quantized=True)
    return ModelWeights(file._path, entries, file._metadata, file._uses)


def _numbers_in(format: Array) -> list[int]:
    """Returns the numbers in a weight's `format` array, without repeats.

    In a folder of format 1 they are repeated for each of the layers that Transformers joined as it saved.
    """
    numbers = format.flatten()
    is_repeated = numbers.size % 5 == 0 and (numbers.reshape(-1, 5) == numbers[:5]).all() if numbers.size else False
    return numbers[: 5 if is_repeated else 8].tolist()


def _read(parts: dict[str, Entry]) -> QuantizedWeight:
    return load_codes({part: entry.read() for part, entry in parts.items()})
