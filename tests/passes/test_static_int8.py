"""`ops.quantize`, `ops.dequantize`, integer `matmul`, and the static int8 layers that they make."""

import re

import ml_dtypes
import numpy as np
import pytest
from machines import assert_integer_instruction, compile_for
from matrix import also_on
from quantized import CODES, random_codes

import gemmc
from gemmc import Blocking, ops
from gemmc.machine.targets import resolve_target


@pytest.mark.parametrize(("left", "right"), [("u8", "s8"), ("s8", "s8"), ("s8", "u8"), ("u8", "u8")])
def test_matmul_of_8_bit_integers_is_exact(integer_target, left, right, rng):
    graph = gemmc.Graph()
    graph.output(graph.input("a", ("M", 1001), left) @ graph.input("b", (1001, 37), right))
    layer = compile_for(graph, integer_target, blocking=Blocking(threads=(1, 1, 2)) if left == right else None)
    a, b = random_codes(rng, (9, 1001), left), random_codes(rng, (1001, 37), right)
    y = layer(a, b)
    assert y.dtype == np.int32 and np.array_equal(y, a.astype(np.int64) @ b.astype(np.int64))
    assert np.array_equal(y, gemmc.reference(graph, a, b))
    assert_integer_instruction(layer, integer_target, left)


@pytest.mark.parametrize("dtype", ["u8", "s8"])
@pytest.mark.parametrize("at_call_time", [False, True])
def test_zero_points_leave_the_sums_exact(integer_target, dtype, at_call_time, rng):
    """The scales are powers of two, so the only rounding is of the exact sum to f32."""
    n, k = 70, 3000
    x, codes, zeros = random_codes(rng, (7, k), dtype), random_codes(rng, (n, k), "s8"), random_codes(rng, (n, 1), "s8")
    scales = 2.0 ** rng.integers(-9, 0, (n, 1))
    graph = gemmc.Graph()
    codes_in = graph.input("x", ("M", k), dtype)
    given = (graph.input("scale", ()), graph.input("zero_point", (), "s32")) if at_call_time else (0.25, 117)
    graph.output(ops.linear(ops.dequantize(codes_in, *given), gemmc.QuantizedWeight(codes, scales, zeros)))
    layer = compile_for(graph, integer_target)
    sums = (x.astype(np.int64) - 117) @ (codes.astype(np.int64) - zeros).T
    assert np.array_equal(layer(x, *[0.25, np.int32(117)] * at_call_time), (sums * 0.25 * scales.T).astype(np.float32))
    assert_integer_instruction(layer, integer_target, dtype)


def test_constant_scales_and_sums_are_made_ahead_of_time(rng):
    graph = gemmc.Graph()
    w = ops.dequantize(random_codes(rng, (32, 64), "s8"), rng.random((32, 1)))
    graph.output(ops.linear(ops.dequantize(graph.input("x", ("M", 64), "u8"), 0.1, 3), w))
    layer = gemmc.compile(graph, "avx2")
    call = layer.ir(after="hoist-constants").partition("func.func @layer(")[2]
    assert call.count('"gemmc.gemm"') == 1 and "linalg.generic" not in call
    assert call.count("arith.mulf") == 1 and "static int8" in layer.explain()


def test_layers_that_differ_only_in_their_scales_have_the_same_code(rng):
    def code(scale, zero_point):
        graph = gemmc.Graph()
        x = ops.dequantize(graph.input("x", (4, 64), "u8"), scale, zero_point)
        graph.output(
            ops.quantize(ops.linear(x, gemmc.quantize_weight(rng.random((8, 64)), 8)), scale, zero_point, "u8")
        )
        return gemmc.compile(graph).asm()

    assert code(0.1, 3) == code(0.7, 200)


@also_on("neon-dot", dtype="u8")
@pytest.mark.parametrize("dtype", ["u8", "s8"])
def test_post_ops_fuse_and_sum_in_place_into_a_quantized_tensor(integer_target, dtype, rng):
    n, k = 51, 96
    x, codes, residual = (
        random_codes(rng, (2, 5, k), "u8"),
        random_codes(rng, (n, k), "s8"),
        random_codes(rng, (2, 5, n), dtype),
    )
    bias = rng.integers(-8, 8, n).astype(np.float32)
    graph = gemmc.Graph()
    real = ops.dequantize(graph.input("x", ("B", "S", k), "u8"), 2**-6, 128)
    y = ops.relu(ops.linear(real, gemmc.QuantizedWeight(codes, 2**-5), bias))
    graph.output(ops.quantize(y + ops.dequantize(graph.input("r", ("B", "S", n), dtype), 0.5, 7), 0.25, 11, dtype))
    layer = compile_for(graph, integer_target)

    exact = np.maximum((x - 128.0) @ codes.T / 2**11 + bias, 0) + (residual - 7.0) / 2
    limits = np.iinfo(CODES[dtype])
    expected = np.clip(np.rint(exact * 4) + 11, limits.min, limits.max)
    assert np.array_equal(gemmc.reference(graph, x, residual), expected)
    assert layer(x, residual, out=residual) is residual and np.array_equal(residual, expected)
    # `sdot` and `udot` want one signedness. Changing that of the weights gives them a zero point.
    assert ("outside the GEMMs" in layer.explain()) == (integer_target == "neon-dot")
    assert 'in_place = ["r"]' in gemmc.compile(graph, integer_target).ir(after="pass-destinations")


def test_the_result_may_be_bf16(integer_target, rng):
    x, codes = random_codes(rng, (3, 40), "s8"), random_codes(rng, (40, 20), "s8")
    graph = gemmc.Graph()
    graph.output(
        ops.cast(
            ops.dequantize(graph.input("x", ("M", 40), "s8"), 0.5) @ ops.dequantize(codes, np.full(20, 0.25)), "bf16"
        )
    )
    layer = compile_for(graph, integer_target)
    assert np.array_equal(layer(x), (x.astype(np.float32) @ codes / 8).astype(ml_dtypes.bfloat16))
    assert_integer_instruction(layer, integer_target, "s8")


def test_scales_for_each_row_and_weights_reshaped_into_groups(integer_target, rng):
    x, codes = random_codes(rng, (2, 3, 64), "s8"), random_codes(rng, (10, 4, 16), "s8")
    row_scale, group_scale = rng.random((2, 1, 1), np.float32), rng.random((10, 4, 1), np.float32)
    graph = gemmc.Graph()
    real = ops.dequantize(graph.input("x", ("B", "S", 64), "s8"), graph.input("scale", ("B", 1, 1)))
    graph.output(ops.linear(real, ops.reshape(ops.dequantize(codes, group_scale), (10, 64))))
    layer = compile_for(graph, integer_target)
    exact = (x * row_scale.astype(float)) @ (codes * group_scale.astype(float)).reshape(10, 64).T
    np.testing.assert_allclose(layer(x, row_scale), exact, atol=1e-6 * np.abs(exact).max())
    assert_integer_instruction(layer, integer_target, "s8", block=16)


def test_explain_says_why_an_operand_stays_dequantized(rng):
    x, codes, scale = random_codes(rng, (3, 24), "u8"), random_codes(rng, (5, 24), "s8"), rng.random(24)
    graph = gemmc.Graph()
    graph.output(ops.linear(ops.dequantize(graph.input("x", ("M", 24), "u8"), 0.5), ops.dequantize(codes, scale)))
    layer = gemmc.compile(graph)
    np.testing.assert_allclose(layer(x), x / 2 @ (codes * scale).T, atol=0.01)
    assert "the weights are dequantized to f32: their parameters change every 1 of K" in layer.explain()
    assert "the activations are dequantized to f32: integer codes need integer weights" in layer.explain()


@also_on("x86-64", "avx2", "neon")
@pytest.mark.parametrize(
    ("dtype", "zero_point", "expected"),
    [("u8", 3, [3, 5, 5, 3, 1, 255, 0, 255, 0, 3]), ("s8", -3, [-3, -1, -1, -3, -5, 127, -128, 127, -128, -3])],
)
def test_quantize_rounds_half_to_even_and_saturates(target, dtype, zero_point, expected):
    y = np.array([0.25, 0.75, 1.25, -0.25, -0.75, 1e30, -1e30, np.inf, -np.inf, np.nan], np.float32)
    graph = gemmc.Graph()
    graph.output(ops.quantize(graph.input("y", (10,)), 0.5, zero_point, dtype))
    assert compile_for(graph, target)(y).tolist() == expected == gemmc.reference(graph, y).tolist()


def test_fp8_conversions_agree_with_ml_dtypes_everywhere(target):
    graph = gemmc.Graph()
    graph.output(
        ops.dequantize(graph.input("c", (256,), "fp8"), 1), ops.quantize(graph.input("y", ("N",)), 1, 0, "fp8")
    )
    codes = np.arange(256, dtype=np.uint8).view(CODES["fp8"])
    every_f16 = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)  # it has every tie
    with np.errstate(invalid="ignore"):
        y = np.concatenate([every_f16, *(np.nextafter(every_f16, np.float32(side)) for side in (-np.inf, np.inf))])
        expected = y.clip(-448, 448).astype(CODES["fp8"])
    wide, narrow = compile_for(graph, target)(codes, y)
    assert np.array_equal(wide, codes.astype(np.float32), equal_nan=True)
    assert np.array_equal(narrow.astype(np.float32), expected.astype(np.float32), equal_nan=True)


@also_on("avx2", n=17)
@pytest.mark.parametrize("n", [1, 17, 18])
def test_a_narrow_tail_writes_nothing_past_its_row(target, n):
    graph = gemmc.Graph()
    x = graph.input("x", (2, n))
    graph.output(*(ops.quantize(x, 1, 0, dtype) for dtype in CODES), ops.cast(x, "bf16"), ops.cast(x, "f16"))
    a = np.full((2, n), 3, np.float32)
    buffers = [np.full(2 * n + 16, 7, each.dtype) for each in gemmc.reference(graph, a)]
    compile_for(graph, target)(a, out=tuple(buffer[: 2 * n].reshape(2, n) for buffer in buffers))
    assert all(buffer.astype(int).tolist() == [3] * 2 * n + [7] * 16 for buffer in buffers)


@pytest.mark.parametrize("dtype", ["u8", "s8"])
def test_codes_convert_to_every_float_in_vectors(target, dtype):
    graph = gemmc.Graph()
    x = graph.input("x", (256,), dtype)
    graph.output(ops.cast(x, "bf16"), ops.cast(x, "f16"))
    layer, codes = compile_for(graph, target), np.arange(256).astype(CODES[dtype])
    assert all(np.array_equal(y.astype(int), codes) for y in layer(codes)) and "trunc" not in layer.asm()


def test_s32_dequantizes_without_wrapping_round():
    graph = gemmc.Graph()
    graph.output(ops.dequantize(graph.input("x", (2,), "s32"), np.float16(0.5), 5))
    assert gemmc.compile(graph)(np.array([-(2**31), 9], np.int32)).tolist() == [-(2**30), 2]


def test_an_integer_scalar_input_must_be_an_int_in_range():
    graph = gemmc.Graph()
    graph.output(ops.dequantize(graph.input("x", (1,), "u8"), 2, graph.input("zero_point", (), "u8")))
    layer, x = gemmc.compile(graph), np.array([5], np.uint8)
    assert layer(x, 255) == -500
    for bad in 256, -1, 1.5:
        with pytest.raises(gemmc.Error, match="must be an int from 0 to 255"):
            layer(x, bad)


def test_k_is_refused_exactly_where_a_sum_could_overflow(integer_target):
    def summing(k):
        graph = gemmc.Graph()
        graph.output(ops.linear(graph.input("x", (1, k), "u8"), np.full((1, k), -128, np.int8)))
        return compile_for(graph, integer_target)

    assert summing(65793)(np.full((1, 65793), 255, np.uint8)) == -255 * 128 * 65793
    with pytest.raises(gemmc.Error, match="could overflow s32; at most 65793 fit"):
        summing(65794)


CODES_8X4 = np.ones((8, 4), np.int8)
BAD_GRAPHS = {
    "dequantize's x must be": lambda x: ops.dequantize(ops.cast(x, "f32"), 1),
    "scale must be finite": lambda x: ops.dequantize(x, np.inf),
    r"scale must be finite in f32, but it holds inf": lambda x: ops.dequantize(x, np.full(4, 1e60)),
    "zero_point must be whole, and from 0 to 255": lambda x: ops.dequantize(x, 1, 256),
    "zero_point must be whole": lambda x: ops.dequantize(x, 1, 0.5),
    "needs a last axis of 1": lambda x: ops.dequantize(CODES_8X4, np.ones(8)),
    "zero_point must be u8, s8 or s32": lambda x: ops.dequantize(x, 1, ops.cast(x, "f32")),
    "fp8 codes have no zero point": lambda x: ops.quantize(ops.cast(x, "f32"), 1, 1, "fp8"),
    "quantize's dtype must be": lambda x: ops.quantize(ops.cast(x, "f32"), 1, 0, "s32"),
    "apply ops.dequantize or ops.cast first": lambda x: x + 1,
    "two floats or two 8-bit integers": lambda x: ops.linear(x, gemmc.QuantizedWeight(CODES_8X4, 1)),
    "a linear of integers takes no bias": lambda x: ops.linear(x, CODES_8X4, np.ones(8, np.int32)),
    "for codes use ops.quantize": lambda x: ops.cast(x, "s8"),
    "activations must be None": lambda x: ops.linear(ops.cast(x, "f32"), CODES_8X4, activations="int4"),
    "needs int4 or int8 weights": lambda x: ops.linear(ops.cast(x, "f32"), np.ones((8, 4), "f"), activations="int8"),
}


@pytest.mark.parametrize("message", BAD_GRAPHS)
def test_a_bad_graph_is_refused(message):
    with pytest.raises(gemmc.Error, match=message):
        BAD_GRAPHS[message](gemmc.Graph().input("x", ("M", 4), "u8"))


@pytest.mark.parametrize("columns", [16, 48, 64])
def test_every_fp8_weight_is_exact_beside_bf16_and_is_looked_up_where_the_cpu_can(columns):
    codes = np.zeros((512, 2), np.uint8)
    codes[:256, 0] = codes[256:, 1] = np.arange(256)
    graph, codes = gemmc.Graph(), codes.view(CODES["fp8"])
    graph.output(ops.linear(graph.input("x", ("M", 2), "bf16"), ops.dequantize(codes, 1)))
    features = resolve_target("host", 1).features
    can_look_up = {"avx512vbmi", "avx512bf16"} <= set(features)
    blocking = gemmc.Blocking(register=(4, columns)) if can_look_up and "amx-tile" not in features else None
    layer = gemmc.compile(graph, threads=1, blocking=blocking)
    assert bool(re.search(r"vperm[it]2b", layer.asm())) or not can_look_up
    for rows in 1, 100:  # in registers, and into a buffer
        expected = np.tile(codes.astype(np.float32).sum(1), (rows, 1))
        np.testing.assert_array_equal(layer(np.ones((rows, 2), "bfloat16")).astype(np.float32), expected)
    assert "vpermi2var.qi" not in gemmc.compile(graph, "avx512-bf16", 1).ir("lower-contraction")
