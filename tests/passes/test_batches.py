"""`matmul` on batches, with dynamic sizes, and on transposes that are read in place."""

import re

import numpy as np
import pytest
from helpers import DTYPES, ROUNDING, against_guard_page, assert_close, random
from hypothesis import given
from hypothesis import strategies as st
from machines import UNDER_QEMU, assert_instruction, compile_for
from matrix import also_on, sampled
from quantized import random_codes

import gemmc
from gemmc import Blocking, ops


class RandomProduct:
    """Each size is static or dynamic, and each operand is broadcast, transposed, an input or a constant, by chance."""

    def __init__(self, rng, dtypes, most=70):
        self.rng, self.dtypes, self.graph = rng, dtypes, gemmc.Graph()
        names = [*"BH"[: rng.integers(3)], "M", "N", "K"]
        self.most = {name: 4 if name in "BH" else most for name in names}
        *batch, m, n, k = (name if rng.integers(2) else self.size(name) for name in names)
        self.operands, values = [], []
        for name, dtype, matrix in zip("ab", dtypes, [(m, k), (k, n)], strict=True):
            own = [size if rng.integers(4) else 1 for size in batch[rng.integers(2) * rng.integers(len(batch) + 1) :]]
            shape = *own, *matrix
            order = rng.permutation(len(shape)) if rng.integers(3) else np.arange(len(shape))
            stored = tuple(shape[axis] for axis in order)
            is_constant = name == "b" and all(isinstance(size, int) for size in stored) and rng.integers(2)
            constant = self.array(stored, dtype) if is_constant else None
            values.append(
                ops.transpose(constant if is_constant else self.graph.input(name, stored, dtype), np.argsort(order))
            )
            self.operands.append((stored, np.argsort(order), constant))
        product = values[0] @ values[1]
        rank = len(product.shape)
        self.order = [range(rank), [*rng.permutation(rank - 1), rank - 1], rng.permutation(rank)][rng.integers(3)]
        self.graph.output(ops.transpose(product, self.order))

    def size(self, name):
        return int(self.rng.integers(1, self.most[name] + 1)) if self.rng.integers(5) else 1

    def array(self, shape, dtype):
        return random(self.rng, shape, dtype) if dtype in DTYPES else random_codes(self.rng, shape, dtype)

    def cases(self, count):
        """The inputs, the exact result and the size of its terms. In the first case one size is 0."""
        for number in range(count):
            sizes = {name: self.size(name) for name in self.most}
            sizes |= {} if number else {self.rng.choice(list(sizes)): 0}
            inputs, exact = [], []
            for (stored, order, constant), dtype in zip(self.operands, self.dtypes, strict=True):
                if constant is None:
                    inputs.append(self.array([sizes.get(size, size) for size in stored], dtype))
                exact.append((inputs[-1] if constant is None else constant).astype(np.float64).transpose(order))
            a, b = exact
            yield inputs, (a @ b).transpose(self.order), (np.abs(a) @ np.abs(b)).transpose(self.order)


blockings = st.none() | st.builds(
    Blocking,
    threads=st.none() | st.tuples(*[st.integers(1, 3)] * 3),
    cache=st.none() | st.tuples(st.integers(1, 40), st.integers(1, 70), st.integers(1, 50)),
)


@also_on("amx")
@given(st.sampled_from(["f32", "bf16", "f16"]), blockings, st.integers(0, 2**32))
def test_any_float_product_agrees_with_numpy(target, dtype, blocking, seed):
    case = RandomProduct(np.random.default_rng(seed), (dtype, dtype))
    layer = compile_for(case.graph, target, None if blocking and blocking.threads else 1 + seed % 5, blocking=blocking)
    assert_instruction(layer, target, dtype)
    for inputs, exact, terms in case.cases(4):
        y = layer(*inputs, out=np.full(exact.shape, np.nan, DTYPES[dtype])).astype(np.float64)
        assert np.all(np.abs(y - exact) <= ROUNDING[dtype] * np.abs(exact) + 2.0**-20 * terms + 2.0**-24)


@also_on("avx2")
@given(st.tuples(*[st.sampled_from(["u8", "s8"])] * 2), blockings, st.integers(0, 2**32))
def test_any_integer_product_is_exact(integer_target, dtypes, blocking, seed):
    case = RandomProduct(np.random.default_rng(seed), dtypes)
    layer = compile_for(case.graph, integer_target, blocking=blocking)
    assert re.search(r"on i(8|16) with i32 sums", layer.explain())
    for inputs, exact, _ in case.cases(3):
        assert np.array_equal(layer(*inputs, out=np.full(exact.shape, -1, np.int32)), exact)


@sampled
@pytest.mark.parametrize("threads", [2, 5, 16])
def test_a_call_divides_any_sizes_between_the_threads(threads, rng):
    graph = gemmc.Graph()
    graph.output(graph.input("a", ("B", "M", "K")) @ graph.input("b", ("B", "K", "N")))
    layer = gemmc.compile(graph, threads=threads)
    for batch, m, n, k in [(1, 300, 70, 90), (1, 1, 900, 700), (3, 130, 200, 64), (13, 40, 33, 5000), (700, 3, 20, 9)]:
        a, b = random(rng, (batch, m, k)), random(rng, (batch, k, n))
        y = layer(a, b, out=np.full((batch, m, n), np.nan, np.float32))
        assert_close(y, (a.astype(np.float64) @ b).astype(np.float32))


def attention(dtype, batch="B", length="S"):
    graph = gemmc.Graph()
    q, k, v = (ops.reshape(graph.input(name, (batch, length, 96), dtype), (batch, length, 3, 32)) for name in "qkv")
    mask = graph.input("mask", (batch, 1, 1, length), dtype)
    scores = ops.transpose(q, (0, 2, 1, 3)) @ ops.transpose(k, (0, 2, 3, 1))
    heads = ops.sigmoid(scores * 0.2 + mask) @ ops.transpose(v, (0, 2, 1, 3))
    graph.output(ops.reshape(ops.transpose(heads, (0, 2, 1, 3)), (batch, length, 96)))
    return graph


def test_attentions_products_copy_nothing(dtype, rng):
    graph = attention(dtype)
    layer = gemmc.compile(graph, threads=2)
    assert "outside the GEMMs" not in layer.explain() and "memref.copy" not in layer.ir(after="bufferize")
    inputs = [*random(rng, (3, 2, 45, 96), dtype), random(rng, (2, 1, 1, 45), dtype)]
    assert_close(layer(*inputs), gemmc.reference(graph, *inputs))
    # The scores are all that grows with the batch.
    small, large = (layer._executable.workspace_bytes([batch, 128]) for batch in (10, 20))
    assert large - small == 10 * 3 * 128 * 128 * np.dtype(DTYPES[dtype]).itemsize


def test_a_scale_or_a_rounding_after_a_transpose_joins_the_projection(rng):
    graph = gemmc.Graph()
    x = graph.input("x", ("S", 16), "bf16")
    q, k = (ops.reshape(ops.linear(x, random(rng, (24, 16), "bf16")), ("S", 3, 8)) for _ in "qk")
    graph.output((ops.transpose(q, (1, 0, 2)) * 0.125) @ ops.transpose(k, (1, 2, 0)))
    layer, a = gemmc.compile(graph), random(rng, (21, 16), "bf16")
    assert "outside the GEMMs" not in layer.explain()
    assert_close(layer(a), gemmc.reference(graph, a))


def test_threads_take_whole_products_first():
    explained = gemmc.compile(attention("f32", 2, 128), "avx2", threads=2).explain()
    assert explained.count("2 share the batch first, with each product cut by 1x1x1") == 2
    assert "cut by 1x1x1" not in gemmc.compile(attention("f32", 1, 128), "avx2", threads=2).explain()


def test_a_constant_batch_is_packed_once(rng):
    w, graph = random(rng, (3, 20, 40)), gemmc.Graph()
    graph.output(graph.input("x", (3, "M", 20)) @ w)
    layer, a = gemmc.compile(graph), random(rng, (3, 7, 20))
    call = layer.ir(after="hoist-constants").partition("@layer(")[2]
    assert "layout = [" in call and "linalg.generic" not in call
    assert_close(layer(a), a @ w)


@pytest.mark.parametrize(
    "shapes", [((5,), (2, 5, 3)), ((2, 4, 5), (5,)), ((4, 5), (2, 1, 5, 3)), ((5,), (5,))], ids=str
)
def test_vectors_follow_numpys_rules(shapes, rng):
    graph, (a, b) = gemmc.Graph(), (random(rng, shape) for shape in shapes)
    graph.output(graph.input("a", a.shape) @ graph.input("b", b.shape))
    assert_close(gemmc.compile(graph)(a, b), np.asarray(a @ b))


def test_nothing_is_touched_beyond_an_operand(target, rng):
    graph = gemmc.Graph()
    a, b = graph.input("a", ("B", "K", "M"), "bf16"), graph.input("b", ("B", "N", "K"), "bf16")
    graph.output(ops.transpose(a, (0, 2, 1)) @ ops.transpose(b, (0, 2, 1)))
    layer = compile_for(graph, target)
    for (m, n, k), side in [((19, 35, 33), "end"), ((1, 1, 1), "end"), ((19, 35, 33), "start")]:
        arrays = np.ones((2, k, m), DTYPES["bf16"]), np.ones((2, n, k), DTYPES["bf16"]), random(rng, (2, m, n), "bf16")
        *inputs, out = arrays if target in UNDER_QEMU else (against_guard_page(each, side) for each in arrays)
        assert (layer(*inputs, out=out) == k).all()


def test_a_dynamic_k_that_could_overflow_is_refused_by_the_call(tmp_path):
    graph = gemmc.Graph()
    graph.output(graph.input("a", (1, "K"), "u8") @ graph.input("b", ("K", 1), "u8"))
    layer, full = gemmc.compile(graph), np.full(33026, 255, np.uint8)
    assert layer(full[None, 1:], full[1:, None]).item() == 33025 * 255 * 255
    with pytest.raises(gemmc.Error, match="K = 33026 products of 8-bit codes could overflow s32; at most 33025"):
        layer(full[None], full[:, None])
    gemmc.export(graph, tmp_path)
    assert "if (1.0 * dim_K > 33025.0) return" in (tmp_path / "layer.h").read_text()


def test_a_dequantized_batch_says_that_it_is_multiplied_in_f32(rng):
    graph = gemmc.Graph()
    a, b = (ops.dequantize(graph.input(name, (2, 9, 9), "s8"), 0.5, 3) for name in "ab")
    graph.output(a @ b)
    layer, codes = gemmc.compile(graph), random_codes(rng, (2, 2, 9, 9), "s8")
    assert "the weights are dequantized to f32: there is a dynamic N or K, or a batch" in layer.explain()
    assert np.array_equal(layer(*codes), (codes[0] - 3.0) @ (codes[1] - 3.0) / 4)


def test_mlir_text_may_be_a_batch(rng):
    layer = gemmc.compile("""!t = tensor<?x?x?xf32>
    func.func @f(%a: !t, %b: !t, %c: !t) -> !t {
      %y = linalg.batch_matmul ins(%a, %b : !t, !t) outs(%c : !t) -> !t
      return %y : !t }""")
    a, b, c = random(rng, (3, 4, 5)), random(rng, (3, 5, 6)), random(rng, (3, 4, 6))
    expected = a @ b + c
    assert_close(layer(a, b, c, out=c), expected)


@also_on("avx2", "x86-64", dtype="f32")
@pytest.mark.parametrize("is_turned", [False, True])
def test_a_few_rows_read_input_weights_where_they_lie(is_turned, dtype, target, rng):
    """N is more than a block of columns, and no size is whole vectors. Nothing past the weights may be read."""
    graph, n, k = gemmc.Graph(), 2048 + 37, 43
    x, w = graph.input("x", ("M", k), dtype), graph.input("w", (n, k) if is_turned else (k, n), dtype)
    graph.output(ops.relu(ops.linear(x, w) if is_turned else x @ w))
    layer, weights = compile_for(graph, target, 1), against_guard_page(random(rng, w.shape, dtype), "end")
    assert "up to 3 rows a thread read the weights where they lie" in layer.explain()
    for rows in 0, 1, 3, 4:
        given = random(rng, (rows, k), dtype)
        exact = given.astype(float) @ (weights.T if is_turned else weights).astype(float)
        assert_close(layer(given, weights), np.maximum(exact, 0).astype(given.dtype))
