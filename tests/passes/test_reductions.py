"""Reductions over any axes, softmax, the norms and pooling."""

import re

import formulas
import numpy as np
import pytest
from formulas import check, graph_of
from helpers import assert_close, kernels_of_a_call, optional, random
from hypothesis import assume, given
from hypothesis import strategies as st
from matrix import also_on, sampled

import gemmc
from gemmc import ops
from gemmc.passes.core.geometry import Slide

ROWS = "B", "S", ...


@also_on("x86-64", "neon", axis=(0, 2))
@pytest.mark.parametrize("axis", [-1, 0, 1, (0, 2), None])
def test_reductions_over_any_axes(axis, target, rng):
    x, names = random(rng, (3, 7, 37)), ("sum", "mean", "max", "min")
    expected = [getattr(np, name)(x.astype(float), axis, keepdims=name == "max") for name in names]
    layer = check(
        lambda x: [getattr(ops, name)(x, axis, name == "max") for name in names], expected, target, x=(ROWS, x)
    )
    assert ", since" not in layer.explain()


def test_reductions_of_integers_and_masks(rng):
    x = rng.integers(-128, 128, (5, 300)).astype(np.int8)
    expected = x.sum(1, np.int64), x.max(0), (x > 0).sum(), (x > 120).max(1), x.min(1)
    check(
        lambda x: (ops.sum(x, 1), ops.max(x, 0), ops.sum(x > 0), ops.max(x > 120, 1), ops.min(x, 1)),
        expected,
        x=(("M", "N"), x),
    )


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_long_sums_keep_their_digits(dtype, rng):
    x = (random(rng, (400_000, 2)) + 3).astype(random(rng, (), dtype).dtype)
    rows, exact = np.ascontiguousarray(x.T), x.astype(float).sum(0)
    check(lambda x, rows: (ops.sum(x, 0), ops.sum(rows, 1)), (exact, exact), x=(("M", 2), x), rows=((2, "M"), rows))


def test_a_maximum_keeps_nan_and_a_sum_of_nothing_is_zero(rng):
    x = random(rng, (3, 50))
    x[1, 33] = np.nan
    layer = gemmc.compile(graph_of(lambda x: (ops.max(x, 1), ops.min(x, 0), ops.softmax(x)), x=(("M", "N"), x)))
    for actual, expected in zip(layer(x), (x.max(1), x.min(0), formulas.softmax(x)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, equal_nan=True)
    sums = gemmc.compile(graph_of(lambda x: (ops.sum(x, 1), ops.sum(x, 0)), x=(("M", "N"), x)))(x[:, :0])
    assert [each.tolist() for each in sums] == [[0, 0, 0], []]


@also_on("x86-64", "avx2", "avx512", "neon", dtype="f32")
@sampled
def test_softmax_and_the_norms(target, dtype, rng):
    x, w, b = random(rng, (2, 5, 77), dtype, 3), random(rng, 77), random(rng, 77)

    def formula(x):
        return ops.softmax(x), ops.log_softmax(x, 1), ops.layer_norm(x, w, b), ops.rms_norm(x, w, 0.5)

    expected = (
        formulas.softmax(x),
        np.log(formulas.softmax(x, 1)),
        formulas.layer_norm(x) * w + b,
        formulas.rms_norm(x, 0.5) * w,
    )
    assert not re.search(r"\b(call|bl)\w*\s.*(exp|log)f", check(formula, expected, target, x=(ROWS, x)).asm())


def test_they_stay_accurate_far_from_zero(rng):
    x = random(rng, (3, 1000)) + np.float32([[1e5], [-3e6], [0]])
    x[2, 1::2] = -np.inf
    layer = gemmc.compile(
        graph_of(lambda x: (ops.softmax(x), ops.log_softmax(x), ops.layer_norm(x, None)), x=(("M", "N"), x))
    )
    weights, logarithms, normed = layer(x)
    np.testing.assert_allclose(weights, formulas.softmax(x), rtol=2e-6)
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(logarithms, np.log(formulas.softmax(x)), rtol=2e-6)
    assert_close(normed[:2], formulas.layer_norm(x[:2]).astype(np.float32))


def test_threads_share_the_rows_of_one_kernel(rng):
    x = random(rng, (301, 700))
    layer = check(ops.softmax, formulas.softmax(x), threads=3, x=(("M", ...), x))
    [kernel] = kernels_of_a_call(layer, "tile-rows")
    assert kernel.count("scf.forall (") == 1


@pytest.mark.parametrize("norm", ["layer_norm", "rms_norm"])
def test_a_norm_is_computed_in_the_kernel_of_its_gemms(norm, rng):
    x, gain, weights = random(rng, (2, 150, 96)), random(rng, 96), [random(rng, (n, 96)) for n in (70, 200)]

    def formula(x):
        normed = getattr(ops, norm)(x, gain)
        return [ops.linear(normed, w) for w in weights]

    layer = check(formula, [getattr(formulas, norm)(x) * gain @ w.T for w in weights], threads=2, x=(ROWS, x))
    assert len(kernels_of_a_call(layer, "extract-kernels")) == 1
    assert_close(layer(x[:1, :1])[0], (getattr(formulas, norm)(x[:1, :1]) * gain @ weights[0].T).astype(np.float32))


@pytest.mark.parametrize("activations", ["int8", "int8-block"])
def test_a_norm_and_its_quantizer_are_one_kernel(activations, rng):
    x, gain, w = random(rng, (9, 128)), random(rng, 128), gemmc.quantize_weight(random(rng, (48, 128)), 8)

    def layer_of(formula):
        return gemmc.compile(graph_of(lambda x: ops.linear(formula(x), w, activations=activations), x=(("M", ...), x)))

    fused, alone = layer_of(lambda x: ops.rms_norm(x, gain)), layer_of(lambda x: x)
    assert_close(fused(x), alone((formulas.rms_norm(x) * gain).astype(np.float32)), 1e-3)
    assert len(kernels_of_a_call(fused, "extract-kernels")) == len(kernels_of_a_call(alone, "extract-kernels"))


@sampled
@also_on("neon", name="max_pool", channels_last=True, rank=2)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
def test_pooling_matches_pytorch(name, rank, channels_last, target, rng):
    torch = optional("torch")
    x, peer = random(rng, (2, 19, *(9, 8, 7)[:rank])), getattr(torch.nn.functional, f"{name}{rank}d")
    options = [{"kernel_size": 2}, {"kernel_size": 3, "stride": 2, "padding": 1}]
    options.append(options[1] | ({"dilation": 2} if name == "max_pool" else {"count_include_pad": False}))
    expected = [peer(torch.from_numpy(x), **each).numpy() for each in options]
    shape = ["B", ..., "H", ..., ...][: rank + 2]
    if channels_last:
        x, *expected = (np.ascontiguousarray(np.moveaxis(each, 1, -1)) for each in (x, *expected))
        shape.append(shape.pop(1))
    check(
        lambda x: [getattr(ops, name)(x, channels_last=channels_last, **each) for each in options],
        expected,
        target,
        x=(shape, x),
    )


@pytest.mark.parametrize("channels", [3, 16])
def test_a_padded_pool_gathers_its_taps_only_for_a_few_channels(channels, rng):
    x = random(rng, (1, channels, 6, 16))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    layer = check(lambda x: ops.avg_pool(x, 3, stride=1, padding=1), windows.mean((-2, -1)), x=(x.shape, x))
    assert ("vector.gather" in layer.ir("vectorize")) == (channels == 3)


@pytest.mark.parametrize("size", [1, 7])
def test_taps_that_never_meet_the_image_are_left_out(size, rng):
    x, options = random(rng, (1, 16, size, size)), {"kernel_size": 101, "padding": 50, "stride": 3}
    wanted = [each(x, (2, 3), keepdims=True) for each in (np.max, np.mean)]
    layer = check(
        lambda x: [ops.max_pool(x, **options), ops.avg_pool(x, **options, count_include_pad=False)],
        [np.broadcast_to(each, (1, 16, *[(size + 2) // 3] * 2)) for each in wanted],
        x=(x.shape, x),
    )
    assert "x101" not in layer.ir()


@given(
    st.integers(1, 9), st.integers(1, 3), st.integers(1, 3), st.integers(0, 12), st.integers(0, 12), st.integers(1, 6)
)
def test_a_slide_without_idle_taps_reads_the_same_pixels(taps, stride, dilation, before, after, size):
    def pixels(slide):
        starts = (window * stride - slide.before for window in range(slide.windows(size)))
        return [[at for at in range(start, start + slide.span, dilation) if 0 <= at < size] for start in starts]

    slide = Slide(taps, stride, dilation, before, after)
    assume(size + before + after >= slide.span)
    assert pixels(slide.within(size)) == pixels(slide) and min(slide.within(size)) >= 0


def test_a_pool_refuses_an_image_that_is_too_small(rng):
    x = random(rng, (1, 2, 2))
    with pytest.raises(gemmc.Error, match="needs H >= 3, but this call has H = 2"):
        gemmc.compile(graph_of(lambda x: ops.max_pool(x, 3), x=((1, 2, "H"), x)))(x)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: ops.sum(x, 2), "axis"),
        (lambda x: ops.mean(x, (0, -2)), "names an axis twice"),
        (lambda x: ops.softmax(x > 0), "bool"),
        (lambda x: ops.layer_norm(x, np.ones(3, np.float32)), r"weight has shape \[3\]; expected \[8\]"),
        (lambda x: ops.rms_norm(x, None, -1), "eps that is not negative"),
        (lambda x: ops.max_pool(x, 2), "3, 4 or 5 axes"),
        (lambda x: ops.avg_pool(x[None], 2, padding=2), "at most half"),
    ],
)
def test_refusals(formula, message):
    with pytest.raises(gemmc.Error, match=message):
        formula(gemmc.Graph().input("x", ("M", 8)))
