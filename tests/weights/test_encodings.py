"""Compiled layers in every encoding. The cases come from `ENCODINGS`, so a new record is tested as soon as it is there.

Two more records, `quantized.ADDED`, are put there only for a test: nothing in gemmc can know them by name.
"""

import copy
import json
import pickle

import numpy as np
import pytest
from helpers import assert_close, assert_is_product, optional, random
from machines import NATIVE, compile_for
from matrix import also_on, sampled
from quantized import (
    EVERY_ENCODING,
    Weights,
    assert_is_quantized_product,
    installed,
    random_encoded,
    rounded_by_blocks,
    rounded_by_rows,
)

import gemmc
from gemmc import ops
from gemmc.commands.main import main
from gemmc.passes.machine.encodings import ENCODINGS
from gemmc.runtime.arguments import size_of

ROUNDINGS = {"int8": rounded_by_rows, "int8-block": rounded_by_blocks}

# Unsigned integers are made signed before the compiler sees them, so one test of those is enough.
COMPILED = [name for name, each in EVERY_ENCODING.items() if not (each.is_integer and each.codes.is_unsigned)]
UNSIGNED = [name for name in EVERY_ENCODING if name not in COMPILED]
NOT_FLOATS = [name for name in COMPILED if EVERY_ENCODING[name].codes.is_integer]


@pytest.fixture(params=COMPILED)
def encoding(request, monkeypatch):
    return installed(request.param, monkeypatch)


def scheme_of(encoding):
    return f"int{encoding.bits}" if encoding.is_integer else encoding.name


def graph_for(w, dtype="f32", activations=None, bias=None, rows="M"):
    graph = gemmc.Graph()
    x = graph.input("x", (*w.shape[:-2], rows, w.shape[-1]), dtype)
    graph.output(ops.linear(x, w, bias, activations=activations))
    return graph


def assert_is_right(layer, weights, rows, rng, dtype="f32", activations=None):
    """For each number of rows, and each matrix if it is a stack."""
    *leading, n, k = weights.exact.shape
    for m in rows:
        x = random(rng, (*leading, m, k), dtype)
        y = layer(x)
        assert y.shape == (*leading, m, n) and y.dtype == x.dtype
        for at in np.ndindex(*leading):
            seen, magnitude = ROUNDINGS[activations](x[at]) if activations else (x[at], None)
            assert_is_quantized_product(y[at], seen, Weights(None, weights.exact[at], weights.magnitude[at]), magnitude)


def rows_on(target):
    """Every count up to 70 where a call is cheap, and otherwise one from each class."""
    return range(1, 71) if target in NATIVE else (1, 5, 70)


@also_on("avx2", dtype="f32")
@also_on("neon", dtype="bf16", encoding="nf4")
@also_on("amx", dtype="bf16", encoding="nf4")
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@sampled
def test_float_activations(target, dtype, encoding, rng):
    weights = random_encoded(rng, encoding, (37, 131), 32, zero_point=True, offset=dtype == "f32")
    layer = compile_for(graph_for(weights.quantized, dtype), target)
    assert_is_right(layer, weights, [*rows_on(target), 150], rng, dtype)  # the last decodes panels


@also_on("avx2", "neon-dot", encoding="s2")
@also_on("avx2", encoding="nf4")
@pytest.mark.parametrize("encoding", NOT_FLOATS, indirect=True)
@sampled
def test_activations_in_int8_blocks(integer_target, encoding, rng):
    weights = random_encoded(rng, encoding, (37, 131), 64, zero_point=True)
    layer = compile_for(graph_for(weights.quantized, activations="int8-block"), integer_target)
    assert_is_right(layer, weights, rows_on(integer_target), rng, activations="int8-block")


@pytest.mark.parametrize(("n", "k", "group"), [(1, 3, None), (70, 257, None), (19, 101, 20), (19, 70, 24), (3, 30, 4)])
@sampled
def test_ragged_shapes_and_groups(encoding, n, k, group, rng):
    weights = random_encoded(rng, encoding, (n, k), group, offset=True)
    assert_is_right(gemmc.compile(graph_for(weights.quantized, rows=7)), weights, [7], rng)


@pytest.mark.parametrize("encoding", UNSIGNED, indirect=True)
def test_unsigned_integers(encoding, rng):
    weights = random_encoded(rng, encoding, (19, 70), 32, zero_point=True)
    assert_is_right(gemmc.compile(graph_for(weights.quantized, rows=7)), weights, [7], rng)


def test_every_code_is_decoded_exactly(target, encoding, rng):
    codes = random_encoded(rng, encoding, (40, 67)).quantized.codes
    layer = compile_for(graph_for(gemmc.QuantizedWeight(codes, 1, bits=encoding.name), rows=67), target)
    expected = np.float32(encoding.table)[codes] if encoding.table else codes.astype(np.float32)
    assert np.array_equal(layer(np.eye(67, dtype=np.float32)).T, expected)


@pytest.mark.parametrize("cpu", ["znver3", "haswell"])
@pytest.mark.parametrize("encoding", ["nf4", "iq4"], indirect=True)
def test_each_vendors_lookup_of_floats_is_exact_in_registers_and_in_panels(cpu, encoding, rng):
    codes = random_encoded(rng, encoding, (40, 67)).quantized.codes
    layer = compile_for(graph_for(gemmc.QuantizedWeight(codes, 1, bits=encoding.name)), cpu, 1)
    rows, expected = np.eye(67, dtype=np.float32), np.float32(encoding.table)[codes].T
    assert np.array_equal(layer(rows), expected)
    assert np.array_equal(np.concatenate(list(map(layer, np.array_split(rows, 17)))), expected)


def test_explain_names_the_encoding_and_the_weights_stay_small(encoding, rng):
    layer = gemmc.compile(graph_for(random_encoded(rng, encoding, (320, 512)).quantized, rows=1))
    assert f"weights: {scheme_of(encoding)}," in layer.explain()
    constants = layer._program.layer.with_role("constant")
    assert sum(size_of(each, {}) for each in constants) < 1.2 * 320 * 512 * encoding.bits / 8


@also_on("avx2", encoding="nf4")
@sampled
def test_a_stack(target, encoding, rng):
    weights = random_encoded(rng, encoding, (3, 19, 70), 32, zero_point=True, offset=True)
    assert_is_right(compile_for(graph_for(weights.quantized), target, 2), weights, (1, 5, 70), rng)


@pytest.mark.parametrize("mode", ROUNDINGS)
@pytest.mark.parametrize("encoding", ["s8", "s4", "nf4"], indirect=True)
@sampled
def test_a_stack_of_two_axes_with_quantized_activations(encoding, mode, rng):
    weights = random_encoded(rng, encoding, (2, 3, 19, 70), 32 if encoding.is_sub_byte else None)
    layer = gemmc.compile(graph_for(weights.quantized, "bf16", mode))
    assert_is_right(layer, weights, (1, 20), rng, "bf16", mode)


@pytest.mark.parametrize(("scale", "bias"), [((1, 19, 2), (19,)), ((3, 1, 1), (3, 1, 19))])
def test_a_stack_that_shares_its_scales_or_its_bias(scale, bias, rng):
    codes, x = rng.integers(-8, 8, (3, 19, 64), np.int8), random(rng, (3, 5, 64))
    scale, bias = random(rng, scale), random(rng, bias)
    exact = codes * np.broadcast_to(scale, (3, 19, 2)).astype(float).repeat(32, axis=-1)
    layer = gemmc.compile(graph_for(gemmc.QuantizedWeight(codes, scale, bits=4), bias=bias, rows=5))
    assert_close(layer(x), (x @ exact.mT + bias).astype(np.float32))


def test_a_stack_of_floats(target, dtype, rng):
    w = random(rng, (2, 3, 19, 70), dtype)
    layer = compile_for(graph_for(w, dtype), target, 2)
    for m in 1, 5, 70:
        x = random(rng, (2, 3, m, 70), dtype)
        y = layer(x)
        for at in np.ndindex(2, 3):
            assert_is_product(y[at], x[at], w[at], dtype)


@pytest.mark.parametrize("leading", [(), (3,)])
@sampled
def test_a_pickled_layer_reads_its_codes_back_from_the_packed_copy(encoding, leading, rng):
    weights = random_encoded(rng, encoding, (*leading, 19, 70), 32, zero_point=True, offset=True)
    graph = graph_for(weights.quantized, rows=7)
    layer, x = gemmc.compile(graph), random(rng, (*leading, 7, 70))
    assert layer._originals[0] is None
    np.testing.assert_equal(layer.__getstate__()["graph"], graph.__getstate__())
    loaded = pickle.loads(pickle.dumps(layer))
    assert loaded(x).tobytes() == layer(x).tobytes()
    assert_is_right(loaded, weights, [7], rng)


def test_the_sample_graph_of_a_table_and_a_stack_compiles(pytestconfig, rng):
    table, stack, graph = pickle.loads((pytestconfig.rootpath / "tests/stored/format2/encodings.pickle").read_bytes())
    x = random(rng, (2, 3, 5))
    assert_close(gemmc.compile(graph)(x), x @ table.dequantize().T @ stack.dequantize().mT)


@sampled
def test_bench_takes_the_scheme(encoding, capsys):
    assert main(["bench", "2x32x64", "--weights", scheme_of(encoding), "--threads", "1", "--json"]) == 0
    [result] = json.loads(capsys.readouterr().out)["results"]
    assert (result["weights"], result["group"]) == (scheme_of(encoding), 32 if encoding.is_sub_byte else 64)
    assert encoding.bits < result["bits"] <= encoding.bits + 1 and not result["wrong_peers"]


@sampled
def test_optimize_takes_the_scheme_and_a_state_dict_keeps_its_codes(encoding, rng):
    torch = optional("torch")
    torch.manual_seed(0)
    plain, x = torch.nn.Linear(70, 19), torch.randn(3, 70)
    bits, group = encoding.bits if encoding.is_integer else encoding.name, 32 if encoding.is_sub_byte else None
    expected = gemmc.quantize_weight(plain.weight, bits, group).dequantize()
    layer = gemmc.torch.optimize(copy.deepcopy(plain), scheme_of(encoding))
    y = layer(x)
    assert_close(y.detach().numpy(), x.numpy() @ expected.T + plain.bias.detach().numpy())
    other = gemmc.torch.optimize(torch.nn.Linear(70, 19), "int8")
    other.load_state_dict(layer.state_dict())
    for each in layer, other, pickle.loads(pickle.dumps(layer)):
        assert np.array_equal(each.weight.detach(), expected) and torch.equal(each(x), y)
        assert scheme_of(encoding) in repr(each)


@pytest.mark.parametrize("encoding", ["s4", "s2", "nf4"], indirect=True)
@sampled
def test_convolutions_and_lstms_take_the_scheme(encoding):
    torch = optional("torch")
    nn = torch.nn
    torch.manual_seed(0)
    plain = nn.Sequential(
        nn.Conv1d(32, 8, 3), nn.Conv1d(8, 8, 3, groups=8), nn.ConvTranspose1d(8, 4, 2, 2), nn.LSTM(10, 8)
    )
    model, x = gemmc.torch.optimize(copy.deepcopy(plain), scheme_of(encoding)), torch.randn(2, 32, 9)
    assert sum(name.endswith("_codes") for name in model.state_dict()) == 5
    with torch.no_grad():
        y = model(x)[0]
        for name, parameter in plain.named_parameters():
            parameter.copy_(model.get_parameter(name))
        assert_close(y.numpy(), plain(x)[0].numpy())


@pytest.mark.parametrize("encoding", ["s4", "s2", "nf4"], indirect=True)
@sampled
def test_a_saved_folder_reopens_in_the_scheme(encoding, tmp_path):
    torch, transformers = optional("torch"), optional("transformers")
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "head_dim": 16,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes)).eval()
    tokens = torch.arange(3, 9)[None]
    logits = gemmc.torch.optimize(model, scheme_of(encoding))(tokens).logits
    model.save_pretrained(tmp_path)
    for loaded in gemmc.torch.from_pretrained(tmp_path), type(model).from_pretrained(tmp_path):
        assert torch.equal(loaded(tokens).logits, logits) and repr(loaded) == repr(model)
    up, layer = gemmc.load_weights(tmp_path)["model.layers.0.mlp.up_proj.weight"], model.model.layers[0].mlp.up_proj
    assert up.encoding == encoding.name and np.array_equal(up.dequantize(), layer.weight.detach())


def test_no_two_encodings_have_one_table():
    assert all(encoding.name == name for name, encoding in ENCODINGS.items())
