"""Each different kernel is compiled once, whichever graph it is in, and beside the others."""

import itertools
import re
import threading

import numpy as np
import pytest
from helpers import assert_close, random, run_python

import gemmc
from gemmc import ops
from gemmc.lowering import kernels
from gemmc.machine import jit
from gemmc.passes.core import limits

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def lowered(monkeypatch):
    """The name of each kernel that has gone through the passes."""
    names, lower = [], kernels._lower
    monkeypatch.setattr(
        kernels, "_lower", lambda piece, text: names.append(re.search(r"@(\w+)", text)[1]) or lower(piece, text)
    )
    return names


def chain(rng, widths):
    """A graph of linear layers with a ReLU after each, and the same in float64."""
    weights = [random(rng, (n, k), scale=(2 / k) ** 0.5) for k, n in itertools.pairwise(widths)]
    graph = gemmc.Graph()
    x = graph.input("x", ("M", widths[0]))
    for w in weights:
        x = ops.relu(ops.linear(x, w))
    graph.output(x)

    def exact(x):
        for w in weights:
            x = np.maximum(x @ w.T.astype(np.float64), 0)
        return x.astype(np.float32)

    return graph, exact


def gemms(names):
    return [name for name in names if name.startswith("gemm")]


def test_equal_kernels_are_compiled_once_and_keep_their_own_weights(lowered, rng):
    graph, exact = chain(rng, [24, 40] * 6)
    layer, x = gemmc.compile(graph), random(rng, (5, 24))
    assert_close(layer(x), exact(x), 1e-4)
    assert len(gemms(lowered)) == 2 and len(set(lowered)) == len(lowered)
    assert re.findall(r"GEMM (\d+)", layer.explain()) == list(map(str, range(11)))


def test_another_graph_finds_them_in_the_cache(lowered, rng):
    gemmc.compile(chain(rng, [24, 40, 24])[0])
    lowered.clear()
    graph, exact = chain(rng, [40, 24, 40, 8])
    layer, x = gemmc.compile(graph), random(rng, (5, 40))
    assert_close(layer(x), exact(x), 1e-4)
    assert len(gemms(lowered)) == 1
    assert layer.explain().count("registers") >= 3


@pytest.mark.parametrize(
    "options", [{"threads": 1}, {"target": "x86-64"}, {"blocking": gemmc.Blocking(cache=(16, 64, 8))}], ids=str
)
def test_no_kernel_is_taken_from_a_compile_with_other_options(options, lowered, rng):
    graph, _ = chain(rng, [24, 40])
    gemmc.compile(graph, target="avx2", threads=2)
    gemmc.compile(graph, **{"target": "avx2", "threads": 2} | options)
    assert len(gemms(lowered)) == 2


def test_two_kernels_are_in_llvm_at_once(monkeypatch, rng):
    both, object_code = threading.Barrier(2, timeout=60), jit.object_code

    def meeting(source, features):
        if re.search(r"define[^\n]*@gemm_", source):
            both.wait()
        return object_code(source, features)

    monkeypatch.setattr(jit, "object_code", meeting)
    graph, exact = chain(rng, [24, 40, 8])
    x = random(rng, (5, 24))
    assert_close(gemmc.compile(graph)(x), exact(x), 1e-4)


def test_a_thread_compiles_after_the_main_thread_has_ended():
    script = """
import threading, numpy as np, gemmc
def work():
    threading.main_thread().join()
    graph = gemmc.Graph()
    graph.output(gemmc.ops.linear(graph.input("x", (1, 64)), gemmc.quantize_weight(np.ones((600, 64), np.float32), 8)))
    print(round(gemmc.compile(graph)(np.ones((1, 64), np.float32))[0, 0]))
threading.Thread(target=work).start()
"""
    assert run_python(script) == "64\n"


def test_a_graph_of_600_weights_is_one_call(lowered, rng):
    graph = gemmc.Graph()
    x, addends = graph.input("x", ("M", 8)), random(rng, (600, 8))
    y = x
    for number, addend in enumerate(addends):
        y = ops.linear(y, np.eye(8, dtype=np.float32)) + addend if number % 10 == 0 else y + addend
    graph.output(y)
    given = random(rng, (3, 8))
    assert_close(gemmc.compile(graph)(given), np.float32(given + addends.sum(0, np.float64)), 1e-4)
    assert len(gemms(lowered)) == 1


def test_a_graph_past_the_limit_is_refused_before_any_pass(lowered):
    graph = gemmc.Graph()
    x = graph.input("x", (1, 8))
    with pytest.raises(gemmc.Error, match=f"limit of {limits.MAX_VALUES}"):
        for _ in range(limits.MAX_VALUES):
            x = ops.relu(x)
        graph.output(x)
        gemmc.compile(graph)
    assert not lowered
