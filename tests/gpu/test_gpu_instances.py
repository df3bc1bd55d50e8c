"""Every kind of instance gives the reference's numbers, on shapes that are ragged every way."""

import math

import numpy as np
import pytest
from gpus import SEARCHES_LONG, TESTED, along_k, by_warpgroups, compile_on, dtype_on, few_rows, small
from helpers import DTYPES, assert_close, assert_is_product, linear_graph, random
from hypothesis import given
from hypothesis import strategies as st
from matrix import also_on, sampled

import gemmc
from gemmc import ops
from gemmc.gpu.lowering import workloads_of
from gemmc.gpu.options import GpuOptions
from gemmc.passes.gpu.machine.catalogue import contenders
from gemmc.passes.gpu.machine.machines import GPUS
from gemmc.passes.gpu.machine.objections import SPLITS

PIPELINES = "compv3", "compv4", "mem3", "mem4"
LOOPS = [(target, p, s) for target in TESTED for p in PIPELINES for s in GPUS[target].schedulers]
on_each = also_on(*TESTED)


def product_graph(m, n, k, dtype, layout="rc"):
    """B is an input, so K may be dynamic."""
    graph = gemmc.Graph()
    x = graph.input("x", (m, k), dtype)
    graph.output(
        ops.linear(x, graph.input("w", (n, k), dtype)) if layout == "rc" else x @ graph.input("w", (k, n), dtype)
    )
    return graph


def check(layer, rng, m, n, k, dtype, layout="rc"):
    x, w = random(rng, (m, k), dtype), random(rng, (n, k), dtype)
    assert_is_product(layer(x, w if layout == "rc" else w.T), x, w, dtype)


@pytest.mark.parametrize(("gpu", "pipeline", "scheduler"), LOOPS)
@sampled
def test_every_pipeline_takes_every_tail(gpu, pipeline, scheduler, rng):
    """From no tile of K, through too few for the hot loop, to two rounds of it and each length of tail."""
    is_direct = scheduler == "interwave" if scheduler else pipeline in ("compv4", "mem4")
    instance = small(gpu, pipeline=pipeline, scheduler=scheduler, epilogue="direct" if is_direct else "shuffle")
    dtype = dtype_on(gpu)
    layer = compile_on(product_graph("M", 72, "8*K", dtype), gpu, instance)
    for tiles in range(2 * instance.stages + 3):
        check(layer, rng, 67, 72, max(tiles * instance.block[2] - 8 * (tiles % 2), 0), dtype)


@pytest.mark.parametrize(("gpu", "pipeline", "scheduler"), [each for each in LOOPS if each[1] != "mem4"])
@sampled
def test_every_pipeline_on_a_static_k(gpu, pipeline, scheduler, rng):
    """The passes then know the tail, and leave out what it does not need. These are emulated, to find any race."""
    instance, dtype = small(gpu, pipeline=pipeline, scheduler=scheduler), dtype_on(gpu)
    for tiles in 1, 2, instance.stages + 2:
        k = tiles * instance.block[2] - 8
        check(compile_on(product_graph(33, 40, k, dtype), gpu, instance, emulate=True), rng, 33, 40, k, dtype)


@also_on("gfx942")
@also_on("opencl", padded="")
@pytest.mark.parametrize(
    ("padded", "pipeline", "epilogue"),
    [
        ("", "compv3", "shuffle"),
        ("m", "compv4", "direct"),
        ("n", "mem3", "direct"),
        ("k", "mem4", "direct"),
        ("mn", "mem4", "shuffle"),
        ("mk", "compv3", "shuffle"),
        ("nk", "compv4", "shuffle"),
        ("mnk", "mem3", "direct"),
    ],
)
@sampled
def test_every_padding(gpu, padded, pipeline, epilogue, rng):
    instance = small(gpu, padded=padded, pipeline=pipeline, epilogue=epilogue)
    m, n, k = (2 * size + 8 * (axis in padded) for axis, size in zip("mnk", instance.block, strict=True))
    check(compile_on(product_graph(m, n, k, dtype_on(gpu)), gpu, instance), rng, m, n, k, dtype_on(gpu))


WITH_SPLIT = {
    2: ("compv4", "direct"),
    4: ("mem3", "shuffle"),
    8: ("mem4", "direct"),
    16: ("compv3", "shuffle"),
    32: ("compv4", "direct"),
}


@also_on("gfx942", "opencl", split=2)
@pytest.mark.parametrize("split", SPLITS[1:])
def test_every_split_applies_the_epilogue_once_and_in_a_fixed_order(gpu, split, rng):
    pipeline, epilogue = WITH_SPLIT[split]
    instance, dtype = small(gpu, split=split, pipeline=pipeline, epilogue=epilogue), dtype_on(gpu)
    k = instance.block[2] * (split + split // 2 + 1) - 8  # slices of one tile and of two
    graph = gemmc.Graph()
    x, residual = graph.input("x", ("M", k), dtype), graph.input("r", ("M", 72), dtype)
    graph.output(ops.relu(ops.linear(x, random(rng, (72, k), dtype, k**-0.5), random(rng, 72, dtype))) + residual)
    layer, inputs = compile_on(graph, gpu, instance), (random(rng, (67, k), dtype), random(rng, (67, 72), dtype))
    assert_close(y := layer(*inputs), gemmc.reference(graph, *inputs))
    assert np.array_equal(y, layer(*inputs)) and "add the slices of K" in layer.explain()


@on_each
def test_slices_are_added_in_f32(gpu):
    """Each slice's sum is past the range of f16, and they cancel."""
    k, dtype = 2 * small(gpu).block[2], dtype_on(gpu)
    w = np.tile(np.repeat([100, -100], k // 2), (8, 1)).astype(DTYPES[dtype])
    w[:, -1] = -99
    layer = compile_on(linear_graph(w, dtype=dtype), gpu, small(gpu, split=2))
    assert (layer(np.full((1, k), 100, DTYPES[dtype])) == 100).all()


@also_on("gfx942")
@also_on("opencl", vector=1)
@pytest.mark.parametrize(
    ("layout", "pipeline", "vector"), [("rr", "compv4", 8), ("rr", "compv3", 1), ("rc", "mem3", 2)]
)
def test_layouts_and_narrow_vectors(gpu, layout, pipeline, vector, rng):
    n, k, dtype = 64 + vector, 96 + vector, dtype_on(gpu, "bf16")
    vectors = (min(vector, small(gpu).chunk),) * 3
    instance = small(gpu, dtype=dtype, layout=layout, pipeline=pipeline, vectors=vectors)
    check(compile_on(product_graph("M", n, k, dtype, layout), gpu, instance), rng, 65, n, k, dtype, layout)


@also_on("gfx942")
def test_a_row_major_b_is_turned_for_the_warp_tile_of_few_rows(gpu, rng):
    """So it passes through registers, even where A is copied asynchronously."""
    instance = few_rows(gpu, layout="rr", is_streamed=False, pipeline="compv4")
    check(compile_on(product_graph(9, 72, 264, "f16", "rr"), gpu, instance), rng, 9, 72, 264, "f16", "rr")


@also_on("gfx942", "opencl", pipeline="compv3")
@pytest.mark.parametrize("pipeline", ["compv3", "mem3"])
def test_streamed_floats(gpu, pipeline, rng):
    instance = few_rows(gpu, pipeline=pipeline, **({"block": (8, 32, 16)} if gpu == "opencl" else {}))
    dtype = dtype_on(gpu)
    layer = compile_on(product_graph("M", 72, "8*K", dtype), gpu, instance)
    for m, tiles in (1, 1), (3, 4), (19, 8):
        check(layer, rng, m, 72, tiles * instance.block[2] - 8, dtype)


@also_on("gfx942", "opencl", pipeline="compv4")
@pytest.mark.parametrize("pipeline", ["compv3", "compv4", "mem3"])
def test_warps_along_k(gpu, pipeline, rng):
    instance, dtype = along_k(gpu, pipeline=pipeline), dtype_on(gpu)
    layer = compile_on(product_graph("M", 40, "8*K", dtype), gpu, instance)
    for m, k in (1, 0), (1, 8), (3, 2 * instance.block[2]), (19, 7 * instance.block[2] - 8):
        check(layer, rng, m, 40, k, dtype)


@sampled
@pytest.mark.parametrize(
    ("dtype", "layout", "changes"),
    [
        ("f16", "rc", {"pipeline": "mem4", "block": (128, 256, 64), "warps": (8, 1, 1), "warp_tile": (16, 256, 16)}),
        ("bf16", "rr", {"block": (256, 128, 64), "warps": (8, 1, 1), "epilogue": "direct"}),
        ("f16", "rr", {"block": (64, 128, 128), "warp_tile": (16, 64, 16), "vectors": (2, 2, 2)}),
        ("bf16", "rc", {"block": (64, 64, 64), "warp_tile": (16, 64, 16), "vectors": (1, 1, 1)}),
    ],
)
def test_warpgroups_take_every_tail(dtype, layout, changes, rng):
    instance = by_warpgroups("sm_90", dtype=dtype, layout=layout, **changes)
    layer = compile_on(product_graph("M", 264, "8*K", dtype, layout), "sm_90", instance)
    assert "wgmma" in layer.explain()
    for tiles in 0, 1, 2, 3, 6:
        check(layer, rng, 130, 264, max(tiles * instance.block[2] - 8 * (tiles % 2), 0), dtype, layout)


@pytest.mark.parametrize(
    ("gpu", "name"),
    [
        ("gfx942", "f16_rc_256x256x32_2x2x1_32x32x16_padmnk_v8x8x8_compv4_intrawave_shuffle_split1"),
        ("gfx90a", "bf16_rc_256x256x64_2x2x1_32x32x16_padmnk_v8x8x8_compv3_intrawave_direct_split1"),
        ("sm_90", "bf16_rc_128x256x64_2x4x1_16x16x16_padmnk_v8x8x8_mem3_shuffle_split1"),
    ],
)
def test_the_largest_tiles(gpu, name, rng):
    dtype = name.partition("_")[0]
    check(compile_on(product_graph(300, 264, 200, dtype), gpu, name), rng, 300, 264, 200, dtype)


def test_a_shuffle_that_pocl_would_rematerialize_wrongly(rng):
    name = "f32_rc_32x32x16_2x2x1_4x16x4_padn_v4x4x1_compv3_shuffle_split1"
    check(compile_on(product_graph(128, 67, 32, "f32"), "opencl", name), rng, 128, 67, 32, "f32")


@pytest.mark.parametrize(("gpu", "expected"), [("gfx90a", 0), ("gfx942", 1)])
def test_only_gfx90a_takes_subnormals_for_zero(gpu, expected):
    layer = compile_on(linear_graph(np.full((8, 32), 2.0**-20, np.float16), dtype="f16", rows=1), gpu)
    assert (layer(np.full((1, 32), 2.0**15, np.float16)) == expected).all()
    assert ("subnormal" in layer.explain()) != expected


@also_on("gfx942")
def test_blocks_in_patches_and_by_die_cover_everything_once(gpu, rng):
    """Past one patch of 8 rows of blocks, with a count that the dies do not divide."""
    instance, dtype = small(gpu), dtype_on(gpu)
    n = 2 * instance.block[1] + 8
    layer = compile_on(product_graph("M", n, 8, dtype), gpu, instance)
    for rows_of_blocks in 1, 8, 11:
        check(layer, rng, rows_of_blocks * instance.block[0] - 1, n, 8, dtype)


@on_each
@given(data=st.data())
def test_any_instance_that_fits(gpu, data):
    m, n, k = (data.draw(st.integers(1, most)) * data.draw(st.sampled_from([8, 1, 2])) for most in (20, 30, 60))
    dtype, layout = (
        data.draw(st.sampled_from(list(DTYPES)[gpu != "opencl" :])),
        data.draw(st.sampled_from(["rc", "rr"])),
    )
    graph = product_graph(data.draw(st.sampled_from([m, "M"])), n, k, dtype, layout)
    [workload] = workloads_of(graph, GpuOptions(GPUS[gpu], None, True)).values()
    instance = data.draw(st.randoms(use_true_random=False)).choice(contenders(GPUS[gpu], workload))
    layer = compile_on(graph, gpu, instance, emulate=gpu == "opencl" and not SEARCHES_LONG)
    check(layer, np.random.default_rng(math.prod((m, n, k))), m, n, k, dtype, layout)
