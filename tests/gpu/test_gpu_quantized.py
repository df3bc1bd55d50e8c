"""Weight-only int4, int8 and fp8 on the GPU targets."""

import re

import numpy as np
import pytest
from gpus import (
    SEARCHES_LONG,
    TESTED,
    along_k,
    assert_is_quantized_product,
    by_warpgroups,
    compile_on,
    dtype_on,
    few_rows,
    small,
)
from helpers import DTYPES, ROUNDING, assert_close, linear_graph, random
from hypothesis import given
from hypothesis import strategies as st
from matrix import also_on, sampled
from quantized import random_weights

import gemmc
from gemmc import ops
from gemmc.gpu.lowering import workloads_of
from gemmc.gpu.options import GpuOptions
from gemmc.passes.gpu.machine.catalogue import contenders
from gemmc.passes.gpu.machine.machines import GPUS


def check(gpu, instance, rng, m, n, k, dtype, codes="s8", **scheme):
    weights, x = random_weights(rng, n, k, dtype=codes, **scheme), random(rng, (m, k), dtype)
    graph = linear_graph(weights.quantized, dtype=dtype)
    layer = compile_on(graph, gpu, instance(graph) if callable(instance) else instance)
    is_rounded = gpu != "opencl" and (weights.quantized.group_size < k or scheme.get("offset", False))
    assert ("each weight is rounded" in layer.explain()) == is_rounded and "weight-only" in layer.explain()
    assert_is_quantized_product(layer(x), x, weights, dtype, is_rounded)


@also_on("gfx942", dtype="bf16")
@also_on("opencl", dtype="f16", form=small)
@also_on("opencl", dtype="bf16", form=few_rows)
@pytest.mark.parametrize(
    ("form", "changes", "dtype"),
    [
        (small, {}, "f16"),
        (small, {"pipeline": "mem3", "split": 4, "epilogue": "direct"}, "bf16"),
        (few_rows, {"pipeline": "compv4", "epilogue": "direct"}, "bf16"),
        (few_rows, {"pipeline": "mem3", "split": 2}, "f16"),
    ],
)
@sampled
def test_int4_with_zero_points(gpu, form, changes, dtype, rng):
    """Through shared memory, and for few rows in registers. The last group is short."""
    instance = form(gpu, dtype=dtype_on(gpu, dtype), **changes)
    check(gpu, instance, rng, 19, 72, 648, dtype, bits=4, group=64, codes="u8", zero_point=True)


@pytest.mark.parametrize(("form", "split"), [(along_k, 1), (by_warpgroups, 2)])
def test_int4_with_offsets_on_hopper(form, split, rng):
    check("sm_90", form("sm_90", split=split), rng, 19, 72, 1160, "f16", bits=4, group=64, offset=True)


@also_on("gfx942", form=few_rows)
@also_on("opencl", scheme={"codes": "fp8"})
@pytest.mark.parametrize(
    ("form", "scheme"),
    [
        (few_rows, {"bits": 8, "zero_point": True}),
        (small, {"bits": 8, "group": 20, "offset": True}),
        (few_rows, {"bits": 4, "group": 8, "zero_point": True, "offset": True}),
        (small, {"codes": "fp8"}),
    ],
)
@sampled
def test_other_schemes_on_an_odd_k(gpu, form, scheme, rng):
    check(gpu, form(gpu, vectors=(1, 1, 1)), rng, 5, 19, 141, "f16", **scheme)


@pytest.mark.parametrize("gpu", TESTED if SEARCHES_LONG else TESTED[:2])
@given(data=st.data())
def test_any_scheme_on_any_instance_that_fits(gpu, data):
    m, n, k = (data.draw(st.integers(1, most)) * data.draw(st.sampled_from([8, 1])) for most in (9, 20, 70))
    scheme = {"bits": data.draw(st.sampled_from([4, 8])), "group": data.draw(st.sampled_from([32, None, 128, 24, 7]))}
    scheme |= {"zero_point": data.draw(st.booleans()), "offset": data.draw(st.booleans())}
    choose, dtype = data.draw(st.randoms(use_true_random=False)).choice, data.draw(st.sampled_from(["f16", "bf16"]))

    def instance(graph):
        [workload] = workloads_of(graph, GpuOptions(GPUS[gpu], None, True)).values()
        return choose(contenders(GPUS[gpu], workload))

    check(gpu, instance, np.random.default_rng(m * n * k), m, n, k, dtype, **scheme)


@pytest.mark.parametrize("scales", ["f16", "bf16", "f32"])
@pytest.mark.parametrize(("bits", "codes"), [(2, "s8"), (4, "u8"), (8, "s8"), (8, "u8")])
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@sampled
def test_every_code_is_decoded_with_one_rounding(gpu, dtype, bits, codes, scales, rng):
    """An identity matrix reads the weights back, whether they are decoded alone or in pairs."""
    low = -(1 << bits - 1) * (codes == "s8")
    q, zero_point = rng.integers(low, low + (1 << bits), (64, 64)), rng.integers(low, low + (1 << bits), (64, 2))
    scale = rng.uniform(0.01, 0.02, (64, 2)).astype(DTYPES[scales])
    weights = gemmc.QuantizedWeight(q.astype("i1" if codes == "s8" else "u1"), scale, zero_point, bits=bits)
    y = compile_on(linear_graph(weights, dtype=dtype, rows=64), gpu)(np.eye(64, dtype=DTYPES[dtype])).T
    exact = (q - zero_point.repeat(32, 1)) * scale.astype(np.float64).repeat(32, 1)
    assert np.all(np.abs(y.astype(np.float64) - exact) <= 1.01 * ROUNDING[dtype] * np.abs(exact))


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_nvidia_loads_sixteen_bytes_of_codes_and_decodes_two_at_once(dtype, rng):
    terms = random(rng, (2, 64, 32), dtype)
    weights = gemmc.QuantizedWeight(rng.integers(0, 16, (64, 4096), np.uint8), terms[0], 8, terms[1], bits=4)
    instance = along_k("sm_90", dtype=dtype, block=(8, 16, 512), padded="m")
    ptx = gemmc.compile(linear_graph(weights, dtype=dtype, rows=1), "sm_90", instance=str(instance)).asm()
    [hot] = [body for _, body in re.findall(r"(\$L__\w+):([^$]*)\1;", ptx) if "mma.sync" in body]
    assert hot.count("lop3") == hot.count(f"fma.rn.{dtype}x2") == 4 * hot.count("mma.sync") > 0
    assert set(re.findall(r"ld\.global\.(\S+)", hot)) == {"v4.b32", "b16"}


def test_codes_stay_packed_on_the_device(gpu, rng):
    weights = gemmc.QuantizedWeight(rng.integers(0, 16, (256, 512), np.uint8), np.ones((256, 4), np.float16), 8, bits=4)
    text = compile_on(linear_graph(weights, dtype="bf16", rows=1), gpu, emulate=True).explain()
    assert "constants    66 KiB" in text and "streamed" in text


@pytest.mark.parametrize("gpu", ["gfx942", "sm_80"])
@pytest.mark.parametrize(("scale", "x"), [(3e4, 2.0**-14), (2.0**-30, 2.0**14)])
def test_weights_may_be_past_the_range_of_f16(gpu, scale, x):
    weights = gemmc.QuantizedWeight(np.full((8, 64), 7, np.int8), np.full((8, 2), scale), bits=4)
    y = compile_on(linear_graph(weights, dtype="f16", rows=1), gpu)(np.full((1, 64), x, np.float16))
    assert_close(y / np.float16(64 * 7 * scale * x), np.ones((1, 8), np.float16))


@pytest.mark.parametrize("gpu", ["gfx942", "sm_80"])
def test_a_scale_for_each_channel_rounds_no_weight(gpu):
    """Rounded to bf16, 127 / 3 and 126 / 3 would differ by a quarter, and not a third."""
    weights = gemmc.QuantizedWeight(np.int8([[127, 126]]), 1 / 3)
    y = compile_on(linear_graph(weights, dtype="bf16", rows=1), gpu)(np.array([[1, -1]], DTYPES["bf16"]))
    assert y == DTYPES["bf16"](1 / 3)


def test_long_groups_with_a_zero_point(gpu):
    weights = gemmc.QuantizedWeight(np.full((4, 1024), 5, np.uint8), np.full((4, 2), 0.25), 3, bits=4)
    assert (compile_on(linear_graph(weights, dtype="f16", rows=2), gpu)(np.ones((2, 1024), np.float16)) == 512).all()


def test_act_order_and_codes_that_come_with_the_call(gpu, rng):
    order = rng.permutation(64) // 32
    weights = gemmc.QuantizedWeight(
        rng.integers(-8, 8, (24, 64), np.int8), rng.random((24, 2)), bits=4, group_index=order
    )
    graph = gemmc.Graph()
    x, codes = graph.input("x", (3, 64), "f16"), graph.input("codes", (64, 40), "u8")
    graph.output(ops.linear(x, weights), x @ ops.dequantize(codes, 1 / 64, 100))
    inputs = random(rng, (3, 64), "f16"), rng.integers(0, 256, (64, 40), np.uint8)
    layer = compile_on(graph, gpu, emulate=True)
    assert layer.explain().count("weight-only") == 2
    for ours, expected in zip(layer(*inputs), gemmc.reference(graph, *inputs), strict=True):
        assert_close(ours, expected)
