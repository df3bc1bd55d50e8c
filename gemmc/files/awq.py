"""AWQ's gemm layout. Codes and zeros are packed along N, into `[K, N / 8]` and `[groups, N / 8]` words."""

from typing import Any

from ..arrays import Array
from ..passes.support.errors import Error
from ..weights import QuantizedWeight
from .contents import Entry, require_shape, split_bytes


def awq_layer(parts: dict[str, Entry], settings: dict[str, Any]) -> Entry:
    for key in "version", "format", "checkpoint_format":
        if str(settings.get(key) or "gemm").lower() != "gemm":
            raise Error(f"it is AWQ in the {settings[key]!r:.60} layout; gemmc reads the gemm layout")
    if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
        raise Error(f"it is AWQ of {bits!r:.60} bits; gemmc reads 4")
    (k, words), groups = parts["qweight"].shape, parts["scales"].shape[0]
    require_shape("in AWQ's gemm layout, scales", parts["scales"], (groups, 8 * words))
    require_shape("in AWQ's gemm layout, qzeros", parts["qzeros"], (groups, words))

    def read() -> QuantizedWeight:
        codes, zeros = (_by_channel(parts[part].read()) for part in ("qweight", "qzeros"))
        return QuantizedWeight(codes, parts["scales"].read().T, zeros, bits=4)

    return Entry((8 * words, k), "AWQ4", read, is_quantized=True)


def _by_channel(words: Array) -> Array:
    """Of its eight channels, a word holds the even ones and then the odd ones."""
    return split_bytes(words, 4).reshape(len(words), -1, 2, 4).transpose(1, 3, 2, 0).reshape(-1, len(words))
