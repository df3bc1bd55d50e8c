"""Activations between two quantizers, which become lookups in a table."""

import re

import numpy as np
import pytest
from machines import compile_for
from matrix import also_on, sampled
from quantized import CODES, random_codes

import gemmc
from gemmc import ops

ACTIVATIONS = {"silu": (ops.silu, lambda x: x / (1 + np.exp(-x))), "tanh": (ops.tanh, np.tanh)}


def is_looked_up(layer):
    return "tensor<256xi8>" in layer.ir("tabulate-bytes")


def assert_rounds(codes, steps, zero_point):
    """Only a near tie may go either way."""
    limits = np.iinfo(codes.dtype)
    assert np.abs(codes - np.clip(steps + zero_point, limits.min, limits.max)).max() < 0.501


@also_on("avx2", "neon", "x86-64", width=37)
@pytest.mark.parametrize(
    ("name", "source", "result", "width"),
    [("silu", "u8", "s8", 37), ("tanh", "s8", "u8", 1), ("silu", "s8", "s8", 64), ("tanh", "u8", "u8", 24)],
)
@sampled
def test_every_code_finds_its_own_result(target, name, source, result, width):
    (activation, reference), graph = ACTIVATIONS[name], gemmc.Graph()
    zero_point, step = 100 if source == "u8" else -20, 0.02
    y = activation(ops.dequantize(graph.input("x", ("M", width), source), 0.03125, zero_point))
    graph.output(ops.quantize(y, step, 30, result))
    x = np.add.outer(np.arange(256), 7 * np.arange(width)).astype(CODES[source])
    assert_rounds(compile_for(graph, target)(x), reference((x - float(zero_point)) / 32) / step, 30)
    layer = gemmc.compile(graph, target)
    assert is_looked_up(layer) and bool(re.search(r"vpshufb|tbl", layer.asm())) == (target != "x86-64")


@also_on("avx2")
def test_an_epilogue_gives_what_it_does_with_a_scale_that_comes_with_the_call(integer_target, rng):
    w, x = random_codes(rng, (50, 24), "s8"), random_codes(rng, (70, 24), "u8")

    def graph_with(scale_of):
        graph = gemmc.Graph()
        sums = ops.linear(ops.dequantize(graph.input("x", ("M", 24), "u8"), 0.02, 128), ops.dequantize(w, 0.004))
        y = ops.dequantize(ops.quantize(sums, 0.04, 110, "u8"), scale_of(graph), 110)
        gate = ops.dequantize(ops.quantize(ops.sigmoid(y), 1 / 255, 0, "u8"), 1 / 255)
        graph.output(ops.quantize(y * gate, 0.04, 7, "u8"), y)
        return graph

    fixed, given = graph_with(lambda _: 0.04), graph_with(lambda graph: graph.input("scale", (), "f32"))
    assert is_looked_up(gemmc.compile(fixed, integer_target)) and not is_looked_up(gemmc.compile(given, integer_target))
    actual, expected = compile_for(fixed, integer_target)(x), compile_for(given, integer_target)(x, np.float32(0.04))
    assert len(np.unique(expected[0])) > 100 and all(map(np.array_equal, actual, expected))


@pytest.mark.parametrize("kind", ["cheap", "by column", "of two codes"])
def test_what_a_table_cannot_speed_up_is_computed(kind):
    graph = gemmc.Graph()
    x, other = (ops.dequantize(graph.input(name, ("M", 16), "u8"), 0.03, 100) for name in "xy")
    scales = np.linspace(1, 2, 16, dtype=np.float32)
    y = {"cheap": ops.relu(x), "by column": ops.tanh(x * scales), "of two codes": ops.tanh(x + other)}[kind]
    graph.output(ops.quantize(y, 0.02, 30, "u8"))
    assert not is_looked_up(gemmc.compile(graph))
