"""A graph as flat, plain data, apart from its constants. It is the cache's key, and the body of a pickle."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ..arrays.conversion import Array
from ..arrays.dtypes import dtype_name
from ..storage.stored import FORMAT, State, load_array, reading, store_array
from ..weights import nibbles
from ..weights.quantized import QuantizedWeight
from .values import CONSTANTS, Graph, Value, as_shape

Node = tuple[
    str, str, tuple[int | str, ...], tuple[int, ...], tuple[Any, ...]
]  # op, dtype, shape, operands, parameters


class Outline(NamedTuple):
    nodes: list[Node]
    outputs: list[int]


def outline_of(graph: Graph) -> Outline:
    numbers = {value: number for number, value in enumerate(graph._values())}

    def node(value: Value) -> Node:
        shape = tuple(size if isinstance(size, int) else str(size) for size in value.shape)
        parameters = value._parameters
        if value._op in CONSTANTS:
            parameters = (parameters[0].bits,) if value._op == "codes" else ()
        return value._op, value.dtype, shape, tuple(map(numbers.__getitem__, value._operands)), parameters

    return Outline(list(map(node, numbers)), list(map(numbers.__getitem__, graph._outputs)))


def store_graph(outline: Outline, constants: Iterable[Array]) -> State:
    bits = (parameters for op, *_, parameters in outline.nodes if op in CONSTANTS)
    arrays = (nibbles.pack(array) if each == (4,) else array for each, array in zip(bits, constants, strict=True))
    return {"format": FORMAT, **outline._asdict(), "constants": list(map(store_array, arrays))}


def load_graph(state: State) -> Graph:
    graph, values = Graph(), []
    with reading(state, "the pickled graph"):
        constants = state["constants"][::-1]
        for op, dtype, shape, operands, parameters in state["nodes"]:
            if op == "input":
                values.append(graph.input(parameters[0], shape, dtype))
                continue
            if op in CONSTANTS:
                parameters = (_constant(load_array(constants.pop()), dtype, shape, *parameters),)
            values.append(Value(as_shape(shape), dtype, op, tuple(map(values.__getitem__, operands)), parameters))
        if state["outputs"]:
            graph.output(*map(values.__getitem__, state["outputs"]))
    return graph


def _constant(array: Array, dtype: str, shape: tuple[int, ...], bits: int | None = None) -> Array | QuantizedWeight:
    if bits == 4:
        array = nibbles.unpack(array, signed=True)[:, : shape[1]]
    if (dtype_name(array.dtype), array.shape) != (dtype, shape):
        raise ValueError("a constant does not have the dtype and shape of its value")
    return array if bits is None else QuantizedWeight(array, 1, bits=bits)
