"""Activations, conversions and where rounding happens."""

import math

import numpy as np
import pytest
from helpers import DTYPES
from machines import compile_for
from matrix import also_on

import gemmc
from gemmc import ops

erfc = np.vectorize(math.erfc)


def logistic(x):
    return np.exp(-np.logaddexp(0, -x))


ACTIVATIONS = {
    "relu": (ops.relu, lambda x: x * (x > 0)),
    "gelu": (ops.gelu, lambda x: x * erfc(-x * 0.5**0.5) / 2),
    "gelu-tanh": (
        lambda x: ops.gelu(x, approximate="tanh"),
        lambda x: x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x**3))) / 2,
    ),
    "silu": (ops.silu, lambda x: x * logistic(x)),
    "sigmoid": (ops.sigmoid, logistic),
    "tanh": (ops.tanh, np.tanh),
    "hardswish": (ops.hardswish, lambda x: x * np.interp(x, [-3, 3], [0, 1])),
    "hardsigmoid": (ops.hardsigmoid, lambda x: np.interp(x, [-3, 3], [0, 1])),
    "leaky_relu": (lambda x: ops.leaky_relu(x, 0.25), lambda x: np.maximum(x, x / 4)),
    "clamp": (lambda x: ops.clamp(x, -1, 2.5), lambda x: np.minimum(np.maximum(x, -1), 2.5)),
}


def elementwise(function, target, dtype="f32"):
    graph = gemmc.Graph()
    graph.output(function(graph.input("x", ("M",), dtype)))
    return graph, compile_for(graph, target)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_accurate_over_the_whole_range(target, name):
    function, exact = ACTIVATIONS[name]
    magnitudes = np.concatenate([np.linspace(0, 12, 20001), np.logspace(-30, 38, 2001)])
    x = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    graph, layer = elementwise(function, target)
    expected = exact(x.astype(np.float64))
    np.testing.assert_allclose(layer(x), expected, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(gemmc.reference(graph, x), expected, rtol=2e-7, atol=1e-9)
    assert np.isnan(layer(np.full(20, np.nan, np.float32))).all()


@also_on("x86-64")
@pytest.mark.parametrize(("name", "rtol"), [("exp", 2e-7), ("erf", 4e-7), ("tanh", 4e-7)])
def test_the_expansions_keep_their_relative_error(target, name, rtol):
    text = f"!t = tensor<?xf32> func.func @f(%x: !t) -> !t {{ %y = math.{name} %x : !t return %y : !t }}"
    layer, exact = compile_for(text, target), np.vectorize(getattr(math, name))
    x = np.concatenate([np.linspace(-87, 88.7, 50001), np.linspace(-4, 4, 50001), np.logspace(-30, 0, 301)])
    x = x.astype(np.float32)
    np.testing.assert_allclose(layer(x), exact(x.astype(np.float64)), rtol=rtol)
    limits = [0, np.inf] if name == "exp" else [-1, 1]
    assert layer(np.array([-np.inf, np.inf], np.float32)).tolist() == limits


@pytest.mark.parametrize("name", ["erf", "tanh"])
def test_a_constant_factor_costs_a_saturating_function_no_accuracy(target, name):
    factors = np.float32([2**0.5, -0.8, 1 / 16, 16, 1e-6, 1e6]).tolist()
    graph, function = gemmc.Graph(), getattr(ops, name)
    x = graph.input("x", ("M",))
    graph.output(*(function(scaled) for each in factors for scaled in (x * each, x / each)))
    x = np.concatenate([np.linspace(0, 160, 20001), np.logspace(-25, 31, 2001), [np.inf, np.nan]]).astype(np.float32)
    x = np.concatenate([x, -x])
    arguments = (scaled for each in factors for scaled in (x.astype(float) * each, x.astype(float) / each))
    for result, argument in zip(compile_for(graph, target)(x), arguments, strict=True):
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(result, np.vectorize(getattr(math, name))(argument), rtol=4.2e-7)


@also_on("x86-64", "avx2", "neon")
@pytest.mark.parametrize("narrow", ["bf16", "f16"])
def test_conversions_are_exact_and_round_to_even(target, narrow, rng):
    every = np.arange(2**16, dtype=np.uint16).view(DTYPES[narrow])
    widened = elementwise(lambda x: ops.cast(x, "f32"), target, narrow)[1](every)
    np.testing.assert_array_equal(widened, every.astype(np.float32))

    half_step = 1 << (15 if narrow == "bf16" else 12)
    bits = widened[np.isfinite(widened)].view(np.uint32)
    x = np.concatenate([bits + half_step + nudge for nudge in (0, 1)] + [rng.integers(0, 2**32, 10**5, np.uint32)])
    x = x.view(np.float32)
    x = x[(x.view(np.uint32) & 0x7F800000) != 0]  # the bf16 instruction flushes denormals
    with np.errstate(all="ignore"):
        expected = x.astype(DTYPES[narrow]).astype(np.float32)
    np.testing.assert_array_equal(elementwise(lambda x: ops.cast(x, narrow), target)[1](x).astype(np.float32), expected)


def test_an_epilogue_stays_in_f32_until_the_store_unless_cast(target):
    """257 is not a bf16: it rounds to 256."""
    graph = gemmc.Graph()
    y = ops.linear(graph.input("x", ("M", 257), "bf16"), np.ones((3, 257), DTYPES["bf16"]))
    graph.output(y - 256, ops.cast(y, "bf16") - 256, ops.cast(y, "f32"))
    x = np.ones((2, 257), DTYPES["bf16"])
    for results in compile_for(graph, target)(x), gemmc.reference(graph, x):
        assert [np.unique(result).tolist() for result in results] == [[1], [0], [257]]


def test_f16_sums_may_pass_the_range_of_f16(target):
    graph = gemmc.Graph()
    graph.output(ops.linear(graph.input("x", (1, 64), "f16"), np.full((2, 64), 1024, np.float16)) / 65536)
    assert compile_for(graph, target)(np.full((1, 64), 1024, np.float16)).tolist() == [[1024, 1024]]
