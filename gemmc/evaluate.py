"""A graph evaluated by plain NumPy in float64. It shares no arithmetic with the compiler."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .arrays import Array
from .dtypes import numpy_dtype
from .graph import Graph, Value
from .passes.support.errors import Error
from .passes.support.signature import Argument
from .runtime.arguments import bind_inputs, concrete_shape


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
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
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "hardsigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "clamp": np.clip,
    "transpose": np.transpose,
}


def reference(graph: Graph, /, *inputs: Any, **named: Any) -> Any:
    """What `compile(graph)(*inputs)` should give, up to the order of summation."""
    if not isinstance(graph, Graph):
        raise Error(f"reference takes a gemmc.Graph, not {type(graph).__name__}")
    try:
        return _evaluate(graph, inputs, named)
    except MemoryError as error:
        raise Error(f"there is not enough memory for the reference: {error}") from None


def _evaluate(graph: Graph, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
    schedule = graph._schedule()
    expected = [Argument(name, "input", value.dtype, value.shape) for name, value in graph._inputs.items()]
    arrays, sizes = bind_inputs(expected, inputs, named)
    exact: dict[Value, Array] = dict(zip(graph._inputs.values(), (a.astype(np.float64) for a in arrays), strict=True))

    def rounded(value: Value, dtype: str | None = None) -> Array:
        return exact[value].astype(np.float32).astype(numpy_dtype(dtype or value.dtype), order="C")

    with np.errstate(all="ignore"):
        for value in schedule:
            match value._op, value._operands:
                case "input", _:
                    continue
                case (("constant" | "number"), _):
                    result = value._parameters[0]
                case "linear", (x, w):
                    result = rounded(x).astype(np.float64) @ rounded(w).astype(np.float64).T
                case "cast", (x,):
                    result = rounded(x, value.dtype)
                case "reshape", (x,):
                    result = exact[x].reshape(concrete_shape(value.shape, sizes))
                case op, operands:
                    result = _ELEMENTWISE[op](*(exact[operand] for operand in operands), *value._parameters)
            exact[value] = np.asarray(result).astype(np.float64)
        outputs = tuple(rounded(value) for value in graph._outputs)
    return outputs if len(outputs) > 1 else outputs[0]
