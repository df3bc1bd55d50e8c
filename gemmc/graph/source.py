"""What a layer is compiled from: a graph, or MLIR."""

from collections.abc import Iterable
from typing import NamedTuple

from ..arrays.conversion import Array
from ..arrays.dtypes import dtype_name
from .graph import Graph
from .outline import Outline
from .values import Value


class Mlir(NamedTuple):
    """MLIR text, and the weights that were taken out of it. They are its function's last arguments."""

    text: str
    weights: tuple[Array, ...] = ()


Source = Graph | Mlir


class Weight(NamedTuple):
    data: str | bytes  # the name of a resource, or the bytes themselves
    dtype: str
    shape: tuple[int, ...]


class Lifted(NamedTuple):
    """How to make an `Mlir` of a text, whatever its resources hold. The cache keeps it."""

    text: str
    weights: tuple[Weight, ...]
    left: tuple[tuple[str, str], ...]  # resources of types that no argument has: each one's name, and its spelling


def key_of(source: Source) -> Outline | tuple[str, str]:
    """Returns what identifies it in a cache. The values of its constants are left out."""
    return source._outline() if isinstance(source, Graph) else (source.text, _describe(source.weights))


def constants_of(source: Source) -> list[Value]:
    """Returns the constants that are passed to the compiled code."""
    return source._constants() if isinstance(source, Graph) else _as_values(source.weights)


def _describe(arrays: Iterable[Array]) -> str:
    return " ".join(f"{array.dtype}{array.shape}" for array in arrays)


def _as_values(arrays: Iterable[Array]) -> list[Value]:
    return [Value(array.shape, dtype_name(array.dtype), "constant", _parameters=(array,)) for array in arrays]
