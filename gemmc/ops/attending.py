"""Scaled dot-product attention."""

import math
from typing import Any

from ..arrays.conversion import as_number
from ..arrays.dtypes import FLOATS
from ..graph.values import Value
from ..passes.core.errors import Error, require_count
from ..passes.core.limits import MAX_DIMENSION
from ..passes.core.sizes import quotient, spell
from .operands import as_flag, as_real, as_value, broadcast


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    bias: Any = None,
    soft_cap: float | None = None,
) -> Value:
    """Returns `softmax(scale * q @ k.T + bias + mask) @ v`, in q's dtype, for operands of `[B, H, S, D]`.

    k and v may have fewer heads, and more keys than there are queries. The last query's own key is the last key. With
    `causal` a query sees none after its own, and with a `window` only those that are fewer than that many from it.
    The mask is bool, and True where a key is seen, or additive. `soft_cap` makes each scaled product
    `soft_cap * tanh(product / soft_cap)`. A query that sees no key gives zeros.
    """
    q, k, v = (as_real(each, f"attention's {name}") for name, each in zip("qkv", (q, k, v), strict=True))
    shapes = f"{spell(q.shape)}, {spell(k.shape)} and {spell(v.shape)}"
    if (
        not 3 <= len(q.shape) == len(k.shape) == len(v.shape)
        or q.shape[-1] != k.shape[-1]
        or k.shape[:-1] != v.shape[:-1]
    ):
        raise Error(f"attention takes q of [B, H, S, D], k of [B, heads, L, D] and v of [B, heads, L, E], not {shapes}")
    if broadcast(q.shape[:-3], k.shape[:-3]) != q.shape[:-3] or quotient(q.shape[-3], k.shape[-3]) is None:
        raise Error(f"attention's k and v must have q's batch, and heads that divide q's, but the shapes are {shapes}")
    scores, extras = (*q.shape[:-1], k.shape[-2]), {"bias": bias, "mask": mask}
    added = {name: as_value(each, f"attention's {name}") for name, each in extras.items() if each is not None}
    for name, each in added.items():
        if each.dtype not in (*FLOATS, *["bool"] * (name == "mask")):
            raise Error(f"attention's {name} is {each.dtype}; expected floats" + " or bool" * (name == "mask"))
        if broadcast(scores, each.shape) != scores:
            raise Error(
                f"attention's {name} has shape {spell(each.shape)}, which does not broadcast to {spell(scores)}"
            )
    scale, soft_cap = (
        None if x is None else as_number(x, f"attention's {name}")
        for name, x in (("scale", scale), ("soft_cap", soft_cap))
    )
    if not math.isfinite(scale or 0) or not (soft_cap is None or 0 < soft_cap < math.inf):
        raise Error(f"attention needs a finite scale, and a soft_cap that is positive, not {scale} and {soft_cap}")
    behind = None if window is None else require_count("attention's window", window, MAX_DIMENSION) - 1
    band = behind, 0 if as_flag(causal, "attention's causal") else behind
    return Value(
        (*q.shape[:-1], v.shape[-1]), q.dtype, "attention", (q, k, v, *added.values()), (scale, soft_cap, band)
    )
