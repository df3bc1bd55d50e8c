"""llama.cpp's description of a model, in Transformers' terms."""

from functools import partial
from typing import Any

import gguf
import numpy as np

from ..files.contents import Entry, ModelWeights
from ..passes.support.errors import Error, require_count
from ..weights import QuantizedWeight
from .scheme import Weights

_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_REQUIRED = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_TABLE, _DIVISORS = "token_embd.weight", "rope_freqs.weight"
_LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def configuration(file: ModelWeights) -> dict[str, Any]:
    """What config.json would hold."""
    metadata = file._metadata
    if (architecture := metadata.get("general.architecture")) not in _CLASSES:
        raise Error(f"its architecture is {architecture!r:.60}; from_pretrained knows {', '.join(_CLASSES)}")
    own = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    if own.get("expert_count"):
        raise Error("it is a mixture of experts")
    if missing := [key for key in (*_REQUIRED.values(), _TABLE) if key not in own and key not in file]:
        raise Error(f"it lacks {', '.join(missing)}")
    require_count("block_count", own["block_count"], len(file))
    heads = own["attention.head_count"]
    head_size = own.get("attention.key_length", own["embedding_length"] // heads)
    if own.get("rope.dimension_count", head_size) != head_size:
        raise Error("it rotates only a part of each head")
    tokens = {role: own.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos", "eot", "eom", "padding")}
    ends = list(dict.fromkeys(tokens[role] for role in ("eos", "eot", "eom") if tokens[role] is not None))
    return {ours: own[theirs] for ours, theirs in _REQUIRED.items()} | {
        "architectures": [_CLASSES[architecture]],
        "vocab_size": file._entries[_TABLE].shape[0],
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rope_parameters": {"rope_theta": own.get("rope.freq_base", 1e4), **_rope_scaling(own, file)},
        "attention_bias": "blk.0.attn_output.bias" in file,
        "mlp_bias": "blk.0.ffn_up.bias" in file,
        "tie_word_embeddings": "output.weight" not in file,
        "bos_token_id": tokens["bos"],
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
        "pad_token_id": tokens["padding"],
    }


def _rope_scaling(own: dict[str, Any], file: ModelWeights) -> dict[str, Any]:
    if _DIVISORS in file:  # which is all that the file keeps of Llama 3's scaling; `renamed` checks the rest
        return {"rope_type": "llama3", "factor": round(float(np.max(np.asarray(file[_DIVISORS]))), 3), **_LLAMA_3}
    kind, factor = own.get("rope.scaling.type", "linear"), own.get("rope.scaling.factor", own.get("rope.scale_linear"))
    if kind not in ("none", "linear", "yarn"):
        raise Error(f"its rope.scaling.type is {kind!r:.60}; from_pretrained knows linear and yarn")
    if kind == "none" or factor in (None, 0, 1):
        return {"rope_type": "default"}
    original = own.get("rope.scaling.original_context_length", own["context_length"])
    return {"rope_type": kind, "factor": factor} | (
        {"original_max_position_embeddings": original} if kind == "yarn" else {}
    )


def renamed(file: ModelWeights, model: Any) -> dict[str, Entry]:
    config, entries = model.config, dict(file._entries)
    if entries.pop(_DIVISORS, None):
        rotary = model.model.rotary_emb
        unscaled, _ = rotary.compute_default_rope_parameters(config)
        if not np.allclose(np.asarray(file[_DIVISORS]), (unscaled / rotary.inv_freq).numpy(), rtol=1e-4):
            raise Error(f"its {_DIVISORS} is not Llama 3's scaling")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    ours = {names.get_name(name, try_suffixes=(".weight", ".bias")): name for name in model.state_dict()}
    for name, entry in entries.items():
        if name not in ours:
            raise Error(f"{type(model).__name__} has no place for {name!r:.200}")
        if config.model_type == "llama" and (".attn_q." in name or ".attn_k." in name):
            entries[name] = entry._replace(read=partial(_with_halves_apart, entry, config.head_dim))
    return {ours[name]: entry for name, entry in entries.items()}


def _with_halves_apart(entry: Entry, head_size: int) -> Weights:
    """llama.cpp rotates neighbouring channels together, and Transformers those that are half a head apart."""
    stored = entry.read()
    rows = np.arange(entry.shape[0]).reshape(-1, head_size // 2, 2).swapaxes(1, 2).reshape(-1)
    if not isinstance(stored, QuantizedWeight):
        return stored[rows]
    zero_point, offset = (None if each is None else each[rows] for each in (stored.zero_point, stored.offset))
    return QuantizedWeight(stored.codes[rows], stored.scale[rows], zero_point, offset, stored.bits)
