"""llama.cpp's description of a model, in Transformers' terms."""

import re
from functools import partial
from typing import Any

import gguf
import numpy as np

from ...files.contents import Entry, ModelWeights, require_shape
from ...passes.core.errors import Error, require_count
from ...weights.precision import Weights
from ...weights.quantized import QuantizedWeight
from .gguf_metadata import Hyperparameters
from .gguf_rotary import DIVISORS, rope_parameters
from .gguf_tokens import special_tokens

_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_TABLE, _QUERIES = "token_embd.weight", "blk.0.attn_q.weight"
_BIASES = {
    "attention_bias": re.compile(r"blk\.\d+\.attn_(q|k|v|output)\.bias"),
    "mlp_bias": re.compile(r"blk\.\d+\.ffn_(gate|up|down)\.bias"),
}


def configuration(file: ModelWeights) -> dict[str, Any]:
    """Returns what config.json would hold. Each key of the metadata is obeyed, known to be harmless, or refused."""
    metadata = file._metadata
    if (architecture := metadata.get("general.architecture")) not in _CLASSES:
        raise Error(f"its architecture is {architecture!r:.60}; from_pretrained knows {', '.join(_CLASSES)}")
    if (kind := metadata.get("general.type", "model")) != "model":
        raise Error(f"its general.type is {kind!r:.60}, not 'model'")
    keys = Hyperparameters(metadata, architecture)
    if keys.take("expert_count", 0):
        raise Error("its expert_count makes it a mixture of experts")
    if missing := [name for name in (_TABLE, _QUERIES) if name not in file]:
        raise Error(f"it lacks {', '.join(missing)}")
    sizes = _sizes(keys, file)
    rope = rope_parameters(keys, file, sizes["head_dim"], sizes["max_position_embeddings"])
    epsilon = keys.real("attention.layer_norm_rms_epsilon")
    keys.finish()
    return {
        "architectures": [_CLASSES[architecture]],
        **sizes,
        "rms_norm_eps": epsilon,
        "rope_parameters": rope,
        **{setting: any(map(names.fullmatch, file)) for setting, names in _BIASES.items()},
        "tie_word_embeddings": "output.weight" not in file,
        **special_tokens(metadata, sizes["vocab_size"]),
    }


def _sizes(keys: Hyperparameters, file: ModelWeights) -> dict[str, int]:
    width, heads, context = map(keys.count, ("embedding_length", "attention.head_count", "context_length"))
    head_size, vocabulary = (
        keys.count("attention.key_length", width // heads),
        next(iter(file._entries[_TABLE].shape), 0),
    )
    # Before anything is made of these sizes, the tensors must bear them out.
    require_shape(_TABLE, file._entries[_TABLE], (vocabulary, width))
    require_shape(f"by its head_count and key_length, {_QUERIES}", file._entries[_QUERIES], (heads * head_size, width))
    if head_size % 2:
        keys.refuse("attention.key_length", head_size, "needs an even number")
    if heads % (shared_heads := keys.count("attention.head_count_kv", heads)):
        keys.refuse("attention.head_count_kv", shared_heads, f"needs a divisor of the {heads} heads")
    if 0 < (window := keys.real("attention.sliding_window", 0)) < context:
        keys.refuse("attention.sliding_window", int(window), "attends to the whole context")
    keys.require("attention.value_length", head_size)
    keys.require("attention.scale", head_size**-0.5, 0)
    keys.require("embedding_length_out", width, 0)
    if "tokenizer.ggml.tokens" in file._metadata:  # then llama.cpp counts those
        keys.ignore("vocab_size")
    keys.require("vocab_size", vocabulary)
    return {
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "hidden_size": width,
        "intermediate_size": keys.count("feed_forward_length"),
        "num_hidden_layers": require_count("block_count", keys.layers, len(file)),
        "num_attention_heads": heads,
        "num_key_value_heads": shared_heads,
        "head_dim": head_size,
    }


def renamed(file: ModelWeights, model: Any) -> dict[str, Entry]:
    """Returns the tensors, under the names of the model's parameters. A bias that the file lacks is zeros."""
    config, entries = model.config, {}
    stored = {name: entry for name, entry in file._entries.items() if name != DIVISORS}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for ours, empty in model.state_dict().items():
        name, shape = str(names.get_name(ours, try_suffixes=(".weight", ".bias"))), tuple(empty.shape)
        if entry := stored.pop(name, None):
            require_shape(name, entry, shape)
            is_reordered = config.model_type == "llama" and (".attn_q." in name or ".attn_k." in name)
            apart = partial(_with_halves_apart, entry, config.head_dim)
            entries[ours] = entry._replace(read=apart) if is_reordered else entry
        elif name.endswith(".bias"):
            entries[ours] = Entry(shape, "float32", partial(np.zeros, shape, np.float32))
        elif name != "output.weight":
            raise Error(f"it lacks {name}")
    for name in stored:
        if not name.endswith(".bias") or np.any(np.asarray(file[name])):
            raise Error(f"{type(model).__name__} has no place for {name!r:.200}")
    return entries


def _with_halves_apart(entry: Entry, head_size: int) -> Weights:
    """Reads a weight with its rows in the order that Transformers' rotary embedding expects.

    llama.cpp rotates neighbouring channels together, and Transformers those that are half a head apart.
    """
    stored = entry.read()
    rows = np.arange(entry.shape[0]).reshape(-1, head_size // 2, 2).swapaxes(1, 2).reshape(-1)
    return stored._rows(lambda each: each[rows]) if isinstance(stored, QuantizedWeight) else stored[rows]
