"""Quantized tables: rows are gathered from packed codes, which a tied head shares."""

import pickle

import numpy as np
import pytest
from helpers import assert_close
from matrix import sampled
from quantized import EVERY_ENCODING, random_encoded

import gemmc
from gemmc import ops
from gemmc.runtime.arguments import size_of


def held_bytes(layer):
    return sum(size_of(each, {}) for each in layer._program.layer.with_role("constant"))


@pytest.mark.parametrize(
    ("name", "activations"),
    [("s4", "int8-block"), ("s6", "int8-block"), ("s8", "int8-block"), ("u3", None), ("nf4", None)],
)
@sampled
def test_a_tied_head_shares_the_table(name, activations, rng):
    w, graph = random_encoded(rng, EVERY_ENCODING[name], (957, 128), 32).quantized, gemmc.Graph()
    rows = ops.take(w, graph.input("ids", ("B", 3), "s64"))
    graph.output(rows, ops.linear(rows, w, activations=activations))
    layer, ids = gemmc.compile(graph), np.array([[0, 956, -1], [64, 500, 63]])
    (taken, logits), (_, expected) = layer(ids), gemmc.reference(graph, ids)
    assert np.array_equal(taken, w.dequantize()[ids])
    assert_close(logits, expected)
    assert held_bytes(layer) < 1.02 * w.nbytes
    assert np.array_equal(pickle.loads(pickle.dumps(layer))(ids)[0], taken)


@pytest.mark.parametrize(("name", "k"), [("s4", 64), ("u5", 64), ("s2", 64), ("fp8", 64)])
def test_a_table_alone_keeps_its_size(name, k, rng):
    w, graph = random_encoded(rng, EVERY_ENCODING[name], (100, k), 32, zero_point=True).quantized, gemmc.Graph()
    graph.output(ops.take(w, graph.input("ids", ("M",), "s32")))
    layer, ids = gemmc.compile(graph), rng.integers(0, 100, 9, np.int32)
    assert np.array_equal(layer(ids), w.dequantize()[ids])
    assert held_bytes(layer) <= 1.1 * w.nbytes
    with pytest.raises(gemmc.Error, match="outside an axis of size 100"):
        layer(np.int32([100]))
