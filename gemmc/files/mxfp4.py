"""MXFP4, as in gpt-oss: `_blocks` of `[..., N, K / 32, 16]` bytes, and `_scales` with an exponent for each block."""

from pathlib import Path
from typing import Any

from ..passes.core.errors import Error
from ..passes.machine.encodings import ENCODINGS
from ..weights.placement import Placement
from ..weights.quantized import QuantizedWeight
from .contents import Entry, refusing, require_shape
from .gguf_blocks import halved_powers
from .layer_parts import named_with, part_of, with_parts_joined
from .mapped_codes import in_file
from .quantization_config import require_known

_PARTS = "_blocks", "_scales"
_BLOCK, _NAN = 32, 0xFF


def with_weights_joined(entries: dict[str, Entry], settings: dict[str, Any], folder: Path) -> dict[str, Entry]:
    with refusing(f"the quantized layers in {folder} cannot be read"):
        require_known(settings, {"quant_method", "modules_to_not_convert", "dequantize"}, {}, "its quantization config")
    weights = [weight for part in _PARTS for weight in named_with(part, entries)]
    return with_parts_joined(entries, folder, weights, _PARTS, _weight)


def _weight(parts: dict[str, Entry]) -> Entry:
    blocks, scales = part_of(parts, "_blocks", ["uint8"]), part_of(parts, "_scales", ["uint8"], 2)
    require_shape("its tensor of blocks", blocks, (*scales.shape, _BLOCK // 2))
    shape = *scales.shape[:-1], scales.shape[-1] * _BLOCK

    def read() -> QuantizedWeight:
        if (exponents := scales.read()).max() == _NAN:
            raise Error("its scales hold a NaN")
        codes = in_file(blocks, shape, ENCODINGS["fp4"], Placement.dense(4))
        return QuantizedWeight._of_parts(codes, {"scale": halved_powers(exponents)}, _BLOCK)

    return Entry(shape, "MXFP4", read, is_quantized=True)
