"""bitsandbytes' NF4. The codes and their blocks run through the flattened matrix, whose shape is in a JSON state."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays.conversion import Array
from ..passes.core.errors import Error, require_count
from ..passes.core.integers import ceildiv
from ..passes.core.limits import MAX_DIMENSION
from ..passes.core.sizes import check_shape, spell
from ..passes.machine.encodings import ENCODINGS
from ..weights.placement import Placement
from ..weights.quantized import QuantizedWeight
from .contents import Entry, refusing, require_shape
from .layer_parts import FLOATS, named_with, part_of, with_parts_joined
from .mapped_codes import in_file, weight_of
from .quantization_config import require_known

_NF4, _FP4 = ".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4"
_PARTS = "", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", _NF4, _FP4
# Each weight's own state repeats whatever of these matters to its values.
_KEYS = {
    "quant_method", "load_in_4bit", "load_in_8bit", "_load_in_4bit", "_load_in_8bit", "bnb_4bit_compute_dtype",
    "bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "bnb_4bit_quant_storage", "llm_int8_threshold",
    "llm_int8_skip_modules", "llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight",
}  # fmt: skip
_STATE_KEYS = {"shape", "blocksize", "dtype", "nested_blocksize", "nested_offset"}
_STATE_VALUES = {"quant_type": ("nf4",), "nested_dtype": ("float32",)}
_HIGH_FIRST = Placement(((4, 5, 6, 7), (0, 1, 2, 3)), 1)


def with_weights_joined(entries: dict[str, Entry], settings: dict[str, Any], folder: Path) -> dict[str, Entry]:
    with refusing(f"the quantized layers in {folder} cannot be read"):
        require_known(settings, _KEYS, {}, "its quantization config")
    weights = [weight for part in _PARTS[1:] for weight in named_with(part, entries)]
    return with_parts_joined(entries, folder, weights, _PARTS, _weight)


def _weight(parts: dict[str, Entry]) -> Entry:
    if _FP4 in parts:
        raise Error("it is bitsandbytes' FP4, whose 16 numbers are those of no encoding; gemmc reads its NF4")
    if not isinstance(state := json.loads(part_of(parts, _NF4, ["uint8"]).read().tobytes()), dict):
        raise Error("its quant_state is not a JSON object")
    require_known(state, _STATE_KEYS, _STATE_VALUES, "its quant_state")
    shape = tuple(require_count("a size in its quant_state", each, MAX_DIMENSION) for each in state.get("shape") or ())
    check_shape(shape)
    codes, count = part_of(parts, "", ("uint8", "int8", *FLOATS)), math.prod(shape)
    if len(shape) < 2 or shape[-1] % 2 or 2 * math.prod(codes.shape) * np.dtype(codes.kind).itemsize != count:
        raise Error(f"its {spell(codes.shape)} {codes.kind} are not the codes of a {spell(shape)} matrix with K even")
    if not np.array_equal(part_of(parts, ".quant_map", ["float32"]).read(), ENCODINGS["nf4"].table):
        raise Error("its quant_map is not NF4's")
    size = require_count("its blocksize", state.get("blocksize"), MAX_DIMENSION)
    _check_scales(parts, state, ceildiv(count, size))
    group = math.gcd(size, shape[-1])  # a block may run on into the next row

    def read() -> QuantizedWeight:
        scales = _scales(parts, state).repeat(size // group)[: count // group].reshape(*shape[:-1], -1)
        return weight_of(in_file(codes, shape, ENCODINGS["nf4"], _HIGH_FIRST), scales, None, group)

    return Entry(shape, "NF4", read, is_quantized=True)


def _check_scales(parts: dict[str, Entry], state: dict[str, Any], blocks: int) -> None:
    is_nested = ".nested_absmax" in parts or "nested_offset" in state
    require_shape("its absmax", part_of(parts, ".absmax", ["uint8"] if is_nested else FLOATS), (blocks,))
    if is_nested:
        size = require_count("its nested_blocksize", state.get("nested_blocksize"), MAX_DIMENSION)
        require_shape("its nested_absmax", part_of(parts, ".nested_absmax", ["float32"]), (ceildiv(blocks, size),))
        require_shape("its nested_quant_map", part_of(parts, ".nested_quant_map", ["float32"]), (256,))
        if not isinstance(state.get("nested_offset"), int | float):
            raise Error(f"its nested_offset is {state.get('nested_offset')!r:.60}, not a number")


def _scales(parts: dict[str, Entry], state: dict[str, Any]) -> Array:
    """Reads each block's scale. With double quantization that is a code too, with a scale and an offset."""
    scales = parts[".absmax"].read()
    if ".nested_absmax" not in parts:
        return scales
    outer = parts[".nested_absmax"].read()[np.arange(len(scales)) // state["nested_blocksize"]]
    with np.errstate(all="ignore"):  # a scale that is not finite is refused later
        return parts[".nested_quant_map"].read()[scales] * outer + np.float32(state["nested_offset"])
