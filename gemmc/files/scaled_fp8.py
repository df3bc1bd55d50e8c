"""`quant_method: fp8`: fp8 codes, with a `_scale_inv` or a `_scale` for each block. Both multiply the codes."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..passes.core.errors import Error, require_count
from ..passes.core.integers import ceildiv
from ..passes.core.limits import MAX_DIMENSION
from ..passes.core.sizes import spell
from ..passes.machine.encodings import ENCODINGS
from ..weights.quantized import QuantizedWeight
from .contents import Entry, refusing
from .layer_parts import FLOATS, named_with, part_of, with_parts_joined
from .mapped_codes import bytes_in_file, for_each_row, weight_of
from .quantization_config import require_known

_KEYS = {"quant_method", "weight_block_size", "activation_scheme", "kv_cache_scheme", "dequantize"}
_KEYS |= {"modules_to_not_convert", "modules_to_convert", "ignored_layers"}
_VALUES = {
    "fmt": ("e4m3",),
    "scale_fmt": ("float", "ue8m0"),
    "expert_dtype": ("fp8",),
    "weight_per_tensor": (False, True),
    "act_per_tensor": (False, True),
}
_USUAL_BLOCK = 128, 128


def with_weights_joined(entries: dict[str, Entry], settings: dict[str, Any], folder: Path) -> dict[str, Entry]:
    with refusing(f"the quantized layers in {folder} cannot be read"):
        require_known(settings, _KEYS, _VALUES, "its quantization config")
        if not isinstance(block := settings.get("weight_block_size", _USUAL_BLOCK), list | tuple) or len(block) != 2:
            raise Error(f"its weight_block_size is {block!r:.60}, not two sizes")
        rows, columns = (require_count("its weight_block_size", each, MAX_DIMENSION) for each in block)
    weights = [*named_with("_scale_inv", entries), *(f"{each}weight" for each in named_with("weight_scale", entries))]
    return with_parts_joined(entries, folder, weights, ("", "_scale_inv", "_scale"), partial(_weight, (rows, columns)))


def _weight(block: tuple[int, int], parts: dict[str, Entry]) -> Entry:
    if "_scale" in parts and "_scale_inv" in parts:
        raise Error("it has both a scale and a scale_inv")
    codes = part_of(parts, "", ["float8_e4m3fn"], 2)
    scale = part_of(parts, "_scale" if "_scale" in parts else "_scale_inv", (*FLOATS, "float8_e8m0fnu", "uint8"))
    *leading, n, k = codes.shape
    stored = scale.shape if scale.shape not in ((), (1,)) or leading else (1, 1)
    blocks = {(*leading, ceildiv(n, each[0]), ceildiv(k, each[1])): each for each in (block, (1, k), (n, k))}
    if stored not in blocks:
        raise Error(
            f"its scales of {spell(scale.shape)} do not fit {spell(codes.shape)} weights "
            f"with a weight_block_size of {spell(block)}"
        )
    rows, columns = blocks[stored]

    def read() -> QuantizedWeight:
        values = scale.read().reshape(stored)
        values = values.view("float8_e8m0fnu") if scale.kind == "uint8" else values  # exponents alone
        scales = for_each_row(values.astype(np.float32), rows, n)
        return weight_of(bytes_in_file(codes, ENCODINGS["fp8"]), scales, None, columns)

    return Entry(codes.shape, "FP8", read, is_quantized=True)
