"""Hands a folder's tensors to the reader of its `quant_method`."""

import re
from pathlib import Path

from . import bitsandbytes, compressed_tensors, mxfp4, scaled_fp8
from .contents import Entry
from .packed_layers import with_layers_joined
from .quantization_config import quantization_settings

_READERS = {
    "compressed-tensors": compressed_tensors.with_weights_joined,
    "fp8": scaled_fp8.with_weights_joined,
    "mxfp4": mxfp4.with_weights_joined,
    "bitsandbytes": bitsandbytes.with_weights_joined,
}
_A_PART = re.compile(r"(weight_packed|weight_scale|_scale_inv|_blocks|_scales|\.absmax|\.bitsandbytes__\w+)$")


def with_weights_joined(entries: dict[str, Entry], folder: Path) -> dict[str, Entry]:
    """Replaces the tensors of each quantized layer by one weight. Those of an unknown method stay as they are."""
    settings = quantization_settings(folder) if any(map(_A_PART.search, entries)) else {}
    reader = _READERS.get(settings.get("quant_method", ""))
    return with_layers_joined(reader(entries, settings, folder) if reader else entries, folder)
