"""Sizes that are sums, such as `past + S`."""

import pickle

import numpy as np
import pytest
from helpers import run_python
from hypothesis import given, settings
from hypothesis import strategies as st

import gemmc
from gemmc.passes.core.size_text import parse_size
from gemmc.passes.core.sizes import evaluate

SCRIPT = """
import sys, numpy as np, gemmc
from gemmc import ops
graph = gemmc.Graph()
past, x, y = graph.size("past"), graph.input("x", ("S", 4)), graph.input("y", ("T", 4))
both = ops.reshape(ops.concatenate([x, y]), (-1, 2))
graph.output(both * ops.arange(past, past + both.shape[0])[:, None])
ones = np.ones((3, 4), np.float32)
print(gemmc.compile(graph)(7, ones, ones[:2])[:, 0].tolist() == list(range(7, 17)), "sympy" in sys.modules)
"""

TERMS = st.recursive(
    st.sampled_from(["a", "b", "c", "1", "2", "6"]),
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner),
    max_leaves=6,
)


@settings(max_examples=150)
@given(TERMS)
def test_arithmetic_on_sizes_is_arithmetic_on_their_values(expression):
    graph, numbers = gemmc.Graph(), {"a": 101, "b": 17, "c": 4}
    size = eval(expression, {name: graph.size(name) for name in numbers})
    assert evaluate(size, numbers, int) == eval(expression, dict(numbers))
    assert isinstance(size, int) or parse_size(str(size)) == size


def test_equal_sums_are_one_size():
    graph = gemmc.Graph()
    a, b = graph.size("a"), graph.size("b")
    assert (a + b) * 2 - b == b + 2 * a and (a + b) * (a - b) == a * a - b * b and a + b - a - b == 0


def test_a_cache_hit_and_a_call_need_no_sympy(empty_cache):
    assert [run_python(SCRIPT).split() for _ in range(2)] == [["True", "True"], ["True", "False"]]


def test_an_input_may_have_a_sum_for_its_size():
    graph = gemmc.Graph()
    past, x = graph.size("past"), graph.input("x", ("S",))
    graph.output(graph.input("mask", (past + x.shape[0],))[past:] * x / (past + 1))
    layer, x = gemmc.compile(pickle.loads(pickle.dumps(graph))), np.ones(2, np.float32)
    assert layer(3, x, np.arange(5, dtype=np.float32)).tolist() == [0.75, 1]
    with pytest.raises(gemmc.Error, match=r"'mask' has shape \[4\]; expected \[.*past.*\]"):
        layer(3, x, np.ones(4, np.float32))
