"""GPTQ. Codes are packed along K into `[K * bits / 32, N]` words, and zeros along N into `[groups, N * bits / 32]`."""

from typing import Any

import numpy as np

from ..passes.support.blocking import ceildiv
from ..passes.support.errors import Error, require_count
from ..passes.support.limits import MAX_DIMENSION
from ..weights import QuantizedWeight
from .contents import Entry, require_shape, split_bytes

_VERSIONS = {"gptq": 1, "gptq_v2": 2}


def gptq_layer(parts: dict[str, Entry], settings: dict[str, Any]) -> Entry:
    version, (groups, n) = _version(settings), parts["scales"].shape
    bits = 32 * parts["qzeros"].shape[1] // n  # a model may mix widths, so the shapes are what counts
    if bits not in (2, 4, 8):
        raise Error(f"by the shapes of qzeros and scales it has {bits}-bit codes; gemmc reads GPTQ of 2, 4 and 8 bits")
    k = 32 * parts["qweight"].shape[0] // bits
    shapes = {"qweight": (k * bits // 32, n), "qzeros": (groups, ceildiv(n * bits, 32)), "g_idx": (k,)}
    for part in shapes.keys() & parts.keys():
        require_shape(part, parts[part], shapes[part])
    if settings.get("desc_act") is True and groups > 1 and "g_idx" not in parts:
        raise Error("desc_act is set, but the layer has no g_idx")

    def read() -> QuantizedWeight:
        index = parts["g_idx"].read() if "g_idx" in parts else None
        size = _group_size(settings, k, groups) if index is None else int(np.count_nonzero(index == 0))
        words = parts["qzeros"].read().view(np.uint32)
        if version == 2:
            zeros = split_bytes(words, bits)
        elif "gptqmodel" in str(settings.get("meta")):
            # It takes the ones from a whole word at once, so a zero point of 0 has borrowed from its neighbour.
            zeros = split_bytes(words + np.uint32(0xFFFFFFFF // ((1 << bits) - 1)), bits)
        else:
            zeros = split_bytes(words, bits).astype(np.int16) + 1
        codes, scale = split_bytes(parts["qweight"].read().T, bits), parts["scales"].read().T
        return QuantizedWeight(codes, scale, zeros[:, :n].T, bits=max(bits, 4), group_size=size, group_index=index)

    return Entry((n, k), f"GPTQ{bits}", read, is_quantized=True)


def _version(settings: dict[str, Any]) -> int:
    """The first stores each zero point less one. Nothing in the tensors tells the two apart."""
    if not settings:
        raise Error(
            "GPTQ's two versions differ by 1 in every zero point, and no configuration says which this is; put its "
            'config.json beside it, or a quantize_config.json of {"checkpoint_format": "gptq"} or "gptq_v2"'
        )
    named = {str(settings[key]).lower() for key in ("checkpoint_format", "format") if settings.get(key)}
    # A configuration that names no format is older than the second.
    format = "marlin" if settings.get("is_marlin_format") else " and ".join(sorted(named)) or "gptq"
    if format not in _VERSIONS:
        raise Error(f"its checkpoint_format is {format!r:.60}; gemmc reads gptq and gptq_v2")
    return _VERSIONS[format]


def _group_size(settings: dict[str, Any], k: int, groups: int) -> int | None:
    """Only the configuration can say that the last group is short."""
    if (size := settings.get("group_size")) is None or groups == 1:
        return None
    if ceildiv(k, require_count("the configuration's group_size", size, MAX_DIMENSION)) != groups:
        raise Error(f"the configuration's group_size is {size}, but the layer has {groups} groups for K = {k}")
    return int(size)
