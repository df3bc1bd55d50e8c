"""Linear layers on a `QuantizedWeight`: weight-only, with activations quantized on the fly, and fp8."""

import dataclasses
import re

import numpy as np
import pytest
from helpers import DTYPES, assert_close, kernels_of_a_call, random
from hypothesis import given, settings
from hypothesis import strategies as st
from machines import NATIVE, assert_instruction, assert_integer_instruction, compile_for
from matrix import also_on, sampled
from quantized import (
    assert_is_quantized_product,
    random_codes,
    random_weights,
    rounded_by_blocks,
    rounded_by_rows,
)

import gemmc
from gemmc import Blocking, ops
from gemmc.machine.host import host

ROUNDINGS = {"int8": rounded_by_rows, "int8-block": rounded_by_blocks}

# Each example compiles a layer with many micro-kernels.
fewer = settings(max_examples=settings().max_examples * 2 // 3)


def layer_for(w, target="host", dtype="f32", activations=None, bias=None, rows="M", **options):
    graph = gemmc.Graph()
    graph.output(ops.linear(graph.input("x", (rows, w.shape[1]), dtype), w, bias, activations=activations))
    return compile_for(graph, target, **options)


@st.composite
def cases(draw):
    """Random weights, a blocking, and a generator for the rest."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n, k = rng.integers(1, 150), rng.choice([rng.integers(1, 400), 32 * rng.integers(1, 12)])
    group = rng.choice([0, 0, 16, 32, 32, 64, 128, 24, rng.integers(16, 200)])
    weights = random_weights(rng, n, k, rng.choice([4, 8]), group, rng.choice(["s8", "u8"]), *rng.random(2) < 0.3)
    threads, cache = rng.integers(1, 4, 3), rng.integers(1, [40, 150, 90])
    return weights, Blocking(*(tuple(sizes) if rng.random() < 0.4 else None for sizes in (threads, cache))), rng


@also_on("avx2", "neon")
@fewer
@given(cases())
@sampled
def test_weight_only_is_right_however_it_is_blocked(target, case):
    weights, blocking, rng = case
    dtype = rng.choice(["bf16", *DTYPES]).item()
    layer = layer_for(weights.quantized, target, dtype, blocking=blocking)
    for m in 1, rng.integers(2, 20), 150:  # the last decodes panels
        x = random(rng, (m, weights.exact.shape[1]), dtype)
        assert_is_quantized_product(layer(x), x, weights)
    assert_instruction(layer, target, dtype)


@also_on("avx2", "neon-dot")
@fewer
@given(cases())
@sampled
def test_quantizing_on_the_fly_is_right_however_it_is_blocked(integer_target, case):
    weights, blocking, rng = case
    target, dtype, mode = integer_target, *(rng.choice(list(each)).item() for each in (DTYPES, ROUNDINGS))
    w, rows = weights.quantized, rng.choice([0, 0, 1, 9]).item()
    layer = layer_for(w, target, dtype, mode, rows=rows or "M", blocking=blocking)
    for m in [rows] if rows else [0, 1, rng.integers(2, 20), 150]:
        x = random(rng, (m, w.shape[1]), dtype, scale=10.0 ** rng.integers(-2, 2, (m, 1)))
        rounded, magnitude = ROUNDINGS[mode](x)
        assert_is_quantized_product(layer(x), rounded, weights, magnitude)
    if mode == "int8-block" and w.group_size % 8 and w.shape[1] > max(w.group_size, 32):
        assert "the activations are dequantized to f32" in layer.explain()
    else:
        assert_integer_instruction(layer, target, "s8", w.bits)


@fewer
@given(cases())
def test_static_activations_take_any_integer_weights(integer_target, case):
    weights, blocking, rng = case
    target, dtype, k = integer_target, rng.choice(["u8", "s8"]).item(), weights.exact.shape[1]
    zero_point = rng.choice([0, 100])
    graph = gemmc.Graph()
    graph.output(ops.linear(ops.dequantize(graph.input("x", ("M", k), dtype), 0.125, zero_point), weights.quantized))
    layer, x = compile_for(graph, target, blocking=blocking), random_codes(rng, (rng.integers(1, 70), k), dtype)
    assert_is_quantized_product(layer(x), (x - float(zero_point)) / 8, weights, np.full(x.shape, 32))
    assert_integer_instruction(layer, target, dtype, weights.quantized.bits)


@pytest.mark.parametrize("vendor", ["amd", "intel"])
@pytest.mark.parametrize(("bits", "group"), [(4, 32), (4, None), (8, 64)])
@sampled
def test_decoding_panels_gives_the_same_numbers(target, vendor, bits, group, rng, monkeypatch):
    """The vendor decides where panels pay, so each CPU tries both."""
    monkeypatch.setattr("gemmc.machine.targets.host", lambda: dataclasses.replace(host(), vendor=vendor))
    weights, x = random_weights(rng, 70, 200, bits, group, zero_point=True), random(rng, (130, 200), "bf16")
    plain, dynamic = (layer_for(weights.quantized, target, "bf16", mode, threads=1) for mode in (None, "int8-block"))
    assert_is_quantized_product(plain(x), x, weights)
    assert_is_quantized_product(dynamic(x), rounded_by_blocks(x)[0], weights)
    is_tuned_for_amd = vendor == "amd" if target in NATIVE else target == "avx512-bf16"
    assert is_tuned_for_amd or "once for each panel" in plain.explain()


@pytest.mark.parametrize(
    ("bits", "group", "k", "mode"),
    [(4, 32, 96, "int8-block"), (4, 16, 80, "int8"), (8, None, 71, "int8"), (8, None, 71, None)],
)
@sampled
def test_any_count_of_rows_may_be_left_over_to_decode_a_panel(bits, group, k, mode, rng):
    weights = random_weights(rng, 40, k, bits, group)
    layer = layer_for(weights.quantized, "avx2", "f32", mode, threads=1)
    assert re.search(r"array<i32: (\d+, ){7}1>", layer.ir("tile-registers"))  # a micro-kernel that keeps its weights
    for rows in range(300, 306):
        x = random(rng, (rows, k))
        rounded, magnitude = ROUNDINGS[mode](x) if mode else (x, None)
        assert_is_quantized_product(layer(x), rounded, weights, magnitude)


@pytest.mark.parametrize(
    ("bits", "group", "extra"), [(4, 32, {"offset": True}), (4, 20, {"zero_point": True}), (8, 48, {})]
)
def test_panels_of_f32_take_in_their_scales(bits, group, extra, rng):
    weights, x = random_weights(rng, 21, 200, bits, group, **extra), random(rng, (130, 200))
    graph = gemmc.Graph()
    graph.output(ops.linear(graph.input("x", x.shape), weights.quantized))
    layer = compile_for(graph, "avx2", 1, blocking=gemmc.Blocking(cache=(70, 16, 70)))
    assert_is_quantized_product(layer(x), x, weights)
    assert "scales_weights" in layer.ir("split-few-rows") and "scales_weights" not in layer.ir("decode-panels")


@pytest.mark.parametrize("group", [None, 48])
@sampled
def test_fp8_weights(target, dtype, group, rng):
    weights = random_weights(rng, 37, 131, group=group, dtype="fp8")
    layer = layer_for(weights.quantized, target, dtype)
    for m in 2, 90:
        x = random(rng, (m, 131), dtype)
        assert_is_quantized_product(layer(x), x, weights)
    assert_instruction(layer, target, dtype)


def test_fp8_activations_are_multiplied_as_codes(target, rng):
    weights, x = random_weights(rng, 37, 131, dtype="fp8"), random_codes(rng, (9, 131), "fp8")
    graph = gemmc.Graph()
    graph.output(ops.linear(ops.dequantize(graph.input("x", ("M", 131), "fp8"), 0.3), weights.quantized))
    layer = compile_for(graph, target)
    assert_is_quantized_product(layer(x), x.astype(float) * np.float32(0.3), weights)
    assert_instruction(layer, target, "bf16")


@pytest.mark.parametrize("mode", ROUNDINGS)
@pytest.mark.parametrize("group", [None, 32])
def test_rows_of_zeros_nans_and_extremes_affect_only_themselves(integer_target, mode, group, rng):
    weights, bias = random_weights(rng, 20, 100, 4, group, offset=True), random(rng, (20,))
    bias[0] = 0
    layer = layer_for(weights.quantized, integer_target, activations=mode, bias=bias)
    x = random(rng, (8, 100))
    alone = layer(x)[0]
    x[1], x[2, 99], x[3, 40], x[4, 3], x[5], x[6, :2] = 0, np.nan, -np.nan, np.inf, x[5] * 1e-42, (3e38, -3e38)
    x[7] *= 1e-30
    y = layer(x)
    assert np.array_equal(y[0], alone) and np.array_equal(y[1], bias) and np.isnan(y[2:5]).all()
    np.testing.assert_allclose(y[5], bias, atol=1e-36)
    assert not np.isnan(y[6]).any()
    assert abs(y[7, 0] - x[7] @ weights.exact[0]) < 3e-31


@sampled
@pytest.mark.parametrize("mode", ROUNDINGS)
def test_one_threaded_quantizer_serves_every_layer(mode, rng):
    graph = gemmc.Graph()
    x = graph.input("x", ("B", "S", 512), "bf16")
    graph.output(*(ops.linear(x, random_weights(rng, n, 512, 4, 32).quantized, activations=mode) for n in (16, 40, 24)))
    layer, a = gemmc.compile(graph, threads=2), random(rng, (3, 50, 512), "bf16")
    for y, expected in zip(layer(a), gemmc.reference(graph, a), strict=True):
        assert_close(y, expected)
    call = "".join(kernels_of_a_call(layer, "tile-rows"))
    assert call.count("scf.forall (") == 1 and call.count("i32 to i8") == (2 if mode == "int8" else 1)
    assert re.search(r"arith.trunci .* to vector<\d+xi8>", layer.ir(after="vectorize"))


@pytest.mark.parametrize("activations", [None, *ROUNDINGS])
@pytest.mark.parametrize("group", [64, 16])
def test_scales_may_be_zero_negative_or_tiny(activations, group):
    scale = np.array([[0], [-2], [1e-30], [1e-42]], np.float32).repeat(64 // group, axis=1)
    w = gemmc.QuantizedWeight(np.full((4, 64), 3, np.int8), scale, bits=4)
    y = layer_for(w, activations=activations)(np.full((1, 64), 1e6, np.float32))
    np.testing.assert_allclose(y[0], 192e6 * scale[:, 0].astype(float), rtol=1e-6)


@pytest.mark.parametrize("activations", [None, *ROUNDINGS])
def test_k_may_be_one(activations):
    layer = layer_for(gemmc.QuantizedWeight(np.array([[3], [-8]], np.int8), 2, bits=4), activations=activations, rows=1)
    np.testing.assert_allclose(layer(np.array([[5]], np.float32)), [[30, -80]], rtol=1e-6)
    assert ("dynamic int8" in layer.explain()) == bool(activations)


@pytest.mark.parametrize("mode", ROUNDINGS)
def test_a_layer_that_decodes_panels_feeds_a_quantizer(mode, rng):
    graph = gemmc.Graph()
    hidden = ops.linear(graph.input("x", ("B", "S", 64)), random_weights(rng, 64, 64, dtype="fp8").quantized)
    graph.output(ops.linear(hidden, random_weights(rng, 30, 64).quantized, activations=mode))
    layer, x = gemmc.compile(graph), random(rng, (3, 40, 64))
    assert_close(layer(x), gemmc.reference(graph, x), tolerance=0.01)  # a code may round the other way


def test_explain_says_when_a_reshape_undoes_the_compression(rng):
    w = ops.reshape(random_weights(rng, 4, 64, 4, 32).quantized, (8, 32))
    assert "a reshape has cut across their scales" in layer_for(w).explain()


def test_a_graphs_ir_compiles_with_the_weights_as_inputs(rng):
    codes, scale = random_codes(rng, (40, 70), "s8", 4), rng.random((40, 3), np.float32)
    layer = layer_for(gemmc.QuantizedWeight(codes, scale, bits=4, group_size=32), activations="int8-block")
    x = random(rng, (5, 70))
    assert np.array_equal(gemmc.compile(layer.ir())(x, codes, scale), layer(x))


@pytest.mark.parametrize("activations", [None, *ROUNDINGS])
@pytest.mark.parametrize(
    ("bits", "group", "zero_point"), [(4, 32, False), (4, 16, True), (4, None, False), (8, None, True)]
)
@sampled
def test_a_layer_holds_little_more_than_the_compressed_weights(bits, group, zero_point, activations, rng):
    w = random_weights(rng, 1000, 1024, bits, group, zero_point=zero_point).quantized
    size, unit = re.search(r"constants +([\d.]+) (K|M)iB", layer_for(w, activations=activations).explain()).groups()
    assert float(size) * {"K": 2**10, "M": 2**20}[unit] < 1.15 * w.nbytes


def test_explain_names_the_scheme_the_instruction_and_the_bits():
    w = gemmc.QuantizedWeight(np.ones((64, 256), np.int8), np.ones((64, 8)), bits=4)
    text = layer_for(w, "avx512-vnni", activations="int8-block").explain()
    assert "dynamic int8" in text and "vpdpbusd" in text
    assert "int4, f16 scale for each 32 of K; 4.50 bits for each weight" in text
    assert "weight-only int4" in layer_for(w).explain()


@pytest.mark.parametrize(("activations", "grid"), [("int8-block", "2x1x1"), ("int8", "2x1x1"), (None, "1x2x1")])
def test_threads_keep_the_rows_that_they_quantized(activations, grid, rng):
    layer = layer_for(random_weights(rng, 576, 256, 8, 0).quantized, activations=activations, rows=256, threads=2)
    assert f"{grid} (M x N x K)" in layer.explain()


@pytest.mark.parametrize(("group", "tile"), [(0, "4x48"), (32, "7x32")])
def test_scales_for_rows_alone_make_the_tile_wider(group, tile, rng):
    layer = layer_for(random_weights(rng, 576, 64, 8, group).quantized, "icelake-server", activations="int8-block")
    assert f"registers    {tile}" in layer.explain()


@sampled
@pytest.mark.parametrize("k", [128, 200, 288])
def test_each_block_keeps_its_own_scale(integer_target, k, rng):
    """Blocks are folded four at a time, and then one by one. The identity gives back what was rounded."""
    x = random(rng, (5, k)) * 8.0 ** rng.integers(-4, 5, (5, k // 32 + 1)).repeat(32, 1)[:, :k].astype(np.float32)
    identity = gemmc.QuantizedWeight(np.eye(k, dtype=np.int8), np.ones((k, 1)), bits=8)
    y = layer_for(identity, integer_target, activations="int8-block")(x)
    np.testing.assert_allclose(y, rounded_by_blocks(x)[0], rtol=1e-6)
