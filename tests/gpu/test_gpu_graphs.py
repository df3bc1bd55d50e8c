"""Whole graphs on the GPU targets, with the instances that the cost model picks."""

import ml_dtypes
import numpy as np
import pytest
from gpus import TESTED, compile_on, dtype_on, every_scalar_op, small
from helpers import DTYPES, assert_close, assert_is_product, linear_graph, random
from matrix import also_on, sampled

import gemmc
from gemmc import ops

on_each = also_on(*TESTED)


def check(graph, gpu, *inputs, **options):
    layer = compile_on(graph, gpu, **options)
    results, expected = layer(*inputs), gemmc.reference(graph, *inputs)
    for ours, theirs in zip(
        *((results, expected) if isinstance(results, tuple) else ([results], [expected])), strict=True
    ):
        assert_close(ours, theirs)
    return layer


@pytest.mark.parametrize("gpu", TESTED[:2])
def test_each_class_of_rows_has_its_instance(gpu, rng):
    w = random(rng, (1032, 24), dtype := dtype_on(gpu))
    layer = compile_on(linear_graph(w, dtype=dtype), gpu)
    assert "up to" in layer.explain() and "more rows" in layer.explain()
    for m in 0, 1, 8, 9, 128, 129, 1025:
        assert_is_product(layer(x := random(rng, (m, 24), dtype)), x, w, dtype)


@sampled
@pytest.mark.parametrize("gpu", ["gfx942", "sm_80"])
def test_the_workspace_of_a_split_does_not_grow_with_other_classes_of_rows(gpu):
    layer = gemmc.compile(linear_graph(np.zeros((1024, 16384), np.float16), dtype="f16"), gpu)
    assert 0 < layer._executable.workspace_bytes([10**6]) == layer._executable.workspace_bytes([1024]) < 2**26


@on_each
def test_ones_at_the_edges_and_a_long_sum(gpu):
    for dtype, (m, n, k) in (dtype_on(gpu), (5, 19, 7)), ("bf16", (1, 8, 1024)):
        layer = compile_on(linear_graph(np.ones((n, k), DTYPES[dtype]), dtype=dtype, rows=m), gpu)
        assert (layer(np.ones((m, k), DTYPES[dtype]), out=np.full((m, n), np.nan, DTYPES[dtype])) == k).all()


@on_each
def test_an_infinity_stays_in_its_row_and_column(gpu):
    """Loads past an edge are moved back onto the last elements, which are these."""
    x, w = np.ones((3, 40), DTYPES[dtype := dtype_on(gpu)]), np.ones((8, 40), DTYPES[dtype])
    x[-1, -1] = w[-1, -1] = np.inf
    y = compile_on(linear_graph(w, dtype=dtype), gpu, small(gpu, pipeline="compv4"))(x)
    assert (y[:-1, :-1] == 40).all() and (y[-1] == np.inf).all() and (y[:, -1] == np.inf).all()


@on_each
def test_a_feed_forward_block(gpu, rng):
    graph = gemmc.Graph()
    x = graph.input("x", (2, 9, 48), "f16")
    gate, up, down = (random(rng, shape, "f16", 0.2) for shape in ((72, 48), (72, 48), (48, 72)))
    hidden = ops.silu(ops.linear(x, gate)) * ops.linear(x, up)
    y = ops.linear(hidden, down, random(rng, 48, "f16")) + x
    graph.output(y, ops.gelu(y), ops.transpose(y, (2, 0, 1)) * 2)
    assert "bias, add, " in check(graph, gpu, random(rng, (2, 9, 48), "f16")).explain()


def test_batches_with_heads_and_transposed_operands(gpu, rng):
    graph, dtype = gemmc.Graph(), dtype_on(gpu, "bf16")
    q, k = (ops.transpose(graph.input(name, ("B", "S", 3, 16), dtype), (0, 2, 1, 3)) for name in "qk")
    scores = ops.tanh(q @ ops.transpose(k, (0, 1, 3, 2)))
    graph.output(
        ops.transpose(ops.transpose(scores, (0, 1, 3, 2)) @ k, (0, 2, 1, 3)) + graph.input("b", (3, 16), dtype)
    )
    inputs = *(random(rng, (2, 21, 3, 16), dtype, 0.25) for _ in "qk"), random(rng, (3, 16), dtype)
    check(graph, gpu, *inputs, emulate=True)


@also_on("gfx942")
def test_a_split_batch(gpu, rng):
    graph, dtype = gemmc.Graph(), dtype_on(gpu)
    a, b = graph.input("a", ("B", 5, 2, 72), dtype), graph.input("b", (2, 72, 24), dtype)
    graph.output(ops.relu(ops.transpose(ops.transpose(a, (0, 2, 1, 3)) @ b, (0, 2, 1, 3))))
    inputs = random(rng, (3, 5, 2, 72), dtype), random(rng, (2, 72, 24), dtype)
    check(graph, gpu, *inputs, instance=small(gpu, layout="rr", split=2))


@pytest.mark.parametrize("gpu", TESTED[:1])
def test_a_convolution_and_an_lstm(gpu, rng):
    graph = gemmc.Graph()
    y = ops.conv(graph.input("x", (3, 6, 4), "f16"), random(rng, (8, 4, 3), "f16", 0.3), padding=1, channels_last=True)
    state = graph.input("state", (6, 8), "f16")
    graph.output(ops.lstm(y, state, state, *(random(rng, (32, 8), "f16", 0.3) for _ in range(2)))[0])
    check(graph, gpu, random(rng, (3, 6, 4), "f16"), random(rng, (6, 8), "f16"), emulate=True)


def test_quantized_activations_are_dequantized_on_opencl(rng):
    graph, w = gemmc.Graph(), gemmc.quantize_weight(random(rng, (16, 72)), 4, 32)
    graph.output(ops.linear(graph.input("x", (3, 72)), w, activations="int8-block"))
    assert "activations are dequantized" in check(graph, "opencl", random(rng, (3, 72))).explain()


@on_each
def test_a_graph_with_no_kernel(gpu, rng):
    graph = gemmc.Graph()
    graph.output(ops.reshape(graph.input("x", (2, 3)), (6,)))
    check(graph, gpu, random(rng, (2, 3)))
    assert "0 bytes" in gemmc.compile(graph, gpu).explain()


def test_a_product_of_constants_with_an_epilogue_that_is_not(gpu, rng):
    graph, w = gemmc.Graph(), random(rng, (8, 8), "f16")
    graph.output(ops.linear(w, w) + graph.input("x", (8, 8), "f16"))
    check(graph, gpu, w, emulate=True)


@on_each
def test_literals_and_a_number_that_only_the_device_may_read(gpu):
    text = """
    #rows = affine_map<(m, k) -> (m)>
    func.func @f(%x: tensor<2x3xf32>, %s: tensor<f32>) -> tensor<2xf32> {
      %start = arith.constant dense<[10.0, 20.0]> : tensor<2xf32>
      %scale = tensor.extract %s[] : tensor<f32>
      %y = linalg.generic {indexing_maps = [affine_map<(m, k) -> (m, k)>, #rows],
                           iterator_types = ["parallel", "reduction"]}
          ins(%x : tensor<2x3xf32>) outs(%start : tensor<2xf32>) {
      ^bb0(%item: f32, %sum: f32):
        %term = arith.mulf %item, %scale : f32
        %next = arith.addf %sum, %term : f32
        linalg.yield %next : f32
      } -> tensor<2xf32>
      return %y : tensor<2xf32>
    }"""
    assert compile_on(text, gpu)(np.ones((2, 3), np.float32), 2.0).tolist() == [16, 26]


@on_each
def test_every_scalar_op_gives_what_it_does_on_the_cpu(gpu, rng):
    """An op that a back end lacks would abort the process, so each is assembled too."""
    x, y = random(rng, 24, scale=3), random(rng, 24, scale=90)
    x[:4] = np.nan, np.inf, -0.0, 2.5
    layer = compile_on(text := every_scalar_op(), gpu)
    for number, (ours, theirs) in enumerate(zip(layer(x, y), gemmc.compile(text)(x, y), strict=True)):
        np.testing.assert_allclose(ours, theirs, rtol=2e-6, err_msg=f"result {number}")
    assert "rows_" in layer.asm()


@on_each
def test_results_of_every_dtype(gpu, rng):
    graph = gemmc.Graph()
    y = ops.linear(graph.input("x", (5, 16), "f16"), np.eye(16, dtype=np.float16))
    graph.output(ops.cast(y, "f32"), ops.cast(y, "bf16"), *(ops.quantize(y, 0.125, 0, each) for each in ("s8", "fp8")))
    layer, x = compile_on(graph, gpu), random(rng, (5, 16), "f16")
    assert layer(x)[3].dtype == ml_dtypes.float8_e4m3fn and "gemm_" in layer.asm()
    for ours, expected in zip(layer(x), gemmc.reference(graph, x), strict=True):
        assert np.array_equal(ours, expected)


@on_each
def test_reductions_norms_and_selections(gpu, rng):
    x, gain, graph = random(rng, (2, 5, 12)), random(rng, 12), gemmc.Graph()
    value = graph.input("x", ("B", 5, 12))
    rows = (
        ops.softmax(value),
        ops.layer_norm(value, gain, gain),
        ops.log(ops.sum(abs(value), 1)),
        ops.max_pool(value, 2),
    )
    graph.output(*rows, ops.concatenate([ops.where(value > 0, value, 1)[..., 6:], value[:, ::-1]], -1))
    check(graph, gpu, x)


def test_attention_is_two_gemms_and_a_softmax(gpu, rng):
    graph, dtype = gemmc.Graph(), dtype_on(gpu)
    q, kv = graph.input("q", (4, "S", 16), dtype), graph.input("kv", (2, "L", 16), dtype)
    graph.output(ops.attention(q, kv, kv, causal=True))
    assert "GEMM 1" in check(graph, gpu, random(rng, (4, 5, 16), dtype), random(rng, (2, 9, 16), dtype)).explain()


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("take", lambda graph, x: ops.take(x, graph.input("ids", (3,), "s64"))),
        ("sin", lambda graph, x: ops.sin(x)),
        ("power", lambda graph, x: x**x),
        ("update_cache", lambda graph, x: ops.update_cache(graph.input("cache", (9, 8)), x, 1) * 2),
        ("past", lambda graph, x: x / graph.size("past")),
    ],
)
def test_an_op_with_no_gpu_kernel_is_refused_by_name(name, formula):
    graph = gemmc.Graph()
    graph.output(formula(graph, graph.input("x", (4, 8))))
    with pytest.raises(gemmc.Error, match=f"'{name}'.* CPU"):
        gemmc.compile(graph, "sm_80")
