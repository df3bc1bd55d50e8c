"""Whole graphs: linears that share an input, and what passes between layers."""

import re

import numpy as np
import pytest
from helpers import assert_close, kernels_of_a_call, random
from hypothesis import given, settings
from hypothesis import strategies as st
from machines import assert_instruction, assert_integer_instruction, compile_for
from matrix import sampled
from quantized import assert_is_quantized_product, random_codes, random_weights, rounded_by_blocks
from test_batches import blockings

import gemmc
from gemmc import ops


def parallel_loops(layer):
    return "".join(kernels_of_a_call(layer, "tile-threads")).count("scf.forall (")


def silu(a):
    return a / (1 + np.exp(-a))


@settings(max_examples=settings().max_examples // 2 + 1)  # each has three GEMMs
@given(st.sampled_from(["f32", "bf16", "f16"]), st.tuples(*[st.integers(1, 150)] * 2), blockings)
def test_linears_of_any_widths_and_a_gate_are_one_kernel(target, dtype, widths, blocking):
    rng, graph = np.random.default_rng(widths), gemmc.Graph()
    x = graph.input("x", ("M", 75), dtype)
    weights = [(random(rng, (n, 75), dtype, 0.1), random(rng, n, dtype)) for n in (widths[0], *widths)]
    gate, up, *others = (ops.linear(x, w, bias) for w, bias in weights)
    graph.output(ops.silu(gate) * up, *map(ops.relu, others))
    layer = compile_for(graph, target, blocking=blocking)
    assert_instruction(layer, target, dtype)
    assert layer.explain().count("one kernel with GEMM") == len(weights)
    assert "takes the result of GEMM 0 a block at a time" in layer.explain()
    for m in 0, 1, 7, 60:
        a = random(rng, (m, 75), dtype)
        gate, up, *others = (a.astype(np.float64) @ w.astype(np.float64).T + b.astype(np.float64) for w, b in weights)
        for got, wanted in zip(layer(a), [silu(gate) * up, *(np.maximum(each, 0) for each in others)], strict=True):
            assert_close(got, wanted.astype(got.dtype))


def test_weights_of_different_schemes_share_one_quantizer(integer_target, rng):
    weights = [
        random_weights(rng, 70, 96, 4, 32),
        random_weights(rng, 19, 96, 8),
        random_weights(rng, 33, 96, 4, 64, "u8", True),
    ]
    graph = gemmc.Graph()
    x = graph.input("x", ("M", 96))
    graph.output(*(ops.linear(x, w.quantized, activations="int8-block") for w in weights))
    layer = compile_for(graph, integer_target, blocking=gemmc.Blocking(threads=(1, 3, 1)))
    explained = layer.explain()
    assert explained.count("one kernel with GEMM") == 3 and explained.count("quantize to int8-block") == 1
    for m in 1, 50:
        a = random(rng, (m, 96))
        seen, magnitude = rounded_by_blocks(a)
        for y, w in zip(layer(a), weights, strict=True):
            assert_is_quantized_product(y, seen, w, magnitude)


@sampled
@pytest.mark.parametrize(("dtype", "bits", "activations"), [("f16", None, None), ("bf16", 4, None), ("f32", 4, "int8")])
def test_a_gate_stores_no_matrix_and_decodes_its_rows_once(dtype, bits, activations, rng):
    gate, up = (random(rng, (2048, 256), dtype, 1 / 16) for _ in range(2))
    gate, up = (gemmc.quantize_weight(w, bits, 32) if bits else w for w in (gate, up))
    graph = gemmc.Graph()
    x = graph.input("x", ("M", 256), dtype)
    graph.output(ops.linear(x, up, activations=activations) * ops.silu(ops.linear(x, gate, activations=activations)))
    layer, a = gemmc.compile(graph, threads=2), random(rng, (300, 256), dtype)
    assert_close(layer(a), gemmc.reference(graph, a))
    assert parallel_loops(layer) == 1 + bool(activations)
    # The branch for runs of panels has its own copy and its epilogues already.
    tiled = kernels_of_a_call(layer, "tile-cache")[-1].rpartition("in_turn")[2]
    tiled = tiled.partition("} else {")[2] if re.search("runs? of panels", layer.explain()) else tiled
    assert 2 * tiled.count("linalg.generic") <= tiled.count('"gemmc.gemm"')  # one copy of x serves both
    assert layer._executable.workspace_bytes([20000]) < 20000 * 2048


def test_sixteen_tokens_share_a_wide_norm_and_many_short_heads_between_threads(rng):
    def loops_of(shape, function):
        graph, x = gemmc.Graph(), random(rng, shape)
        graph.output(function(graph.input("x", shape)))
        layer = gemmc.compile(graph, threads=2)
        assert_close(layer(x), gemmc.reference(graph, x))
        return "".join(kernels_of_a_call(layer, "tile-attention")).count("scf.forall (")

    assert [loops_of((16, n), lambda x: ops.layer_norm(x, random(rng, x.shape[1:]))) for n in (64, 1536)] == [0, 1]
    assert [loops_of((1, heads, 16, 32), lambda x: ops.attention(x, x, x)) for heads in (2, 12)] == [0, 1]


def test_a_gate_that_is_also_an_output_is_stored_too(rng):
    graph, (v, w), a = gemmc.Graph(), random(rng, (2, 40, 30)), random(rng, (9, 30))
    x = graph.input("x", ("M", 30))
    gate = ops.silu(ops.linear(x, v))
    graph.output(ops.linear(x, w) * gate, gate)
    y, z = gemmc.compile(graph, blocking=gemmc.Blocking((2, 2, 2), (4, 16, 8)))(a)
    assert_close(z, silu(a @ v.T))
    assert_close(y, silu(a @ v.T) * (a @ w.T))


def test_only_what_can_run_together_is_grouped(rng):
    """The second linear on each input needs a transpose of the first on the other, so one pair must stay apart."""
    graph = gemmc.Graph()
    x, y = graph.input("x", (8, 8)), graph.input("y", (8, 8))
    first, second = (ops.linear(each, random(rng, (8, 8))) for each in (x, y))
    graph.output(*(ops.linear(each, random(rng, (8, 8))) + ops.transpose(z) for each, z in [(x, second), (y, first)]))
    layer, inputs = gemmc.compile(graph), random(rng, (2, 8, 8))
    assert layer.explain().count("one kernel with GEMM") == 2
    for got, wanted in zip(layer(*inputs), gemmc.reference(graph, *inputs), strict=True):
        assert_close(got, wanted)


def test_a_deep_graph_is_one_call_in_a_workspace_of_two_layers(rng):
    graph = gemmc.Graph()
    y = graph.input("x", ("M", 64))
    for _ in range(8):
        y = ops.tanh(ops.linear(y, random(rng, (64, 64), scale=1 / 8)))
    graph.output(y)
    layer, a = gemmc.compile(graph, threads=1), random(rng, (1000, 64))
    assert_close(layer._enter(None, a), gemmc.reference(graph, a))
    assert layer._executable.workspace_bytes([1000]) < 2.1 * a.nbytes


def test_a_requantized_result_feeds_the_next_layer_as_it_is(integer_target, rng):
    graph, (v, w) = gemmc.Graph(), random_codes(rng, (2, 48, 48), "s8")
    x = ops.dequantize(graph.input("x", ("M", 48), "u8"), 2.0**-4, 120)
    hidden = ops.quantize(ops.relu(ops.linear(x, gemmc.QuantizedWeight(v, 2.0**-7))), 0.25, 3, "u8")
    graph.output(ops.linear(ops.dequantize(hidden, 0.25, 3), gemmc.QuantizedWeight(w, 2.0**-7)))
    layer, a = compile_for(graph, integer_target), random_codes(rng, (23, 48), "u8")
    assert_integer_instruction(layer, integer_target, "u8")
    assert layer.explain().count("static int8") == 2 and "dequantize" not in layer.explain().partition("outside")[2]
    codes = np.rint(np.maximum((a - 120.0) @ v.T, 0) * 2.0**-9).clip(0, 252)
    assert np.array_equal(layer(a), codes @ w.T * 2.0**-9)
