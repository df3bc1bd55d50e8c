"""Writes a sample of each stored format. Run it once for each new version, and never over an old one.

python tests/stored/write_samples.py
"""

import json
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy
import torch
import transformers

import gemmc
from gemmc import ops
from gemmc.files.contents import Mapped
from gemmc.files.gguf_blocks import BLOCKS
from gemmc.files.saved import store_codes
from gemmc.passes.machine.blocking import Grid
from gemmc.passes.machine.choices import Choice, Schedule
from gemmc.storage.stored import FORMAT


def every_op(rng):
    def floats(*shape, dtype=np.float32):
        return (rng.standard_normal(shape) / 4).astype(dtype)

    graph = gemmc.Graph()
    x, codes = graph.input("x", ("B", "S", 32), "f32"), graph.input("codes", ("B*S", 32), "u8")
    y = ops.linear(x, gemmc.quantize_weight(floats(6, 32), 4, 16, symmetric=False), floats(6), activations="int8-block")
    y = ops.linear(y, floats(6, 6, dtype=ml_dtypes.bfloat16)) + ops.linear(
        x, gemmc.quantize_weight(floats(6, 32), "fp8")
    )
    for function in ops.relu, ops.gelu, ops.silu, ops.sigmoid, ops.tanh, ops.hardswish, ops.hardsigmoid, ops.leaky_relu:
        y = function(y) - y / 2
    y = ops.clamp(ops.gelu(y, "tanh") * 3, low=-1)
    z = ops.linear(ops.dequantize(codes, 1 / 64, 128), gemmc.quantize_weight(floats(4, 32), 8))
    graph.output(y @ ops.transpose(y, (0, 2, 1)), ops.cast(ops.quantize(ops.reshape(z, -1), 0.25, 1, "s8"), "f16"))
    return graph, [floats(2, 3, 32) * 4, rng.integers(0, 256, (6, 32), np.uint8)]


TEXT = """func.func @f(%x: tensor<?x2xf32>) -> tensor<?x2xf32> {
  %y = arith.mulf %x, %x : tensor<?x2xf32>
  return %y : tensor<?x2xf32>
}"""


def write_torch_samples(folder):
    """A layer of each kind that a state dict spells differently."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=bool(number % 2)) for number in range(6)))
    model[5].weight = model[4].weight
    for layer, scheme in zip(model, [("int4", "int8-block", 16), ("int8",), ("fp8",), ("bf16",)], strict=False):
        gemmc.torch.optimize(layer, *scheme)
    extras = {name: torch.full((32, 2), value) for name, value in (("zero_point", 1.0), ("offset", 0.01))}
    extras["group_index"] = torch.arange(32, dtype=torch.int32) % 2
    model.load_state_dict(model.state_dict() | {f"0.weight_{name}": tensor for name, tensor in extras.items()})
    x = torch.randn(3, 32)
    torch.save(gemmc.torch.optimize(model), folder / "model.pt")
    torch.save({"state": model.state_dict(), "x": x, "y": model(x).detach()}, folder / "state.pt")


def write_convolution_samples(folder):
    """A graph of convolutions and an LSTM, and a model of them, each with its inputs and results."""
    rng, graph = np.random.default_rng(0), gemmc.Graph()
    w, w_ih, w_hh = (rng.standard_normal(shape, np.float32) / 4 for shape in ((4, 2, 3), (8, 4), (8, 2)))
    y = ops.conv(graph.input("x", ("T", 4, "W")), w, w[:, 0, 0], stride=2, padding=1, groups=2)
    y = ops.conv_transpose(ops.relu(y), w, stride=2, output_padding=1, groups=2)
    state, weights = graph.input("state", (y.shape[2], 2)), (gemmc.quantize_weight(w_ih, 8), ops.tanh(w_hh))
    graph.output(*ops.lstm(ops.transpose(y, (0, 2, 1)), state, state, *weights, reverse=True))
    inputs = [rng.standard_normal(shape, np.float32) for shape in ((3, 4, 5), (8, 2))]
    (folder / "convolutions.pickle").write_bytes(pickle.dumps((graph, inputs, gemmc.reference(graph, *inputs)), 5))

    torch.manual_seed(0)
    layers = torch.nn.Conv1d(4, 6, 3), torch.nn.ConvTranspose1d(6, 4, 2, 2, groups=2), torch.nn.LSTM(6, 4, 2)
    model, x = torch.nn.Sequential(*layers), torch.randn(2, 4, 5)
    gemmc.torch.optimize(model, "int8", skip="0")
    y = gemmc.torch.optimize(model)(x)[0].detach()
    torch.save({"model": model, "state": model.state_dict(), "x": x, "y": y}, folder / "convolutions.pt")


def write_transformers_samples(folder):
    """Models with fused blocks, pickled and as saved folders. Transformers splits Mixtral's experts as it saves."""
    sizes = {"vocab_size": 16, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    gated = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
    kinds = {
        "llama": (gated | {"tie_word_embeddings": True}, ("int8", "int8-block")),
        "gpt2": ({"n_inner": 32, "n_positions": 8}, ("int4",)),
        "mixtral": (gated | {"intermediate_size": 8, "num_local_experts": 2}, ("int8",)),
    }
    tokens, results = torch.arange(3, 9)[None], {}
    for kind, (settings, options) in kinds.items():
        torch.manual_seed(0)
        ids = {"bos_token_id": 1, "eos_token_id": 2}
        config = transformers.AutoConfig.for_model(kind, **sizes, **settings, **ids, initializer_range=0.2)
        model = gemmc.torch.optimize(transformers.AutoModelForCausalLM.from_config(config).eval(), *options)
        with torch.no_grad():
            results[kind] = model(tokens).logits
        if kind != "mixtral":
            torch.save(model, folder / f"fused_{kind}.pt")
        model.save_pretrained(folder / kind)
    torch.save({"tokens": tokens, "logits": results}, folder / "logits.pt")


def write_encoding_samples(folder):
    """Codes that index a table and a stack of 2-bit codes: by themselves, in a graph, and as a state dict has them."""
    table = gemmc.QuantizedWeight(np.arange(15, dtype=np.uint8).reshape(3, 5), 2, offset=0.25, bits="nf4")
    codes, scale = np.arange(24, dtype=np.uint8).reshape(2, 4, 3) % 4, np.array([1, 10]).reshape(2, 1, 1)
    stack, graph = gemmc.QuantizedWeight(codes, scale, 1, bits=2), gemmc.Graph()
    graph.output(ops.linear(ops.linear(graph.input("x", (2, "M", 5)), table), stack))
    (folder / "encodings.pickle").write_bytes(pickle.dumps((table, stack, graph), 5))
    parts = {f"weight_{part}": array for part, array in store_codes(table).items()}
    safetensors.numpy.save_file(parts, folder / "nf4.safetensors")


def write_layer_samples(folder):
    """A graph of the ops over whole axes, with a size and a cache, and a layer whose MLIR had weights."""
    rng, graph = np.random.default_rng(0), gemmc.Graph()
    ids, past, cache = graph.input("ids", ("S",), "s64"), graph.size("past"), graph.input("cache", (1, "room", 8))
    x = (
        ops.take(rng.standard_normal((9, 8), np.float32), ids)
        + ops.sin(ops.arange(past, past + ids.shape[0]) / 2)[:, None]
    )
    x = ops.concatenate([ops.layer_norm(x, None)[:, ::2], ops.rms_norm(ops.cos(x), None)[:, 4:]], 1)[None]
    keys = ops.update_cache(cache, ops.where((x > 0) & ~(x >= 1), abs(x) ** 1.5, ops.exp(x)), past)
    y = ops.attention(x, keys, keys, ops.max(keys, 2) != 0, causal=True, window=3, bias=ops.mean(keys, 2), soft_cap=9)
    pooled = ops.maximum(ops.max_pool(y, 2), ops.avg_pool(y, 2)) / ops.sqrt(ops.sum(y * y))
    graph.output(
        ops.softmax(pooled) + ops.log_softmax(pooled, 1), ops.log(ops.rsqrt(ops.minimum(ops.min(keys * keys), 9)))
    )
    inputs = [np.array([3, -1, 0]), 2, rng.standard_normal((1, 6, 8), np.float32)]
    results = gemmc.reference(graph, *inputs[:2], inputs[2].copy())
    weights = f'%w = arith.constant dense<"0x{np.arange(200, dtype="<f4").tobytes().hex()}"> : !t'
    text = f"!t = tensor<200xf32> func.func @f(%x: !t) -> !t {{ {weights} %y = arith.mulf %x, %w : !t return %y : !t }}"
    (folder / "layers.pickle").write_bytes(pickle.dumps((graph, inputs, results, gemmc.compile(text)), 5))


def write_mixture_samples(folder):
    """A table with two levels of scales, which a head shares, round quantized experts; and a model with both."""
    rng, graph = np.random.default_rng(0), gemmc.Graph()
    blocks = rng.integers(0, 256, (6, 1, 144), np.uint8)
    blocks[..., :4] = np.float16([2**-10, 2**-8]).view(np.uint8)
    table = BLOCKS["Q4_K"].weights(Mapped(blocks, lambda: None))
    up, down = (gemmc.quantize_weight(rng.standard_normal(s, np.float32) / 8, 5) for s in ((3, 8, 256), (3, 256, 8)))
    x = ops.take(table, graph.input("ids", ("M",), "s64"))
    choices, shares = graph.input("choices", ("M", 2), "s64"), graph.input("shares", ("M", 2))
    graph.output(ops.linear(ops.experts(x, choices, shares, up, down), table))
    inputs = [np.array([5, 0]), np.array([[2, 0], [1, 2]]), np.float32([[0.25, 0.75], [0.5, 0.5]])]
    sample = table, table.dequantize(), graph, inputs, gemmc.reference(graph, *inputs)
    (folder / "mixtures.pickle").write_bytes(pickle.dumps(sample, 5))

    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    mixture = {"intermediate_size": 8, "num_local_experts": 2, "num_key_value_heads": 2, "tie_word_embeddings": True}
    config = transformers.MixtralConfig(**sizes, **mixture, initializer_range=0.2)
    model, tokens = gemmc.torch.optimize(transformers.MixtralForCausalLM(config).eval(), "int8"), torch.arange(6)[None]
    with torch.no_grad():
        torch.save({"model": model, "tokens": tokens, "logits": model(tokens).logits}, folder / "mixture.pt")
    model.save_pretrained(folder / "mixture")


def gpu_layer():
    instance = "f16_rc_8x64x128_1x4x1_8x16x32_padmnk_v8x8x8_mem3_streamed_direct_split1"
    graph, w = gemmc.Graph(), gemmc.QuantizedWeight(np.full((8, 64), 3, np.uint8), np.ones((8, 2)), 2, bits=4)
    graph.output(ops.linear(graph.input("x", ("M", 64), "f16"), w))
    return gemmc.compile(graph, "sm_80", emulate=True, instance=instance)


def with_group_index():
    w = gemmc.QuantizedWeight(np.int8([[1, 2, 3]]), np.array([[1, 10]]), group_size=2, group_index=np.int8([0, 1, 0]))
    return w, gemmc.compile(linear_graph(w))


def linear_graph(w):
    graph = gemmc.Graph()
    graph.output(ops.linear(graph.input("x", ("M", w.shape[1])), w))
    return graph


def main():
    folder, rng = Path(__file__).parent / f"format{FORMAT}", np.random.default_rng(0)
    folder.mkdir()
    graph, inputs = every_op(rng)
    weight = gemmc.QuantizedWeight(
        np.arange(15, dtype=np.uint8).reshape(3, 5), [[0.5, 2]] * np.ones((3, 1)), 3, 0.25, 4, 3
    )
    tuned = gemmc.compile(linear_graph(np.ones((16, 512), np.float32)), "x86-64", threads=2, tune=4)
    [record] = tuned._tuning.records
    # Whatever won on this machine, the sample is to have every kind of choice.
    classes = (1, Choice(threads=Grid(1, 1, 2))), (2, Choice()), (65, Choice(mr=2, cache=(48, 8, 256)))
    record.schedule = Schedule("mulps.128", (8, 4), classes)
    samples = {
        "weight": weight,
        "graph": graph,
        "gpu_layer": gpu_layer(),
        "layer": gemmc.compile(graph, "avx512", 3, blocking=gemmc.Blocking(register=(2, 64), max_k_slices=1)),
        "text_layer": gemmc.compile(TEXT),
        "tuned_layer": tuned,
        "group_index": with_group_index(),
    }
    for name, sample in samples.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(sample, 5))
    np.savez(folder / "numbers.npz", *inputs, *gemmc.reference(graph, *inputs))
    (folder / record.subject.path.name).write_text(json.dumps(record.to_state(), indent=1) + "\n")
    write_encoding_samples(folder)
    write_layer_samples(folder)
    write_mixture_samples(folder)
    write_torch_samples(folder)
    write_convolution_samples(folder)
    write_transformers_samples(folder)


if __name__ == "__main__":
    main()
