"""What only large layers get: weights read as streams, pieces that threads take from each other, and huge pages."""

import ctypes
import gc
import mmap
import re
from functools import partial

import numpy as np
import pytest
from helpers import against_guard_page, assert_is_product, linear_graph, random
from matrix import also_on
from quantized import assert_is_quantized_product, random_weights, rounded_by_blocks

import gemmc
from gemmc import ops
from gemmc.arrays.pages import empty_on_huge_pages
from gemmc.driver.building import build_for_cpu
from gemmc.machine.options import Options
from gemmc.machine.targets import resolve_target
from gemmc.runtime.executable import Embedding

TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


def test_low_tiles_cover_a_k_that_their_streams_do_not_divide(target, dtype, rng):
    w = random(rng, (70, 3003), dtype)
    layer = gemmc.compile(linear_graph(w, dtype=dtype), target, threads=1, emulate=True)
    for m in range(1, 8):
        x = against_guard_page(random(rng, (m, 3003), dtype), "end")
        assert_is_product(layer(x), x, w, dtype)


def test_one_tile_of_rows_takes_k_whole_unless_told_otherwise(rng):
    w, x = random(rng, (40, 9001)), random(rng, (3, 9001))
    static, dynamic, forced = (
        gemmc.compile(linear_graph(w, rows=rows), threads=1, blocking=gemmc.Blocking(cache=cache))
        for rows, cache in ((3, None), ("M", None), (3, (6, 16, 500)))
    )
    assert "x9001 (Mc" in static.explain() and "rows take K whole" in dynamic.explain()
    assert "x500 (Mc" in forced.explain() and "take K whole" not in forced.explain()
    for layer in static, dynamic, forced:
        assert_is_product(layer(x), x, w, "f32")


def test_streams_of_bytes_are_exact(integer_target, rng):
    graph, w = gemmc.Graph(), rng.integers(-128, 128, (70, 4001), np.int8)
    graph.output(ops.linear(graph.input("x", ("M", 4001), "u8"), w))
    layer = gemmc.compile(graph, integer_target, threads=1, emulate=True)
    for m in range(1, 8):
        x = against_guard_page(rng.integers(0, 256, (m, 4001), np.uint8), "end")
        np.testing.assert_array_equal(layer(x), x.astype(np.int64) @ w.T)


@also_on("avx2")
@pytest.mark.parametrize(
    ("bits", "group", "n", "k", "runs"), [(8, 32, 170, 4100, 3), (4, 128, 2500, 600, 2), (6, 16, 330, 67 * 32, 2)]
)
def test_few_rows_take_every_block_of_every_panel_once_from_their_runs(integer_target, bits, group, n, k, runs, rng):
    weights, graph = random_weights(rng, n, k, bits, group, offset=bits == 4), gemmc.Graph()
    graph.output(ops.linear(graph.input("x", ("M", k)), weights.quantized, activations="int8-block"))
    layer = gemmc.compile(graph, integer_target, threads=1, emulate=True)
    has_streams = resolve_target(integer_target, 1).most_streams > 1
    assert (f" {runs} runs of panels" in layer.explain()) == has_streams
    for m in 0, 1, 2, 3:
        x = random(rng, (m, k))
        assert_is_quantized_product(layer(x), rounded_by_blocks(x)[0], weights)


def test_gate_and_up_read_their_runs_on_each_thread_unless_cache_blocks_are_given(rng):
    gate, up, x, graph = (
        random(rng, (333, 700)) / 16,
        random(rng, (333, 700)) / 16,
        random(rng, (1, 700)),
        gemmc.Graph(),
    )
    row = graph.input("x", (1, 700))
    graph.output(ops.relu(ops.linear(row, gate)) * ops.linear(row, up))
    exact = np.maximum(x.astype(np.float64) @ gate.T, 0) * (x.astype(np.float64) @ up.T)
    for cache, count in (None, 2), ((6, 16, 500), 0):
        layer = gemmc.compile(graph, "znver3", threads=2, blocking=gemmc.Blocking(cache=cache), emulate=True)
        assert layer.explain().count("runs of panels") == count
        np.testing.assert_allclose(layer(x), exact, atol=2e-5)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_core_with_one_stream_reads_one_long_run_of_gate_and_then_of_up(bits, rng):
    gate, up, plain = (random_weights(rng, 2500, 256, bits, 32) for _ in range(3))
    graph, x = gemmc.Graph(), random(rng, (1, 256))
    linear = partial(ops.linear, graph.input("x", (1, 256)), activations="int8-block")
    graph.output(linear(gate.quantized) + linear(up.quantized), ops.linear(graph.input("y", (1, 256)), plain.quantized))
    layer = gemmc.compile(graph, "znver5", threads=1, emulate=True)
    assert layer.explain().count("one long run of panels") == 2 and "in turn" not in layer.explain()
    terms = [rounded_by_blocks(x)[0] * each.exact for each in (gate, up)]
    error = layer(x, x)[0][0] - sum(each.sum(1) for each in terms)
    assert (abs(error) <= 1e-6 * sum(abs(each).sum(1) for each in terms)).all()


@pytest.mark.parametrize(("cpu", "prefetch"), [("znver5", "prefetchnta"), ("icelake-server", "prefetcht0")])
def test_one_row_writes_out_a_block_of_vnni_and_only_zen_fetches_it_for_one_use(cpu, prefetch, rng):
    graph, weights = gemmc.Graph(), random_weights(rng, 16, 256, 4, 32)
    graph.output(ops.linear(graph.input("x", (1, 256)), weights.quantized, activations="int8-block"))
    [kernel] = [each for each in gemmc.compile(graph, cpu, threads=1).asm().split(".size") if "vpdpbusd" in each]
    assert set(re.findall(r"prefetch(?:nta|t0)", kernel)) == {prefetch}
    assert kernel.count("vpdpbusd") == 8 and "vpaddd" not in kernel


def test_a_thread_that_starts_late_is_left_one_piece_and_the_result_is_the_same(rng):
    w, x, y, left = random(rng, (4602, 1024)), random(rng, (20, 1024)), np.full((20, 4602), np.nan, np.float32), []

    @ctypes.CFUNCTYPE(None, TASK, ctypes.c_void_p, ctypes.c_int64)
    def last_first(task, closure, count):
        for thread in reversed(range(count)):
            left.append(np.isnan(y).mean())
            task(closure, thread)

    embedding = Embedding(ctypes.cast(last_first, ctypes.c_void_p).value, lambda constant: constant)
    layer = gemmc.Layer(build_for_cpu(linear_graph(w), Options.checked("host", 2, None), embedding=embedding))
    left.clear()
    layer._enter(x.ctypes.data, y.ctypes.data, len(x))
    assert left[0] == 1 and 0 < left[1] < 0.2 and "pieces" in layer.explain()
    assert_is_product(y, x, w, "f32")
    np.testing.assert_array_equal(gemmc.compile(linear_graph(w), threads=2)(x), y)


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="only Linux has huge pages on request")
def test_weights_that_share_a_region_give_back_only_their_own_pages():
    arrays = [empty_on_huge_pages((100_001,), np.dtype(np.uint8)) for _ in range(3)]
    for array in arrays:
        array.fill(7)
    region, view = arrays[1].base.base.obj, arrays[1][5:]
    start = arrays[1].ctypes.data - np.frombuffer(region, np.uint8).ctypes.data
    del arrays[1]
    gc.collect()
    assert region[start] == 7
    del view
    assert not any(region[start : start + 100_001]) and all((array == 7).all() for array in arrays)
    with pytest.raises(MemoryError):
        empty_on_huge_pages((1 << 60,), np.dtype(np.uint8))


def test_the_tiles_of_a_decoded_panel_prefetch_the_codes_of_the_next(rng):
    graph = linear_graph(gemmc.quantize_weight(random(rng, (256, 1024)), 8), dtype="bf16", rows=64)
    layer = gemmc.compile(graph, "znver4", threads=1)
    assert "once for each panel" in layer.explain() and "prefetcht1" in layer.asm()


@pytest.mark.parametrize(("bits", "offset"), [(4, False), (4, True), (8, False)])
def test_decoded_panels_in_pairs_cover_an_odd_count_and_a_ragged_end(bits, offset, rng):
    weights, graph = random_weights(rng, 5 * 16 - 3, 1024, bits, 32, offset=offset), gemmc.Graph()
    graph.output(ops.linear(graph.input("x", (103, 1024)), weights.quantized, activations="int8-block"))
    layer, x = gemmc.compile(graph, "znver3", threads=1, emulate=True), random(rng, (103, 1024))
    assert "2 panels at a time" in layer.explain()
    assert_is_quantized_product(layer(x), rounded_by_blocks(x)[0], weights)


def test_a_quantizer_writes_its_rows_apart_so_that_no_thread_copies_them(rng):
    weights, graph = random_weights(rng, 768, 4096, 4, 32), gemmc.Graph()
    graph.output(ops.linear(graph.input("x", ("M", 4096)), weights.quantized, activations="int8-block"))
    layer = gemmc.compile(graph, "znver3", threads=2, emulate=True)
    padded = layer.ir("pad-rows")
    assert "memref<?x4160xi8>" in padded and "staged" not in padded
    for m in 0, 1, 7, 40:
        x = random(rng, (m, 4096))
        assert_is_quantized_product(layer(x), rounded_by_blocks(x)[0], weights)


def test_a_norm_that_a_gemm_computes_itself_is_not_given_a_padded_buffer(rng):
    w, x, graph = random(rng, (768, 1024)), random(rng, (9, 1024)), gemmc.Graph()
    graph.output(ops.linear(ops.rms_norm(graph.input("x", ("M", 1024)), np.ones(1024, np.float32), eps=0), w))
    layer = gemmc.compile(graph, "znver3", threads=2, emulate=True)
    assert "1040" not in layer.ir("pad-rows") and "before it, a block of rows at a time" in layer.explain()
    exact = x / np.sqrt(np.square(x, dtype=np.float64).mean(1, keepdims=True)) @ w.T
    np.testing.assert_allclose(layer(x), exact, atol=2e-4)


@pytest.mark.parametrize("rows", ["M", 6])
def test_a_full_tile_that_is_alone_fetches_ahead_on_a_core_with_one_stream(rows):
    graph = linear_graph(np.ones((64, 512), np.float32), rows=rows)
    layer = gemmc.compile(graph, "znver5", 1, blocking=gemmc.Blocking(register=(6, 64)))
    guarded = r"scf\.if %\w+ \{\n(?:[^{}]*\n)?\s*memref\.prefetch"
    assert re.search(guarded, layer.ir("lower-contraction"))


def test_a_linear_of_bytes_as_narrow_as_an_encoders_prefetches_its_next_panel(rng):
    weights, graph = gemmc.quantize_weight(random(rng, (1536, 384)), 8), gemmc.Graph()
    graph.output(ops.linear(graph.input("x", ("M", 384)), weights, activations="int8"))
    assert "prefetcht1" in gemmc.compile(graph, "znver5", 2).asm()
