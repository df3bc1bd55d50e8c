"""llama.cpp's description of a model, in Transformers' terms."""

import re
from typing import Any

from ...files.contents import ModelWeights, require_shape
from ...passes.core.errors import Error, require_count
from .gguf_architectures import EPSILONS, Architecture, architecture_of
from .gguf_attention import scale_settings, window_settings
from .gguf_metadata import Hyperparameters
from .gguf_rotary import rotary_settings
from .gguf_tokens import special_tokens

_TABLE, _ATTENTION = "token_embd.weight", "blk.0.attn_output.weight"
_BIASES = {
    "attention_bias": re.compile(r"blk\.\d+\.attn_(q|k|v|output)\.bias"),
    "use_qkv_bias": re.compile(r"blk\.\d+\.attn_[qkv]\.bias"),
    "mlp_bias": re.compile(r"blk\.\d+\.ffn_(gate|up|down)\.bias"),
}
_SOFTMAX = 1  # among the values of expert_gating_func


def configuration(file: ModelWeights) -> dict[str, Any]:
    """Returns what config.json would hold. Each key of the metadata is obeyed, known to be harmless, or refused."""
    metadata = file._metadata
    architecture = architecture_of(metadata)
    if (kind := metadata.get("general.type", "model")) != "model":
        raise Error(f"its general.type is {kind!r:.60}, not 'model'")
    keys, usual = Hyperparameters(metadata, metadata["general.architecture"]), architecture.usual
    if missing := [name for name in (_TABLE, _ATTENTION) if name not in file]:
        raise Error(f"it lacks {', '.join(missing)}")
    values: dict[str, Any] = _sizes(keys, file)
    values |= _experts(keys, architecture, values["feed_forward_length"]) | _caps(keys, architecture)
    values |= {key: keys.real(key) for key in EPSILONS if key in architecture.settings}
    head_size, context, vocabulary = values["attention.key_length"], values["context_length"], values["vocab_size"]
    keys.require("hidden_activation", getattr(usual, "hidden_act", None) or getattr(usual, "hidden_activation", "silu"))
    settings = {
        **architecture.fixed,
        **{setting: values[key] for key, setting in architecture.settings.items() if key in values},
        "vocab_size": vocabulary,
        "head_dim": head_size,
        **window_settings(keys, architecture, context),
        **scale_settings(keys, architecture, head_size, values["embedding_length"] // values["attention.head_count"]),
        **rotary_settings(keys, file, architecture, head_size, context),
        **{setting: any(map(names.fullmatch, file)) for setting, names in _BIASES.items() if hasattr(usual, setting)},
        "tie_word_embeddings": "output.weight" not in file,
        **special_tokens(metadata, vocabulary),
    }
    keys.finish()
    return settings


def _sizes(keys: Hyperparameters, file: ModelWeights) -> dict[str, int]:
    width, heads, context = map(keys.count, ("embedding_length", "attention.head_count", "context_length"))
    head_size, vocabulary = (
        keys.count("attention.key_length", width // heads),
        next(iter(file._entries[_TABLE].shape), 0),
    )
    # Before anything is made of these sizes, the tensors must bear them out.
    require_shape(_TABLE, file._entries[_TABLE], (vocabulary, width))
    require_shape(
        f"by its head_count and key_length, {_ATTENTION}", file._entries[_ATTENTION], (width, heads * head_size)
    )
    if head_size % 2:
        keys.refuse("attention.key_length", head_size, "needs an even number")
    if heads % (shared_heads := keys.count("attention.head_count_kv", heads)):
        keys.refuse("attention.head_count_kv", shared_heads, f"needs a divisor of the {heads} heads")
    keys.require("attention.value_length", head_size)
    keys.require("embedding_length_out", width, 0)
    if "tokenizer.ggml.tokens" in file._metadata:  # then llama.cpp counts those
        keys.ignore("vocab_size")
    keys.require("vocab_size", vocabulary)
    return {
        "vocab_size": vocabulary,
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": keys.count("feed_forward_length"),
        "block_count": require_count("block_count", keys.layers, len(file)),
        "attention.head_count": heads,
        "attention.head_count_kv": shared_heads,
        "attention.key_length": head_size,
    }


def _experts(keys: Hyperparameters, architecture: Architecture, dense_width: int) -> dict[str, int]:
    width, shared_width = "expert_feed_forward_length", "expert_shared_feed_forward_length"
    if "expert_count" not in architecture.settings:
        keys.require("expert_count", 0)
        keys.require("expert_used_count", 0)
        keys.ignore(width, "expert_gating_func")
        return {}
    count = keys.count("expert_count")
    if (used := keys.count("expert_used_count")) > count:
        keys.refuse("expert_used_count", used, f"needs no more than the expert_count of {count}")
    keys.require("expert_gating_func", _SOFTMAX)
    values = {"expert_count": count, "expert_used_count": used}
    if width in architecture.settings:
        values[width] = keys.count(width, dense_width // used)
    else:  # the model has no dense layers, and one width
        values["feed_forward_length"] = keys.count(width, dense_width)
    if shared_width in architecture.settings:
        values[shared_width] = keys.count(shared_width, dense_width)
    return values


def _caps(keys: Hyperparameters, architecture: Architecture) -> dict[str, float | None]:
    """Takes the soft caps that the model has. Its usual ones are llama.cpp's too."""
    attention, final = "attn_logit_softcapping", "final_logit_softcapping"
    caps = {key: getattr(architecture.usual, key) for key in (attention, final) if key in architecture.settings}
    if not caps.get(attention):  # Gemma 3 has the setting, but its layers do not apply it
        caps.pop(attention, None)
    return {key: keys.real(key, usual or 0) or None for key, usual in caps.items()}
