"""Writes a Transformers Llama or Qwen model as a GGUF file, for llama.cpp to run and to quantize.

python -m benchmarks.gguf_export HuggingFaceTB/SmolLM2-135M-Instruct smol-f16.gguf
llama-quantize smol-f16.gguf smol-q4_0.gguf Q4_0
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf

Made = Callable[[str, tuple[int, ...]], tuple[Any, gguf.GGMLQuantizationType]]  # from a name and a shape
_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
_YARN_KEYS = {"attention_factor": "attn_factor"} | {key: key for key in ("beta_fast", "beta_slow", "truncate")}


def write_gguf(model: Any, path: str | Path, kind: str | Made = "F16", tokenizer: Any = None) -> None:
    """`kind` is that of the matrices: any that the `gguf` package can write, or a function that makes each tensor.

    `tokenizer` must work as SmolLM's.
    """
    config = model.config
    writer = gguf.GGUFWriter(path, config.model_type)
    _describe(writer, model)
    if tokenizer is None:
        writer.add_tokenizer_model("none")
    else:
        _add_vocabulary(writer, tokenizer)

    names = gguf.get_tensor_name_map(_ARCHITECTURES[config.model_type], config.num_hidden_layers)
    for name, parameter in model.named_parameters():  # which leaves out a tied head
        theirs = str(names.get_name(name, try_suffixes=(".weight", ".bias")))
        if callable(kind):
            blocks, stored = kind(name, tuple(parameter.shape))
            writer.add_tensor(theirs, blocks, raw_dtype=stored)
            continue
        values = parameter.detach().float().numpy()
        if config.model_type == "llama" and (".q_proj." in name or ".k_proj." in name):
            # llama.cpp rotates neighbours, and Transformers a head's two halves.
            halves = values.reshape(-1, 2, config.head_dim // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        writer.add_tensor(theirs, gguf.quantize(values, stored), raw_dtype=stored)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe(writer: gguf.GGUFWriter, model: Any) -> None:
    config, head_size = model.config, model.model.layers[0].self_attn.head_dim
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if (scaling := config.rope_parameters["rope_type"]) == "llama3":
        rotary = model.model.rotary_emb
        unscaled, _ = rotary.compute_default_rope_parameters(config)
        writer.add_tensor("rope_freqs.weight", (unscaled / rotary.inv_freq).numpy())
    elif scaling != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(scaling))
        writer.add_rope_scaling_factor(config.rope_parameters["factor"])
        if original := config.rope_parameters.get("original_max_position_embeddings"):
            writer.add_rope_scaling_orig_ctx_len(original)
        for setting, key in _YARN_KEYS.items():
            if (value := config.rope_parameters.get(setting)) is not None:
                add = writer.add_bool if setting == "truncate" else writer.add_float32
                add(f"{config.model_type}.rope.scaling.yarn_{key}", value)
    for role, token in ("bos", config.bos_token_id), ("eos", config.eos_token_id), ("padding", config.pad_token_id):
        if token is not None:
            writer.add_uint32(f"tokenizer.ggml.{role}_token_id", token[0] if isinstance(token, list) else token)


def _add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Any) -> None:
    ids, special = range(len(tokenizer)), tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in ids])
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


if __name__ == "__main__":
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source, destination = sys.argv[1:]
    write_gguf(AutoModelForCausalLM.from_pretrained(source), destination, "F16", AutoTokenizer.from_pretrained(source))
