"""`ops.lstm`, against PyTorch in float64."""

import pickle
import re

import numpy as np
import pytest
from helpers import DTYPES, ROUNDING, against_guard_page, assert_close, optional, random
from hypothesis import given
from hypothesis import strategies as st
from machines import assert_instruction, compile_for
from matrix import sampled

import gemmc
from gemmc import ops

torch = optional("torch")


def by_pytorch(x, h0, c0, w_ih, w_hh, bias, reverse=False):
    x, h0, c0, *weights = (torch.tensor(each.astype(np.float64)) for each in (x, h0, c0, w_ih, w_hh, bias, 0 * bias))
    y, h, c = torch.lstm(x.flip(0) if reverse else x, (h0[None], c0[None]), weights, True, 1, 0, False, False, False)
    return [each.numpy() for each in (y.flip(0) if reverse else y, h[0], c[0])]


def lstm_graph(w_ih, w_hh, bias, dtype="f32", steps="T", batch="B", **options):
    graph = gemmc.Graph()
    x = graph.input("x", (steps, batch, w_ih.shape[1]), dtype)
    h0, c0 = (graph.input(name, (batch, w_hh.shape[1]), dtype) for name in ("h0", "c0"))
    w_hh = graph.input("w_hh", w_hh.shape, dtype) if options.pop("takes_weights", False) else w_hh
    graph.output(*ops.lstm(x, h0, c0, w_ih, w_hh, bias, **options))
    return graph


def weights_of(rng, features, width, dtype="f32"):
    return [random(rng, (4 * width, k), dtype, k**-0.5) for k in (features, width)] + [random(rng, 4 * width, dtype)]


def inputs_of(rng, steps, batch, features, width, dtype="f32"):
    return [random(rng, shape, dtype) for shape in ((steps, batch, features), (batch, width), (batch, width))]


@given(st.sampled_from(list(DTYPES)), st.booleans(), st.integers(0, 2**32))
def test_any_lstm_agrees_with_pytorch(target, dtype, reverse, seed):
    rng = np.random.default_rng(seed)
    steps, batch, features, width = (int(rng.integers(1, most)) if rng.integers(6) else 1 for most in (7, 20, 50, 150))
    weights, inputs = weights_of(rng, features, width, dtype), inputs_of(rng, steps, batch, features, width, dtype)
    sizes = [name if rng.integers(3) else size for name, size in (("T", steps), ("B", batch))]
    given = [weights[1]] * int(rng.integers(4) == 0)
    graph = lstm_graph(*weights, dtype, *sizes, reverse=reverse, takes_weights=bool(given))
    results = compile_for(graph, target, 2)(*(against_guard_page(each, "end") for each in inputs), *given)
    expected = by_pytorch(*inputs, *weights, reverse)
    for ours, plain, theirs in zip(results, gemmc.reference(graph, *inputs, *given), expected, strict=True):
        tolerance = max(4 * ROUNDING[dtype], 1e-5)  # h is rounded at each step
        assert_close(ours, theirs.astype(DTYPES[dtype]), tolerance)
        assert_close(plain, theirs.astype(DTYPES[dtype]), tolerance)


def test_one_gemm_projects_and_the_gates_are_epilogues(native_target, rng):
    layer = compile_for(lstm_graph(*weights_of(rng, 24, 64)), native_target, 2)
    shapes = re.findall(r"N = (\d+), K = (\d+)", explained := layer.explain())
    assert shapes == [("256", "24"), *[("64", "64")] * 4]
    assert explained.count("one kernel with") == 4 and "outside the GEMMs" not in explained
    assert_instruction(layer, native_target, "f32")
    inputs = inputs_of(rng, 0, 3, 24, 64)
    y, h, c = layer(*inputs)
    assert y.shape == (0, 3, 64) and np.array_equal(h, inputs[1]) and np.array_equal(c, inputs[2])
    assert layer(*inputs_of(rng, 2, 0, 24, 64))[0].shape == (2, 0, 64)


def test_the_state_can_be_carried_from_call_to_call_in_place(rng):
    weights, (x, h, c) = weights_of(rng, 8, 16), inputs_of(rng, 6, 2, 8, 16)
    layer, expected, y = gemmc.compile(lstm_graph(*weights)), by_pytorch(x, h, c, *weights), np.empty((6, 2, 16), "f4")
    for part in slice(0, 2), slice(2, 6):
        layer(x[part], h, c, out=(y[part], h, c))
    for ours, theirs in zip((y, h, c), expected, strict=True):
        assert_close(ours, theirs.astype(np.float32))


@pytest.mark.parametrize(("bits", "group_size"), [(8, None), (4, 16), ("fp8", None)])
@sampled
def test_quantized_weights_stay_codes_and_pickle(bits, group_size, rng):
    *floats, bias = weights_of(rng, 32, 48)
    weights = [gemmc.quantize_weight(each, bits, group_size) for each in floats]
    layer, inputs = gemmc.compile(lstm_graph(*weights, bias)), inputs_of(rng, 5, 3, 32, 48)
    expected = by_pytorch(*inputs, *(each.dequantize() for each in weights), bias)
    for ours, theirs in zip(pickle.loads(pickle.dumps(layer))(*inputs), expected, strict=True):
        assert_close(ours, theirs.astype(np.float32))
    assert layer.explain().count("weight-only") == 5


def test_a_state_of_one_number(rng):
    weights, inputs = weights_of(rng, 1, 1), inputs_of(rng, 3, 1, 1, 1)
    y, *_ = gemmc.compile(lstm_graph(*weights, batch=1))(*inputs)
    assert_close(y, by_pytorch(*inputs, *weights)[0].astype(np.float32))


def test_recurrent_weights_may_have_a_group_index(rng):
    (w_ih, _, bias), inputs = weights_of(rng, 8, 16), inputs_of(rng, 4, 3, 8, 16)
    codes, groups = rng.integers(-9, 9, (64, 16), np.int8), rng.permutation(16) // 8
    w_hh = gemmc.QuantizedWeight(codes, np.tile([0.1, 0.01], (64, 1)), group_size=8, group_index=groups)
    graph, expected = lstm_graph(w_ih, w_hh, bias), by_pytorch(*inputs, w_ih, codes * 0.1 ** (1 + groups), bias)[0]
    for y, *_ in gemmc.compile(graph)(*inputs), gemmc.reference(graph, *inputs):
        assert_close(y, expected.astype(np.float32))


def test_layers_stack_in_one_graph(rng):
    first, second, (x, h, c) = weights_of(rng, 8, 16), weights_of(rng, 16, 16), inputs_of(rng, 4, 2, 8, 16)
    graph = gemmc.Graph()
    y, last_h, last_c = ops.lstm(graph.input("x", ("T", 2, 8)), h, c, *first)
    graph.output(ops.tanh(ops.lstm(y, last_h, last_c, *second, reverse=True)[1]))
    expected = np.tanh(by_pytorch(*by_pytorch(x, h, c, *first), *second, reverse=True)[1])
    assert_close(gemmc.compile(graph)(x), expected.astype(np.float32))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": (3, 8)}, r"x must be \[T, B, I\]"),
        ({"w_hh": (16, 16)}, r"w_hh must be \[4 H, H\]"),
        ({"w_ih": (64, 9)}, r"w_ih has shape \[64, 9\]; expected \[64, 8\]"),
        ({"h0": (1, 2, 16)}, r"h0 has shape \[1, 2, 16\]; expected \[2, 16\]"),
        ({"c0": (3, 16)}, r"c0 has shape \[3, 16\]"),
        ({"bias": (16,)}, r"bias has shape \[16\]; expected \[64\]"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(change, message):
    shapes = {"x": (3, 2, 8), "h0": (2, 16), "c0": (2, 16), "w_ih": (64, 8), "w_hh": (64, 16), "bias": (64,)} | change
    with pytest.raises(gemmc.Error, match=message):
        ops.lstm(**{name: np.ones(shape, np.float32) for name, shape in shapes.items()})
