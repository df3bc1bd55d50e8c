"""AWQ's gemm layout. Codes and zeros are packed along N, into `[K, N / 8]` and `[groups, N / 8]` words."""

from typing import Any

import numpy as np

from ..passes.core.errors import Error
from ..passes.machine.encodings import ENCODINGS
from ..weights.placement import Placement
from ..weights.quantized import QuantizedWeight
from .contents import Entry, require_shape
from .mapped_codes import in_file, transposed, weight_of
from .quantization_config import FORMAT_KEYS, group_size

# A word holds four even channels and then four odd ones.
_IN_A_WORD = Placement(tuple(tuple(range(4 * at, 4 * at + 4)) for at in (0, 4, 1, 5, 2, 6, 3, 7)), 4)


def awq_layer(parts: dict[str, Entry], settings: dict[str, Any], choices: list[dict[str, Any]]) -> Entry:
    """Joins an AWQ layer's tensors into one quantized weight. `choices` come from `layer_settings`."""
    for key in FORMAT_KEYS:
        if str(settings.get(key) or "gemm").lower() != "gemm":
            raise Error(f"its {key} makes it AWQ in the {settings[key]!r:.60} layout; gemmc reads the gemm layout")
    if settings.get("is_marlin_format"):
        raise Error("is_marlin_format is set; gemmc reads AWQ's gemm layout")
    if not (choices := [choice for choice in choices if choice["bits"] in (4, None)]):
        raise Error(f"it is AWQ of {settings['bits']!r:.60} bits; gemmc reads 4")
    (k, words), groups = parts["qweight"].shape, parts["scales"].shape[0]
    require_shape("in AWQ's gemm layout, scales", parts["scales"], (groups, 8 * words))
    require_shape("in AWQ's gemm layout, qzeros", parts["qzeros"], (groups, words))
    size = group_size(choices, k, groups)
    if "g_idx" in parts and not np.array_equal(parts["g_idx"].read(), np.arange(k) // (size or max(k // groups, 1))):
        raise Error("its g_idx reorders the groups, which AWQ never does")
    if not settings.get("zero_point", True) and (parts["qzeros"].read().view(np.uint32) != 0x88888888).any():
        raise Error("zero_point is false, but its qzeros are not all 8")

    def read() -> QuantizedWeight:
        codes = transposed(in_file(parts["qweight"], (k, 8 * words), ENCODINGS["u4"], _IN_A_WORD))
        zeros = in_file(parts["qzeros"], (groups, 8 * words), ENCODINGS["u4"], _IN_A_WORD).read()
        return weight_of(codes, parts["scales"].read().T, zeros.T, size)

    return Entry((8 * words, k), "AWQ4", read, is_quantized=True)
