"""A graph evaluated by plain NumPy in float64. It shares no arithmetic with the compiler."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays.conversion import Array
from ..arrays.dtypes import FLOATS, numpy_dtype
from ..graph.graph import Graph
from ..graph.paths import refuse_path
from ..graph.values import Value, constant_array, sizes_in
from ..ops.convolutions import require_room
from ..ops.operators import COMPARISONS
from ..passes.core.errors import Error
from ..passes.core.geometry import Slide
from ..passes.core.signature import SIZE, Argument
from ..passes.core.sizes import spell
from ..passes.machine.encodings import ENCODINGS
from ..passes.machine.formats import FORMATS, FP8_MAX
from ..runtime.arguments import bind_inputs, concrete_shape
from ..weights.parameters import by_element, multiplied_out
from .reference_axes import OVER_AXES, attention, places_of


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _dequantize(codes: Array, scale: Array, zero_point: Any = 0, offset: Any = 0) -> Any:
    return (codes - zero_point) * scale + offset


def _quantize(dtype: str, y: Array, scale: Array, zero_point: Any = 0) -> Any:
    """Rounds y to codes of that dtype. It divides in f32, since that decides which way a near tie goes."""
    if dtype == "fp8":
        return np.clip(y / scale, -FP8_MAX, FP8_MAX).astype(numpy_dtype(dtype))
    return np.clip(np.rint(np.nan_to_num(y / scale)) + zero_point, FORMATS[dtype].low, FORMATS[dtype].high)


def _on_the_fly(x: Array, mode: str) -> Any:
    """Quantizes x to int8 and back, as the integer product sees it. The codes are chosen in f32."""
    most, zero_point, k = np.float32(2.0**126), np.zeros(()), x.shape[-1]
    if mode == "int8-block":
        reach = np.maximum.reduceat(np.abs(x), np.arange(0, k, 32), axis=-1).repeat(32, axis=-1)[..., :k]
        multiplier = np.minimum(127 / reach, most)
    else:
        above, below = (np.abs(each.max(axis=-1, keepdims=True, initial=0)) for each in (x, -x))
        multiplier = np.minimum(127.5 / (above / 2 + below / 2), most)
        up, down = above * multiplier, below * multiplier
        zero_point = np.where(multiplier == most, 0, np.rint(np.where(up - down > 1, down - 128, 127 - up)))
    steps = (x * multiplier).astype(np.float64)
    codes = np.clip(np.trunc(steps + np.copysign(0.5, steps)) + zero_point, -128, 127)
    return _dequantize(codes, 1 / multiplier, zero_point)


def _convolve(op: str, x: Array, w: Array, slides: list[Slide]) -> Array:
    """Computes a convolution tap by tap. The image is padded, or the result of a transposed one is cut."""
    (batch, *sizes, _), (groups, filters, *taps, channels) = x.shape, w.shape
    result: list[Any] = [
        (s.windows if op == "conv" else s.covered)(size) for s, size in zip(slides, sizes, strict=True)
    ]
    require_room(op, sizes, result, slides)
    inner, counts = (sizes, result) if op == "conv" else (result, sizes)
    x, whole = (
        x.reshape(batch, *sizes, groups, channels),
        [s.before + n + max(s.after, 0) for s, n in zip(slides, inner, strict=True)],
    )
    middle = slice(None), *(slice(each.before, each.before + size) for each, size in zip(slides, inner, strict=True))
    if op == "conv":
        padded, y = np.zeros((batch, *whole, groups, channels)), np.zeros((batch, *result, groups, filters))
        padded[middle] = x
    else:
        y = (padded := np.zeros((batch, *whole, groups, filters)))[middle]
    for tap in np.ndindex(*taps):
        reached = padded[:, *(slice(t * s.dilation, None, s.stride) for t, s in zip(tap, slides, strict=True))]
        reached = reached[:, *map(slice, counts)]
        source, sums = (reached, y) if op == "conv" else (x, reached)
        sums += np.einsum("...gc,gfc->...gf", source, w[:, :, *tap], optimize=True)
    return y.reshape(batch, *result, groups * filters)


def _by_choices(x: Array, stack: Array, choices: Array) -> Array:
    if ((choices < 0) | (choices >= len(stack))).any():
        raise Error(f"a choice of 'experts' is outside its stack of {len(stack)}")
    x = np.broadcast_to(x if x.ndim > choices.ndim else x[..., None, :], (*choices.shape, x.shape[-1]))
    y = np.empty((*choices.shape, stack.shape[1]))
    for expert, matrix in enumerate(stack):
        y[choices == expert] = x[choices == expert] @ matrix.T
    return y


def _lstm(projected: Array, h: Array, c: Array, w_hh: Array, dtype: str, reverse: bool) -> tuple[Array, Array, Array]:
    def rounded(x: Array) -> Array:
        return x.astype(np.float32).astype(numpy_dtype(dtype)).astype(np.float64)

    y, h = np.empty((len(projected), *h.shape)), rounded(h)
    for time in range(len(y))[:: -1 if reverse else 1]:
        entering, forgetting, cell, leaving = np.split(projected[time] + h @ w_hh.T, 4, axis=1)
        c = _sigmoid(forgetting) * c + _sigmoid(entering) * np.tanh(cell)
        y[time] = h = rounded(_sigmoid(leaving) * np.tanh(c))
    return y, h, c


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "bias": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "quotient": lambda a, b: np.sign(a) * np.sign(b) * (abs(a) // abs(b)),
    "broadcast": lambda x: x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "hardsigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "clamp": np.clip,
    "dequantize": _dequantize,
    "transpose": np.transpose,
    "channels_first": np.transpose,
    **{name: getattr(np, name) for name in ("exp", "log", "sqrt", "sin", "cos", "abs", "power", "maximum", "minimum")},
    **{
        name: getattr(np, name)
        for name in ("floor", "ceil", "rint", "where", "logical_and", "logical_or", "logical_not")
    },
    **OVER_AXES,
    "gather": lambda x, order: x[..., order.astype(np.intp)],
}


def reference(graph: Graph, /, *inputs: Any, **named: Any) -> Any:
    """Returns what `compile(graph)(*inputs)` should give, up to the order of summation. It updates any cache."""
    refuse_path(graph, "reference takes a gemmc.Graph", "build the graph, since there is no reference for MLIR")
    if not isinstance(graph, Graph):
        raise Error(f"reference takes a gemmc.Graph, not {type(graph).__name__}")
    try:
        return _evaluate(graph, inputs, named)
    except MemoryError as error:
        raise Error(f"there is not enough memory for the reference: {error}") from None


def _widened(array: Array, value: Value) -> Array:
    """Returns the array in float64 or, for a value of s64, which that cannot hold, in int64."""
    return array.astype(np.int64 if value.dtype == "s64" else np.float64, copy=False)


def _evaluate(graph: Graph, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
    schedule = graph._schedule()
    expected = [
        Argument(name, "input", x.dtype, x.shape, is_updated=bool(x._updates)) for name, x in graph._inputs.items()
    ]
    arrays, sizes = bind_inputs(expected, inputs, named)
    given = {value: array for value, array in zip(graph._inputs.values(), arrays, strict=True) if value.dtype != SIZE}
    exact = {value: _widened(array.copy(), value) for value, array in given.items()}
    last: dict[Value, list[Array]] = {}  # the h and c of each LSTM

    def rounded(value: Value, dtype: str | None = None) -> Array:
        dtype = dtype or value.dtype
        if dtype in ("u8", "s8", "s32", "s64", "bool"):
            whole = (
                exact[value]
                if dtype == "bool" or value.dtype == "s64"
                else np.nan_to_num(exact[value]).clip(-(2.0**63), 2.0**63 - 2.0**39)
            )
            return (whole if dtype == "bool" else whole.astype(np.int64)).astype(numpy_dtype(dtype), order="C")
        return exact[value].astype(np.float32).astype(numpy_dtype(dtype), order="C")

    with np.errstate(all="ignore"):
        for value in schedule:
            shape, starts = concrete_shape(value.shape, sizes), concrete_shape(sizes_in(value), sizes)
            if value._op in ("slice", "arange") and min(shape, default=0) < 0:
                raise Error(f"{value._op} would have the shape {spell(shape)}")
            match value._op, value._operands:
                case "input", _:
                    continue
                case "number", _:
                    result = value._parameters[0]
                case (("constant" | "codes"), _):
                    result = constant_array(value)
                case "weight", (codes, *operands):
                    encoding, group_size, *names = value._parameters
                    table = ENCODINGS[encoding].table
                    numbers = np.array(table)[exact[codes].astype(np.intp)] if table else exact[codes]
                    parameters = multiplied_out(dict(zip(names, map(exact.__getitem__, operands), strict=True)))
                    spread = {name: by_element(each, group_size, shape[-1]) for name, each in parameters.items()}
                    result = _dequantize(numbers, **spread)
                case "quantize", operands:
                    result = _quantize(value.dtype, *(exact[each].astype(np.float32) for each in operands))
                case "on_the_fly", (x,):
                    result = _on_the_fly(rounded(x).astype(np.float32), *value._parameters)
                case "linear", (x, w):
                    result = rounded(x).astype(np.float64) @ rounded(w).astype(np.float64).mT
                case "experts", (x, w, choices):
                    result = _by_choices(rounded(x).astype(np.float64), rounded(w).astype(np.float64), rounded(choices))
                case "matmul", (a, b):
                    result = rounded(a).astype(np.float64) @ rounded(b).astype(np.float64)
                case (("conv" | "conv_transpose"), operands):
                    image, kernel = (rounded(each).astype(np.float64) for each in operands)
                    result = _convolve(value._op, image, kernel, [Slide(*each) for each in value._parameters])
                case "lstm", (projected, h0, c0, *weights):
                    w_hh = np.concatenate([rounded(each) for each in weights[:4]]).astype(np.float64)
                    w_hh = w_hh[:, np.argsort(exact[weights[4]])] if weights[4:] else w_hh
                    result, *last[value] = _lstm(
                        exact[projected], exact[h0], exact[c0], w_hh, value.dtype, *value._parameters
                    )
                case (("last_h" | "last_c"), (lstm,)):
                    result = last[lstm][value._op == "last_c"]
                case "size", _:
                    [result] = starts
                case "arange", _:
                    result = np.arange(*shape) + starts[0]
                case "slice", (x,):
                    result = exact[x][places_of(starts, shape, value._parameters[1], exact[x].shape, "a slice")]
                case "update_cache", (cache, new):
                    result, what = exact[cache].copy(), f"the write to {cache._parameters[0]!r}"
                    result[places_of(starts, exact[new].shape, [1] * len(shape), shape, what)] = rounded(
                        new, cache.dtype
                    )
                case "concatenate", pieces:
                    result = np.concatenate([exact[each] for each in pieces], *value._parameters)
                case "attention", (q, k, v, *added):
                    queries, keys, values = (rounded(each).astype(np.float64) for each in (q, k, v))
                    masks = [
                        np.where(exact[each], 0, -np.inf) if each.dtype == "bool" else exact[each] for each in added
                    ]
                    result = attention(queries, keys, values, masks, *value._parameters)
                case op, operands if op in COMPARISONS:
                    are_whole = all(each.dtype not in (*FLOATS, "fp8") for each in operands)
                    result = getattr(np, op)(*(rounded(each, "s64" if are_whole else "f32") for each in operands))
                case "cast", (x,):
                    result = rounded(x, value.dtype)
                case "reshape", (x,):
                    result = exact[x].reshape(shape)
                case op, operands:
                    result = _FUNCTIONS[op](
                        *(_widened(exact[each], value if value.dtype == "s64" else each) for each in operands),
                        *value._parameters,
                    )
            exact[value] = _widened(np.broadcast_to(result, shape), value)
        outputs = tuple(rounded(value) for value in graph._outputs)
        for cache, array in given.items():
            for update in cache._updates:
                array[...] = rounded(update)
    return outputs if len(outputs) > 1 else outputs[0]
