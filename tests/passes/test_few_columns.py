"""Products with so few columns that they are dot products."""

import pickle

import numpy as np
import pytest
from helpers import against_guard_page, assert_close, assert_is_product, linear_graph, random
from machines import DOTS, assert_instruction, compile_for
from matrix import also_on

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
