"""One or two rows of floats by codes that are multiplied as denormals. Any core with AVX2 gives the same numbers."""

import re

import ml_dtypes
import numpy as np
import pytest
from helpers import against_guard_page, linear_graph, random
from machines import NATIVE
from matrix import sampled
from quantized import assert_is_quantized_product, random_weights

import gemmc
from gemmc import ops
from gemmc.machine import targets
from gemmc.machine.cpus import CPUS

pytestmark = pytest.mark.skipif("avx2" not in NATIVE, reason="the kernel needs AVX2")

REMARK = "the codes as denormals"


def on_denormals(weights, dtype="f32", threads=1):
    layer = gemmc.compile(linear_graph(weights.quantized, dtype=dtype), "znver3", threads, emulate=True)
    assert REMARK in layer.explain() and "ldmxcsr" in layer.asm() and re.search(r"vfmadd...ps.*%ymm", layer.asm())
    return layer


@pytest.fixture(scope="module", params=["s8", "fp8"], ids=["int4", "fp8"])
def case(request):
    bits, group = (4, 32) if request.param == "s8" else (8, None)
    weights = random_weights(np.random.default_rng(0), 403, 512, bits, group, request.param)
    return on_denormals(weights), weights


@sampled
@pytest.mark.parametrize(
    ("bits", "group", "codes", "shifts", "dtype"),
    [
        (2, 16, "s8", {}, "f32"),
        (3, 16, "s8", {}, "f16"),
        (4, None, "s8", {}, "bf16"),
        (4, 128, "u8", {"zero_point": True}, "f32"),
        (4, 32, "u8", {"offset": True}, "f32"),
        (5, 32, "s8", {"offset": True}, "f32"),
        (6, 16, "s8", {}, "f32"),
        (8, 128, "fp8", {}, "bf16"),
    ],
)
def test_every_width_gives_the_product(bits, group, codes, shifts, dtype, rng):
    weights = random_weights(rng, 2600 // bits, 640, bits, group, codes, **shifts)
    layer = on_denormals(weights, dtype)
    for m in 0, 1, 2, 3:
        x = against_guard_page(random(rng, (m, 640), dtype), "end")
        assert_is_quantized_product(layer(x), x, weights)


@pytest.mark.parametrize("sizes", [(2.0**-100, 2.0**100), (2.0**112, 1.0), (0.0, 2.0**-60)])
def test_each_row_is_scaled_by_its_own_size(case, sizes, rng):
    (layer, weights), x = case, random(rng, (2, 512))
    sizes = np.float32(sizes)[:, None]
    y = layer(x * sizes)
    assert_is_quantized_product(y / np.where(sizes, sizes, 1), x * (sizes > 0), weights)
    np.testing.assert_array_equal(y, layer(x) * sizes)


@pytest.mark.parametrize("size", [2.0**127, 2.0**-126, 2.0**-140])
def test_the_greatest_and_the_least_floats_are_multiplied_as_any_other(case, size):
    (layer, weights), x = case, np.zeros((1, 512), np.float32)
    x[0, 77] = size
    fits = np.abs(weights.quantized.codes[:, 77].astype(np.float64)) * size < 2.0**128  # any kernel scales last
    np.testing.assert_allclose(layer(x)[0, fits], size * weights.exact[fits, 77], rtol=2.0**-24, atol=2.0**-149)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_spoils_only_its_own_row(case, value, rng):
    (layer, weights), x = case, random(rng, (2, 512))
    x[0, 300] = value
    y = layer(x)
    assert not np.isfinite(y[0]).any()
    assert_is_quantized_product(y[1:], x[1:], weights)


def test_every_fp8_code_has_its_value_and_a_nan_spoils_only_its_column():
    codes = np.zeros((512, 256), np.uint8)
    codes[np.arange(512), np.arange(512) * 7 % 255] = np.arange(512) % 256
    values = codes.view(ml_dtypes.float8_e4m3fn)
    layer = gemmc.compile(linear_graph(ops.dequantize(values, 1.0)), "znver3", 1, emulate=True)
    assert REMARK in layer.explain()
    for m in 1, 2:
        x = np.arange(1, 256 * m + 1, dtype=np.float32).reshape(m, 256)
        np.testing.assert_array_equal(layer(x), x @ values.astype(np.float32).T)


def test_a_thread_that_takes_denormals_for_zero_gets_the_product_and_keeps_its_mode(case, rng):
    torch = pytest.importorskip("torch")
    (layer, weights), x, tiny = case, random(rng, (1, 512)), np.float32(1e-41)
    assert torch.set_flush_denormal(True)
    try:
        y, flushed = layer(x), tiny * np.float32(2.0**100)
    finally:
        torch.set_flush_denormal(False)
    assert flushed == 0
    assert_is_quantized_product(y, x, weights)


def test_gate_and_up_share_their_scaled_rows_on_two_threads(rng):
    (gate, up), graph = (random_weights(rng, 900, 512, 4, 32) for _ in range(2)), gemmc.Graph()
    x = graph.input("x", ("M", 512))
    graph.output(ops.relu(ops.linear(x, gate.quantized)) * ops.linear(x, up.quantized))
    layer = gemmc.compile(graph, "znver3", 2, emulate=True)
    assert layer.explain().count(REMARK) == 2
    for m in 1, 2:
        a = random(rng, (m, 512))
        np.testing.assert_allclose(layer(a), np.maximum(a @ gate.exact.T, 0) * (a @ up.exact.T), atol=2e-4)


def test_a_k_that_ends_inside_a_block_is_decoded_as_usual(rng):
    weights, x = random_weights(rng, 403, 500, 4, 32), random(rng, (1, 500))
    layer = gemmc.compile(linear_graph(weights.quantized, rows=1), "znver3", 1, emulate=True)
    assert "runs of panels" in layer.explain() and REMARK not in layer.explain()
    assert_is_quantized_product(layer(x), x, weights)


def test_code_that_may_come_to_another_core_has_none(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "host", lambda: CPUS["znver3"])
    monkeypatch.delenv("GEMMC_TARGET", raising=False)
    names = "host", "znver3", "avx2", "skylake"
    assert [targets.resolve_target(name, 1).has_quick_denormals for name in names] == [True, True, False, False]
    graph = linear_graph(random_weights(rng, 403, 512, 4, 32).quantized, rows=1)
    for name in "host", "znver3":
        gemmc.export(graph, tmp_path, target=name, threads=1)
        assert (REMARK in (tmp_path / "layer.h").read_text()) == (name == "znver3")
