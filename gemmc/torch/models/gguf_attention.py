"""A GGUF model's sliding windows and the scale of its attention, as Transformers' settings."""

from typing import Any

from .gguf_architectures import Architecture
from .gguf_metadata import Hyperparameters

_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


def window_settings(keys: Hyperparameters, architecture: Architecture, context: int) -> dict[str, Any]:
    period, window = architecture.conventions.window_period, int(keys.real(_WINDOW, architecture.conventions.window))
    if period is None:
        keys.ignore(_PATTERN)
        if 0 < window < context:
            keys.refuse(_WINDOW, window, "attends to the whole context in this architecture")
        return {"sliding_window": None} if hasattr(architecture.usual, "sliding_window") else {}
    if not period:
        keys.require(_PATTERN, 0)
        return {"sliding_window": window if 0 < window < context else None}
    if (slides := keys.for_each_layer(_PATTERN)) is None:
        period = int(keys.real(_PATTERN, period))
        slides = [not period or (layer + 1) % period for layer in range(keys.layers)]
    return {
        "sliding_window": window or context,  # these models make its mask even if no layer uses it
        "layer_types": ["sliding_attention" if window and each else "full_attention" for each in slides],
    }


def scale_settings(keys: Hyperparameters, architecture: Architecture, head_size: int, share: int) -> dict[str, Any]:
    """`share` is the model's width divided by the number of heads."""
    size = share if keys.layers == architecture.conventions.layers_with_wide_scale else head_size
    keys.require("attention.scale", size**-0.5, 0)
    return {"query_pre_attn_scalar": size} if hasattr(architecture.usual, "query_pre_attn_scalar") else {}
