"""Checks a formula of graph values, compiled and by `gemmc.reference`, against NumPy's answer."""

import numpy as np
from helpers import assert_close
from machines import compile_for

import gemmc


def graph_of(formula, **inputs):
    """Each input is a shape, in which an axis may be `...` for the array's own size, and an array."""
    graph, values = gemmc.Graph(), []
    for name, (shape, array) in inputs.items():
        sizes = [own if size is ... else size for size, own in zip(shape, array.shape, strict=True)]
        values.append(graph.input(name, sizes, array.dtype))
    results = formula(*values)
    graph.output(*(results if isinstance(results, list | tuple) else [results]))
    return graph


def assert_all_match(results, expected, tolerance=None):
    """Integers and masks are equal, in the same dtype. Floats are close, once `expected` has their dtype."""
    expected = expected if isinstance(expected, list | tuple) else [expected]
    for actual, wanted in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
        if actual.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, np.asarray(wanted), strict=True)
        else:
            assert_close(actual, np.asarray(wanted).astype(actual.dtype), tolerance)


def check(formula, expected, target="host", threads=None, tolerance=None, **inputs):
    """Returns the layer."""
    graph, arrays = graph_of(formula, **inputs), [array for _, array in inputs.values()]
    layer = gemmc.compile(graph, threads=threads) if target == "host" else compile_for(graph, target, threads)
    assert_all_match(layer(*arrays), expected, tolerance)
    assert_all_match(gemmc.reference(graph, *arrays), expected, tolerance)
    return layer


def softmax(x, axis=-1):
    powers = np.exp(x.astype(float) - x.max(axis, keepdims=True).astype(float))
    return powers / powers.sum(axis, keepdims=True)


def layer_norm(x, eps=1e-5):
    x = x.astype(float)
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


def rms_norm(x, eps=1e-6):
    x = x.astype(float)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def rotated(x, cos, sin, concatenate=np.concatenate):
    half = x.shape[-1] // 2
    return x * cos + concatenate([-x[..., half:], x[..., :half]], -1) * sin


def attention(q, k, v, mask=None, *, causal=False, scale=None, window=None, bias=None, soft_cap=None):
    q, k, v = (np.repeat(each.astype(float), q.shape[-3] // each.shape[-3], -3) for each in (q, k, v))
    scores = q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if soft_cap is None else soft_cap * np.tanh(scores / soft_cap)
    for each in (each for each in (bias, mask) if each is not None):
        scores = np.where(each, scores, -np.inf) if each.dtype == bool else scores + each.astype(float)
    ahead = np.arange(k.shape[-2]) - np.arange(k.shape[-2] - q.shape[-2], k.shape[-2])[:, None]
    scores = np.where((causal & (ahead > 0)) | (abs(ahead) >= (window or np.inf)), -np.inf, scores)
    sees_none = np.isneginf(scores).all(-1, keepdims=True)
    return np.where(sees_none, 0, softmax(np.where(sees_none, 0, scores)) @ v)
