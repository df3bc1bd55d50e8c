"""The byte orders in which PyTorch's tinygemm stores 4-bit codes."""

import os

import numpy as np

from ..arrays.conversion import Array
from ..machine.host import host
from ..passes.core.errors import Error
from ..passes.core.sizes import check_shape, spell
from ..passes.machine.formats import FORMATS
from ..passes.machine.target import AVX512
from .subbytes import unpack

# For each of tinygemm's layouts: the channels in a block, and whether a byte of a full block pairs
# channels that are half a block apart. Otherwise it pairs neighbours.
_TINYGEMM = {"avx512": (64, True), "avx2": (32, True), "generic": (32, False)}
_CAPABILITIES = {"avx512": "avx512", "avx2": "avx2", "default": "generic"}


def from_tinygemm(packed: Array, layout: str) -> Array:
    """Unpacks to `[N, K]` codes. Despite its shape, `packed` holds blocks of channels, each stored K by channel."""
    if not isinstance(layout, str) or layout not in ("host", *_TINYGEMM):
        raise Error(f"from_tinygemm's layout must be one of host, {', '.join(_TINYGEMM)}, not {layout!r:.60}")
    if packed.ndim != 2 or packed.dtype != np.uint8 or len(packed) % 16:
        raise Error(
            "from_tinygemm takes what _convert_weight_to_int4pack_for_cpu gives: [N, K/2] uint8, with N a multiple "
            f"of 16, not {spell(packed.shape)} {packed.dtype.name}"
        )
    check_shape(packed.shape)
    block, pairs_halves = _TINYGEMM[_host_layout() if layout == "host" else layout]
    k = 2 * packed.shape[1]
    codes = np.empty((len(packed), k), np.uint8)
    for start in range(0, len(packed), block):
        stored = packed[start : start + block].reshape(k, -1)
        is_split = pairs_halves and stored.shape[1] == block // 2
        by_channel = np.hstack([stored & 15, stored >> 4]) if is_split else unpack(stored, FORMATS["u4"])
        codes[start : start + block] = by_channel.T
    return codes


def _host_layout() -> str:
    """Returns the layout that PyTorch's kernels use on this CPU."""
    if asked := _CAPABILITIES.get(os.environ.get("ATEN_CPU_CAPABILITY", "")):
        return asked
    features = host().features
    return "avx512" if features.issuperset(AVX512) else "avx2" if features.issuperset(("avx2", "fma")) else "generic"
