"""A GGUF model's rotary embedding, as Transformers' `rope_parameters`."""

import math
from typing import Any

import numpy as np

from ...arrays.conversion import Array
from ...files.contents import ModelWeights, require_shape
from ...passes.core.errors import Error
from .gguf_metadata import Hyperparameters

DIVISORS = "rope_freqs.weight"  # of each frequency, which is all that a file keeps of Llama 3's scaling

_YARN_KEYS = "attn_factor", "ext_factor", "log_multiplier", "beta_fast", "beta_slow", "truncate"
_LLAMA_3_CONTEXT, _LLAMA_3_TURNS = 8192, (1.0, 4.0)


def rope_parameters(keys: Hyperparameters, file: ModelWeights, head_size: int, context: int) -> dict[str, Any]:
    keys.require("rope.dimension_count", head_size)
    if (base := keys.real("rope.freq_base", 1e4)) <= 1:
        keys.refuse("rope.freq_base", base, "needs more than 1")
    if (kind := keys.take("rope.scaling.type", "linear")) not in ("none", "linear", "yarn"):
        keys.refuse("rope.scaling.type", kind, "knows linear and yarn")
    factor = keys.real("rope.scaling.factor", keys.real("rope.scale_linear", 0))
    factor = 1.0 if kind == "none" else factor or 1.0
    original = int(keys.real("rope.scaling.original_context_length", 0)) or context
    magnitude = keys.real("rope.scaling.attn_factor", 1)  # of the sines and cosines, whatever the scaling
    if kind == "yarn":
        if DIVISORS in file:
            raise Error(f"it has both YaRN and {DIVISORS}, which from_pretrained cannot combine")
        return {"rope_theta": base, **_yarn(keys, factor, original, magnitude)}
    keys.ignore(*(f"rope.scaling.yarn_{key}" for key in _YARN_KEYS))
    return {"rope_theta": base, **_divided(factor * _divisors(file, head_size), base, magnitude, context)}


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


def _divisors(file: ModelWeights, head_size: int) -> Array:
    if DIVISORS not in file:
        return np.ones(head_size // 2)
    require_shape(DIVISORS, file._entries[DIVISORS], (head_size // 2,))
    divisors = np.asarray(file[DIVISORS], np.float64)
    if not (np.isfinite(divisors) & (divisors > 0)).all():
        raise Error(f"its {DIVISORS} must be finite and above 0")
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
