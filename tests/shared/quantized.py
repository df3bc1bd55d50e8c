"""What the tests of quantized layers share. The references here use nothing of gemmc's."""

import os
from typing import NamedTuple

import ml_dtypes
import numpy as np

import gemmc
from gemmc.passes.machine.encodings import ENCODINGS, Encoding
from gemmc.passes.machine.formats import FORMATS

CODES = {"u8": np.uint8, "s8": np.int8, "fp8": ml_dtypes.float8_e4m3fn}

# Records that gemmc lacks: FP4's numbers, which are unsorted and hold zero twice, and a lopsided table with no zero.
_FP4 = 0, 0.5, 1, 1.5, 2, 3, 4, 6
ADDED = {
    "test-fp4": Encoding(FORMATS["u4"], table=(*_FP4, *(-each for each in _FP4))),
    "test-lut2": Encoding(FORMATS["u2"], table=(0.3, -1.7, 1.1, -0.45)),
}
# Tables of integers, as iq4 is. A default run compiles them only in tests/files/test_gguf_widening.py.
_RARE = () if os.environ.get("GEMMC_TEST_EVERYTHING") else ("iq1", "iq2", "iq3", "iq3s")
EVERY_ENCODING = {name: each for name, each in ENCODINGS.items() if each.codes.is_code and name not in _RARE} | ADDED


def installed(name, monkeypatch):
    """The record of that name, which is in `ENCODINGS` until the test ends."""
    monkeypatch.setitem(ENCODINGS, name, EVERY_ENCODING[name])
    return EVERY_ENCODING[name]


def random_codes(rng, shape, dtype, bits=8):
    if dtype == "fp8":
        return (rng.integers(0, 127, shape, np.uint8) | rng.integers(0, 2, shape, np.uint8) << 7).view(CODES[dtype])
    low = -(1 << bits - 1) if dtype == "s8" else 0
    return rng.integers(low, low + (1 << bits), shape).astype(CODES[dtype])


class Weights(NamedTuple):
    quantized: gemmc.QuantizedWeight
    exact: np.ndarray
    magnitude: np.ndarray  # of the terms that make up each weight, which is what rounding errors scale with


def random_weights(rng, n, k, bits=8, group=None, dtype="s8", zero_point=False, offset=False):
    group = min(group or k, k)
    shape = n, -(-k // group)
    codes = random_codes(rng, (n, k), dtype, bits)
    scale = (rng.uniform(0.5, 1, shape) * rng.choice([-1, 1], shape) / 2**bits).astype(np.float32)
    zeros = random_codes(rng, shape, dtype, bits) if zero_point else None
    offsets = rng.standard_normal(shape, np.float32) / 4 if offset else None
    s, z, o = (0 if a is None else a.astype(np.float64).repeat(group, axis=1)[:, :k] for a in (scale, zeros, offsets))
    exact = (codes.astype(np.float64) - z) * s + o
    magnitude = np.abs(exact) + (1 << bits) * np.abs(s) + np.abs(o)
    return Weights(gemmc.QuantizedWeight(codes, scale, zeros, offsets, bits, group), exact, magnitude)


def random_encoded(rng, encoding, shape, group=None, zero_point=False, offset=False):
    """Weights of `[..., N, K]` in any encoding. Only integers get the zero point."""
    k, format = shape[-1], encoding.codes
    group, dtype = min(group or k, k), f"{format.name[0]}8" if format.is_integer else format.name
    groups = *shape[:-1], -(-k // group)
    codes = random_codes(rng, shape, dtype, format.bits)
    numbers = np.array(encoding.table)[codes] if encoding.table else codes.astype(np.float64)
    span = np.ptp(encoding.table) if encoding.table else 1 << format.bits
    scale = (rng.uniform(0.5, 1, groups) * rng.choice([-1, 1], groups) / span).astype(np.float32)
    zeros = random_codes(rng, groups, dtype, format.bits) if zero_point and encoding.is_integer else None
    offsets = rng.standard_normal(groups, np.float32) / 4 if offset else None
    s, z, o = (0 if a is None else a.astype(np.float64).repeat(group, -1)[..., :k] for a in (scale, zeros, offsets))
    exact = (numbers - z) * s + o
    quantized = gemmc.QuantizedWeight(codes, scale, zeros, offsets, encoding.name, group)
    return Weights(quantized, exact, np.abs(exact) + span * np.abs(s) + np.abs(o))


def rounded_by_rows(x):
    """As PyTorch's `_dyn_quant_matmul_4bit` sees x, and the largest value that a code can stand for."""
    x = x.astype(np.float32)
    low, high = np.minimum(x.min(axis=1, keepdims=True), 0), np.maximum(x.max(axis=1, keepdims=True), 0)
    factor = np.float32(255) / np.where(high == low, np.float32(255), high - low)
    zero_point = np.rint(np.where((low + high) * factor > 1, -128 - low * factor, 127 - high * factor))
    codes = np.clip(_round_half_away(x * factor) + zero_point, -128, 127)
    return (codes - zero_point) / factor.astype(np.float64), np.broadcast_to(high - low, x.shape)


def rounded_by_blocks(x):
    """As llama.cpp's Q8_0, with the scale kept in f32."""
    parts = []
    for block in np.split(x.astype(np.float32), range(32, x.shape[1], 32), axis=1):
        most = np.abs(block).max(axis=1, keepdims=True)
        factor = np.float32(127) / np.where(most == 0, np.float32(1), most)
        parts.append(_round_half_away(block * factor) / factor.astype(np.float64))
    return np.hstack(parts), np.abs(np.hstack(parts))


def _round_half_away(x):
    return np.sign(x) * np.floor(np.abs(x.astype(np.float64)) + 0.5)


def assert_is_quantized_product(y, x, weights, x_magnitude=None):
    """Each element within one rounding of the exact product, plus what summing its terms in f32 can lose."""
    x = x.astype(np.float64)
    exact = x @ weights.exact.T
    terms = np.square(x if x_magnitude is None else x_magnitude.astype(np.float64)) @ np.square(weights.magnitude).T
    slack = 2.0**-22 * np.sqrt(x.shape[1] * terms) + 2.0**-24
    rounding = float(ml_dtypes.finfo(y.dtype).eps) / 2
    assert y.shape == exact.shape
    assert np.all(np.abs(y.astype(np.float64) - exact) <= rounding * np.abs(exact) + slack)
