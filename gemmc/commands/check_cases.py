"""The graphs that `gemmc check` sets beside the reference: one for each scheme, and a few that hold every op."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import Graph, QuantizedWeight, Value, ops, quantize_weight
from ..arrays.conversion import Array
from ..arrays.dtypes import FLOATS, numpy_dtype
from ..files.contents import Mapped
from ..files.gguf_blocks import BLOCKS
from ..weights.kinds import bits_of, default_group_size, schemes, schemes_for_quantized_activations
from .timed_linear import TimedLinear, random_array

ROWS = 1, 5, 131  # one token, part of a register tile, and enough to decode whole panels
_N, _K = 200, 512


class Case(NamedTuple):
    name: str
    build: Callable[[], tuple[Graph, Callable[[int], Sequence[Any]]]]  # a graph, and its inputs for so many rows


def cases(dtype: str) -> Iterator[Case]:
    """`dtype` is that of the activations, where a case does not name one."""
    for each in FLOATS:
        yield Case(each, partial(_linear, each, partial(_floats, _N, _K, dtype=each)))
    for name, encoding in schemes().items():
        rounded = partial(_rounded, bits_of(encoding), default_group_size(name))
        for each in dict.fromkeys((dtype, "bf16") if encoding.bits in (4, 8) and not encoding.table else (dtype,)):
            yield Case(f"{name} weights, {each}", partial(_linear, each, rounded))
        for activations in ("int8", "int8-block") if name in schemes_for_quantized_activations() else ():
            yield Case(f"{name} weights, {activations}", partial(_linear, dtype, rounded, activations))
    yield Case("static int8", partial(_linear, "u8", partial(_rounded, 8, None)))
    for kind, size in ("Q4_K", 144), ("Q6_K", 210):
        yield Case(f"{kind} weights, int8-block", partial(_linear, dtype, partial(_blocks, kind, size), "int8-block"))
    for group in _OPS:
        yield Case(group.__name__.strip("_").replace("_", " "), partial(_of_ops, group, dtype))
    yield Case("caches", partial(_caches, dtype))


def _floats(*shape: int, dtype: str = "f32", seed: int = 1) -> Array:
    return random_array(shape, numpy_dtype(dtype), shape[-1] ** -0.5, seed)


def _rounded(bits: int | str, group: int | None) -> QuantizedWeight:
    return quantize_weight(_floats(_N, _K), bits, group)


def _blocks(kind: str, size: int) -> QuantizedWeight:
    blocks = np.random.default_rng(0).integers(0, 256, (_N, _K // 256, size), np.uint8)
    for high_byte in (1, 3, size - 1):  # of wherever a type has its f16 scales
        blocks[..., high_byte] = 0x10
    return BLOCKS[kind].weights(Mapped(blocks, lambda: None))


def _linear(
    dtype: str, weights: Callable[[], Array | QuantizedWeight], activations: str | None = None
) -> tuple[Graph, Callable[[int], Sequence[Any]]]:
    def x(rows: int) -> Array:
        return random_array((rows, _K), numpy_dtype(dtype))

    return TimedLinear(x(1), weights(), _floats(_N), activations).graph(), lambda rows: [x(rows)]


def _caches(dtype: str) -> tuple[Graph, Callable[[int], Sequence[Any]]]:
    graph, room = Graph(), (1, max(ROWS) + 7, 64)
    x, cache = graph.input("x", (1, "M", 64), dtype), graph.input("cache", room, dtype)
    graph.output(ops.sum(ops.abs(ops.update_cache(cache, x, 7)), 1))
    return graph, lambda rows: [_floats(1, rows, 64, dtype=dtype), _floats(*room, dtype=dtype, seed=2)]


_Ops = Callable[[Value, Callable[..., Array]], Sequence[Value]]  # takes [M, 64], and makes weights in its dtype


def _of_ops(group: _Ops, dtype: str) -> tuple[Graph, Callable[[int], Sequence[Any]]]:
    graph = Graph()
    graph.output(*group(graph.input("x", ("M", 64), dtype), partial(_floats, dtype=dtype)))
    return graph, lambda rows: [random_array((rows, 64), numpy_dtype(dtype))]


def _activations(x: Value, weights: Callable[..., Array]) -> Sequence[Value]:
    smooth = ops.relu, ops.gelu, ops.silu, ops.sigmoid, ops.tanh, ops.hardswish, ops.hardsigmoid, ops.leaky_relu
    y = ops.linear(x, weights(40, 64))
    return [function(y) for function in smooth]


def _arithmetic(x: Value, _: object) -> Sequence[Value]:
    positive, whole = ops.abs(x) + 1, (function(x) for function in (ops.floor, ops.ceil, ops.rint))
    chosen = ops.where(x > 0, ops.maximum(x, 0.5), ops.minimum(ops.clamp(x, -1), -0.5))
    roots = (function(positive) for function in (ops.log, ops.sqrt, ops.rsqrt))
    codes = ops.dequantize(ops.quantize(x, 1 / 16, 3, "s8"), 1 / 16, 3)
    return [*whole, *roots, chosen, ops.exp(x), ops.erf(x), codes, ops.cast(ops.cast(x, "bf16"), "f32")]


def _rotations(x: Value, _: object) -> Sequence[Value]:
    return [ops.sin(x), ops.cos(x)]


def _reductions_and_norms(x: Value, weights: Callable[..., Array]) -> Sequence[Value]:
    reduced = (function(ops.abs(x), 1) for function in (ops.sum, ops.mean, ops.max, ops.min))
    norms = ops.layer_norm(x, weights(64), weights(64)), ops.rms_norm(x, weights(64))
    return [*reduced, *norms, ops.softmax(x), ops.log_softmax(x)]


def _views_and_batches(x: Value, _: object) -> Sequence[Value]:
    heads = ops.transpose(ops.reshape(x, (-1, 4, 16)), (1, 0, 2))
    joined = ops.concatenate([x[:, ::2], ops.broadcast_to(x[:, :1], (x.shape[0], 8))], 1)
    return [ops.matmul(heads, ops.transpose(heads, (0, 2, 1))), joined]


def _attention(x: Value, _: object) -> Sequence[Value]:
    q = ops.transpose(ops.reshape(x, (1, -1, 4, 16)), (0, 2, 1, 3))
    return [ops.attention(q, q[:, :2], q[:, 2:], causal=True)]


def _tables(x: Value, weights: Callable[..., Array]) -> Sequence[Value]:
    return [ops.take(weights(max(ROWS), 64), ops.arange(x.shape[0])) + x]


def _convolutions(x: Value, weights: Callable[..., Array]) -> Sequence[Value]:
    image = ops.reshape(x, (-1, 4, 4, 4))
    dense, depthwise = ops.conv(image, weights(24, 4, 3, 3), padding=1), ops.conv(image, weights(4, 1, 3, 3), groups=4)
    pooled = ops.max_pool(image, (2, 2)), ops.avg_pool(image, (2, 2))
    return [dense, depthwise, ops.conv_transpose(image, weights(4, 6, 2, 2), stride=2), *pooled]


def _lstm(x: Value, weights: Callable[..., Array]) -> Sequence[Value]:
    steps, state = ops.transpose(ops.reshape(x, (-1, 4, 16)), (1, 0, 2)), x[:, :8]
    return ops.lstm(steps, state, state, weights(32, 16), weights(32, 8, seed=2))


def _experts(x: Value, weights: Callable[..., Array]) -> Sequence[Value]:
    choices = ops.cast(x[:, :2] > 0, "s64") + np.array([0, 2])
    up, down, gate = weights(4, 48, 64), weights(4, 64, 48), weights(4, 48, 64, seed=2)
    return [ops.experts(x, choices, ops.softmax(x[:, 2:4]), up, down, gate), ops.chosen_linear(x, up, choices)]


_OPS: tuple[_Ops, ...] = (
    *(_activations, _arithmetic, _rotations, _reductions_and_norms, _views_and_batches),
    *(_attention, _tables, _convolutions, _lstm, _experts),
)
