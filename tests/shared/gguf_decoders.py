"""Tiny random GGUF models of each architecture, written in the file's own terms.

tests/stored/write_llama_cpp_logits.py stores what llama.cpp computes from them. Run it after any change here.
"""

from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

LOGITS = Path(__file__).parents[1] / "stored" / "llama_cpp_logits.npz"
TOKENS, VOCABULARY, WIDTH, HEADS, EXPERTS = np.arange(3, 27, 2), 32, 64, 4, 4


class Decoder(NamedTuple):
    architecture: str
    parts: str  # the names in `_layer` and `_whole` of its tensors
    keys: dict
    head_size: int = 16
    layers: int = 2
    kind: str = "Q4_0"  # of the matrices, when it is quantized


def _attention(more=""):
    return f"attn_norm attn_q attn_k attn_v attn_output {more}"


_MLP, _STACKS = "ffn_gate ffn_up ffn_down", "ffn_gate_inp ffn_gate_exps ffn_up_exps ffn_down_exps"
_HEAD_NORMS, _QKV_BIASES = "attn_q_norm attn_k_norm", "attn_q.bias attn_k.bias attn_v.bias"
_NORM_BIASES = "attn_norm.bias ffn_norm.bias output_norm.bias"
_GEMMA = _attention(f"post_attention_norm ffn_norm {_MLP} post_ffw_norm")
_PHI = "attn_norm attn_qkv attn_output ffn_norm ffn_up ffn_down output"
_LONGROPE = f"{_PHI} rope_factors_short rope_factors_long"
_ROUTED = {"expert_count": EXPERTS, "expert_used_count": 2}
_NARROW = _ROUTED | {"expert_feed_forward_length": 32}
_WINDOW = {"attention.sliding_window": 4}
_LINEAR = {"rope.freq_base": 1e6, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 256}
_LAYER_NORM = {"attention.layer_norm_epsilon": 1e-2, "attention.layer_norm_rms_epsilon": None}
_PARTIAL = {"rope.dimension_count": 12, "rope.scaling.attn_factor": 1.2, "attention.sliding_window": 2048}

DECODERS = {
    "llama": Decoder("llama", _attention(f"ffn_norm {_MLP} rope_freqs"), {}),
    "mixtral": Decoder("llama", _attention(f"ffn_norm {_STACKS} output"), _ROUTED),
    "qwen2": Decoder("qwen2", _attention(f"ffn_norm {_MLP} {_QKV_BIASES}"), _YARN, kind="Q8_0"),
    "qwen3": Decoder("qwen3", _attention(f"ffn_norm {_MLP} {_HEAD_NORMS}"), {}, 32, kind="Q5_1"),
    "qwen2moe": Decoder(
        "qwen2moe",
        _attention(f"ffn_norm {_STACKS} {_QKV_BIASES} output ffn_gate_inp_shexp ffn_gate_shexp ffn_up_shexp")
        + " ffn_down_shexp",
        _NARROW | {"expert_shared_feed_forward_length": 128},
        kind="Q8_0",
    ),
    "qwen3moe": Decoder("qwen3moe", _attention(f"ffn_norm {_STACKS} {_HEAD_NORMS} output"), _NARROW, 32),
    "gpt-oss": Decoder(
        "gpt-oss",
        _attention(f"attn_sinks attn_output.bias {_QKV_BIASES} post_attention_norm {_STACKS} output")
        + "".join(f" {name}.bias" for name in _STACKS.split()),
        _NARROW | _WINDOW | _YARN | {"rope.freq_base": 1.5e5},
        32,
        kind="MXFP4",
    ),
    "gemma2": Decoder("gemma2", _GEMMA, _WINDOW | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}, 32),
    "gemma2 of 27B's depth": Decoder("gemma2", _GEMMA, {}, 8, 46),
    "gemma3": Decoder("gemma3", f"{_GEMMA} {_HEAD_NORMS}", _WINDOW | _LINEAR, 32, 7),
    "gemma3 of 27B's depth": Decoder("gemma3", f"{_GEMMA} {_HEAD_NORMS}", _WINDOW, 8, 62),
    "gemma3 with a pattern": Decoder(
        "gemma3",
        f"{_GEMMA} {_HEAD_NORMS}",
        _WINDOW | _YARN | {"attention.sliding_window_pattern": [False, True], "rope.freq_base_swa": 100.0},
    ),
    "gemma3 with no window": Decoder(
        "gemma3", f"{_GEMMA} {_HEAD_NORMS} output", _LINEAR | {"final_logit_softcapping": 3.0}
    ),
    "phi3": Decoder("phi3", _PHI, {"attention.sliding_window": 0, "rope.scaling.original_context_length": 1024}),
    "phi3 with a short context": Decoder("phi3", _LONGROPE, _PARTIAL | {"rope.scaling.original_context_length": 512}),
    "phi3 with a long context": Decoder("phi3", _LONGROPE, _PARTIAL | {"rope.scaling.original_context_length": 8}),
    "stablelm": Decoder(
        "stablelm",
        _attention(f"ffn_norm {_MLP} {_NORM_BIASES} {_QKV_BIASES} output"),
        _LAYER_NORM | {"rope.dimension_count": 4, "use_parallel_residual": True},
    ),
    "starcoder2": Decoder(
        "starcoder2",
        _attention(f"ffn_norm ffn_up ffn_down {_NORM_BIASES} {_QKV_BIASES} attn_output.bias ffn_up.bias ffn_down.bias"),
        _LAYER_NORM,
    ),
}


def metadata(decoder):
    return {
        "/tokenizer.ggml.model": "none",
        "vocab_size": VOCABULARY,
        "context_length": 1024,
        "embedding_length": WIDTH,
        "feed_forward_length": WIDTH,
        "block_count": decoder.layers,
        "attention.head_count": HEADS,
        "attention.head_count_kv": HEADS // 2,
        "attention.key_length": decoder.head_size,
        "attention.value_length": decoder.head_size,
        "attention.layer_norm_rms_epsilon": 1e-2,
    } | decoder.keys


def _whole(decoder):
    pairs = decoder.keys.get("rope.dimension_count", decoder.head_size) // 2
    return {
        **dict.fromkeys(("token_embd", "output"), (VOCABULARY, WIDTH)),
        "output_norm": (WIDTH,),
        **dict.fromkeys(("rope_freqs", "rope_factors_short", "rope_factors_long"), (pairs,)),
    }


def _layer(decoder):
    queries, narrow = HEADS * decoder.head_size, decoder.keys.get("expert_feed_forward_length", WIDTH)
    return {
        **dict.fromkeys(("attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm"), (WIDTH,)),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (decoder.head_size,)),
        **dict.fromkeys(("attn_k", "attn_v"), (queries // 2, WIDTH)),
        "attn_q": (queries, WIDTH),
        "attn_qkv": (2 * queries, WIDTH),
        "attn_output": (WIDTH, queries),
        "attn_sinks": (HEADS,),
        **dict.fromkeys(("ffn_gate", "ffn_down"), (WIDTH, WIDTH)),
        "ffn_up": (2 * WIDTH if decoder.architecture == "phi3" else WIDTH, WIDTH),
        "ffn_gate_inp": (EXPERTS, WIDTH),
        **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (EXPERTS, narrow, WIDTH)),
        "ffn_down_exps": (EXPERTS, WIDTH, narrow),
        "ffn_gate_inp_shexp": (WIDTH,),
        **dict.fromkeys(("ffn_gate_shexp", "ffn_up_shexp"), (128, WIDTH)),
        "ffn_down_shexp": (WIDTH, 128),
    }


def _shapes(decoder):
    whole, layer = _whole(decoder), _layer(decoder)
    for part in "token_embd", "output_norm", *decoder.parts.split():
        stem, _, suffix = part.partition(".")
        shape = (whole | layer)[stem]
        for prefix in [""] if stem in whole else [f"blk.{number}." for number in range(decoder.layers)]:
            yield f"{prefix}{stem}.{suffix or 'weight'}", shape[:-1] or shape if suffix else shape


def tensors(decoder, is_quantized=False):
    """The floats are exactly the values of the codes. A quantized tensor is its blocks and their type."""
    rng, kind, made = np.random.RandomState(0), gguf.GGMLQuantizationType[decoder.kind], {}  # its stream never changes
    for name, shape in _shapes(decoder):
        values = rng.normal(0, 0.125, shape).astype(np.float32)
        if name.startswith("rope"):
            values = np.exp(8 * np.abs(values))
        elif name.endswith(("norm.weight", "sinks.weight")):
            values = (1 + 2 * values) / (decoder.layers if ".post_" in name else 1)  # or depth magnifies rounding
        elif len(shape) > 1 and name.endswith("weight") and "gate_inp" not in name:
            blocks = gguf.quantize(values, kind)
            values = (blocks, kind) if is_quantized else gguf.dequantize(blocks, kind)
        made[name] = values
    return made


def write(path, architecture, keys, contents):
    """A key gets the architecture's prefix, unless it starts with a slash."""
    writer = gguf.GGUFWriter(path, architecture)
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in keys.items():
        if value is not None:
            adders.get(type(value), writer.add_array)(key[1:] if key[0] == "/" else f"{architecture}.{key}", value)
    for name, values in contents.items():
        values, kind = values if isinstance(values, tuple) else (values, None)
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path


def write_decoder(path, name, is_quantized=False, keys=None, changed=None):
    """`keys` and `changed` replace metadata and tensors. None removes one."""
    decoder = DECODERS[name]
    contents = tensors(decoder, is_quantized) | (changed or {})
    contents = {key: each for key, each in contents.items() if each is not None}
    return write(path, decoder.architecture, metadata(decoder) | (keys or {}), contents)
