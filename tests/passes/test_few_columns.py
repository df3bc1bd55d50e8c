"""Products with so few columns that they are dot products."""

import pickle

import numpy as np
import pytest
from formulas import check
from helpers import against_guard_page, assert_close, assert_is_product, kernels_of_a_call, linear_graph, random
from machines import DOTS, assert_instruction, compile_for
from matrix import also_on
from quantized import assert_is_quantized_product, random_weights

import gemmc
from gemmc import ops


@also_on("avx512", "neon", dtype="f32")
@pytest.mark.parametrize(("n", "k"), [(1, 1003), (2, 37)])
def test_any_count_of_rows_reads_nothing_past_them(target, dtype, n, k, rng):
    w = random(rng, (n, k), dtype)
    layer = gemmc.compile(linear_graph(w, dtype=dtype), target, threads=2, emulate=True)
    assert (DOTS in layer.explain()) != (dtype == "bf16" and target in ("amx", "neon-i8mm"))
    assert_instruction(layer, target, dtype)
    for m in 0, 1, 3, 8, 17, 65, 700:
        x = against_guard_page(random(rng, (m, k), dtype), "end")
        assert_is_product(layer(x), x, w, dtype)


@also_on("neon")
def test_a_matrix_times_a_vector_that_comes_with_the_call(target, rng):
    graph, a, v = gemmc.Graph(), random(rng, (150, 384)), random(rng, (384, 1))
    graph.output(ops.matmul(graph.input("a", ("M", 384)), graph.input("v", (384, 1))))
    assert_is_product(compile_for(graph, target, threads=2)(a, v), a, v.T, "f32")


@pytest.mark.parametrize(("n", "dtype", "by_dots"), [(7, "bf16", True), (9, "f32", True), (12, "f32", False)])
def test_avx2_takes_more_columns_in_runs_that_overlap(n, dtype, by_dots, rng):
    w = random(rng, (n, 136), dtype)
    layer = compile_for(linear_graph(w, dtype=dtype), "avx2", threads=2)
    assert (DOTS in layer.explain()) == by_dots
    for m in 1, 75:
        assert_is_product(layer(x := against_guard_page(random(rng, (m, 136), dtype), "end")), x, w, dtype)


@pytest.mark.parametrize(("bits", "group"), [(8, None), (4, 32)])
def test_so_few_codes_are_dequantized_once_and_still_pickle(bits, group, rng):
    weights, x = random_weights(rng, 2, 96, bits, group, zero_point=True), random(rng, (21, 96))
    layer = gemmc.compile(linear_graph(weights.quantized))
    assert DOTS in layer.explain() and "dequantized to f32: they have so few columns" in layer.explain()
    assert len(kernels_of_a_call(layer, "extract-kernels")) == 1
    for each in layer, pickle.loads(pickle.dumps(layer)):
        assert_is_quantized_product(each(x), x, weights)


def test_a_convolution_to_a_few_channels(rng):
    x, w = random(rng, (1, 5, 9, 11)), random(rng, (2, 5, 3, 3))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    expected = np.einsum("bchwij,ncij->bnhw", windows.astype(float), w)
    assert DOTS in check(lambda x: ops.conv(x, w, padding=1), expected, x=(("B", 5, "H", 11), x)).explain()


def test_a_dynamic_k_and_a_batch(rng):
    graph = gemmc.Graph()
    graph.output(ops.matmul(graph.input("a", (3, "M", "K")), graph.input("b", (3, "K", 2))))
    layer = gemmc.compile(graph, threads=2)
    assert DOTS in layer.explain()
    for m, k in (1, 1), (70, 0), (19, 5), (130, 301):
        a, b = random(rng, (3, m, k)), random(rng, (3, k, 2))
        for y, x, w in zip(layer(a, b), a, b, strict=True):
            assert_is_product(y, x, w.T, "f32")


def test_a_head_with_a_norm_before_it_and_an_epilogue_is_one_kernel_that_pickles(rng):
    w, bias, gain, x = random(rng, (2, 96)), random(rng, 2), random(rng, 96), random(rng, (200, 96))
    graph = gemmc.Graph()
    graph.output(ops.relu(ops.linear(ops.rms_norm(graph.input("x", ("M", 96)), gain, eps=0), w, bias)))
    layer = gemmc.compile(graph, threads=2)
    assert DOTS in layer.explain() and "before it, a block of rows at a time" in layer.explain()
    normed = x / np.sqrt(np.square(x, dtype=np.float64).mean(1, keepdims=True)) * gain
    for each in layer, pickle.loads(pickle.dumps(layer)):
        assert_close(each(x), np.maximum(normed @ w.T + bias, 0).astype(np.float32))


def test_a_k_that_threads_slice_still_has_its_weights(rng):
    w, x = random(rng, (1, 3000)), random(rng, (5, 3000))
    layer = gemmc.compile(linear_graph(w), blocking=gemmc.Blocking(threads=(1, 1, 2)))
    assert_is_product(layer(x), x, w, "f32")
