"""Weights whose groups are not runs of neighbouring columns, as GPTQ's act-order leaves them."""

import pickle

import numpy as np
import pytest
from helpers import assert_close, linear_graph, random
from machines import assert_integer_instruction, compile_for
from quantized import Weights, assert_is_quantized_product, random_weights, rounded_by_blocks

import gemmc
from gemmc import ops


def shuffled(rng, n, k, bits=4, group=32):
    plain, columns = random_weights(rng, n, k, bits, group, "u8", zero_point=True), rng.permutation(k)
    w = plain.quantized
    quantized = gemmc.QuantizedWeight(
        w.codes[:, columns], w.scale, w.zero_point, bits=bits, group_size=group, group_index=columns // group
    )
    return Weights(quantized, plain.exact[:, columns], plain.magnitude[:, columns])


def test_the_weights_read_back_as_they_were_given(rng):
    codes, scale, groups = np.array([[1, 2, 3, 4, 5]], np.uint8), np.array([[1, 10]]), [1, 0, 0, 1, 0]
    w = gemmc.QuantizedWeight(codes, scale, bits=4, group_size=3, group_index=np.array(groups))
    for each in w, pickle.loads(pickle.dumps(w)):
        assert each.dequantize().tolist() == [[10, 2, 3, 40, 5]]
        assert each.codes.tolist() == codes.tolist() and each.group_index.tolist() == groups
    assert gemmc.QuantizedWeight(codes, scale, group_size=3, group_index=np.arange(5) // 3).group_index is None
    for wrong in [0, 0, 1, 1, 1], [0, 0, 0, 1], [0, 0, 0, 1, 2], [0.0, 0, 0, 1, 1]:
        with pytest.raises(gemmc.Error, match="5 integers that put 3 columns in each group from 0 to 1"):
            gemmc.QuantizedWeight(codes, scale, group_size=3, group_index=np.array(wrong))


def test_the_activations_are_gathered_and_the_weights_stay_codes(target, dtype, rng):
    weights = shuffled(rng, 21, 83)
    layer = compile_for(linear_graph(weights.quantized, dtype=dtype), target, threads=2)
    for m in 0, 1, 70:
        x = random(rng, (m, 83), dtype)
        assert_is_quantized_product(layer(x), x, weights)
    assert "weight-only int4" in layer.explain()


def test_blocks_of_activations_follow_the_groups(integer_target, rng):
    weights, graph = shuffled(rng, 16, 96), gemmc.Graph()
    graph.output(ops.linear(graph.input("x", ("M", 96)), weights.quantized, activations="int8-block"))
    layer, x = compile_for(graph, integer_target), random(rng, (9, 96))
    order = np.argsort(weights.quantized.group_index, kind="stable")
    rounded, magnitude = (each[:, np.argsort(order)] for each in rounded_by_blocks(x[:, order]))
    assert_is_quantized_product(layer(x), rounded, weights, magnitude)
    assert_integer_instruction(layer, integer_target, "s8", 4)


def test_they_go_wherever_an_array_does_and_pickle_in_a_layer(rng):
    first, second, graph = shuffled(rng, 64, 64, bits=8), shuffled(rng, 5, 64), gemmc.Graph()
    x = graph.input("x", ("B", "S", 64))
    graph.output(ops.linear(ops.relu(ops.linear(x, first.quantized)), second.quantized), x @ first.quantized)
    a, layer = random(rng, (2, 3, 64)), gemmc.compile(graph)
    wanted = np.maximum(a @ first.exact.T, 0) @ second.exact.T, a @ first.exact
    for results in layer(a), pickle.loads(pickle.dumps(layer))(a), gemmc.reference(graph, a):
        for result, exact in zip(results, wanted, strict=True):
            assert_close(result, exact.astype(np.float32))
