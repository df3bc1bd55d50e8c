"""`ops.conv` and `ops.conv_transpose`, against PyTorch in float64."""

import pickle
import re
import subprocess
from functools import partial

import numpy as np
import pytest
from convolutions import RandomConvolution, by_pytorch, last
from exported import build
from helpers import DTYPES, against_guard_page, assert_close, random
from hypothesis import given, note
from hypothesis import strategies as st
from machines import NATIVE, assert_instruction, assert_integer_instruction, compile_for
from matrix import also_on, sampled
from quantized import random_codes

import gemmc
from gemmc import Blocking, ops
from gemmc.machine.targets import resolve_target
from gemmc.passes.core.size_text import parse_size
from gemmc.passes.core.sizes import derived, evaluate

OPS = "conv", "conv_transpose"
seeds = st.integers(0, 2**32)
blockings = st.none() | st.builds(
    Blocking,
    threads=st.none() | st.tuples(*[st.integers(1, 3)] * 3),
    cache=st.none() | st.tuples(st.integers(1, 40), st.integers(1, 70), st.integers(1, 50)),
)


def graph_of(function, *inputs):
    graph = gemmc.Graph()
    graph.output(function(*(graph.input(f"x{number}", *each) for number, each in enumerate(inputs))))
    return graph


def workspace_of(layer, *sizes):
    return layer._executable.workspace_bytes(sizes)


@pytest.mark.parametrize("op", OPS)
@given(st.sampled_from(list(DTYPES)), blockings, seeds)
def test_any_float_convolution_agrees_with_pytorch(target, op, dtype, blocking, seed):
    note(case := RandomConvolution(rng := np.random.default_rng(seed), op))
    w, bias = random(rng, case.w_shape, dtype, case.depth**-0.5), random(rng, case.filters, dtype)
    given = [(w.shape, dtype)] * int(rng.integers(4) == 0)
    graph = graph_of(lambda x, w=w: ops.relu(case.apply(x, w, bias)), (case.x_shape, dtype), *given)
    layer = compile_for(graph, target, None if blocking else 2, blocking=blocking)
    for side in "start", "end":
        inputs = against_guard_page(x := random(rng, case.a_shape(), dtype), side), *[w] * len(given)
        expected = np.maximum(case.expected(x, w, bias), 0).astype(DTYPES[dtype])
        assert_close(layer(*inputs), expected)
        assert_close(gemmc.reference(graph, *inputs), expected)


@pytest.mark.parametrize("op", OPS)
@given(st.sampled_from(["u8", "s8"]), blockings, seeds)
def test_any_int8_convolution_agrees_with_pytorch(integer_target, op, dtype, blocking, seed):
    note(case := RandomConvolution(rng := np.random.default_rng(seed), op))
    codes, zero_point = random_codes(rng, case.w_shape, "s8"), int(random_codes(rng, (), dtype))
    for_each_filter = [
        size if axis == OPS.index(op) and rng.integers(4) else 1 for axis, size in enumerate(codes.shape)
    ]
    scale, shift = rng.uniform(0.01, 0.02, for_each_filter).astype(np.float32), int(rng.choice([0, 0, 3]))
    graph = graph_of(
        lambda x: case.apply(ops.dequantize(x, 0.5, zero_point), ops.dequantize(codes, scale, shift)),
        (case.x_shape, dtype),
    )
    layer = compile_for(graph, integer_target, None if blocking else 2, blocking=blocking)
    x = against_guard_page(random_codes(rng, case.a_shape(), dtype), "end")
    expected = case.expected((x.astype(float) - zero_point) / 2, (codes.astype(float) - shift) * scale)
    assert_close(layer(x), expected.astype(np.float32))
    assert "dequantized to f32" not in layer.explain()


@also_on("amx", dtype="bf16")
@also_on("neon", dtype="f32")
def test_a_residual_block_is_one_kernel_that_works_in_place(target, dtype, rng):
    w, bias = random(rng, (32, 16, 3, 3), dtype, 1 / 12), random(rng, 32, dtype)
    graph = graph_of(
        lambda x, r: ops.relu(ops.conv(x, w, bias, stride=2, padding=1, channels_last=True) + r),
        (("N", "H", "W", 16), dtype),
        (("N", "(H+1)//2", "(W+1)//2", 32), dtype),
    )
    layer = compile_for(graph, target, 2)
    x, residual = random(rng, (2, 9, 12, 16), dtype), random(rng, (2, 5, 6, 32), dtype)
    expected = np.maximum(by_pytorch("conv", x, w, bias, True, stride=2, padding=1) + residual.astype(float), 0)
    assert_close(layer(x, residual, out=residual), expected.astype(DTYPES[dtype]))
    assert_instruction(layer, target, dtype)
    assert re.search("fused +bias, add, relu", layer.explain()) and "outside the GEMMs" not in layer.explain()


def test_int8_layers_pass_codes_and_pad_with_the_zero_point(integer_target, rng):
    first, second = random_codes(rng, (24, 8, 3, 3), "s8"), random_codes(rng, (16, 24, 3, 3), "s8")

    def block(x):
        y = ops.conv(ops.dequantize(x, 1, 100), ops.dequantize(first, 1), padding=1, channels_last=True)
        y = ops.dequantize(ops.quantize(y, 1024, 77, "u8"), 1, 77)
        return ops.conv(y, ops.dequantize(second, 1), padding=2, channels_last=True)

    layer = compile_for(graph_of(block, (("N", 7, 5, 8), "u8")), integer_target, 2)
    x = random_codes(rng, (2, 7, 5, 8), "u8")
    between = np.clip(np.rint(by_pytorch("conv", x - 100.0, first, None, True, padding=1) / 1024), -77, 178)
    assert np.array_equal(layer(x), by_pytorch("conv", between, second, None, True, padding=2))
    assert_integer_instruction(layer, integer_target, "u8")
    assert "outside the GEMMs" not in layer.explain()


@pytest.mark.parametrize(
    ("dtype", "zero_point", "filters", "channels"),
    [("u8", 0, 1, 1), ("u8", 131, 1, 1), ("s8", -7, 2, 1), ("u8", 9, 4, 4)],
)
def test_a_depthwise_convolution_reads_the_codes_in_place(target, dtype, zero_point, filters, channels, rng):
    w, settings = (
        random_codes(rng, (117 * filters, channels, 3, 3), "s8"),
        {"padding": 1, "stride": (1, 2), "groups": 117},
    )
    graph = graph_of(
        lambda x: ops.conv(ops.dequantize(x, 0.25, zero_point), ops.dequantize(w, 2), channels_last=True, **settings),
        (("N", 5, "W", width := 117 * channels), dtype),
    )
    layer, x = compile_for(graph, target, 2), against_guard_page(random_codes(rng, (2, 5, 6, width), dtype), "end")
    assert np.array_equal(layer(x), by_pytorch("conv", x.astype(float) - zero_point, w, None, True, **settings) / 2)
    assert re.search(r"tensor.extract .* tensor<\?xi8>", gemmc.compile(graph, target, 2).ir(after="expand-depthwise"))


SLIDING = {
    "ragged runs": ((2, 5, 17, 21), (3, 3), {"padding": 1}),
    "a line shorter than the kernel": ((1, 4, 3, 8), (7, 7), {"padding": 3}),
    "pixels that no window reaches": ((3, 6, 20, 16), (2, 3), {"stride": 3, "padding": 2, "dilation": 2}),
    "dynamic lines": (("N", 3, "W", 12), (3, 5), {"padding": (0, 2)}),
    "one long line": ((1, "W", 24), (15,), {"padding": 7}),
    "three axes": ((1, 3, 4, 9, 8), (3, 1, 2), {"stride": 2, "padding": 1}),
}


@also_on("avx2", "neon", case="ragged runs")
@pytest.mark.parametrize("case", SLIDING)
@pytest.mark.parametrize("is_normed", [False, True])
@sampled
def test_neighbouring_depthwise_windows_are_summed_together(target, case, is_normed, rng):
    """A norm has the rows cut into small blocks, and three threads cut them in the middle of a line."""
    shape, kernel, settings = SLIDING[case]
    w, settings = rng.integers(-4, 5, (shape[-1], 1, *kernel)).astype(np.float32), settings | {"groups": shape[-1]}

    def outputs(x):
        y = ops.conv(x, w, channels_last=True, **settings)
        return y - ops.max(y, -1, keepdims=True) if is_normed else y

    layer = compile_for(graph := graph_of(outputs, (shape, "f32")), target, 3)
    for sizes in [{"N": 0, "W": 9}, {"N": 2, "W": 1}, {"N": 1, "W": 6}, {"N": 3, "W": 1003}] if "W" in shape else [{}]:
        x = rng.integers(-9, 10, [sizes.get(each, each) for each in shape]).astype(np.float32)
        y = by_pytorch("conv", x, w, None, True, **settings)
        for side in "start", "end":
            assert np.array_equal(layer(against_guard_page(x, side)), y - is_normed * y.max(-1, keepdims=True))
    assert gemmc.compile(graph, target, 3).ir("slide-windows").count("math.fma") > kernel[-1]


def test_a_run_of_depthwise_windows_loads_each_pixel_and_weight_once():
    w = np.ones((48, 1, 5, 5), np.float32)
    graph = graph_of(lambda x: ops.conv(x, w, padding=2, groups=48, channels_last=True), ((1, 28, 28, 48), "f32"))
    loops = re.split(r"\.LBB\w+:", gemmc.compile(graph, "znver3", 1).asm())
    [inner] = (each for each in loops if "vfmadd" in each)
    assert inner.count("vfmadd") == 7 * 5 and len(re.findall(r"\(%r.*ymm", inner)) == 11 + 5


def test_codes_give_exact_s32(rng):
    w, x = random_codes(rng, (5, 4, 3), "s8"), random_codes(rng, (2, 4, 9), "u8")
    y = gemmc.compile(graph_of(lambda x: ops.conv(x, w, padding=1), (x.shape, "u8")))(x)
    assert y.dtype == np.int32 and np.array_equal(y, by_pytorch("conv", x, w, padding=1))


def test_a_chain_with_channels_first_is_transposed_only_at_its_ends(rng):
    w, scale, x = random(rng, (8, 8, 3, 3), scale=1 / 8), random(rng, (8, 1, 1)), random(rng, (2, 8, 6, 7))

    def chain(conv, activation, x):
        y = activation(conv(x, w, padding="same") * scale)
        return conv(conv(y, w, padding=1) + y, w, padding="valid")

    layer = gemmc.compile(graph_of(lambda x: chain(ops.conv, ops.tanh, x), (("N", 8, "H", "W"),)))
    expected = chain(lambda *a, **k: by_pytorch("conv", *a, **k), np.tanh, x)
    assert_close(layer(x), expected.astype(np.float32))
    assert re.findall(r"outside the GEMMs\s+kernels +(\w+)\s+(\w+)\nmemory", layer.explain()) == [
        ("transpose", "channels_first")
    ]
    assert "vector.gather" not in layer.ir("vectorize")
    assert layer(x[:0]).shape == (0, 8, 4, 5)


@also_on("avx2", "neon", dtype="f32")
@pytest.mark.parametrize("dtype", ["f32", "bf16", "u8"])
def test_a_lone_transpose_is_exact_at_every_edge(target, dtype, rng):
    layer = compile_for(graph_of(lambda x: ops.transpose(x, (0, 2, 1)), (("B", "P", "C"), dtype)), target, 3)
    for shape in (2, 200, 131), (1, 3, 20000), (5, 17, 16), (0, 4, 4), (2, 0, 9):
        x = random_codes(rng, shape, dtype) if dtype == "u8" else random(rng, shape, dtype)
        assert np.array_equal(layer(against_guard_page(x, "end")), x.swapaxes(1, 2))


def test_the_workspace_does_not_grow_with_the_image(rng):
    w = random(rng, (64, 64, 3, 3))
    layer = gemmc.compile(
        graph_of(lambda x: ops.conv(x, w, padding=1, channels_last=True), (("N", "H", "W", 64),)), threads=2
    )
    assert workspace_of(layer, 64, 1000, 1000) == workspace_of(layer, 4, 500, 500) < 1 << 24


def test_a_transposed_convolution_multiplies_no_inserted_zeros(rng):
    w = random(rng, (8, 16, 4, 4))
    graph = graph_of(lambda x: ops.conv_transpose(x, w, stride=2, padding=1, channels_last=True), ((1, 20, 20, 8),))
    [shape] = re.findall(r"M = (\d+), N = (\d+), K = (\d+)", gemmc.compile(graph).explain())
    assert tuple(map(int, shape)) == (21 * 21, 4 * 16, 2 * 2 * 8)


def test_the_padding_is_zero_beside_infinities(rng):
    x, w = np.full((1, 4, 2, 2), np.inf, np.float32), np.ones((4, 1, 1, 1), np.float32)
    for weights, groups in (w, 4), (w.repeat(4, 1), 1):
        y = gemmc.compile(graph_of(lambda x: ops.conv(x, weights, padding=1, groups=groups), (x.shape,)))(x)  # noqa: B023
        assert np.array_equal(y, np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]))


def test_a_transposed_convolution_undoes_the_sizes_of_a_strided_one(rng):
    w, x = random(rng, (4, 4, 3)), random(rng, (2, 4, 9))

    def both(conv, transposed, x):
        return transposed(conv(x, w, stride=2, padding=1), w, stride=2, output_padding=1)

    graph = graph_of(partial(both, ops.conv, ops.conv_transpose), ((2, 4, "L"),))
    assert_close(gemmc.compile(graph)(x), both(*(partial(by_pytorch, op) for op in OPS), x).astype(np.float32))


def test_mlir_text_may_hold_a_named_convolution(rng):
    x, w = random(rng, (2, 9, 4)), random(rng, (3, 4))
    layer = gemmc.compile("""
    func.func @f(%x: tensor<2x?x4xf32>, %w: tensor<3x4xf32>, %c: tensor<2x?x4xf32>) -> tensor<2x?x4xf32> {
      %y = linalg.depthwise_conv_1d_nwc_wc ins(%x, %w : tensor<2x?x4xf32>, tensor<3x4xf32>)
          outs(%c : tensor<2x?x4xf32>) -> tensor<2x?x4xf32>
      return %y : tensor<2x?x4xf32>
    }""")
    expected = by_pytorch("conv", x, w.T[:, None], None, True, groups=4) + 1
    assert_close(layer(x, w, np.ones((2, 7, 4), np.float32)), expected.astype(np.float32))
    with pytest.raises(gemmc.Error, match=r"expected \[2, d0-2, 4\]"):
        layer(x, w, x)


def test_a_convolution_pickles(rng):
    w, x = random(rng, (6, 2, 3, 2)), last(random(rng, (1, 6, 5, 5)))
    graph = graph_of(
        lambda x: ops.conv_transpose(ops.conv(x, w, groups=3, channels_last=True), w, stride=2, channels_last=True),
        (("N", "H", 5, 6),),
    )
    layer = gemmc.compile(graph)
    assert np.array_equal(pickle.loads(pickle.dumps(layer))(x), layer(x))


def test_a_convolution_can_be_tuned(empty_cache, rng):
    w, x = random(rng, (16, 8, 3, 3)), random(rng, (1, 9, 9, 8))
    layer = gemmc.compile(graph_of(lambda x: ops.conv(x, w, channels_last=True), (x.shape,)), threads=1, tune=1)
    assert "tuning" in layer.explain()
    assert_close(layer(x), by_pytorch("conv", x, w, None, True).astype(np.float32))


def test_derived_sizes_keep_their_values_and_their_spelling(rng):
    for _ in range(2000):
        size, values = parse_size("H"), np.arange(200, 260)
        for factor, addend, divisor in rng.integers((1, -3, 1), (4, 6, 4), (rng.integers(1, 4), 3)).tolist():
            size, values = derived(factor * size, addend, divisor), (factor * values + addend) // divisor
        assert [evaluate(size, {"H": height}, int) for height in range(200, 260)] == values.tolist()
        assert parse_size(str(size)) == size == derived(derived(size, addend), -addend)


W = np.ones((6, 4, 3, 3), np.float32)


@pytest.mark.parametrize(
    ("function", "shape", "message"),
    [
        (lambda x: ops.conv(x, W), (1, 5, 8, 8), "x has 5 channels, but its w takes 4"),
        (lambda x: ops.conv(x, W, groups=2), (1, 4, 8, 8), r"takes 8 \(2 groups of 4\)"),
        (lambda x: ops.conv(x, W, groups=4), (1, 16, 8, 8), "6 filters, which 4 groups do not divide"),
        (lambda x: ops.conv_transpose(x, W, groups=4), (1, 6, 8, 8), "6 input channels, which 4 groups do not"),
        (lambda x: ops.conv(x, W, groups=0), (1, 4, 8, 8), "groups must be"),
        (lambda x: ops.conv(x, W), (1, "C", 8, 8), "x has C channels"),
        (lambda x: ops.conv(x, W), (4, 8, 8), "with a batch first"),
        (lambda x: ops.conv(x, W, dilation=4), (1, 4, 8, 9), r"\[8, 9\] is too small for a kernel that spans \[9, 9\]"),
        (lambda x: ops.conv_transpose(x, W, padding=2), (1, 6, 2, 8), r"the result would be \[0, 6\]"),
        (lambda x: ops.conv(x, W, stride=0), (1, 4, 8, 8), "stride must be an int from 1"),
        (lambda x: ops.conv(x, W, stride=1.5), (1, 4, 8, 8), "stride must be an int"),
        (lambda x: ops.conv(x, W, padding=-1), (1, 4, 8, 8), "padding must be an int from 0"),
        (lambda x: ops.conv(x, W, padding=(1, 1, 1)), (1, 4, 8, 8), "each of the 2 spatial axes"),
        (lambda x: ops.conv(x, W, padding="same", stride=2), (1, 4, 8, 8), "needs a stride of 1"),
        (lambda x: ops.conv(x, W, padding=2**31 - 1), (1, 4, 8, 8), "past the limits"),
        (lambda x: ops.conv_transpose(x, W, stride=2, output_padding=2), (1, 6, 8, 8), "must be less than"),
        (lambda x: ops.conv(x, W, np.ones(4, np.float32)), (1, 4, 8, 8), r"bias has shape \[4\]; expected \[6\]"),
        (lambda x: ops.conv(x, W, channels_last="yes"), (1, 4, 8, 8), "True or False"),
        (lambda x: ops.conv(x, W.astype(np.int8)), (1, 4, 8, 8), "two floats or two 8-bit integers"),
        (lambda x: ops.conv(x, gemmc.quantize_weight(W[0, 0], 8)), (1, 4, 8, 8), "ops.dequantize"),
        (lambda x: ops.conv(x, x), ("N", 4, 8, 8), "static shape"),
    ],
)
def test_impossible_convolutions_are_refused_with_the_cause(function, shape, message):
    with pytest.raises(gemmc.Error, match=message):
        graph_of(function, (shape,))


def test_an_exported_convolution_refuses_an_image_that_is_too_small(tmp_path):
    gemmc.export(graph_of(lambda x: ops.conv(x, W), ((1, 4, "H", 3),)), tmp_path, target=NATIVE[0])
    (tmp_path / "main.c").write_text("""#include "layer.h"
        int main(void) {
            float x[36] = {2}, y[6];
            void *weights;
            if (layer_load("layer.weights", &weights) || layer_run(weights, x, y, 3)) return 1;
            printf("%g, %s", y[5], layer_run(weights, x, y, 2));
            return 0;
        }""")
    printed = subprocess.check_output(build(tmp_path, NATIVE[0], "main.c", "layer.o"), cwd=tmp_path, text=True)
    assert printed == "2, a convolution needs H >= 3"


def test_a_call_refuses_an_image_that_is_too_small():
    graph = graph_of(lambda x: ops.conv(ops.conv(x, W, stride=2), W.swapaxes(0, 1)), ((1, 4, "H", "W"),))
    layer = gemmc.compile(graph)
    assert layer(np.ones((1, 4, 7, 8), np.float32)).shape == (1, 4, 1, 1)
    for height in 6, 2, 0:
        with pytest.raises(gemmc.Error, match=f"a convolution needs H >= 7, but this call has H = {height}"):
            layer(x := np.ones((1, 4, height, 8), np.float32))
        with pytest.raises(gemmc.Error, match="too small"):
            gemmc.reference(graph, x)


@also_on("avx2", "neon", dtype="f32", channels=8, groups=11)
@pytest.mark.parametrize(("channels", "groups"), [(2, 3), (2, 45), (4, 32), (8, 11)])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_narrow_groups_swap_lanes_and_keep_a_nan_to_themselves(target, dtype, channels, groups, rng):
    settings, width = {"padding": 1, "stride": (1, 2), "groups": groups}, channels * groups
    w, x = random(rng, (width, channels, 3, 3), dtype, 0.2), random(rng, (2, 40, 9, width), dtype)
    graph = graph_of(lambda x: ops.conv(x, w, channels_last=True, **settings), (("B", "H", "W", width), dtype))
    layer = compile_for(graph, target, 2)
    assert_close(layer(against_guard_page(x, "end")), by_pytorch("conv", x, w, None, True, **settings).astype(x.dtype))
    x[..., channels] = np.nan
    assert np.array_equal(np.isnan(layer(x).astype(np.float32)).any((0, 1, 2)), np.arange(width) // channels == 1)
    code = gemmc.compile(graph, target, 2).ir("vectorize")
    assert "micro_kernel" not in code and "vector.shuffle" in code


@also_on("avx512-vnni", groups=6, filters=8)
@pytest.mark.parametrize(("groups", "channels", "filters"), [(6, 8, 8), (2, 5, 3), (9, 3, 2)])
def test_narrow_groups_of_codes_are_joined_until_they_fill_a_vector(integer_target, groups, channels, filters, rng):
    x, w = (
        random_codes(rng, (2, 9, 7, groups * channels), "u8"),
        random_codes(rng, (groups * filters, channels, 3, 3), "u8"),
    )
    settings, points = {"padding": 1, "stride": (1, 2), "groups": groups}, random_codes(rng, (len(w), 1, 1, 1), "u8")

    def conv(x):
        weights = ops.dequantize(w, np.ones(points.shape, np.float32), points)
        return ops.conv(ops.dequantize(x, 1.0, 7), weights, channels_last=True, **settings)

    layer = compile_for(graph_of(conv, (("B", "H", 7, groups * channels), "u8")), integer_target, 2)
    expected = by_pytorch("conv", x.astype(np.float32) - 7, w.astype(np.float32) - points, None, True, **settings)
    assert np.array_equal(layer(against_guard_page(x, "end")), expected)
    lanes = resolve_target(integer_target, 1).lanes
    joined = max(
        count for count in range(1, groups + 1) if count == 1 or (groups % count == 0 and count * filters <= lanes)
    )
    assert f"N = {joined * filters}, K = {9 * joined * channels}" in layer.explain()
