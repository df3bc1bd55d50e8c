"""What `from_pretrained` makes of a GGUF file's metadata, against llama.cpp and a decoder in the file's own terms."""

import io
import runpy
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, optional
from matrix import IS_WHOLE_MATRIX, sampled

import gemmc

torch, transformers, gguf = optional("torch"), optional("transformers"), optional("gguf")
decoders = optional("gguf_decoders")

WIDTH, HEAD, TOKENS = 32, 16, np.arange(24)
KEYS = {
    "context_length": 1024,
    "embedding_length": WIDTH,
    "feed_forward_length": WIDTH,
    "block_count": 2,
    "attention.head_count": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
LINEAR = {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 256}
MATRICES = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
DIVISORS = np.linspace(1, 5, HEAD // 2, dtype=np.float32)


def random_tensors(architecture="llama", more=()):
    """`more` names biases, and `rope_freqs.weight`."""
    shapes = {"token_embd.weight": (32, WIDTH), "output_norm.weight": (WIDTH,)}
    for layer in "blk.0", "blk.1":
        shapes |= {f"{layer}.{name}.weight": (WIDTH, WIDTH) for name in MATRICES}
        shapes |= {f"{layer}.{name}_norm.weight": (WIDTH,) for name in ("attn", "ffn")}
        shapes |= {f"{layer}.attn_{name}_norm.weight": (HEAD,) for name in "qk" if architecture == "qwen3"}
    rng, shapes = np.random.default_rng(0), shapes | dict.fromkeys(more, (WIDTH,))
    tensors = {name: rng.normal(len(shape) == 1, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    return tensors | ({"rope_freqs.weight": DIVISORS} if "rope_freqs.weight" in more else {})


def opened(folder, keys, tensors=None, architecture="llama"):
    path = decoders.write(folder / "a.gguf", architecture, KEYS | keys, tensors or random_tensors(architecture))
    return gemmc.torch.from_pretrained(path, skip="*")


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(torch.from_numpy(tokens)[None]).logits[0].numpy()


def rotations(keys, tensors):
    """A complex number for each token and pair of channels."""
    scaling = {key.removeprefix("rope.scaling."): value for key, value in keys.items()}
    pairs, base, kind = np.arange(HEAD // 2), keys.get("rope.freq_base", 1e4), scaling.get("type")
    factor = 1 if kind == "none" else scaling.get("factor", keys.get("rope.scale_linear", 1))
    slowed, magnitude = 1, scaling.get("attn_factor", 1)
    if kind == "yarn":
        turns = np.array([scaling.get("yarn_beta_fast", 32), scaling.get("yarn_beta_slow", 1)])
        low, high = HEAD / 2 * np.emath.logn(base, scaling["original_context_length"] / (2 * np.pi * turns))
        low, high = (np.floor(low), np.ceil(high)) if scaling.get("yarn_truncate", True) else (low, high)
        slowed = np.interp(pairs, (max(low, 0), min(high, HEAD - 1)), (0, 1))
        magnitude *= scaling.get("yarn_attn_factor", 1 + np.log(factor) / 10)
    frequencies = base ** (-2 * pairs / HEAD) / tensors.get("rope_freqs.weight", 1) * (1 - slowed + slowed / factor)
    return magnitude * np.exp(1j * np.outer(TOKENS, frequencies))


def reference(keys, tensors, architecture):
    def normed(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * tensors[f"{name}.weight"]

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def rotated(x, name):
        x = normed(x, name) if architecture == "qwen3" else x
        real, imaginary = (x[..., ::2], x[..., 1::2]) if architecture == "llama" else np.split(x, 2, -1)
        return (real + 1j * imaginary) * rotations(keys, tensors)

    x = tensors["token_embd.weight"][TOKENS].astype(np.float64)
    for layer in "blk.0", "blk.1":
        h = normed(x, f"{layer}.attn_norm")
        q, k, v = (linear(h, f"{layer}.attn_{name}").reshape(-1, 2, HEAD).swapaxes(0, 1) for name in "qkv")
        scores = rotated(q, f"{layer}.attn_q_norm") @ rotated(k, f"{layer}.attn_k_norm").conj().swapaxes(1, 2)
        shares = np.tril(np.exp(scores.real / HEAD**0.5))
        x = x + linear(np.hstack(shares / shares.sum(-1, keepdims=True) @ v), f"{layer}.attn_output")
        gate, up = (linear(normed(x, f"{layer}.ffn_norm"), f"{layer}.ffn_{name}") for name in ("gate", "up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.ffn_down")
    return (normed(x, "output_norm") @ tensors["token_embd.weight"].T).astype(np.float32)


HARMLESS = {
    "/general.type": "model",
    "/general.tags": ["text-generation"],
    "/general.sampling.temp": 0.6,
    "/quantize.imatrix.entries_count": 14,
    "/mradermacher.quantize_version": "2",
    "vocab_size": 32,
    "attention.key_length": HEAD,
    "attention.value_length": HEAD,
    "rope.dimension_count": HEAD,
    "rope.scaling.finetuned": True,
    "attention.causal": True,
    "attention.scale": HEAD**-0.5,
    "attention.sliding_window": 1024,
    "expert_count": 0,
    "expert_used_count": 0,
    "pooling_type": 0,
    "use_parallel_residual": True,
    "logit_scale": 1.0,
}
OBEYED = [
    ("llama", HARMLESS, []),
    ("llama", {"attention.head_count": [2, 2], "attention.head_count_kv": [2, 2], "feed_forward_length": [32, 32]}, []),
    ("llama", {"rope.scale_linear": 2.0, "rope.freq_base": 500.0}, []),
    ("llama", LINEAR | {"rope.scaling.type": "none", "rope.scaling.yarn_beta_fast": 4.0}, []),
    ("llama", {"rope.scaling.attn_factor": 0.5}, []),
    ("llama", LINEAR | {"rope.scaling.attn_factor": 0.5}, []),
    ("llama", {}, ["rope_freqs.weight"]),
    ("llama", LINEAR, ["rope_freqs.weight"]),
    ("qwen2", YARN, []),
    ("qwen3", YARN | {"rope.scaling.attn_factor": 0.5, "rope.scaling.yarn_ext_factor": 1.0}, []),
    ("llama", YARN | {"rope.scaling.factor": 1.0, "rope.scaling.attn_factor": 0.5}, []),
    ("llama", YARN | {"rope.scaling.yarn_beta_fast": 4.0, "rope.scaling.yarn_beta_slow": 0.25}, []),
    ("llama", YARN | {"rope.scaling.yarn_attn_factor": 0.8, "rope.scaling.attn_factor": 1.5}, []),
    ("llama", YARN | {"rope.scaling.yarn_truncate": False}, []),
    ("llama", {}, ["blk.0.attn_q.bias", "blk.1.attn_k.bias", "blk.1.ffn_down.bias"]),
    ("llama", {}, ["blk.1.attn_output.bias", "blk.0.ffn_gate.bias"]),
    ("qwen2", {}, ["blk.1.attn_v.bias"]),
    ("qwen3", {}, ["blk.1.attn_q.bias"]),
]


@pytest.mark.parametrize(("architecture", "keys", "more"), OBEYED)
def test_keys_and_optional_tensors_are_obeyed(architecture, keys, more, tmp_path):
    tensors = random_tensors(architecture, more)
    assert_close(logits(opened(tmp_path, keys, tensors, architecture)), reference(keys, tensors, architecture), 1e-4)


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "yarn", "attention_factor": 0.75, "beta_fast": 4.0, "beta_slow": 0.5, "truncate": False},
        {"rope_type": "llama3", "low_freq_factor": 2.0, "high_freq_factor": 16.0},
    ],
)
def test_an_exported_model_keeps_its_scaling(scaling, tmp_path):
    rope = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512} | scaling
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.3, rope_parameters=rope)
    model = transformers.LlamaForCausalLM(config)
    optional("benchmarks.gguf_export").write_gguf(model, tmp_path / "a.gguf", "F32")
    assert_close(logits(gemmc.torch.from_pretrained(tmp_path / "a.gguf", skip="*")), logits(model), 1e-4)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.causal", False),
        ("attention.sliding_window", 8),
        ("attention.scale", 0.5),
        ("attention.clamp_kqv", 8.0),
        ("attention.max_alibi_bias", 8.0),
        ("attention.value_length", 8),
        ("attention.key_length", 1 << 30),
        ("attention.head_count", 0),
        ("attention.head_count", [2, 1]),
        ("attention.head_count", [2]),
        ("attention.head_count", ["2", "2"]),
        ("attention.head_count_kv", 3),
        ("attention.rope_pattern", [True, False]),
        ("attention.layer_norm_rms_epsilon", float("nan")),
        ("attention.layer_norm_rms_epsilon", None),
        ("block_count", 1 << 30),
        ("block_count", [2, 2]),
        ("context_length", "long"),
        ("vocab_size", 33),
        ("logit_scale", 8.0),
        ("embedding_scale", 12.0),
        ("residual_scale", 0.25),
        ("final_logit_softcapping", 30.0),
        ("hidden_activation", "gelu"),
        ("pooling_type", 3),
        ("expert_used_count", 2),
        ("rope.dimension_count", 8),
        ("rope.dimension_sections", [2, 3, 3, 0]),
        ("rope.freq_base", 0.0),
        ("rope.scaling.type", "longrope"),
        ("rope.scaling.factor", -1.0),
        ("rope.scaling.alpha", 1000.0),
        ("rope.scaling.yarn_ext_factor", 0.5),
        ("rope.scaling.yarn_log_multiplier", 0.1),
        ("rope.scaling.yarn_beta_slow", 0.0),
        ("rope.scaling.yarn_truncate", "no"),
        ("a_key_of_next_year", 1),
        ("/prism.hadamard.version", 1),
        ("/general.type", "adapter"),
        ("/tokenizer.ggml.suppress_tokens", [3]),
        ("/tokenizer.ggml.eos_token_id", [3, 4]),
        ("/tokenizer.ggml.tokens", [3, 4]),
    ],
)
def test_other_keys_are_refused_by_name(key, value, tmp_path):
    with pytest.raises(gemmc.Error, match=f"a.gguf.*{key.rpartition('.')[2]}"):
        opened(tmp_path, YARN | {key: value})


@pytest.mark.parametrize(
    ("architecture", "name", "values"),
    [
        ("llama", "blk.0.attn_q.scale", np.ones(1)),
        ("llama", "blk.2.attn_norm.weight", np.ones(WIDTH)),
        ("llama", "blk.0.attn_q_norm.weight", np.ones(HEAD)),
        ("llama", "rope_factors_long.weight", DIVISORS),
        ("llama", "rope_freqs.weight", np.ones(3)),
        ("llama", "rope_freqs.weight", 0 * DIVISORS),
        ("llama", "blk.1.attn_k.weight", np.ones((24, WIDTH))),
        ("llama", "blk.1.ffn_up.weight", None),
        ("llama", "token_embd.weight", None),
        ("qwen2", "output.bias", np.ones(32)),
        ("qwen3", "blk.0.ffn_up.bias", np.ones(WIDTH)),
    ],
)
def test_a_tensor_that_is_left_over_wrong_or_missing_is_refused_by_name(architecture, name, values, tmp_path):
    tensors = {key: each for key, each in (random_tensors(architecture) | {name: values}).items() if each is not None}
    with pytest.raises(gemmc.Error, match=name):
        opened(tmp_path, {}, tensors, architecture)


@pytest.mark.parametrize(
    ("texts", "keys", "ends"),
    [
        (["<|end_of_text|>", "a", "<|eot_id|>", "<|eom_id|>"], {"eos_token_id": 2}, [2, 3, 0]),
        (["<|endoftext|>", "<|im_end|>", "<|fim_prefix|>", "<|fim_pad|>"], {"eos_token_id": 1}, [1, 3, 0]),
        (["a", "b", "c", "<PAD>"], {"eos_token_id": 0, "eot_token_id": 1, "fim_pad_token_id": 2}, [0, 1, 2]),
        (["<|end|>", "<|return|>", "<|call|>"], {}, [1, 2]),
        (["a", "b", "c"], {"model": "llama", "padding_token_id": (1 << 32) - 1}, 2),
        (["a", "b", "c"], {"eos_token_id": 1, "eos_token_ids": [0, 1]}, [1, 0]),
        (["a", "b", "c"], {}, None),
    ],
)
def test_the_tokens_that_end_generation(texts, keys, ends, tmp_path):
    keys = {f"/tokenizer.ggml.{key}": value for key, value in (keys | {"tokens": texts}).items()}
    generation = opened(tmp_path, keys).generation_config
    assert (generation.eos_token_id, generation.pad_token_id) == (ends, None)


def decoder(folder, name, is_quantized=False, keys=None, changed=None, skip="*"):
    path = decoders.write_decoder(folder / "a.gguf", name, is_quantized, keys, changed)
    return gemmc.torch.from_pretrained(path, skip=skip)


def llama_cpp_logits(name):
    """Of the file in floats, and of the same weights as codes."""
    with np.load(decoders.LOGITS) as stored:
        return stored[name]


def assert_as_llama_cpp(model, name, is_quantized):
    actual, (of_floats, of_codes) = logits(model, decoders.TOKENS), llama_cpp_logits(name)
    # llama.cpp looks GELU up in a table of f16, and rounds the activations that meet codes to int8.
    assert_close(actual, of_floats, 1e-3 if name.startswith(("gemma", "starcoder2")) else 1e-5)
    if is_quantized:
        assert_close(actual, of_codes, 0.04)


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("name", [name for name in decoders.DECODERS if IS_WHOLE_MATRIX or "depth" not in name])
def test_logits_are_those_of_llama_cpp(name, is_quantized, tmp_path):
    assert_as_llama_cpp(decoder(tmp_path, name, is_quantized), name, is_quantized)


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3moe", "gemma3"])
@sampled
def test_converted_layers_give_those_logits_too(name, tmp_path):
    model = decoder(tmp_path, name, True, skip="input_layernorm")  # since each fused block takes seconds to compile
    assert isinstance(model.model.layers[0].self_attn.q_proj, gemmc.torch.Linear)
    assert_as_llama_cpp(model, name, True)


def test_each_architecture_that_opens_is_checked_against_llama_cpp(tmp_path):
    """A newer Transformers may bring more."""
    checked = ", ".join(sorted({each.architecture for each in decoders.DECODERS.values()}))
    with pytest.raises(gemmc.Error, match=f"its architecture is 'falcon'; from_pretrained knows {checked}$"):
        opened(tmp_path, {}, architecture="falcon")


def test_phi_3_keeps_the_window_that_llama_cpp_drops(tmp_path):
    windowed = logits(decoder(tmp_path, "phi3", keys={"attention.sliding_window": 4}), decoders.TOKENS)
    errors = np.abs(windowed - llama_cpp_logits("phi3")[0]).max(1)
    assert errors[:4].max() < 1e-4 and errors[4:].min() > 1e-2


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3", "expert_count", 4),
        ("mixtral", "expert_used_count", 5),
        ("mixtral", "attention.sliding_window", 4),
        ("qwen3moe", "expert_count", None),
        ("qwen3moe", "expert_gating_func", 2),
        ("qwen3moe", "expert_weights_scale", 2.5),
        ("qwen3moe", "expert_weights_norm", False),
        ("qwen3moe", "expert_shared_feed_forward_length", 32),
        ("gpt-oss", "attention.sliding_window", None),
        ("gpt-oss", "rope.freq_base_swa", 1e4),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "attention.causal", False),
        ("gemma3", "attention.scale", 0.25),
        ("gemma3", "attention.sliding_window_pattern", [True]),
        ("gemma3", "hidden_activation", "silu"),
        ("gemma3", "rope.scaling.attn_factor", 0.5),
        ("gemma3", "rope.dimension_count", 16),
        ("phi3", "attention.sliding_window_pattern", 2),
        ("phi3", "rope.dimension_count", 18),
        ("phi3", "rope.scaling.type", "yarn"),
        ("phi3", "rope.scaling.factor", 2.0),
    ],
)
def test_what_an_architecture_cannot_obey_is_refused_by_name(name, key, value, tmp_path):
    with pytest.raises(gemmc.Error, match=f"a.gguf.*{key}"):
        decoder(tmp_path, name, keys={key: value})


@pytest.mark.parametrize(
    ("name", "tensor", "values", "message"),
    [
        ("phi3 with a long context", "rope_factors_long.weight", None, "both or neither of rope_factors_short"),
        ("phi3", "rope_freqs.weight", DIVISORS, "no place for 'rope_freqs.weight'"),
        ("gemma3", "rope_freqs.weight", np.ones(16, np.float32), "no place for 'rope_freqs.weight'"),
        ("gemma2", "output.weight", np.ones((32, 64), np.float32), "lm_head.weight"),
        ("qwen3moe", "blk.1.ffn_up_exps.weight", None, "lacks blk.1.ffn_up_exps.weight"),
        ("qwen3moe", "blk.1.ffn_up_exps.weight", np.ones((3, 32, 64), np.float32), "blk.1.ffn_up_exps.weight"),
        ("qwen3moe", "blk.1.ffn_up_exps.weight", np.ones((4, 32, 64), np.float32), "Q4_0 and float32"),
    ],
)
def test_tensors_that_do_not_fit_an_architecture_are_refused(name, tensor, values, message, tmp_path):
    with pytest.raises(gemmc.Error, match=message):
        decoder(tmp_path, name, True, changed={tensor: values})


def test_the_chat_example_takes_a_file_alone(tmp_path, monkeypatch, capsys):
    """The model's table is such that it answers the template's last token with c, and then ends its turn."""
    tokens = ["<|im_end|>", "a", "b", "c", "ab", *(f"[{number}]" for number in range(27))]
    keys = {"model": "gpt2", "tokens": tokens, "merges": ["a b"], "token_type": [3] + [1] * 31, "eos_token_id": 0}
    keys = {f"/tokenizer.ggml.{key}": value for key, value in keys.items()}
    keys["/tokenizer.chat_template"] = "{{ messages[-1].content }}b"
    tensors = {name: 0 * each + (each.ndim == 1) for name, each in random_tensors().items()}
    tensors["token_embd.weight"] = np.eye(32, dtype=np.float32)
    tensors["output.weight"] = np.zeros((32, 32), np.float32)
    tensors["output.weight"][[3, 0], [4, 3]] = 1
    monkeypatch.setattr(
        "sys.argv", ["chat.py", str(decoders.write(tmp_path / "a.gguf", "llama", KEYS | keys, tensors))]
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n"))
    runpy.run_path(Path(__file__).parents[2] / "examples" / "chat.py", run_name="__main__")
    assert capsys.readouterr().out.startswith("> c\n[first token")
