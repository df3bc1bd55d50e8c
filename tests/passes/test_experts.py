"""Mixtures of experts: rows that choose their weights from a stack."""

import pickle

import numpy as np
import pytest
from helpers import assert_close, random
from machines import compile_for
from matrix import also_on, sampled
from quantized import (
    EVERY_ENCODING,
    Weights,
    assert_is_quantized_product,
    random_encoded,
    rounded_by_blocks,
    rounded_by_rows,
)

import gemmc
from gemmc import ops

ROUNDINGS = {"int8": rounded_by_rows, "int8-block": rounded_by_blocks}


def chosen_graph(w, width=3, rows="M", dtype="f32", is_shared=True, choices="s64", **options):
    graph = gemmc.Graph()
    x = graph.input("x", (rows, *[width] * (not is_shared), w.shape[-1]), dtype)
    graph.output(ops.chosen_linear(x, w, graph.input("choices", (rows, width), choices), **options))
    return graph


def assert_each_row_has_its_expert(layer, weights, rows, rng, activations=None, width=3):
    for m in rows:
        x, choices = random(rng, (m, weights.exact.shape[-1])), rng.integers(0, len(weights.exact), (m, width))
        y, (seen, magnitude) = layer(x, choices), ROUNDINGS[activations](x) if activations else (x, x)
        for expert, (exact, reach) in enumerate(zip(weights.exact, weights.magnitude, strict=True)):
            chosen, which = np.nonzero(choices == expert)
            assert_is_quantized_product(y[chosen, which], seen[chosen], Weights(None, exact, reach), magnitude[chosen])


@pytest.mark.parametrize(
    ("name", "group", "activations"),
    [
        ("s4", 32, None),
        ("s8", None, None),
        ("s8", None, "int8"),
        ("u5", 32, "int8"),
        ("nf4", 32, None),
        ("fp8", None, None),
    ],
)
@sampled
def test_a_stack_in_any_encoding(name, group, activations, rng):
    weights = random_encoded(rng, EVERY_ENCODING[name], (5, 70, 100), group, zero_point=True, offset=name == "u5")
    layer = gemmc.compile(chosen_graph(weights.quantized, activations=activations), threads=2)
    assert "dequantized" not in layer.explain()
    assert_each_row_has_its_expert(layer, weights, (1, 2, 70), rng, activations)


@also_on("avx2", "amx", "neon-dot")
@sampled
def test_activations_in_int8_blocks(integer_target, rng):
    weights = random_encoded(rng, EVERY_ENCODING["s4"], (3, 150, 128), 32)
    layer = compile_for(chosen_graph(weights.quantized, activations="int8-block"), integer_target, 3)
    assert_each_row_has_its_expert(layer, weights, (1, 9, 500), rng, "int8-block")  # the last has several batches


@pytest.mark.parametrize(("dtype", "choices", "rows"), [("f32", "u8", "M"), ("bf16", "s32", 7), ("f16", "s64", 1)])
def test_floats_with_a_bias_and_a_row_for_each_choice(dtype, choices, rows, rng):
    w, bias, m = random(rng, (4, 19, 33), dtype), random(rng, (4, 19), dtype), 7 if rows == "M" else rows
    graph = chosen_graph(w, 2, rows, dtype, is_shared=False, choices=choices, bias=bias)
    x, chosen = (
        random(rng, (m, 2, 33), dtype),
        rng.integers(0, 4, (m, 2)).astype({"u8": "u1", "s32": "i4", "s64": "i8"}[choices]),
    )
    expected = np.einsum("mck,mcnk->mcn", x.astype(float), w.astype(float)[chosen]) + bias.astype(float)[chosen]
    for y in gemmc.compile(graph)(x, chosen), gemmc.reference(graph, x, chosen):
        assert_close(y, expected.astype(x.dtype))


def mixture(stacks, rows, width, dtype="f32", **options):
    graph = gemmc.Graph()
    x, shares = graph.input("x", (*rows, stacks[0].shape[-1]), dtype), graph.input("shares", (*rows, width), dtype)
    graph.output(x + ops.experts(x, graph.input("choices", (*rows, width), "s64"), shares, *stacks, **options))
    return graph


def by_hand(x, shares, choices, up, down, gate):
    x = x.astype(float)
    gated, linear = (np.einsum("...k,...chk->...ch", x, each[choices]) for each in (gate, up))
    return x + np.einsum("...c,...ch,...cnh->...n", shares, gated / (1 + np.exp(-gated)) * linear, down[choices])


@pytest.mark.parametrize("rows", [("M",), (1,), ("B", "S")])
def test_the_gate_and_the_weighted_sum_are_fused(rows, rng):
    stacks = [
        gemmc.quantize_weight(random(rng, shape, scale=0.1), 4, 32)
        for shape in ((6, 96, 160), (6, 160, 96), (6, 96, 160))
    ]
    layer = gemmc.compile(mixture(stacks, rows, 4), threads=2)
    assert "takes the result of GEMM 0 a block at a time" in layer.explain()
    assert "the weighted sum of each 4 rows" in layer.explain()
    for sizes in {"M": [(0,), (1,), (300,)], 1: [(1,)], "B": [(2, 5)]}[rows[0]]:
        # Most rows choose one expert, some of them twice, and nobody chooses the last.
        choices = rng.choice(6, (*sizes, 4), p=[0.7, 0.1, 0.1, 0.05, 0.05, 0])
        x, shares = random(rng, (*sizes, 160)), random(rng, (*sizes, 4))
        y, expected = layer(x, shares, choices), by_hand(x, shares, choices, *(each.dequantize() for each in stacks))
        np.testing.assert_allclose(y, expected, atol=3e-5)
    if len(rows) == 1 and rows != (1,):
        assert np.array_equal(pickle.loads(pickle.dumps(layer))(x, shares, choices), y)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@sampled
def test_no_gate_and_another_activation(dtype, rng):
    stacks = [random(rng, shape, dtype, 0.2) for shape in ((3, 20, 24), (3, 24, 20))]
    graph = mixture(stacks, ("M",), 2, dtype, activation=ops.relu)
    x, shares, choices = random(rng, (9, 24), dtype), random(rng, (9, 2), dtype), rng.integers(0, 3, (9, 2))
    assert_close(gemmc.compile(graph)(x, shares, choices), gemmc.reference(graph, x, shares, choices))


def test_an_expert_that_is_not_chosen_is_not_read(rng):
    graph, w = gemmc.Graph(), random(rng, (3, 8, 16))
    graph.output(ops.chosen_linear(graph.input("x", (2, 16)), graph.input("w", w.shape), np.array([[2], [0]])))
    w[1], x = np.nan, random(rng, (2, 16))
    assert_close(gemmc.compile(graph)(x, w), np.stack([x[:1] @ w[2].T, x[1:] @ w[0].T]))


def test_a_choice_outside_the_stack_is_refused(rng):
    w, x = random(rng, (4, 8, 16)), random(rng, (2, 16))
    layer = gemmc.compile(graph := chosen_graph(w, 1))
    for outside in 4, -1, 2**32, -(2**63):
        for run in layer, lambda *inputs: gemmc.reference(graph, *inputs):
            with pytest.raises(gemmc.Error, match="a choice of 'experts' is outside its stack of 4"):
                run(x, np.array([[0], [outside]]))
    assert_close(layer(x, np.array([[3], [3]]))[:, 0], x @ w[3].T)


W, X, CHOICES = np.ones((4, 8, 16), np.float32), np.ones((2, 16), np.float32), np.zeros((2, 3), np.int64)
BAD = {
    "the choice 4 is outside the stack of 4": lambda: ops.chosen_linear(X, W, CHOICES + 4),
    r"static \[E, N, K\], not f32\[8, 16\]": lambda: ops.chosen_linear(X, W[0], CHOICES),
    r"x of \[..., 16\] or \[..., C, 16\], not \[1, 3\] and \[2, 16\]": lambda: ops.chosen_linear(X, W, CHOICES[:1]),
    "choices are f32": lambda: ops.chosen_linear(X, W, X),
    r"bias has shape \[8\]; expected \[4, 8\]": lambda: ops.chosen_linear(X, W, CHOICES, W[0, :, 0]),
    r"shares have shape \[2, 16\]": lambda: ops.experts(X, CHOICES, X, W, W.mT),
    "activation must be a function": lambda: ops.experts(X, CHOICES, X[:, :3], W, W.mT, activation="silu"),
    "needs int4 or int8 weights": lambda: ops.chosen_linear(X, W, CHOICES, activations="int8"),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_operands_are_refused_with_the_cause(message):
    with pytest.raises(gemmc.Error, match=message):
        BAD[message]()
