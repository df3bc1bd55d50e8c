"""Random shapes, dtypes, layouts, thread counts, blockings and graphs."""

import itertools

import numpy as np
from helpers import DTYPES, assert_close, assert_is_product, random
from hypothesis import given
from hypothesis import strategies as st
from machines import UNDER_QEMU, assert_instruction, compile_for
from matrix import also_on, sampled

import gemmc
from gemmc import ops
from gemmc.machine.targets import resolve_target
from gemmc.passes.machine.encodings import ENCODINGS
from gemmc.passes.machine.formats import FORMATS

dtypes = st.sampled_from(["bf16", *DTYPES])
seeds = st.integers(0, 2**32)


@st.composite
def blockings(draw, target, *dtypes):
    """With a register tile that suits the target's instruction for each of `dtypes`."""
    records = [resolve_target(target, 1).instruction_for(FORMATS[dtype], ENCODINGS[dtype]) for dtype in dtypes]
    tiles = [
        tile
        for tile in itertools.product(
            [*range(1, 10), 16, 32], range(records[0].lanes, 5 * records[0].lanes, records[0].lanes)
        )
        if all(
            tile[0] % each.rows == 0 and each.registers_for(tile, ENCODINGS["f32"]) <= each.registers
            for each in records
        )
    ]
    return gemmc.Blocking(
        threads=draw(st.none() | st.tuples(*[st.integers(1, 3)] * 3)),
        cache=draw(st.none() | st.tuples(st.integers(1, 40), st.integers(1, 150), st.integers(1, 90))),
        register=draw(st.none() | st.sampled_from(tiles)),
    )


def in_layout(array, layout):
    if layout == "fortran":
        return np.asfortranarray(array)
    if layout == "reversed":
        return array[::-1, ::-1].copy()[::-1, ::-1]
    if layout == "strided":
        return np.repeat(array, 2, axis=1)[:, ::2]
    if layout == "misaligned":
        return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)
    return array


layouts = st.sampled_from(["c", "c", "fortran", "reversed", "strided", "misaligned"])


@also_on("avx2", "amx", "neon-i8mm")
@given(st.data(), dtypes, st.integers(1, 200), st.integers(1, 300), seeds)
@sampled
def test_a_product_is_right_however_it_is_blocked(any_target, data, dtype, n, k, seed):
    rng = np.random.default_rng(seed)
    weight_dtype = data.draw(st.sampled_from([dtype, dtype, *DTYPES]))
    weights = data.draw(st.sampled_from(["constant", "N x K", "K x N"]))
    static_rows = data.draw(st.sampled_from([None, None, 1 + seed % 70]))
    w = random(rng, (n, k), weight_dtype)

    graph = gemmc.Graph()
    x = graph.input("x", (static_rows or "M", k), dtype)
    if weights == "constant":
        operand, extra = in_layout(w, data.draw(layouts)), []
    elif weights == "N x K":
        operand, extra = graph.input("w", (n, k), weight_dtype), [w]
    else:
        operand, extra = ops.transpose(graph.input("w", (k, n), weight_dtype)), [w.T.copy()]
    graph.output(ops.linear(x, operand))
    multiplied = dtype if weight_dtype == dtype else "f32"
    layer = compile_for(graph, any_target, blocking=data.draw(blockings(any_target, multiplied)))

    assert_instruction(layer, any_target, multiplied)
    for m in [static_rows] if static_rows else [0, *range(1, 14), *rng.integers(14, 130, 3)]:
        a = random(rng, (m, k), dtype)
        out = np.full((m, n), np.nan, DTYPES[dtype])
        assert layer(*(in_layout(each, data.draw(layouts)) for each in (a, *extra)), out=out) is out
        assert_is_product(out, a, w, dtype)


@given(dtypes, st.integers(1, 700), st.integers(200, 5000), st.integers(1, 16), st.booleans(), seeds)
def test_the_default_blocking_serves_every_class_of_rows(target, dtype, n, k, threads, is_constant, seed):
    rng = np.random.default_rng(seed)
    if target in UNDER_QEMU:  # which is a thousand times slower
        n, k = n // 8 + 1, k // 4
    w = random(rng, (n, k), dtype, k**-0.5)
    graph = gemmc.Graph()
    x = graph.input("x", ("M", k), dtype)
    graph.output(ops.linear(x, w if is_constant else graph.input("w", (n, k), dtype)))
    layer = compile_for(graph, target, threads)
    assert_instruction(layer, target, dtype)
    for m in (0, 1, 2, 5, 7, 13, 25, 50, int(rng.integers(51, 500))):
        a = random(rng, (m, k), dtype)
        inputs = (a,) if is_constant else (a, w)
        y = layer(*inputs, out=np.full((m, n), np.nan, DTYPES[dtype]))
        assert_is_product(y, a, w, dtype)
        assert y.tobytes() == layer(*inputs).tobytes()


UNARY = [
    *(ops.relu, ops.gelu, ops.silu, ops.sigmoid, ops.tanh, ops.hardswish, ops.hardsigmoid),
    lambda x: ops.gelu(x, "tanh"),
    lambda x: ops.leaky_relu(x, 0.2),
    lambda x: ops.clamp(x, -0.5, 1),
    lambda x: 0.5 * x - 1,
]
BINARY = [lambda a, b: a + b, lambda a, b: b - a, lambda a, b: a * ops.tanh(b), lambda a, b: a / (b * b + 1)]


class RandomGraph:
    def __init__(self, rng, dtype):
        self.rng, self.dtype, self.graph, self.inputs = rng, dtype, gemmc.Graph(), []
        leading = self.pick([(), ("M",), ("M",), (5,), ("B", "S"), ("B", "S"), ("B", 3), (1, "M")])
        self.values = [self.input((*leading, self.pick([1, 6, 16, 24, 35])))]
        steps = [
            self.linear,
            self.linear,
            self.gated,
            self.matmul,
            self.unary,
            self.unary,
            self.binary,
            self.binary,
            self.reshape,
            self.transpose,
        ]
        for _ in range(rng.integers(1, 10)):
            self.values.append(self.pick(steps)(self.pick(self.values[-2:])))
        self.graph.output(self.values[-1], *(self.pick(self.values) for _ in range(rng.integers(0, 3))))

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def input(self, shape):
        self.inputs.append(self.graph.input(f"x{len(self.inputs)}", shape, self.dtype))
        return self.inputs[-1]

    def operand(self, shape, scale=1.0):
        is_constant = all(isinstance(size, int) for size in shape) and (scale != 1 or self.rng.integers(2))
        return random(self.rng, shape, self.dtype, scale) if is_constant else self.input(shape)

    def linear(self, x):
        if not x.shape or not isinstance(k := x.shape[-1], int):
            return self.unary(x)
        n = self.pick([1, 4, 12, 32, 70])
        w = self.pick([lambda: self.operand((n, k), k**-0.5), lambda: self.input((n, k)) * k**-0.5])()
        return ops.linear(x, w, self.pick([None, self.operand((n,))]))

    def gated(self, x):
        a, b = self.linear(x), self.linear(x)
        self.values += [a, b]
        return ops.silu(a) * b if a.shape == b.shape else a

    def matmul(self, x):
        if len(x.shape) < 2:
            return self.unary(x)
        batch = [self.pick([size, size, 1]) for size in x.shape[self.rng.integers(len(x.shape) - 1) : -2]]
        shape = *batch, x.shape[-1], self.pick([1, 5, 20, *(size for size in x.shape if size in ("M", "S"))])
        order = self.rng.permutation(len(shape))
        return x @ ops.transpose(self.operand(tuple(shape[axis] for axis in order)), np.argsort(order)) * 0.2

    def unary(self, x):
        return self.pick(UNARY)(x)

    def binary(self, x):
        shape = tuple(self.pick([size, size, 1]) for size in x.shape[self.rng.integers(len(x.shape) + 1) :])
        twins = [value for value in self.values if value.shape == x.shape]
        return self.pick(BINARY)(
            x, self.pick(twins) if self.rng.integers(3) == 0 else ops.cast(self.operand(shape), self.dtype)
        )

    def reshape(self, x):
        shapes = [(-1,), (*x.shape, 1), x.shape[::-1], (-1, *x.shape[-1:])]
        if x.shape and isinstance(x.shape[-1], int) and x.shape[-1] % 2 == 0:
            shapes += [(*x.shape[:-1], 2, -1), (-1, x.shape[-1] // 2)] * 2
        return ops.reshape(x, self.pick([shape for shape in shapes if len(shape) < 6]))

    def transpose(self, x):
        return ops.transpose(x, self.rng.permutation(len(x.shape)))

    def arrays(self, **sizes):
        def concrete(size):
            return int(np.prod([sizes.get(term) if term in sizes else int(term) for term in str(size).split("*")]))

        return [random(self.rng, tuple(map(concrete, x.shape)), self.dtype) for x in self.inputs]


@given(st.data(), st.sampled_from(["f32", "f32", "bf16", "f16"]), seeds)
def test_a_random_graph_agrees_with_the_reference(target, data, dtype, seed):
    case = RandomGraph(np.random.default_rng(seed), dtype)
    layer = compile_for(case.graph, target, blocking=data.draw(st.none() | blockings(target, "f32", dtype)))
    for sizes in {"M": 0, "B": 2, "S": 0}, {"M": 1, "B": 1, "S": 1}, {"M": 23, "B": 3, "S": 19}:
        arrays = case.arrays(**sizes)
        actual, expected = layer(*arrays), gemmc.reference(case.graph, *arrays)
        pairs = zip(actual, expected, strict=True) if isinstance(expected, tuple) else [(actual, expected)]
        for got, wanted in pairs:
            assert_close(got, wanted)
