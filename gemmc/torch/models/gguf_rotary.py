"""A GGUF model's rotary embedding, as Transformers' `rope_parameters`."""

import math
from typing import Any

import numpy as np

from ...arrays.conversion import Array
from ...files.contents import ModelWeights, require_shape
from ...passes.core.errors import Error
from .gguf_architectures import Architecture
from .gguf_metadata import Hyperparameters

_DIVISORS = "rope_freqs.weight"  # of each frequency, which is all that a file keeps of Llama 3's scaling
_LONGROPE = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}
_YARN_KEYS = "attn_factor", "ext_factor", "log_multiplier", "beta_fast", "beta_slow", "truncate"
_LLAMA_3_CONTEXT, _LLAMA_3_TURNS = 8192, (1.0, 4.0)


def rotary_settings(
    keys: Hyperparameters, file: ModelWeights, architecture: Architecture, head_size: int, context: int
) -> dict[str, Any]:
    usual = architecture.usual.rope_parameters
    size, part = _rotated_part(keys, head_size, "partial_rotary_factor" in usual)
    base = _base(keys, "rope.freq_base")
    if _has_longrope(architecture):
        original, scaling = _longrope(keys, file, size, context)
        return {
            "original_max_position_embeddings": original,
            "rope_parameters": {"rope_theta": base, **scaling, **part},
        }
    if "sliding_attention" in usual:  # those layers have a base of their own, and are never scaled
        keys.require("rope.scaling.attn_factor", 1)
        local = {"rope_type": "default", "rope_theta": _base(keys, "rope.freq_base_swa"), **part}
        whole = _scaled(keys, file, size, base, context) | part
        return {"rope_parameters": {"full_attention": whole, "sliding_attention": local}}
    if architecture.conventions.window_period is not None:
        keys.require("rope.freq_base_swa", base)
    return {"rope_parameters": _scaled(keys, file, size, base, context) | part}


def rotary_tensors(architecture: Architecture) -> tuple[str, ...]:
    """Names the tensors that `rotary_settings` obeys."""
    if _has_longrope(architecture):
        return tuple(_LONGROPE.values())
    return () if "sliding_attention" in architecture.usual.rope_parameters else (_DIVISORS,)


def _has_longrope(architecture: Architecture) -> bool:
    return hasattr(architecture.usual, "original_max_position_embeddings")


def _rotated_part(keys: Hyperparameters, head_size: int, may_be_partial: bool) -> tuple[int, dict[str, float]]:
    """Returns how many of a head's channels are rotated, and the parameter that says so."""
    if not may_be_partial:
        keys.require("rope.dimension_count", head_size)
        return head_size, {}
    if (size := keys.count("rope.dimension_count", head_size)) % 2 or size > head_size:
        keys.refuse("rope.dimension_count", size, f"needs an even number up to {head_size}")
    share = size / head_size  # which Transformers multiplies out again, and rounds down
    return size, {"partial_rotary_factor": share if int(head_size * share) == size else math.nextafter(share, 1)}


def _base(keys: Hyperparameters, key: str) -> float:
    if (base := keys.real(key, 1e4)) <= 1:
        keys.refuse(key, base, "needs more than 1")
    return base


def _longrope(keys: Hyperparameters, file: ModelWeights, size: int, context: int) -> tuple[int, dict[str, Any]]:
    """Returns the length past which the long factors apply, and the scaling. These models can have no other kind."""
    keys.require("rope.scaling.type", "longrope", "linear", "none")
    for key in "rope.scaling.factor", "rope.scale_linear":
        keys.require(key, 0, 1)
    original = int(keys.real("rope.scaling.original_context_length", 0)) or context
    magnitude, found = keys.real("rope.scaling.attn_factor", 1), [name for name in _LONGROPE.values() if name in file]
    if len(found) == 1:
        raise Error(f"it must have both or neither of {' and '.join(_LONGROPE.values())}")
    if not found and magnitude == 1:
        return original, {"rope_type": "default"}
    return original, {
        "rope_type": "longrope",
        "factor": max(context / original, 1.0),
        "attention_factor": magnitude,
        "original_max_position_embeddings": original,
        **{setting: _divisors(file, name, size).tolist() for setting, name in _LONGROPE.items()},
    }


def _scaled(keys: Hyperparameters, file: ModelWeights, size: int, base: float, context: int) -> dict[str, Any]:
    if (kind := keys.take("rope.scaling.type", "linear")) not in ("none", "linear", "yarn"):
        keys.refuse("rope.scaling.type", kind, "knows linear and yarn")
    factor = keys.real("rope.scaling.factor", keys.real("rope.scale_linear", 0))
    factor = 1.0 if kind == "none" else factor or 1.0
    original = int(keys.real("rope.scaling.original_context_length", 0)) or context
    magnitude = keys.real("rope.scaling.attn_factor", 1)  # of the sines and cosines, whatever the scaling
    if kind == "yarn":
        if _DIVISORS in file:
            raise Error(f"it has both YaRN and {_DIVISORS}, which from_pretrained cannot combine")
        return {"rope_theta": base, **_yarn(keys, factor, original, magnitude)}
    keys.ignore(*(f"rope.scaling.yarn_{key}" for key in _YARN_KEYS))
    return {"rope_theta": base, **_divided(factor * _divisors(file, _DIVISORS, size), base, magnitude, context)}


def _yarn(keys: Hyperparameters, factor: float, original: int, magnitude: float) -> dict[str, Any]:
    keys.require("rope.scaling.yarn_ext_factor", 1, -1)
    keys.require("rope.scaling.yarn_log_multiplier", 0)
    # The converter copies Transformers' attention_factor here, and that replaces YaRN's own.
    usual = 1 + 0.1 * math.log(max(factor, 1))
    stated = {
        "attention_factor": magnitude * keys.real("rope.scaling.yarn_attn_factor", usual),
        "beta_fast": keys.real("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": keys.real("rope.scaling.yarn_beta_slow", 1),
        "truncate": keys.take("rope.scaling.yarn_truncate", True),
    }
    defaults = {"attention_factor": usual, "beta_fast": 32, "beta_slow": 1, "truncate": True}
    if not stated["beta_fast"] >= stated["beta_slow"] > 0:
        raise Error("its rope.scaling.yarn_beta_slow must be above 0, and no more than its yarn_beta_fast")
    if not isinstance(stated["truncate"], bool):
        keys.refuse("rope.scaling.yarn_truncate", stated["truncate"], "takes only true or false")
    changed = {key: value for key, value in stated.items() if value != defaults[key]}
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original, **changed}


def _divisors(file: ModelWeights, name: str, size: int) -> Array:
    if name not in file:
        return np.ones(size // 2)
    require_shape(name, file._entries[name], (size // 2,))
    divisors = np.asarray(file[name], np.float64)
    if not (np.isfinite(divisors) & (divisors > 0)).all():
        raise Error(f"its {name} must be finite and above 0")
    return divisors


def _divided(divisors: Array, base: float, magnitude: float, context: int) -> dict[str, Any]:
    """Returns the plainest of Transformers' rotary scalings that divides the frequencies by `divisors`."""
    most, (few, many) = float(divisors.max()), _LLAMA_3_TURNS
    if magnitude == 1 and (divisors == most).all():
        return {"rope_type": "default"} if most == 1 else {"rope_type": "linear", "factor": most}
    # Llama 3 slows the frequencies that turn few times in its context, keeps those that turn often, and blends between.
    turns = _LLAMA_3_CONTEXT / (2 * math.pi) * base ** -(np.arange(len(divisors)) / len(divisors))
    if magnitude == 1 and np.allclose(1 / divisors, np.interp(turns, (few, many), (1 / most, 1)), rtol=1e-4, atol=0):
        limits = {
            "low_freq_factor": few,
            "high_freq_factor": many,
            "original_max_position_embeddings": _LLAMA_3_CONTEXT,
        }
        return {"rope_type": "llama3", "factor": round(most, 3), **limits}
    # LongRoPE takes any divisors. With the same for short and long inputs, it does nothing more.
    each = dict.fromkeys(("short_factor", "long_factor"), divisors.tolist())
    return {
        "rope_type": "longrope",
        "factor": 1.0,
        "attention_factor": magnitude,
        "original_max_position_embeddings": context,
        **each,
    }
