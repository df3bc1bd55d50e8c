"""Building graphs, and what is refused."""

import numpy as np
import pytest
import sympy
from helpers import DTYPES, assert_close, linear_graph, random, run_python

import gemmc
from gemmc import Blocking, ops

W = np.ones((4, 8), np.float32)


def test_sizes_are_strings_or_sympy_and_multiply(rng):
    batch, tokens = sympy.symbols("B S")
    graph = gemmc.Graph()
    x = graph.input("x", (batch, "S", 8), np.float32)
    flat = [ops.reshape(x, (size, 8)) for size in (batch * tokens, "S * B", -1, x.shape[0] * x.shape[1])]
    assert {value.shape for value in flat} == {("B*S", 8)}
    graph.output(ops.linear(flat[0], W) + graph.input("r", ("B*S", 4)), ops.reshape(x, (-1, 2)))
    a, r = random(rng, (2, 3, 8)), random(rng, (6, 4))
    y, pairs = gemmc.compile(graph)(a, r)
    assert_close(y, a.reshape(6, 8) @ W.T + r)
    np.testing.assert_array_equal(pairs, a.reshape(24, 2))


def test_matmul_follows_numpy(rng):
    a, b, v = random(rng, (2, 5, 8)), random(rng, (8, 3)), random(rng, 8)
    graph = gemmc.Graph()
    x, y, z = graph.input("a", ("B", 5, 8)), graph.input("b", (8, 3)), graph.input("v", (8,))
    graph.output(x @ b, a @ y, x @ z, z @ y, z @ z, ops.matmul(ops.transpose(y), b))
    expected = a @ b, a @ b, a @ v, v @ b, np.asarray(v @ v), b.T @ b
    for actual, wanted in zip(gemmc.compile(graph)(a, b, v), expected, strict=True):
        assert_close(actual, wanted)


def test_result_dtypes():
    graph = gemmc.Graph()
    half, brain = graph.input("h", (8,), np.float16), graph.input("b", (8,), DTYPES["bf16"])
    values = half * 2.5, np.float32(2) * brain, half + brain, half + W[0], ops.linear(brain, W, W[:, 0]), half @ W.T
    assert [value.dtype for value in values] == ["f16", "bf16", "f32", "f32", "bf16", "f32"]


def test_constants_are_copied_when_the_op_is_made():
    w = W.copy()
    graph = linear_graph(w)
    w[...] = 5
    assert (gemmc.compile(graph)(W) == 8).all()


def test_outputs_may_be_inputs_constants_or_repeated(rng):
    graph = gemmc.Graph()
    x, _ = graph.input("x", ("M", 8)), graph.input("unused", (2,))
    y = ops.linear(x, W)
    graph.output(x, y, y, ops.linear(W, W), ops.reshape(W, (-1,)))
    a = random(rng, (3, 8))
    results = gemmc.compile(graph)(a, W[0, :2])
    for actual, wanted in zip(results, (a, a @ W.T, a @ W.T, W @ W.T, W.ravel()), strict=True):
        assert_close(actual, wanted)
    assert not np.shares_memory(results[0], a) and not np.shares_memory(results[1], results[2])


def test_a_product_of_constants_feeds_an_epilogue(rng):
    a, w, x = random(rng, (50, 8)), random(rng, (100, 8)), random(rng, (50, 100))
    graph = gemmc.Graph()
    graph.output(graph.input("x", (50, 100)) + ops.linear(a, w))
    assert_close(gemmc.compile(graph)(x), x + a @ w.T)


def test_names_stay_text():
    name = 'x"} : () -> () // \\ é'
    graph = gemmc.Graph()
    graph.output(ops.linear(graph.input(name, ("größe", 8)), W) + graph.input("self", (4,)))
    layer = gemmc.compile(graph)
    assert (layer(**{name: W, "self": W[0, :4]}) == 9).all()
    assert (gemmc.compile(layer.ir())(W, W[0, :4], W) == 9).all()


def test_a_deep_network_compiles(rng):
    graph = gemmc.Graph()
    y = graph.input("x", ("M", 16))
    for _ in range(12):
        y = ops.tanh(ops.linear(y, random(rng, (16, 16), scale=0.2))) + y
    graph.output(y)
    x = random(rng, (9, 16))
    assert_close(gemmc.compile(graph)(x), gemmc.reference(graph, x))


def test_building_a_graph_loads_no_heavy_library():
    script = """
import sys, numpy, gemmc
graph = gemmc.Graph()
graph.output(gemmc.ops.linear(graph.input("x", ("M", 8)), numpy.ones((4, 8), "float32")))
heavy = {"torch_mlir", "ml_dtypes", "sympy", "torch", "safetensors", "huggingface_hub"}
print(sorted(heavy & set(sys.modules)))
"""
    assert run_python(script) == "[]\n"


def chain(x, length):
    for _ in range(length):
        x = ops.relu(x)
    return x


REFUSED = {
    "already has an input called 'x'": lambda g, x: g.input("x", (1,)),
    "other than 'out'": lambda g, x: g.input("out", (1,)),
    "printable text": lambda g, x: g.input(3, (1,)),
    "shape must be a tuple": lambda g, x: g.input("y", 8),
    "size must be an int": lambda g, x: g.input("y", (None, 8)),
    r"'M/2' is not a size": lambda g, x: g.input("y", ("M/2",)),
    r"not array\(3\)": lambda g, x: g.input("y", np.array(3)),
    "2147483647 a dimension": lambda g, x: g.input("y", (10**5000,)),
    "must be positive": lambda g, x: g.input("y", (-1, 8)),
    "past the limits": lambda g, x: g.input("y", (2**31,)),
    r"2\^40 elements": lambda g, x: g.input("y", (2**21, 2**21)),
    "limit of 16 dimensions": lambda g, x: g.input("y", (1,) * 17),
    "dtype float64 is not supported": lambda g, x: g.input("y", (1,), float),
    "dtype i8 is not supported": lambda g, x: g.input("y", (1,), "i8"),
    "dtype 'f33' is not supported": lambda g, x: ops.cast(x, "f33"),
    "linear's w: the dtype float64": lambda g, x: ops.linear(x, np.ones((4, 8))),
    "must be a NumPy array": lambda g, x: ops.linear(x, [[1.0] * 8]),
    r"not \[M, 8\] and \[8, 4\]": lambda g, x: ops.linear(x, W.T),
    r"bias has shape \[8\]; expected \[4\]": lambda g, x: ops.linear(x, W, W[0]),
    "needs a static N and K": lambda g, x: ops.linear(W, x, activations="int8"),
    r"or batches of them, not \[M, 8\] and \[2, 4, 8\]": lambda g, x: x @ np.ones((2, 4, 8), np.float32),
    r"batches, of \[B, 1, 8\] and \[2, 8, 4\]": lambda g, x: g.input("y", ("B", 1, 8)) @ np.ones((2, 8, 4), "f4"),
    "do not broadcast": lambda g, x: x + W,
    "cannot reshape": lambda g, x: ops.reshape(x, (-1, 16)),
    "each of the 2 axes": lambda g, x: ops.transpose(x, (0, 0)),
    "'none' or 'tanh'": lambda g, x: ops.gelu(x, "fast"),
    "low <= high": lambda g, x: ops.clamp(x, 1, 0),
    "slope must be a number": lambda g, x: ops.leaky_relu(x, "a"),
    "range of f32": lambda g, x: x * 10**400,
    "one or more graph values": lambda g, x: g.output(W),
    "of another graph": lambda g, x: gemmc.Graph().output(x),
    "already has its outputs": lambda g, x: [g.output(x), g.output(x)],
    "limit of 200000 values": lambda g, x: g.output(chain(x, 200_001)),
    "has no output": lambda g, x: gemmc.compile(g),
    "only in a product": lambda g, x: [g.output(g.input("y", ("B*S",))), gemmc.compile(g)],
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_graph_is_refused(message):
    graph = gemmc.Graph()
    with pytest.raises(gemmc.Error, match=message):
        REFUSED[message](graph, graph.input("x", ("M", 8)))


BAD_OPTIONS = {
    "unknown target 'sse2'; choose from host, x86-64, avx2": lambda: {"target": "sse2"},
    "threads must be a whole number from 1 to 1024, not 0": lambda: {"threads": 0},
    "positive number of seconds, not 0": lambda: {"tune": 0},
    "positive number of seconds, not nan": lambda: {"tune": float("nan")},
    "positive number of seconds, not 'yes'": lambda: {"tune": "yes"},
    "emulated code's speed means nothing": lambda: {"tune": True, "emulate": True},
    "not 2.0": lambda: {"threads": 2.0},
    "not True": lambda: {"threads": True},
    "not 1000000": lambda: {"threads": 10**6},
    "must be a gemmc.Blocking": lambda: {"blocking": (6, 64)},
    r"cache must be a tuple \(mc, nc, kc\)": lambda: {"blocking": Blocking(cache=(1, 2))},
    "kc in Blocking's cache": lambda: {"blocking": Blocking(cache=(1, 2, 0))},
    "multiple of 8": lambda: {"target": "avx2", "blocking": Blocking(register=(4, 12))},
    "needs 57 vector registers, and avx2 has 16": lambda: {"target": "avx2", "blocking": Blocking(register=(6, 64))},
    "need 4 threads, but threads=2": lambda: {"threads": 2, "blocking": Blocking(threads=(2, 2, 1))},
    "product of Blocking's threads": lambda: {"blocking": Blocking(threads=(100, 100, 1))},
}


@pytest.mark.parametrize("message", BAD_OPTIONS)
def test_bad_options_are_refused(message):
    with pytest.raises(gemmc.Error, match=message):
        gemmc.compile(linear_graph(W), **BAD_OPTIONS[message]())
