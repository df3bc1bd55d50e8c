"""A whole language model as one graph: token ids go in, and one native call gives the next token's logits.

pip install . tokenizers
python examples/decoder.py ["A prompt"] [--tokens 40] [--export FOLDER]
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import gemmc
from gemmc import ops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def rotated(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + ops.concatenate([-x[..., half:], x[..., :half]], -1) * sin


def decoder(config, weights):
    """Returns a Llama's graph. It takes new tokens, how many came before, and each layer's keys and values."""
    size, eps = config["hidden_size"] // config["num_attention_heads"], config["rms_norm_eps"]
    graph = gemmc.Graph()
    tokens, past = graph.input("tokens", ("S",), "s64"), graph.size("past")
    frequencies = config["rope_theta"] ** -(np.arange(0, size, 2) / size)
    angles = ops.arange(past, past + tokens.shape[0])[:, None] * np.tile(frequencies, 2).astype(np.float32)
    cos, sin = ops.cos(angles), ops.sin(angles)
    table = weights["model.embed_tokens.weight"]
    x = ops.cast(ops.take(table, tokens), "f32")

    for layer in range(config["num_hidden_layers"]):

        def weight(name, layer=layer):
            return weights[f"model.layers.{layer}.{name}.weight"]

        normed = ops.rms_norm(x, weight("input_layernorm"), eps)
        q, k, v = (ops.linear(normed, weight(f"self_attn.{name}_proj")) for name in "qkv")
        q, k, v = (ops.transpose(ops.reshape(each, ("S", -1, size)), (1, 0, 2)) for each in (q, k, v))
        keys, values = (graph.input(f"{name}{layer}", (k.shape[0], "room", size)) for name in ("keys", "values"))
        keys, values = ops.update_cache(keys, rotated(k, cos, sin), past), ops.update_cache(values, v, past)
        attended = ops.attention(rotated(q, cos, sin), keys, values, causal=True)
        x += ops.linear(ops.reshape(ops.transpose(attended, (1, 0, 2)), x.shape), weight("self_attn.o_proj"))

        normed = ops.rms_norm(x, weight("post_attention_layernorm"), eps)
        gate, up = (ops.linear(normed, weight(f"mlp.{name}_proj")) for name in ("gate", "up"))
        x += ops.linear(ops.silu(gate) * up, weight("mlp.down_proj"))

    last = ops.rms_norm(x[-1], weights["model.norm.weight"], eps)
    graph.output(ops.linear(last, weights.get("lm_head.weight", table)))
    return graph


def generate(model, config, tokens, count):
    """Yields the likeliest token, again and again."""
    size = config["hidden_size"] // config["num_attention_heads"]
    shape = 2 * config["num_hidden_layers"], config["num_key_value_heads"], len(tokens) + count, size
    caches, past = list(np.empty(shape, np.float32)), 0
    for _ in range(count):
        logits = model(np.array(tokens), past, *caches)
        past, tokens = past + len(tokens), [int(logits.argmax())]
        yield tokens[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="A compiler is a program that")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--export", metavar="FOLDER", help="write the model there, for a C program")
    arguments = parser.parse_args()

    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text("utf-8"))
    graph = decoder(config, gemmc.load_weights(MODEL))
    if arguments.export:
        gemmc.export(graph, arguments.export, "decoder")
        return
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    prompt = tokenizer.encode(arguments.prompt).ids
    print(tokenizer.decode([*prompt, *generate(gemmc.compile(graph), config, prompt, arguments.tokens)]))


if __name__ == "__main__":
    main()
