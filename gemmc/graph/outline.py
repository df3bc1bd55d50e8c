"""A graph as flat, plain data, apart from its constants. It is the cache's key, and the body of a pickle."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..arrays.conversion import Array
from ..arrays.dtypes import dtype_name
from ..passes.core.signature import SIZE
from ..storage.stored import FORMAT, State, load_array, reading, store_array
from ..weights import subbytes
from ..weights.kinds import encoding_named
from ..weights.placed import PlacedCodes
from .values import CONSTANTS, Value, as_shape, encoding_name, spelled

# op, dtype, shape, operands, parameters
OutlineNode = tuple[str, str, tuple[int | str, ...], tuple[int, ...], tuple[Any, ...]]


class Outline(NamedTuple):
    nodes: list[OutlineNode]
    outputs: list[int]


def outline_of(values: Iterable[Value], outputs: Iterable[Value]) -> Outline:
    numbers = {value: number for number, value in enumerate(values)}

    def node(value: Value) -> OutlineNode:
        shape = tuple(map(spelled, value.shape))
        parameters = value._parameters
        if value._op in CONSTANTS:
            parameters = (encoding_name(value), *parameters[1:]) if value._op == "codes" else ()
        return value._op, value.dtype, shape, tuple(map(numbers.__getitem__, value._operands)), parameters

    return Outline(list(map(node, numbers)), list(map(numbers.__getitem__, outputs)))


def store_graph(outline: Outline, constants: Iterable[Array]) -> State:
    """Returns the state that a pickle holds for a graph. Codes are packed to as many bits as their encoding has."""
    encodings = (parameters for op, *_, parameters in outline.nodes if op in CONSTANTS)
    arrays = (
        subbytes.pack(array, encoding_named(name[0]).codes) if name else array
        for name, array in zip(encodings, constants, strict=True)
    )
    return {"format": FORMAT, **outline._asdict(), "constants": list(map(store_array, arrays))}


def load_values(state: State, add_input: Callable[..., Value], set_outputs: Callable[..., None]) -> None:
    """Rebuilds the values of a stored graph, through a new graph's `input` and `output`."""
    values: list[Value] = []
    with reading(state, "the pickled graph"):
        constants = state["constants"][::-1]
        for op, dtype, shape, operands, parameters in state["nodes"]:
            if op == "input":
                values.append(add_input(parameters[0], as_shape(shape), dtype if dtype == SIZE else dtype_name(dtype)))
                continue
            if state["format"] == 1 and op in ("codes", "weight"):  # it has the bits in place of the encoding's name
                of_codes = dtype if op == "codes" else values[operands[0]].dtype
                parameters = "s4" if parameters[0] == 4 else of_codes, *parameters[1:]
            if op == "rows":  # some rows of each matrix, from before there were slices
                op, parameters = "slice", ((*[0] * (len(shape) - 2), *parameters, 0), (1,) * len(shape))
            if op in CONSTANTS:
                parameters = (_constant(load_array(constants.pop()), dtype, shape, *parameters[:1]),)
            values.append(Value(as_shape(shape), dtype, op, tuple(map(values.__getitem__, operands)), parameters))
        if state["outputs"]:
            set_outputs(*map(values.__getitem__, state["outputs"]))


def _constant(array: Array, dtype: str, shape: tuple[int, ...], encoding: str | None = None) -> Array | PlacedCodes:
    if encoding is not None:
        array = subbytes.unpack(array, encoding_named(encoding).codes, shape[-1])
    if (dtype_name(array.dtype), array.shape) != (dtype, shape):
        raise ValueError("a constant does not have the dtype and shape of its value")
    return array if encoding is None else PlacedCodes.of(array, encoding_named(encoding))
