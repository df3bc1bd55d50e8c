"""GPTQ. Codes are packed along K into `[K * bits / 32, N]` words, and zeros along N into `[groups, N * bits / 32]`."""

import re
from typing import Any

import numpy as np

from ..arrays.conversion import Array
from ..passes.core.errors import Error
from ..passes.core.integers import ceildiv
from ..passes.machine.encodings import ENCODINGS
from ..weights.placed import PlacedCodes
from ..weights.placement import Placement
from ..weights.quantized import QuantizedWeight
from .contents import Entry, require_shape
from .mapped_codes import fields_of, weight_of
from .quantization_config import FORMAT_KEYS, group_size

_VERSIONS = {"gptq": 1, "gptq_v2": 2}
# A 1 in each 3-bit field of three words, with the first word and the last exchanged, as in GPTQModel before 6.1.
_SWAPPED_ONES = 0x24924924, 0x92492492, 0x49249249


def gptq_layer(parts: dict[str, Entry], settings: dict[str, Any], choices: list[dict[str, Any]]) -> Entry:
    """Joins a GPTQ layer's tensors into one quantized weight. `choices` come from `layer_settings`."""
    version, (groups, n) = _version(settings), parts["scales"].shape
    bits = 32 * parts["qzeros"].shape[1] // n
    if bits not in (2, 3, 4, 8):
        raise Error(f"by the shapes of qzeros and scales it has {bits}-bit codes; gemmc reads GPTQ of 2, 3, 4 and 8")
    if not (choices := [choice for choice in choices if choice["bits"] in (bits, None)]):
        raise Error(f"by its shapes it has {bits}-bit codes, but the configuration's bits is {settings['bits']!r:.60}")
    k = 32 * parts["qweight"].shape[0] // bits
    if bits == 3 and parts["qweight"].shape[0] % 3:
        raise Error(f"its qweight has {parts['qweight'].shape[0]} rows, but 3-bit codes fill words three at a time")
    shapes = {"qweight": (k * bits // 32, n), "qzeros": (groups, ceildiv(n * bits, 32)), "g_idx": (k,)}
    for part in shapes.keys() & parts.keys():
        require_shape(part, parts[part], shapes[part])
    if groups > 1 and "g_idx" not in parts and any(choice["desc_act"] for choice in choices):
        raise Error("desc_act is set, but the layer has no g_idx")
    stated_size = group_size(choices, k, groups, has_index="g_idx" in parts)
    taken = (0,) if version == 2 else _taken_from_words(settings, bits)

    def read() -> QuantizedWeight:
        index = parts["g_idx"].read() if "g_idx" in parts else None
        size = stated_size if index is None else int(np.count_nonzero(index == 0))
        zeros = _zero_points(parts["qzeros"].read().view(np.uint32), bits, taken)
        return weight_of(_codes(parts["qweight"], bits), parts["scales"].read().T, zeros[:, :n].T, size, index)

    return Entry((n, k), f"GPTQ{bits}", read, is_quantized=True)


def _codes(words: Entry, bits: int) -> PlacedCodes:
    """Views the codes in the file. A channel's bits run on from each word to the one below it."""
    assert words.mapped is not None
    (rows, n), encoding, (octets, give_back) = words.shape, ENCODINGS[f"u{bits}"], words.mapped()
    runs = Placement.dense(bits).repeated(encoding.least_group).addresses
    addresses = tuple(tuple(bit // 32 * 32 * n + bit % 32 for bit in code) for code in runs)
    placement = Placement(addresses, 4 * n * encoding.words)
    return PlacedCodes(octets, 4 * np.arange(n), 32 * rows // bits, encoding, placement, give_back=give_back)


def _zero_points(words: Array, bits: int, taken: tuple[int, ...] | None) -> Array:
    """Unpacks zero points. `taken` is what the writer took from each word in turn, or None for 1 from each field."""
    if taken is None:
        return (fields_of(words, bits) + 1) & (1 << bits) - 1
    return fields_of(words + np.resize(np.array(taken, np.uint32), words.shape[1]), bits)


def _taken_from_words(settings: dict[str, Any], bits: int) -> tuple[int, ...] | None:
    """Returns what a writer of the first version took from whole words, so that a field could borrow from the next."""
    meta = str(settings.get("meta"))
    if bits != 3:
        borrows = "gptqmodel" in meta or _numbers_in(str(settings.get("autoround_version"))) >= [0, 13]
        return (0xFFFFFFFF // ((1 << bits) - 1),) if borrows else None
    if "gptqmodel" not in meta:
        return None
    if not (release := re.search(r"gptqmodel:(\d[\d.]*)", meta)):
        raise Error("GPTQModel has stored 3-bit zero points in two ways, and meta does not name its version")
    return _SWAPPED_ONES if _numbers_in(release[1]) < [6, 1] else None


def _numbers_in(version: str) -> list[int]:
    return [int(each) for each in re.findall(r"\d{1,9}", version)]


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
