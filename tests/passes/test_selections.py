"""Gathers, slices, concatenations, masks, and the functions of one element."""

import math
import re

import formulas
import ml_dtypes
import numpy as np
import pytest
from formulas import check, graph_of
from helpers import against_guard_page, kernels_of_a_call, random
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from machines import compile_for
from matrix import also_on

import gemmc
from gemmc import ops

ROWS = "B", "S", ...


@also_on("x86-64", "neon")
def test_take(target, rng):
    table, ids = random(rng, (40, 3, 21)), rng.integers(-40, 40, (2, 7))
    quantized = gemmc.quantize_weight(random(rng, (40, 64)), 4, 32)

    def formula(ids, x):
        return ops.take(table, ids), ops.take(quantized, ids), ops.take(x, ids, -1), x[:, [2, 0, 2]] + 1

    x = np.ascontiguousarray(table.T)
    expected = table[ids], quantized.dequantize()[ids], x[..., ids], x[:, [2, 0, 2]] + 1
    check(formula, expected, target, ids=(("B", "S"), ids), x=((..., ..., "N"), x))


@also_on("neon")
@pytest.mark.parametrize("index", [40, -41, 2**40, -(2**63)])
def test_an_index_outside_its_axis_fails_the_call(index, target, rng):
    table, ids = against_guard_page(random(rng, (40, 16)), "end"), np.arange(40)
    layer = compile_for(graph_of(ops.take, table=(("N", ...), table), ids=(("S",), ids)), target)
    with pytest.raises(gemmc.Error, match="an index of 'take' is outside an axis of size N"):
        layer(table, np.append(ids, index))
    np.testing.assert_array_equal(layer(table, ids), table)


KEYS = np.s_[:, 1:, 3:20], np.s_[:, -1], np.s_[::-1, ::2, 5], np.s_[..., None, -3:], np.s_[0, :-2, ::-3], np.s_[1, 2, 3]


def test_a_table_that_only_counts_is_checked_and_not_read(rng):
    places = rng.integers(-9, 9, 40)
    layer = check(lambda at: ops.take(ops.arange(9), at), places % 9, at=(("M",), places))
    assert "vector.gather" not in layer.ir("vectorize")
    with pytest.raises(gemmc.Error, match="outside an axis of size 9"):
        layer(np.array([9]))


def test_operands_that_are_broadcast_before_a_reshape_are_not_gathered(rng):
    x, by_row, by_column, tiled = (random(rng, shape) for shape in ((3, 64), (3, 1), (64,), (12, 16)))
    expected = (x * by_row + by_column).reshape(12, 16) * tiled
    layer = check(lambda x: ops.reshape(x * by_row + by_column, (12, 16)) * tiled, expected, x=(x.shape, x))
    assert "vector.gather" not in layer.ir("vectorize")
    short = random(rng, 8)
    expected = (x.reshape(24, 8) + short).reshape(12, 16)
    check(lambda x: ops.reshape(ops.reshape(x, (24, 8)) + short, (12, 16)), expected, x=(x.shape, x))


@also_on("neon")
def test_slices_of_dynamic_axes(target, rng):
    x = random(rng, (2, 7, 40))
    check(lambda x: [x[key] for key in KEYS], [x[key] for key in KEYS], target, x=(ROWS, x))


@given(st.lists(basic_indices((4, 5, 6), allow_newaxis=True), min_size=8, max_size=8))
def test_any_basic_index_is_numpys(keys):
    x = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
    keys = [key for key in keys if x[key].size] or [0]
    check(lambda x: [x[key] * 2 for key in keys], [x[key] * 2 for key in keys], x=((...,) * 3, x))


def test_a_slice_that_a_call_lacks_is_refused(rng):
    x = random(rng, (3, 8))
    layer = gemmc.compile(graph_of(lambda x: x[:4] + x[-1], x=(("M", 8), x)))
    with pytest.raises(gemmc.Error, match="a slice needs M >= 4, but this call has M = 3"):
        layer(x)


def test_a_gemm_reads_a_slice_where_it_lies(rng):
    x, w = random(rng, (9, 64)), random(rng, (20, 24))
    layer = check(lambda x: ops.linear(x[:, 8:32], w), x[:, 8:32].astype(float) @ w.T, x=(("M", ...), x))
    assert len(kernels_of_a_call(layer, "extract-kernels")) == 1


def test_an_axis_of_one_element_may_be_reversed(rng):
    x = random(rng, (1, 40))
    check(lambda x: x[::-1, 1:] * 2, x[:, 1:] * 2, x=((..., ...), x))


def test_a_gemm_reads_a_copy_of_a_slice_with_steps(rng):
    x, w = random(rng, (9, 48)), random(rng, (20, 24))
    check(lambda x: ops.linear(x[::2, ::2], w), x[::2, ::2].astype(float) @ w.T, x=(("M", ...), x))


@also_on("neon")
def test_concatenate(target, rng):
    x, y, w = random(rng, (2, 7, 24)), random(rng, (2, 3, 24), "bf16"), random(rng, (10, 24))

    def formula(x, y, join=ops.concatenate):
        return (
            join([x, y, x], 1),
            join([x * 2, x @ w.T, x], -1),
            join([join([x, -x]), x])[1:] + 1,
            join([x[..., :1]] * 6, -1),
        )

    layer = check(
        formula, formula(x, y.astype(np.float32), np.concatenate), target, x=(ROWS, x), y=(("B", "T", ...), y)
    )
    np.testing.assert_array_equal(layer(x, y[:, :0])[0], np.concatenate([x, x], 1))
    assert ", since" not in layer.explain()


@pytest.mark.parametrize("size", [2, 32])
def test_a_rotation_stores_nothing_between(size, rng):
    x, cos, sin = random(rng, (3, 9, size)), random(rng, (9, size)), random(rng, (9, size))
    inputs = {"x": (ROWS, x), "cos": (("S", ...), cos), "sin": (("S", ...), sin)}
    layer = check(lambda *xs: formulas.rotated(*xs, ops.concatenate), formulas.rotated(x, cos, sin), **inputs)
    assert size == 2 or "memref.alloc" not in layer.ir("bufferize")


@also_on("x86-64", "neon")
def test_masks_and_integers(target, rng):
    x, mask, ids = random(rng, (5, 37)), rng.random(37) < 0.5, rng.integers(-(2**40), 2**40, (5, 1))
    x[0, :2] = np.nan, 0

    def formula(x, mask, ids, on=ops):
        comparisons = x < 0, x <= 0, x > 0, x >= 0, x == 0, x != 0, (mask | (ids > 0)) & ~(x > 1)
        counted = on.arange(x.shape[1]) * 3 - ids, on.where(mask, ids, 7), on.maximum(ids, 5), abs(ids)
        return *comparisons, *counted, on.where(x > 0, x, 0.5)

    check(formula, formula(x, mask, ids, np), target, x=(("M", "N"), x), mask=(("N",), mask), ids=(("M", 1), ids))


@also_on("x86-64", "avx2", "avx512", "neon")
def test_functions_are_right_to_the_last_digits_on_every_float(target, rng):
    special = [0, -0.0, 1, -1, 2, -3, 0.5, np.inf, -np.inf, np.nan, 1e-45, 3e38, 88.7, -103, np.pi]
    x = np.concatenate(
        [rng.integers(0, 2**32, 30_000).astype(np.uint32).view(np.float32), random(rng, 30_000, scale=9)]
    )
    x, y = (
        np.append(x, np.repeat(np.float32(special), 15)),
        np.append(random(rng, 60_000, scale=4), np.tile(np.float32(special), 15)),
    )
    names = "exp", "log", "sqrt", "sin", "cos"
    graph = graph_of(
        lambda x, y: [*(getattr(ops, name)(x) for name in names), ops.rsqrt(x), x**y], x=(("N",), x), y=(("N",), y)
    )
    layer = compile_for(graph, target)
    with np.errstate(all="ignore"):
        wide = x.astype(float)
        expected = [*(getattr(np, name)(wide) for name in names), 1 / np.sqrt(wide), wide ** y.astype(float)]
        for name, actual, exact in zip((*names, "rsqrt", "power"), layer(x, y), expected, strict=True):
            np.testing.assert_allclose(actual, exact.astype(np.float32), 3.5e-7, 1.3e-38, err_msg=name)  # no denormals
    assert not re.search(r"\b(call|bl)\w*\s.*(exp|log|sin|cos|pow)", layer.asm())


@also_on("x86-64", "neon")
def test_roundings_erf_and_broadcasts(target, rng):
    x = np.append(random(rng, 500, scale=3), np.float32([0.5, 1.5, -2.5, -0.0, 2**23 + 1, 1e30, -np.inf, np.nan]))
    roundings = "floor", "ceil", "rint"
    graph = graph_of(
        lambda x: [*(getattr(ops, name)(x) for name in roundings), ops.erf(x), ops.broadcast_to(x, (2, *x.shape))],
        x=(("N",), x),
    )
    *whole, erf, rows = compile_for(graph, target)(x)
    np.testing.assert_array_equal(whole, [getattr(np, name)(x) for name in roundings])
    np.testing.assert_allclose(erf, list(map(math.erf, x)), rtol=0, atol=2**-21)
    np.testing.assert_array_equal(rows, [x, x])
    with pytest.raises(gemmc.Error, match=r"cannot broadcast \[3\] to \[2, 1\]"):
        ops.broadcast_to(x[:3], (2, 1))


def test_a_sum_whose_terms_are_all_zero(rng):
    """Upstream folds its addition away, and the vectorizer then found no reduction."""
    x = random(rng, (3, 20))
    graph = graph_of(lambda x: x + ops.sum(ops.where(x > 0, 0, 0), -1, keepdims=True), x=(("N", ...), x))
    np.testing.assert_array_equal(gemmc.compile(graph)(x), x)


def test_casts(rng):
    x = np.float32([0, -0.0, 2.9, -2.9, 1e10, 0.1])
    expected = x.astype(np.int64), x != 0, x.astype(np.int64).astype(ml_dtypes.bfloat16)
    check(
        lambda x: (ops.cast(x, "s64"), ops.cast(x, "bool"), ops.cast(ops.cast(x, "s64"), "bf16")),
        expected,
        x=(("N",), x),
    )


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: x[0, 8], "the index 8 is outside an axis of size 8"),
        (lambda x: x[0, 0, 0], "takes up to 2 indices"),
        (lambda x: x[:, 5:2], "is empty"),
        (lambda x: x[::0], "step must be an int other than 0"),
        (lambda x: x[x > 0], "indices are bool"),
        (lambda x: ops.take(x, [9], 1), "index 9 is outside"),
        (lambda x: ops.concatenate([x, x[:, :4]]), "may differ only along axis 0"),
        (lambda x: ops.concatenate([x, x > 0]), "must be floats, or have one dtype"),
        (lambda x: ops.where(x, 1, 2), "expected bool"),
        (lambda x: x if x > 0 else -x, "where"),
    ],
)
def test_refusals(formula, message):
    with pytest.raises(gemmc.Error, match=message):
        formula(gemmc.Graph().input("x", ("M", 8)))


@also_on("avx2", "neon", dtype="bf16", colours=3)
@pytest.mark.parametrize("colours", [2, 3, 7])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_few_colours_are_turned_in_registers_either_way(dtype, colours, target, rng):
    for shape in (2, colours, 75), (2, 75, colours):
        x = against_guard_page(random(rng, shape, dtype), "end")
        sizes = [size if size == colours else f"n{at}" for at, size in enumerate(shape[1:])]
        graph = graph_of(lambda x: ops.cast(ops.transpose(x, (0, 2, 1)), "f32"), x=(("B", *sizes), x))
        assert np.array_equal(compile_for(graph, target)(x), x.transpose(0, 2, 1).astype(np.float32))
