"""Inputs that have broken other libraries' quantized kernels. Each stands for a kind of fault."""

import numpy as np
import pytest
from helpers import DTYPES, against_guard_page, assert_close, random
from machines import BF16_DOTS, assert_integer_instruction, compile_for
from matrix import also_on, sampled
from quantized import assert_is_quantized_product, random_codes, random_weights

import gemmc
from gemmc import Blocking, QuantizedWeight, ops


def compiled(w, target, dtype="f32", activations=None, **options):
    graph = gemmc.Graph()
    x = graph.input("x", ("M", w.shape[1]), dtype)
    graph.output(ops.linear(x if dtype in DTYPES else ops.dequantize(x, 1), w, activations=activations))
    return compile_for(graph, target, **options)


@also_on("x86-64", "avx2", "avx512", "neon")
def test_full_range_int8_does_not_saturate(integer_target):
    layer = compiled(QuantizedWeight(np.full((19, 64), 127, np.int8), 1), integer_target, "u8")
    assert all((layer(np.full((m, 64), 255, np.uint8)) == 2_072_640).all() for m in (1, 8))
    assert_integer_instruction(layer, integer_target, "u8")


@also_on("avx2")
@pytest.mark.parametrize("group", [None, 32])
def test_a_long_int4_sum_is_not_kept_in_16_bits(integer_target, group):
    k = 131_072
    layer = compiled(
        QuantizedWeight(np.full((3, k), -8, np.int8), np.ones((3, k // (group or k))), bits=4), integer_target, "s8"
    )
    assert (layer(np.full((2, k), -128, np.int8)) == 134_217_728).all()
    assert_integer_instruction(layer, integer_target, "s8", 4)


@also_on("avx2")
@also_on("avx512", group=32)
@pytest.mark.parametrize("group", [32, 40])
def test_a_block_of_the_greatest_int4_products_does_not_wrap(integer_target, group):
    w = QuantizedWeight(np.full((19, 160), 7, np.int8), np.ones((19, 160 // group)), bits=4)
    layer = compiled(w, integer_target, "s8")
    assert all((layer(np.full((m, 160), -128, np.int8)) == -143_360).all() for m in (1, 100))
    assert_integer_instruction(layer, integer_target, "s8", 4)


@also_on("avx2")
@pytest.mark.parametrize(("bits", "group"), [(6, 16), (5, 32)])
def test_runs_of_the_greatest_wider_products_do_not_wrap(integer_target, bits, group):
    most = (1 << bits - 1) - 1
    w = QuantizedWeight(np.full((19, 160), most, np.int8), np.ones((19, 160 // group), np.float16), bits=bits)
    layer = compiled(w, integer_target, "s8")
    assert all((layer(np.full((m, 160), -128, np.int8)) == -128 * most * 160).all() for m in (1, 3, 100))
    assert_integer_instruction(layer, integer_target, "s8", bits, group)


@also_on("avx2")
@pytest.mark.parametrize("shape", [(1, 1), (1, 3)])
def test_a_zero_point_that_all_channels_share_meets_their_scales_in_a_panel(integer_target, shape, rng):
    codes, scale = rng.integers(0, 16, (19, 96), np.uint8), rng.integers(1, 9, (19, 3)).astype(np.float16)
    zero_point, x = 3 + np.arange(shape[1]).reshape(shape), rng.integers(-128, 128, (100, 96), np.int8)
    exact = (codes.reshape(19, 3, 32) - zero_point[..., None]) * scale[..., None].astype(np.float64)
    layer = compiled(QuantizedWeight(codes, scale, zero_point, bits=4), integer_target, "s8")
    np.testing.assert_array_equal(layer(x), x @ exact.reshape(19, 96).T)


@pytest.mark.parametrize(
    ("cpu", "scale", "converts"),
    [
        ("icelake-server", 65504.0, False),
        ("icelake-server", 3 * 2.0**-24, False),
        ("sapphirerapids", 2047 / 2048, False),
        ("icelake-server", 1 - 2.0**-24, True),
        ("znver4", 2047 / 2048, True),
    ],
)
def test_sums_that_start_as_floats_are_exact(cpu, scale, converts):
    """With Intel's dots a bias in the start stands in for the conversion, unless the scale has too many bits."""
    codes = np.int8([[-8] * 64, [7] * 64, [0] * 64, [1] + [0] * 63])
    w, x = QuantizedWeight(codes, np.full((4, 2), scale), bits=4), np.full((40, 64), 127, np.float32)
    graph = gemmc.Graph()
    graph.output(ops.linear(graph.input("x", ("M", 64)), w, activations="int8-block"))
    assert (
        "arith.bitcast" not in gemmc.compile(graph, cpu).ir(after="factor-scales").partition("gemmc.gemm")[2]
    ) == converts
    layer = gemmc.compile(graph, cpu, emulate=True)
    for m in 1, 40:
        assert (layer(x[:m]) == np.float32(127 * codes.sum(1)) * np.float32(scale)).all()


@pytest.mark.parametrize("mode", ["int8", "int8-block"])
def test_sums_of_activations_are_not_kept_in_f16(integer_target, mode):
    w = QuantizedWeight(np.zeros((3, 32), np.uint8), 1, offset=1, bits=4)
    y = compiled(w, integer_target, activations=mode)(np.full((1, 32), 4000, np.float32))
    np.testing.assert_allclose(y, 128_000, rtol=1e-6)


@also_on("avx512-bf16", "amx")
def test_bf16_by_int8_with_ragged_edges(target, rng):
    weights, x = random_weights(rng, 65, 144), random(rng, (256, 144), "bf16")
    assert_is_quantized_product(compiled(weights.quantized, target, "bf16")(x), x, weights)
    assert (
        compiled(QuantizedWeight(np.ones((65, 40), np.int8), 1), target, "bf16")(np.ones((256, 40), x.dtype)) == 40
    ).all()


@pytest.mark.parametrize("bits", [4, 8])
def test_ragged_edges_overwrite_all_of_out(target, bits):
    out = np.full((5, 19), np.nan, np.float32)
    compiled(QuantizedWeight(np.ones((19, 7), np.int8), 1, bits=bits), target)(np.ones((5, 7), np.float32), out=out)
    assert (out == 7).all()


@also_on("avx512-bf16", "amx", dtype="bf16")
def test_int4_with_several_column_tiles_in_a_cache_block(target, dtype, rng):
    weights, x = random_weights(rng, 512, 256, 4, 32, offset=True), random(rng, (32, 256), dtype)
    layer = compiled(weights.quantized, target, dtype, blocking=Blocking(cache=(32, 256, 128)))
    assert_is_quantized_product(layer(x), x, weights)


@also_on(*BF16_DOTS)
def test_a_cache_block_does_not_cut_a_word_of_codes(target, rng):
    weights, x = random_weights(rng, 8, 64, 4), random(rng, (130, 64), "bf16")
    layer = compiled(weights.quantized, target, "bf16", blocking=Blocking((1, 1, 1), cache=(64, 8, 3)))
    assert_is_quantized_product(layer(x), x, weights)


def test_a_group_longer_than_a_cache_block(target, dtype):
    w = QuantizedWeight(np.full((3, 1024), 5, np.uint8), 0.25, 3, bits=4, group_size=512)
    assert (
        compiled(w, target, dtype, blocking=Blocking(cache=(8, 16, 64)))(np.ones((2, 1024), DTYPES[dtype])) == 512
    ).all()


@pytest.mark.parametrize(("code", "zero_point", "expected"), [(3, 0, 3), (9, 7 + 1, 1), (9, 7, 2), (9, 15 + 1, -7)])
def test_awq_and_gptq_zero_points(target, code, zero_point, expected):
    """GPTQ's first version stores one less than the zero point; its second, and AWQ, the zero point itself."""
    w = QuantizedWeight.from_packed(
        np.full((2, 16), code * 0x11, np.uint8), np.ones((2, 2)), np.full((2, 2), zero_point)
    )
    assert (compiled(w, target)(np.eye(32, dtype=np.float32)) == expected).all()


@pytest.mark.parametrize("mode", ["int8", "int8-block"])
@pytest.mark.parametrize("group", [None, 32])
def test_a_row_does_not_depend_on_its_neighbours(integer_target, mode, group, rng):
    layer = compiled(random_weights(rng, 40, 96, 4, group).quantized, integer_target, activations=mode)
    row = random(rng, (1, 96))
    assert np.array_equal(layer(np.vstack([row, 1000 * random(rng, (1, 96))]))[:1], layer(row))


@also_on("avx2", k=7)
@pytest.mark.parametrize("k", [7, 70])
def test_nothing_is_touched_beyond_an_operand(integer_target, k, rng):
    graph = gemmc.Graph()
    x, codes, w = graph.input("x", ("M", k)), graph.input("codes", ("M", k), "s8"), graph.input("w", (19, k), "s8")
    int4 = random_weights(rng, 19, k, 4, 32, offset=True).quantized
    products = [ops.linear(x, int4, activations=mode) for mode in (None, "int8", "int8-block")]
    graph.output(ops.linear(codes, w), ops.quantize(x, 0.1, 0, "s8"), *products)
    layer = compile_for(graph, integer_target)
    for m, side in (1, "end"), (13, "end"), (13, "start"):
        arrays = random(rng, (m, k)), random_codes(rng, (m, k), "s8"), random_codes(rng, (19, k), "s8")
        expected = gemmc.reference(graph, *arrays)
        out = tuple(against_guard_page(np.zeros_like(each), side) for each in expected)
        layer(*(against_guard_page(array, side) for array in arrays), out=out)
        assert all(map(np.array_equal, out[:2], expected[:2]))
        for actual, wanted in zip(out[2:], expected[2:], strict=True):
            assert_close(actual, wanted)


@sampled
@pytest.mark.parametrize("threads", [2, 3, 7, 16, 64])
def test_any_thread_count(threads):
    w = QuantizedWeight(np.ones((200, 4096), np.int8), np.ones((200, 32)), bits=4)
    layer = compiled(w, "host", activations="int8-block", threads=threads)
    for m in 1, 70:
        assert (
            layer(np.full((m, 4096), 127, np.float32), out=np.full((m, 200), np.nan, np.float32)) == 127 * 4096
        ).all()


@also_on("x86-64", "avx2", "avx512", "neon")
def test_ties_of_a_block_round_away_from_zero_and_their_neighbours_to_the_nearest(integer_target):
    below = np.arange(127, dtype=np.float32)
    ties, x = below + 0.5, np.zeros((2 * 127, 32), np.float32)
    steps = [ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(128)), 0 * ties - 2.0**-100]
    x[:, :4], x[:, -1] = np.concatenate([np.stack(steps, 1), -np.stack(steps, 1)]), 127  # which makes the scale 1
    picks = QuantizedWeight(np.eye(4, 32, dtype=np.int8), np.ones((4, 1), np.float32))
    codes = np.stack([below + 1, below, below + 1, 0 * below], 1)
    assert np.array_equal(compiled(picks, integer_target, activations="int8-block")(x), np.concatenate([codes, -codes]))
