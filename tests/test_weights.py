"""`QuantizedWeight`, its readers, and `quantize_weight`."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from quantized import CODES, random_codes, random_weights

import gemmc
from gemmc import QuantizedWeight, quantize_weight


@pytest.mark.parametrize("dtype", ["s8", "u8"])
@pytest.mark.parametrize("bits", [4, 8])
def test_dequantize_is_the_formula(dtype, bits, rng):
    weights = random_weights(rng, 5, 71, bits, 16, dtype, zero_point=True, offset=True)
    for w in weights.quantized, pickle.loads(pickle.dumps(weights.quantized)):
        assert (w.shape, w.bits, w.group_size, w.codes.dtype, w.scale.shape) == (
            (5, 71),
            bits,
            16,
            CODES[dtype],
            (5, 5),
        )
        assert w.dequantize().dtype == np.float32
        np.testing.assert_allclose(w.dequantize(), weights.exact, atol=2e-7)


def test_it_stores_two_codes_to_a_byte_and_its_own_copy(rng):
    codes, scale = random_codes(rng, (8, 64), "s8", 4), np.full((8, 2), 0.1, np.float32)
    w, expected = QuantizedWeight(codes, scale, bits=4), codes * np.float32(0.1)
    codes[:], scale[:], w.codes[:], w.scale[:] = 0, 0, 0, 0
    assert w.nbytes == 8 * 32 + scale.nbytes and np.array_equal(w.dequantize(), expected)


@pytest.mark.parametrize(("scale", "size"), [(0.5, 2), (2.0**-60, 2), (0.1, 4)])
def test_scales_are_narrowed_only_if_that_is_exact(scale, size):
    w = QuantizedWeight(np.ones((2, 32), np.int8), np.full((2, 2), scale))
    assert w.nbytes == 64 + 4 * size and (w.scale == np.float32(scale)).all()


def test_a_pickle_keeps_broadcast_parameters_small():
    w = QuantizedWeight(np.ones((4, 64), np.int8), 0.1, 2, group_size=16)
    loaded = pickle.loads(pickle.dumps(w))
    assert (loaded.nbytes, loaded.group_size) == (w.nbytes, 16) and np.array_equal(loaded.dequantize(), w.dequantize())


def test_a_vector_of_n_scales_is_one_for_each_channel():
    w = QuantizedWeight(np.ones((2, 32), np.int8), np.array([1.0, 2.0]))
    assert w.group_size == 32 and w.dequantize()[:, 0].tolist() == [1, 2]


@pytest.mark.parametrize("zero_point", [0.5, 256, 0])
def test_zero_points_that_no_code_holds_still_compile(zero_point, rng):
    codes = random_codes(rng, (3, 32), "u8")
    graph = gemmc.Graph()
    graph.output(gemmc.ops.linear(graph.input("x", (32, 32)), QuantizedWeight(codes, 2, zero_point)))
    assert np.array_equal(gemmc.compile(graph)(np.eye(32, dtype=np.float32)).T, (codes - float(zero_point)) * 2)


def test_from_packed_takes_the_lowest_nibble_first():
    as_bytes = np.array([[0x10, 0x32, 0x54, 0xF6]], np.uint8)
    for packed in as_bytes, as_bytes.view("<i4"), as_bytes.view("<i4").astype(">i4"):
        assert QuantizedWeight.from_packed(packed, np.array([[2.0]])).dequantize().tolist() == [
            [-16, -14, -12, -10, -8, -6, -4, 14]
        ]


ONES = np.ones((4, 64), np.int8)
BYTES = np.ones((16, 32), np.uint8)
BAD = {
    r"expected \[4, 2\] for N = 4, K = 64 and groups of 32": lambda: QuantizedWeight(
        ONES, np.ones((4, 1)), group_size=32
    ),
    r"scale has shape \[3, 2\]; expected \[4, 2\]": lambda: QuantizedWeight(ONES, np.ones((3, 2))),
    r"offset has shape \[4, 2\]; expected \[4, 4\]": lambda: QuantizedWeight(
        ONES, np.ones((4, 4)), offset=np.ones((4, 2))
    ),
    "does not divide into 3 groups": lambda: QuantizedWeight(ONES, np.ones((4, 3))),
    "give it two axes": lambda: QuantizedWeight(ONES, np.ones(4), group_size=16),
    "run from 8 to 8, but 4-bit int8 codes must be from -8 to 7": lambda: QuantizedWeight(8 * ONES, 1, bits=4),
    "must be from 0 to 15": lambda: QuantizedWeight(16 * BYTES, 1, bits=4),
    "scale must be finite": lambda: QuantizedWeight(ONES, np.nan),
    "offset must be finite": lambda: QuantizedWeight(ONES, 1, offset=np.full((4, 1), np.inf)),
    "scale must be a NumPy array": lambda: QuantizedWeight(ONES, None),
    "must hold real numbers": lambda: QuantizedWeight(ONES, np.ones(4, complex)),
    "zero_point runs from 17 to 17": lambda: QuantizedWeight(BYTES, 1, 17, bits=4),
    "bits must be 8, or 4": lambda: QuantizedWeight(ONES, 1, bits=3),
    "for floats use gemmc.quantize_weight": lambda: QuantizedWeight(ONES.astype("f"), 1),
    "group_size must be a whole number": lambda: QuantizedWeight(ONES, 1, group_size=0),
    "must be positive": lambda: QuantizedWeight(ONES[:0], 1),
    "codes hold a NaN": lambda: QuantizedWeight(np.full((1, 4), np.nan, CODES["fp8"]), 1),
    "fp8 codes have no zero point": lambda: QuantizedWeight(ONES.astype(CODES["fp8"]), 1, 1),
    r"takes \[N, K/2\] uint8 or \[N, K/8\] int32": lambda: QuantizedWeight.from_packed(ONES, 1),
    r"expected \[2, 16, 2\]": lambda: QuantizedWeight.from_tinygemm(BYTES, np.ones((16, 2, 2)), 32),
    "layout must be one of": lambda: QuantizedWeight.from_tinygemm(BYTES, np.ones((2, 16, 2)), 32, "cuda"),
    "N a multiple of 16": lambda: QuantizedWeight.from_tinygemm(BYTES[:8], np.ones((2, 8, 2)), 32),
    "matrix of floats": lambda: quantize_weight(ONES, 4),
    "holds a NaN": lambda: quantize_weight(ONES * np.nan, 4),
    "bits must be 4, 8 or 'fp8'": lambda: quantize_weight(ONES * 1.0, 5),
    "fp8 codes are symmetric": lambda: quantize_weight(ONES * 1.0, "fp8", symmetric=False),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_weights_are_refused_with_the_cause(message):
    with pytest.raises(gemmc.Error, match=message):
        BAD[message]()


def min_max(w, bits, symmetric):
    if bits == "fp8":
        scale = np.abs(w).max(axis=1, keepdims=True) / 448
        return (w / scale).clip(-448, 448).astype(CODES["fp8"]).astype(float) * scale
    low = 0 if symmetric else w.min(axis=1, keepdims=True)
    scale = np.abs(w - low).max(axis=1, keepdims=True) / (2 ** (bits - symmetric) - 1)
    return np.rint((w - low) / scale) * scale + low


@pytest.mark.parametrize("group", [None, 32, 100])
@pytest.mark.parametrize(("bits", "symmetric"), [(4, True), (4, False), (8, True), (8, False), ("fp8", True)])
def test_the_search_beats_min_max_rounding(bits, symmetric, group, rng):
    w = (rng.standard_t(6, (64, 512)) * 0.02).astype(ml_dtypes.bfloat16)
    quantized, w = quantize_weight(w, bits, group, symmetric), w.astype(float)
    plain = np.hstack(
        [min_max(part, bits, symmetric) for part in np.split(w, range(group or 512, 512, group or 512), axis=1)]
    )
    assert quantized.group_size == (group or 512) and (quantized.offset is None) == symmetric
    assert np.linalg.norm(quantized.dequantize() - w) < (0.95 if bits == 4 else 0.99) * np.linalg.norm(plain - w)


@pytest.mark.parametrize(("bits", "symmetric"), [(4, True), (4, False), (8, True), (8, False), ("fp8", True)])
def test_flat_tiny_and_huge_groups_survive(bits, symmetric, rng):
    normal = rng.standard_normal(64)
    w = np.array([0 * normal, 0 * normal - 3, 1e-35 * normal, 1e37 * normal, np.abs(normal)], np.float32)
    error = quantize_weight(w, bits, 16, symmetric).dequantize().astype(float) - w
    assert (np.abs(error).max(axis=1) <= [0, 1e-6, 4e-36, 4e36, 0.4]).all()
