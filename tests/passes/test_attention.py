"""Attention and its cache."""

import re
from functools import partial

import formulas
import numpy as np
import pytest
from formulas import check, graph_of
from helpers import DTYPES, against_guard_page, assert_close, kernels_of_a_call, random
from hypothesis import given
from hypothesis import strategies as st
from machines import assert_instruction, compile_for
from matrix import also_on, sampled

import gemmc
from gemmc import ops

QUERIES, KEYS = ("B", ..., "S", ...), ("B", ..., "L", ...)


def operands(rng, queries, keys, heads=(4, 2), sizes=(24, 24), dtype="f32", batch=2):
    shapes = (heads[0], queries, sizes[0]), (heads[1], keys, sizes[0]), (heads[1], keys, sizes[1])
    return [random(rng, (batch, *shape), dtype) for shape in shapes]


def named(q, k, v):
    return {"q": (QUERIES, q), "k": (KEYS, k), "v": (KEYS, v)}


def assert_attends(layer, arrays, **options):
    guarded = [against_guard_page(each, "end") for each in arrays]
    assert_close(layer(*guarded), formulas.attention(*arrays, **options).astype(arrays[0].dtype))


@also_on("x86-64", "avx2", "avx512", "neon", dtype="f32")
@also_on("amx", "avx512-bf16", "neon-i8mm", dtype="bf16")
def test_a_prompt_and_one_token_on_every_target(target, dtype, rng):
    arrays = operands(rng, 70, 90, dtype=dtype, batch=1)
    expected = formulas.attention(*arrays, causal=True)
    layer = check(partial(ops.attention, causal=True), expected, target, 2, **named(*arrays))
    assert_instruction(layer, target, dtype)
    assert_attends(layer, operands(rng, 1, 700, dtype=dtype, batch=1), causal=True)


@sampled
@pytest.mark.parametrize(("heads", "size"), [((3, 1), 64), ((4, 1), 288), ((2, 2), 40)])
@also_on("avx2", "avx512", dtype="bf16")
def test_a_few_queries_on_a_cache_of_16_bits(target, dtype, heads, size, rng):
    def arrays(queries, keys):
        q, *cache = operands(rng, queries, keys, heads, (size, size), dtype, batch=1)
        return [random(rng, q.shape), *cache]

    layer = compile_for(graph_of(ops.attention, **named(*arrays(1, 1))), target, threads=2)
    for queries, keys in (1, 3), (1, 531), (2, 45):
        assert_attends(layer, arrays(queries, keys))


@pytest.mark.parametrize(
    ("heads", "sizes", "options"),
    [
        ((1, 1), (1, 3), {}),
        ((3, 1), (64, 64), {"causal": True, "window": 100, "soft_cap": 3.0}),
        ((2, 2), (17, 130), {"window": 5, "scale": -0.7}),
        ((18, 2), (80, 16), {"causal": True}),
    ],
)
@sampled
def test_any_lengths(heads, sizes, options, rng):
    graph = graph_of(partial(ops.attention, **options), **named(*operands(rng, 1, 1, heads, sizes)))
    layer = gemmc.compile(graph, threads=3)
    for batch, queries, keys in (1, 1, 1), (1, 1, 3001), (2, 3, 1100), (1, 300, 530), (3, 9, 4), (1, 33, 33):
        assert_attends(layer, operands(rng, queries, keys, heads, sizes, batch=batch), **options)
    assert layer(*operands(rng, 0, 5, heads, sizes)).size == 0
    assert not layer(*operands(rng, 2, 0, heads, sizes)).any()


@given(st.data())
def test_random_options(data):
    rng = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    shared, group, queries, keys, *sizes = map(int, rng.integers(1, [4, 6, 40, 600, 70, 70]))
    dtype, window = str(rng.choice(list(DTYPES))), int(rng.integers(0, 200)) or None
    arrays = operands(rng, queries, keys, (shared * group, shared), sizes, dtype)
    options = {"causal": bool(rng.integers(2)), "window": window}
    inputs = {
        name: ([size if rng.integers(2) or name != "q" else ... for size in shape], array)
        for name, (shape, array) in named(*arrays).items()
    }
    inputs = {name: ((..., *shape[1:]), array) for name, (shape, array) in inputs.items()}
    check(
        partial(ops.attention, **options),
        formulas.attention(*arrays, **options),
        threads=int(rng.integers(1, 5)),
        **inputs,
    )


@pytest.mark.parametrize("queries", [1, 50])
def test_masks_and_a_bias(queries, rng):
    q, k, v = operands(rng, queries, 900, batch=3)
    padding, bias = np.arange(900) < np.reshape([700, 0, 3], (3, 1, 1, 1)), random(rng, (4, queries, 900))
    additive = np.where(rng.random((queries, 900)) < 0.3, -np.inf, 0).astype(np.float32)

    def formula(q, k, v, padding, bias, additive, attention=ops.attention):
        return attention(q, k, v, padding, bias=bias), attention(q, k, v, additive, causal=True)

    masks = {"padding": (("B", 1, 1, "L"), padding), "bias": ((4, "S", "L"), bias), "additive": (("S", "L"), additive)}
    check(formula, formula(q, k, v, padding, bias, additive, formulas.attention), **named(q, k, v), **masks)


@pytest.mark.parametrize("queries", [1, 40])
def test_blocks_that_are_wholly_masked_are_skipped(queries, rng):
    """They hold NaN, which a product with a weight of 0 would pass on."""
    q, k, v = operands(rng, queries, 6000, batch=1)
    seen = np.arange(6000) >= 5900
    graph = graph_of(
        lambda q, k, v, seen: (ops.attention(q, k, v, seen), ops.attention(q, k, v, causal=True, window=50)),
        **named(q, k, v),
        seen=(("L",), seen),
    )
    expected = formulas.attention(q, k, v, seen), formulas.attention(q, k, v, causal=True, window=50)
    v[:, :, :3000] = np.nan
    formulas.assert_all_match(gemmc.compile(graph, threads=2)(q, k, v, seen), expected)


def test_a_block_that_only_the_first_query_sees_is_not_skipped(rng):
    q, k, v = operands(rng, 5, 1200, batch=1)
    seen = (np.arange(1200) > 1190) | (np.arange(5)[:, None] == 0)
    check(ops.attention, formulas.attention(q, k, v, seen), **named(q, k, v), mask=(("S", "L"), seen))


def test_a_transposed_bias_that_a_batch_shares_is_not_gathered(rng):
    (q, k, v), bias = operands(rng, 20, 40, heads=(8, 8)), random(rng, (20, 40, 8))
    layer = check(
        lambda q, k, v, bias: ops.attention(q, k, v, bias=ops.transpose(bias, (2, 0, 1))),
        formulas.attention(q, k, v, bias=bias.transpose(2, 0, 1)),
        **named(q, k, v),
        bias=(("S", "L", 8), bias),
    )
    assert "gather" not in layer.ir("vectorize")


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_bias_that_is_slow_to_compute_is_not_computed_for_each_head(is_constant, rng):
    (q, k, v), table, far = operands(rng, 30, 30, batch=1), random(rng, (4, 8)), rng.uniform(1, 200, (30, 30))

    def formula(q, k, v, given):
        buckets = ops.cast(ops.log(ops.cast(far, "f32") if is_constant else given), "s64")
        return ops.attention(q, k, v, bias=ops.take(table, buckets, 1))

    far = far.astype(np.float32)
    expected = formulas.attention(q, k, v, bias=table[:, np.log(far).astype(int)])
    inputs = {name: (each.shape, each) for name, each in zip("qkv", (q, k, v), strict=True)}
    layer = check(formula, expected, **inputs, given=(far.shape, far))
    [kernel] = (each for each in kernels_of_a_call(layer, "extract-kernels") if "gemmc.attention" in each)
    assert "math.log" not in kernel and ("xi64>" in kernel) != is_constant


def test_large_scores_do_not_overflow(rng):
    q, k, v = operands(rng, 5, 1500)
    q, k = np.round(q * 30), np.round(k * 30)  # whose products are exact
    check(partial(ops.attention, scale=1), formulas.attention(q, k, v, scale=1), **named(q, k, v))


def test_memory_is_linear_in_the_length(rng):
    layer = gemmc.compile(graph_of(partial(ops.attention, causal=True), **named(*operands(rng, 1, 1))), threads=2)
    assert not re.search(r"memref.alloc\(%\w+, %", layer.ir("bufferize"))
    assert_attends(layer, operands(rng, 1, 200_000, batch=1), causal=True)


def test_the_plain_formula_becomes_attention(rng):
    q, k, v = operands(rng, 20, 30, (2, 2))
    bias = random(rng, (20, 30))

    def formula(q, k, v, bias):
        return ops.softmax(q @ ops.transpose(k, (0, 1, 3, 2)) * 0.3 + bias) @ v

    layer = check(formula, formulas.attention(q, k, v, bias, scale=0.3), **named(q, k, v), bias=(("S", "L"), bias))
    [kernel] = kernels_of_a_call(layer, "extract-kernels")
    assert "gemmc.attention" in kernel


@pytest.mark.parametrize(("divisor", "is_divided"), [(24**0.5, False), (-3.0, False), (3e38, True)])
def test_a_constant_divisor_of_the_products_is_a_factor_unless_that_would_be_denormal(divisor, is_divided, rng):
    q, k, v = operands(rng, 20, 30, (2, 2))

    def formula(q, k, v):
        return ops.softmax(q @ ops.transpose(k, (0, 1, 3, 2)) / divisor) @ v

    layer = check(formula, formulas.attention(q, k, v, scale=1 / divisor), **named(q, k, v))
    assert ("arith.divf" in layer.ir("recognize-attention")) == is_divided


def test_weights_that_are_a_result_too_are_stored(rng):
    q, k, v = operands(rng, 6, 9, (2, 2))

    def formula(q, k, v):
        weights = ops.softmax(q @ ops.transpose(k, (0, 1, 3, 2)))
        return weights, weights @ v

    check(formula, (formulas.softmax(q @ k.mT), formulas.attention(q, k, v, scale=1)), **named(q, k, v))


def test_heads_are_read_and_rotated_where_they_lie(rng):
    x, angles = random(rng, (2, 21, 6 * 16)), random(rng, (21, 16))

    def formula(x, angles, on=ops, attention=ops.attention):
        heads = on.transpose(on.reshape(x, (*x.shape[:2], 6, 16)), (0, 2, 1, 3))
        q = formulas.rotated(heads[:, :4], angles, angles, on.concatenate)
        return on.transpose(attention(q, heads[:, 4:5], heads[:, 5:], causal=True), (0, 2, 1, 3))

    layer = check(
        formula, formula(x, angles, np, formulas.attention), x=(("B", "S", ...), x), angles=(("S", ...), angles)
    )
    assert len(kernels_of_a_call(layer, "extract-kernels")) == 1


def decoding_step(dtype):
    graph = gemmc.Graph()
    past, x = graph.size("past"), graph.input("x", (2, 6, "S", 16))
    keys, values = (graph.input(name, (2, 1, "room", 16), dtype) for name in ("keys", "values"))
    keys, values = ops.update_cache(keys, x[:, 4:5] * 2, past), ops.update_cache(values, x[:, 5:], past)
    graph.output(ops.attention(x[:, :4], keys, values, causal=True))
    return graph


@also_on("neon", dtype="f16")
@sampled
def test_a_cache_is_updated_in_place(target, dtype, rng):
    x, graph = random(rng, (2, 6, 23, 16)), decoding_step(dtype)
    k, v = (x[:, 4:5] * 2).astype(DTYPES[dtype]), x[:, 5:].astype(DTYPES[dtype])
    expected = formulas.attention(x[:, :4], k, v, causal=True).astype(np.float32)
    for step in compile_for(graph, target), partial(gemmc.reference, graph):
        keys, values = np.full((2, 2, 1, 25, 16), np.nan, DTYPES[dtype])
        for start, stop in (0, 20), (20, 21), (21, 23):
            assert_close(step(start, x[:, :, start:stop], keys, values), expected[:, :, start:stop])
        for cache, written in (keys, k), (values, v):
            assert np.array_equal(cache[:, :, :23], written) and np.isnan(cache[:, :, 23:].astype(float)).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda past, x, k, v: (8, x, k, v), "the write to 'keys' needs .*, but this call has"),
        (lambda past, x, k, v: (-1, x, k, v), "past"),
        (lambda past, x, k, v: (1.5, x, k, v), "past"),
        (lambda past, x, k, v: (past, x, k, k), "overlap"),
        (lambda past, x, k, v: (past, x, np.broadcast_to(k, k.shape), v), "writ"),
        (lambda past, x, k, v: (past, x, k.astype(np.float16), v), "float16"),
    ],
)
def test_a_call_that_could_not_update_its_cache_writes_nothing(change, message, rng):
    caches = np.zeros((2, 2, 1, 10, 16), np.float32)
    with pytest.raises(gemmc.Error, match=message):
        gemmc.compile(decoding_step("f32"))(*change(1, random(rng, (2, 6, 3, 16)), *caches))
    assert not caches.any()


def test_a_cache_is_never_copied():
    assert not re.search(r"memref.alloc.*memref<2x1x", gemmc.compile(decoding_step("bf16")).ir("bufferize"))


def test_a_cache_that_is_a_strided_view_is_updated_too(rng):
    x, caches = random(rng, (2, 6, 3, 16)), np.zeros((2, 2, 1, 10, 16), np.float32)
    gemmc.compile(decoding_step("f32"))(1, x, *caches[:, :, :, ::2])
    assert np.array_equal(caches[1, :, :, 2:7:2], x[:, 5:]) and not caches[:, :, :, 1::2].any()


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: ops.attention(x, x[..., :4], x), "attention takes q of"),
        (lambda x: ops.attention(x, x[:3], x[:3]), "heads that divide"),
        (lambda x: ops.attention(x, x, x, np.ones((2, 3), bool)), "does not broadcast"),
        (lambda x: ops.attention(x, x, x, np.ones(1, np.int32)), "expected floats or bool"),
        (lambda x: ops.attention(x, x, x, window=0), "window"),
        (lambda x: ops.attention(x, x, x, soft_cap=0), "soft_cap that is positive"),
        (lambda x: ops.update_cache(x * 2, x, 0), "must be an input"),
        (lambda x: ops.update_cache(x, x[..., :4], 0), "only along axis 1"),
        (lambda x: ops.update_cache(x, x[:2], 3, axis=0), "has room for 4"),
        (lambda x: [ops.update_cache(x, x, 0) for _ in range(2)], "updated already"),
    ],
)
def test_refusals(formula, message):
    with pytest.raises(gemmc.Error, match=message):
        formula(gemmc.Graph().input("x", (4, "S", 8)))
