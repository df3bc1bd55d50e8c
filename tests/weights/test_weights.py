"""`QuantizedWeight`, its readers, and `quantize_weight`, in every encoding and as stacks."""

import itertools
import pickle
from statistics import NormalDist

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_close, linear_graph, optional, random
from quantized import CODES, EVERY_ENCODING, installed, random_codes, random_encoded, random_weights, rounded_by_blocks

import gemmc
from gemmc import QuantizedWeight, ops, quantize_weight
from gemmc.files.saved import load_codes, store_codes
from gemmc.graph.graph import load_graph
from gemmc.graph.outline import store_graph
from gemmc.graph.source import key_of
from gemmc.graph.values import constant_array
from gemmc.passes.machine.encodings import ENCODINGS

TABLES = [name for name, each in EVERY_ENCODING.items() if each.table]


@pytest.fixture(params=EVERY_ENCODING)
def encoding(request, monkeypatch):
    return installed(request.param, monkeypatch)


def again(thing):
    return pickle.loads(pickle.dumps(thing))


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
STACK = QuantizedWeight(np.ones((3, 4, 64), np.int8), 1)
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
    "bits must be 8, 6, 5, 4, 3, 2, .* for int8 codes, not 7": lambda: QuantizedWeight(ONES, 1, bits=7),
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
    "bits must be 8, 6, 5, 4, 3, 2, 'fp8'.* 'nf4'": lambda: quantize_weight(ONES * 1.0, 7),
    "fp8 codes are symmetric": lambda: quantize_weight(ONES * 1.0, "fp8", symmetric=False),
    "2-bit int8 codes must be from -2 to 1": lambda: QuantizedWeight(2 * ONES, 1, bits=2),
    "bits must be 8 or 'fp8' for float8_e4m3fn codes": lambda: QuantizedWeight(ONES.astype(CODES["fp8"]), 1, bits=4),
    "for uint8 codes, not 'f32'": lambda: QuantizedWeight(BYTES, 1, bits="f32"),
    "nf4 codes must be uint8, not int8": lambda: QuantizedWeight(ONES, 1, bits="nf4"),
    "nf4 codes must be from 0 to 15": lambda: QuantizedWeight(16 * BYTES, 1, bits="nf4"),
    "nf4 codes have no zero point": lambda: QuantizedWeight(BYTES, 1, 8, bits="nf4"),
    r"must be \[N, K\] or \[..., N, K\]": lambda: QuantizedWeight(ONES[0], 1),
    r"scale has shape \[2, 4, 2\]; expected \[3, 4, 2\]": lambda: QuantizedWeight(STACK.codes, np.ones((2, 4, 2))),
    r"all 3 axes of the stack, such as \[1, 4, 1\]": lambda: QuantizedWeight(ONES[None], np.ones((1, 4))),
    "takes no group_index": lambda: QuantizedWeight(STACK.codes, 1, group_index=np.zeros(64, int)),
    "only a stack can be indexed": lambda: STACK[0][0],
    "whole indices within it, not 3": lambda: STACK[3],
    "whole indices within it, not slice": lambda: STACK[:2],
    r"whole indices within it, not \(0, 0\)": lambda: STACK[0, 0],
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
@pytest.mark.parametrize(("bits", "symmetric"), [*itertools.product([2, 4, 8], [True, False]), ("fp8", True)])
def test_the_search_beats_min_max_rounding(bits, symmetric, group, rng):
    w = (rng.standard_t(6, (64, 512)) * 0.02).astype(ml_dtypes.bfloat16)
    quantized, w = quantize_weight(w, bits, group, symmetric), w.astype(float)
    plain = np.hstack(
        [min_max(part, bits, symmetric) for part in np.split(w, range(group or 512, 512, group or 512), axis=1)]
    )
    assert quantized.group_size == (group or 512) and (quantized.offset is None) == symmetric
    assert np.linalg.norm(quantized.dequantize() - w) < (0.95 if bits in (2, 4) else 0.99) * np.linalg.norm(plain - w)


@pytest.mark.parametrize(
    ("bits", "symmetric"), [(4, True), (4, False), (8, True), (8, False), ("fp8", True), ("nf4", True), ("nf4", False)]
)
def test_flat_tiny_and_huge_groups_survive(bits, symmetric, rng):
    normal = rng.standard_normal(64)
    w = np.array([0 * normal, 0 * normal - 3, 1e-35 * normal, 1e37 * normal, np.abs(normal)], np.float32)
    error = quantize_weight(w, bits, 16, symmetric).dequantize().astype(float) - w
    assert (np.abs(error).max(axis=1) <= [0, 1e-6, 4e-36, 4e36, 0.4]).all()


@pytest.mark.parametrize("shape", [(5, 71), (3, 5, 70), (2, 3, 1, 69)])
def test_every_encoding_is_its_formula_in_as_many_bits_as_it_has(encoding, shape, rng):
    weights = random_encoded(rng, encoding, shape, 16, zero_point=True, offset=True)
    given = weights.quantized
    rebuilt = QuantizedWeight(given.codes, given.scale, given.zero_point, given.offset, given.encoding, 16)
    for w in given, again(given), rebuilt:
        assert (w.shape, w.bits, w.encoding) == (shape, encoding.bits, encoding.name) and encoding.name in repr(w)
        assert w.scale.shape == w.offset.shape == (*shape[:-1], 5) and w.dequantize().dtype == np.float32
        np.testing.assert_allclose(w.dequantize(), weights.exact, atol=2e-7)
    row_bytes = -(-shape[-1] * encoding.bits // 8)
    assert QuantizedWeight(given.codes, 1, bits=given.encoding).nbytes == np.prod(shape[:-1]) * row_bytes + 4


def test_nf4_is_the_quantiles_of_a_normal_distribution():
    """As QLoRA defines it: eight on the positive side and seven on the negative, out to the same probability."""
    edge = 1 - (1 / 30 + 1 / 32) / 2
    below, above = ([NormalDist().inv_cdf(p) for p in np.linspace(0.5, edge, count)] for count in (8, 9))
    table = QuantizedWeight(np.arange(16, dtype=np.uint8)[None], 1, bits="nf4").dequantize()[0]
    np.testing.assert_allclose(table, np.r_[-np.array(below[:0:-1]), above] / above[-1], atol=1e-6)


@pytest.mark.parametrize("shape", [(), (4,), (4, 2), (1, 2), (3, 1, 2), (2, 1, 4, 2), (2, 3, 4, 2)])
def test_the_parameters_of_a_stack_broadcast_and_follow_an_index(shape, rng):
    codes, offset = random_codes(rng, (2, 3, 4, 32), "u8", 4), rng.standard_normal(shape).astype(np.float32)
    w = QuantizedWeight(codes, 0.5, 3, offset, 4, 16)
    expected = (codes - 3.0) / 2 + np.broadcast_to(offset[:, None] if shape == (4,) else offset, (2, 3, 4, 2)).repeat(
        16, -1
    )
    np.testing.assert_allclose(w.dequantize(), expected, atol=1e-6)
    for part in w[1][2], w[-1, np.int64(2)], again(w[1, -1]), list(list(w)[1])[2]:
        assert part.shape == (4, 32) and np.array_equal(part.dequantize(), w.dequantize()[1, 2])


def to_the_largest_magnitude(groups, table):
    scale = np.abs(groups).max(axis=-1, keepdims=True) / np.abs(table).max()
    return table[np.abs((groups / scale)[..., None] - table).argmin(axis=-1)] * scale


@pytest.mark.parametrize("group", [16, 64, 512])
@pytest.mark.parametrize("encoding", TABLES, indirect=True)
def test_the_search_in_a_table_beats_rounding_to_the_largest_magnitude(encoding, group, rng):
    w = (rng.standard_t(6, (32, 512)) * 0.02).astype(np.float32)
    plain = to_the_largest_magnitude(w.reshape(-1, group).astype(float), np.array(encoding.table)).reshape(w.shape)
    symmetric, shifted = (quantize_weight(w + shift, encoding.name, group, not shift) for shift in (0, 0.125))
    assert symmetric.encoding == shifted.encoding == encoding.name and symmetric.offset is None
    for found in symmetric.dequantize(), shifted.dequantize() - 0.125:
        assert np.linalg.norm(found - w) < 0.97 * np.linalg.norm(plain - w)


@pytest.mark.parametrize("encoding", TABLES, indirect=True)
def test_weights_that_a_table_holds_are_found_again(encoding, rng):
    table = np.array(encoding.table, np.float32)
    w = rng.permuted(np.tile(table, (6, 32 // len(table))), axis=1) * np.float32([[1], [-1], [0.1], [-3], [0], [1e-20]])
    np.testing.assert_allclose(quantize_weight(w, encoding.name).dequantize(), w, rtol=1e-6)


@pytest.mark.parametrize(("bits", "symmetric"), [(2, False), (8, True), ("nf4", True)])
def test_a_stack_is_quantized_as_its_rows_are(bits, symmetric, rng):
    w = random(rng, (70, 5, 3, 2)).T
    stack, rows = (quantize_weight(each, bits, 32, symmetric) for each in (w, w.reshape(30, 70)))
    assert stack.shape == w.shape and np.array_equal(stack.dequantize().reshape(30, 70), rows.dequantize())


def stack_graph(w, bias=None, activations=None):
    graph = gemmc.Graph()
    x = graph.input("x", (*w.shape[:-2], "M", w.shape[-1]))
    graph.output(ops.linear(x, w, bias, activations=activations))
    return graph


@pytest.mark.parametrize("leading", [(), (3,), (2, 3)])
def test_the_reference_evaluates_every_encoding_also_after_a_pickle(encoding, leading, rng):
    weights = random_encoded(rng, encoding, (*leading, 5, 71), 32, zero_point=True, offset=True)
    x, bias = random(rng, (*leading, 4, 71)), random(rng, (*leading, 1, 5))
    rounded = rounded_by_blocks(x.reshape(-1, 71))[0].reshape(x.shape)
    for mode, seen in [(None, x), ("int8-block", rounded)][: 1 + encoding.codes.is_integer]:
        graph = stack_graph(weights.quantized, bias, mode)
        expected = (np.einsum("...mk,...nk->...mn", seen, weights.exact) + bias).astype(np.float32)
        for each in graph, again(graph):
            assert_close(gemmc.reference(each, x), expected)


def test_the_reference_evaluates_a_stack_of_floats(rng):
    w, x, bias = random(rng, (3, 5, 7), "bf16"), random(rng, (3, 3, 7)), random(rng, 5)
    expected = np.stack([x[e].astype(float) @ w[e].astype(float).T + bias for e in range(3)])
    assert_close(gemmc.reference(stack_graph(w, bias), x), expected.astype(np.float32))


def test_an_lstm_cuts_codes_of_every_encoding_into_gates(encoding, rng):
    weights, x, state = random_encoded(rng, encoding, (28, 7), 4), random(rng, (3, 2, 7)), random(rng, (2, 7))
    results = []
    for w in weights.quantized, weights.exact.astype(np.float32):
        graph = gemmc.Graph()
        graph.output(ops.lstm(graph.input("x", x.shape), state, state, w, w)[0])
        results.append(gemmc.reference(again(graph), x))
    assert_close(*results)


def test_a_stored_graph_needs_only_the_low_bits_of_each_code(encoding, rng):
    graph = stack_graph(random_encoded(rng, encoding, (2, 5, 71), 16).quantized)
    codes, *rest = map(constant_array, graph._constants())
    noise = rng.integers(0, 256, codes.shape, np.uint8) & (0xFF00 >> 8 - encoding.bits & 0xFF)
    loaded = load_graph(store_graph(key_of(graph), [(codes.view(np.uint8) ^ noise).view(codes.dtype), *rest]))
    assert constant_array(loaded._constants()[0]).tobytes() == codes.tobytes()
    assert key_of(loaded) == key_of(graph)


def test_every_encoding_survives_a_saved_file(encoding, rng, tmp_path):
    weights = random_encoded(rng, encoding, (5, 71), 16, zero_point=True, offset=True)
    parts = {f"a.weight_{part}": array for part, array in store_codes(weights.quantized).items()}
    optional("safetensors.numpy").save_file(parts, tmp_path / "model.safetensors")
    loaded = gemmc.load_weights(tmp_path)["a.weight"]
    assert loaded.bits == encoding.bits and np.array_equal(loaded.dequantize(), weights.quantized.dequantize())


def test_saved_codes_are_never_read_with_another_table_or_none():
    table, plain = (store_codes(QuantizedWeight(BYTES, 1, bits=bits)) for bits in ("nf4", 4))
    for parts, message in (
        ({part: array for part, array in table.items() if part != "table"}, "lacks its table"),
        (table | {"table": table["table"] * 2}, r"no encoding with the table \[-2.0"),
        (plain | {"table": table["table"]}, "a table that its codes do not index"),
    ):
        with pytest.raises(gemmc.Error, match=message):
            load_codes(parts)


def test_a_pickle_of_an_encoding_that_this_gemmc_lacks_names_it(monkeypatch):
    w = QuantizedWeight(BYTES, 1, bits="nf4")
    pickles = pickle.dumps(w), pickle.dumps(linear_graph(w))
    monkeypatch.delitem(ENCODINGS, "nf4")
    for each in pickles:
        with pytest.raises(gemmc.Error, match="no encoding called 'nf4'"):
            pickle.loads(each)


def test_the_samples_of_a_table_and_a_stack_open_whole(pytestconfig):
    folder = pytestconfig.rootpath / "tests/stored/format2"
    table, stack, graph = pickle.loads((folder / "encodings.pickle").read_bytes())
    first = np.float32(ENCODINGS["nf4"].table[:15]).reshape(3, 5) * 2 + 0.25
    second = (np.arange(24).reshape(2, 4, 3) % 4 - 1) * np.array([1, 10]).reshape(2, 1, 1)
    for w in table, gemmc.load_weights(folder / "nf4.safetensors")["weight"]:
        assert w.encoding == "nf4" and np.array_equal(w.dequantize(), first)
    assert stack.encoding == "u2" and np.array_equal(stack.dequantize(), second)
    x = np.tile(np.eye(5, dtype=np.float32), (2, 1, 1))
    assert_close(gemmc.reference(graph, x), (first.T @ second.mT).astype(np.float32))


def values(*shape):
    return gemmc.Graph().input("x", shape)


BAD_STACKS = {
    r"same leading axes, not \[M, 64\] and \[3, 4, 64\]": lambda: ops.linear(values("M", 64), STACK),
    r"same leading axes, not \[1, M, 64\]": lambda: ops.linear(values(1, "M", 64), STACK),
    r"same leading axes, not \[E, M, 64\]": lambda: ops.linear(values("E", "M", 64), STACK),
    r"same leading axes, not \[3, M, 63\]": lambda: ops.linear(values(3, "M", 63), STACK.dequantize()),
    "leading axes must be static": lambda: ops.linear(values("E", "M", 64), values("E", 4, 64)),
    r"bias has shape \[3, 4\]; expected \[4\] or \[3, 1, 4\]": lambda: ops.linear(
        values(3, 3, 64), STACK, np.ones((3, 4), "f")
    ),
    "linear's x is a stack": lambda: ops.linear(STACK, STACK),
    "matmul's b is a stack": lambda: values(3, "M", 4) @ STACK,
    "transpose's x is a stack": lambda: ops.transpose(STACK),
    "reshape's x is a stack": lambda: ops.reshape(STACK, -1),
    "add's right operand is a stack": lambda: values(64) + STACK,
    "lstm's w_ih is a stack": lambda: ops.lstm(values(1, 1, 64), values(1, 1), values(1, 1), STACK, values(4, 1)),
    "a QuantizedWeight is a matrix": lambda: ops.conv(values(1, 4, 64), STACK),
}


@pytest.mark.parametrize("message", BAD_STACKS)
def test_a_stack_goes_only_into_a_linear_that_fits_it(message):
    with pytest.raises(gemmc.Error, match=message):
        BAD_STACKS[message]()
