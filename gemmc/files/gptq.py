"""GPTQ. Codes are packed along K into `[K * bits / 32, N]` words, and zeros along N into `[groups, N * bits / 32]`."""

import re
from typing import Any

import numpy as np

from ..passes.core.errors import Error
from ..passes.core.integers import ceildiv
from ..weights.quantized import QuantizedWeight
from .contents import Entry, require_shape, split_bytes
from .quantization_config import FORMAT_KEYS, group_size

_VERSIONS = {"gptq": 1, "gptq_v2": 2}


def gptq_layer(parts: dict[str, Entry], settings: dict[str, Any], choices: list[dict[str, Any]]) -> Entry:
    """Joins a GPTQ layer's tensors into one quantized weight. `choices` come from `layer_settings`."""
    version, (groups, n) = _version(settings), parts["scales"].shape
    bits = 32 * parts["qzeros"].shape[1] // n
    if bits not in (2, 4, 8):
        raise Error(f"by the shapes of qzeros and scales it has {bits}-bit codes; gemmc reads GPTQ of 2, 4 and 8 bits")
    if not (choices := [choice for choice in choices if choice["bits"] in (bits, None)]):
        raise Error(f"by its shapes it has {bits}-bit codes, but the configuration's bits is {settings['bits']!r:.60}")
    k = 32 * parts["qweight"].shape[0] // bits
    shapes = {"qweight": (k * bits // 32, n), "qzeros": (groups, ceildiv(n * bits, 32)), "g_idx": (k,)}
    for part in shapes.keys() & parts.keys():
        require_shape(part, parts[part], shapes[part])
    if groups > 1 and "g_idx" not in parts and any(choice["desc_act"] for choice in choices):
        raise Error("desc_act is set, but the layer has no g_idx")
    stated_size = group_size(choices, k, groups, has_index="g_idx" in parts)

    def read() -> QuantizedWeight:
        index = parts["g_idx"].read() if "g_idx" in parts else None
        size = stated_size if index is None else int(np.count_nonzero(index == 0))
        words, highest = parts["qzeros"].read().view(np.uint32), (1 << bits) - 1
        if version == 2:
            zeros = split_bytes(words, bits)
        elif _borrows(settings):
            zeros = split_bytes(words + np.uint32(0xFFFFFFFF // highest), bits)
        else:
            zeros = (split_bytes(words, bits) + 1) & highest
        codes, scale = split_bytes(parts["qweight"].read().T, bits), parts["scales"].read().T
        return QuantizedWeight(codes, scale, zeros[:, :n].T, bits=max(bits, 4), group_size=size, group_index=index)

    return Entry((n, k), f"GPTQ{bits}", read, is_quantized=True)


def _borrows(settings: dict[str, Any]) -> bool:
    """Whether the writer took the ones from a whole word at once, so that a zero point of 0 lowered its neighbour."""
    autoround = [int(each) for each in re.findall(r"\d{1,9}", str(settings.get("autoround_version")))]
    return "gptqmodel" in str(settings.get("meta")) or autoround >= [0, 13]


def _version(settings: dict[str, Any]) -> int:
    """Returns the format's version, which only the configuration tells. Version 1 stores each zero point less one."""
    if not settings:
        raise Error(
            "GPTQ's two versions differ by 1 in every zero point, and no configuration says which this is; put its "
            'config.json beside it, or a quantize_config.json of {"checkpoint_format": "gptq"} or "gptq_v2"'
        )
    named = {str(settings[key]).lower() for key in FORMAT_KEYS if settings.get(key)}
    # A configuration that names no format is older than the second.
    format = "marlin" if settings.get("is_marlin_format") else " and ".join(sorted(named)) or "gptq"
    if format not in _VERSIONS:
        raise Error(f"its checkpoint_format, format or version is {format!r:.60}; gemmc reads gptq and gptq_v2")
    return _VERSIONS[format]
