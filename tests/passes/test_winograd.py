"""Wide 3x3 convolutions in Winograd's form, against PyTorch in float64."""

import pickle

import numpy as np
import pytest
from convolutions import by_pytorch
from helpers import against_guard_page, assert_close, random
from machines import assert_instruction, assert_integer_instruction, compile_for
from matrix import also_on
from quantized import random_codes

import gemmc
from gemmc import ops
from gemmc.arrays.accuracy import relative_error

LAST = {"channels_last": True}


def graph_of(w, shape, dtype="f32", **settings):
    graph = gemmc.Graph()
    graph.output(ops.conv(graph.input("x", shape, dtype), w, **LAST | settings))
    return graph


@also_on("avx2", threads=3)
@pytest.mark.parametrize(("threads", "padding"), [(1, (1, 1)), (3, (0, 2)), (16, (3, 0))])
def test_any_size_with_a_fused_residual_in_place(target, threads, padding, rng):
    w, bias, graph = random(rng, (150, 19, 3, 3), scale=0.1), random(rng, 150), gemmc.Graph()
    y = ops.conv(graph.input("x", ("N", "H", "W", 19)), w, bias, padding=padding, **LAST)
    graph.output(ops.relu(y + graph.input("residual", y.shape)))
    layer = compile_for(graph, target, threads)
    assert "Winograd" in layer.explain() and "kernels" not in layer.explain()
    assert_instruction(layer, target, "f32")
    for shape, side in ((0, 3, 3), "end"), ((1, 3, 3), "start"), ((2, 4, 7), "end"), ((3, 37, 30), "end"):
        x = against_guard_page(random(rng, (*shape, 19)), side)
        sums = by_pytorch("conv", x, w, bias, padding=padding, **LAST)
        residual = against_guard_page(random(rng, sums.shape), side)
        expected = np.maximum(sums + residual, 0).astype(np.float32)
        assert_close(layer(x, residual, out=residual), expected)


@pytest.fixture(scope="module")
def wide():
    w = random(np.random.default_rng(0), (16, 128, 3, 3), scale=0.03)
    return w, gemmc.compile(graph_of(w, (1, 11, 12, 128), padding=1))


def test_it_is_as_exact_as_the_plain_sum_even_far_from_zero(wide, rng):
    (w, layer), x, graph = wide, random(rng, (1, 11, 12, 128)) + 100, gemmc.Graph()
    graph.output(ops.conv(graph.input("x", x.shape), graph.input("w", w.shape), padding=1, **LAST))
    exact = by_pytorch("conv", x, w, padding=1, **LAST)
    assert "Winograd" in layer.explain() and "Winograd" not in (plain := gemmc.compile(graph)).explain()
    assert relative_error(layer(x), exact) <= relative_error(plain(x, w), exact)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_a_pixel_reaches_only_the_windows_that_it_is_in(wide, value, rng):
    (_, layer), x = wide, random(rng, (1, 11, 12, 128))
    before, x[0, 4, 7, 5] = layer(x), value
    changed = (layer(x) != before).any(-1)[0]
    assert changed[3:6, 6:9].all() and changed.sum() == 9


def test_a_pickle_has_the_weights_as_they_were_given(wide, rng):
    (w, layer), x = wide, random(rng, (1, 11, 12, 128))
    stored = pickle.dumps(layer)
    assert len(stored) < 1.2 * w.nbytes and np.array_equal(pickle.loads(stored)(x), layer(x))


@also_on("avx2", "neon", pixels="u8")
@also_on("avx512", "x86-64", pixels="s8")
@pytest.mark.parametrize(("pixels", "taps", "channels"), [("u8", "s8", 32), ("s8", "u8", 18), ("u8", "s8", 17)])
def test_codes_give_exactly_the_plain_sums(integer_target, pixels, taps, channels, rng):
    w, graph = random_codes(rng, (19, channels, 3, 3), taps), gemmc.Graph()
    x = ops.dequantize(graph.input("x", ("N", "H", "W", channels), pixels), 1, 77)
    graph.output(ops.conv(x, ops.dequantize(w, 1, 3), padding=(1, 2), **LAST))
    layer = compile_for(graph, integer_target, 2)
    has_form = integer_target == "neon" or (integer_target in ("x86-64", "avx2", "avx512") and channels % 2 == 0)
    assert ("Winograd" in layer.explain()) == has_form
    if has_form or taps == "s8":
        assert_integer_instruction(layer, integer_target, pixels)
    for shape, side in ((1, 1, 1), "start"), ((2, 13, 22), "end"):
        x = against_guard_page(random_codes(rng, (*shape, channels), pixels), side)
        assert np.array_equal(layer(x), by_pytorch("conv", x - 77.0, w - 3.0, padding=(1, 2), **LAST))


@pytest.mark.parametrize(("channels", "has_form"), [(1826, True), (1828, False)])
def test_codes_keep_the_plain_form_if_four_times_a_sum_could_overflow(channels, has_form):
    w, graph = np.full((16, channels, 3, 3), -128, np.int8), gemmc.Graph()
    graph.output(
        ops.conv(ops.dequantize(graph.input("x", (1, "H", 4, channels), "u8"), 1), ops.dequantize(w, 1), **LAST)
    )
    layer = gemmc.compile(graph, "avx2", emulate=True)
    assert ("Winograd" in layer.explain()) == has_form
    for each in layer, pickle.loads(pickle.dumps(layer)):
        assert (each(np.full((1, 4, 4, channels), 255, np.uint8)) == np.float32(-128 * 255 * 9 * channels)).all()


def test_narrow_types_and_codes_keep_their_own_kernels(rng):
    w, shape = random(rng, (16, 16, 3, 3)), (1, 12, 12, 16)
    codes = ops.dequantize(rng.integers(-9, 9, w.shape, np.int8), 0.1)
    for graph in (
        graph_of(w.astype(np.float16), shape, "f16"),
        graph_of(codes, shape),
        graph_of(w, shape, dilation=(1, 2)),
    ):
        assert "Winograd" not in gemmc.compile(graph).explain()
