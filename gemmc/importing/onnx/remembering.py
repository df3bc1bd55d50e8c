"""Keeps a file's graph in the cache, with the places of its weights, so that a warm start needs no `onnx` package.

Importing that takes longer than all the rest.
"""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...arrays.conversion import Array
from ...graph.graph import Graph, load_graph
from ...graph.values import constant_array
from ...storage.cache import look_up, store

_LEAST_LOCATED = 4 << 10  # bytes; smaller constants are copied into the cache
_MOST_COPIED = 64 << 20


class Imported(NamedTuple):
    graph: Graph
    unused_patterns: list[str]
    weights: list[Array] | None = None  # in the file's order; None if some are in another file


def remembered(content: bytes, options: object, build: Callable[[], Imported]) -> Imported:
    key = "from_onnx", hashlib.sha256(content).digest(), options
    if (found := look_up(key)) is not None:
        state, places, unused = found
        for position, (start, dtype, shape) in places.items():
            bits = np.frombuffer(content, dtype, np.prod(shape), start).reshape(shape)
            state["constants"][position] = state["constants"][position][0], bits
        return Imported(load_graph(state), unused)
    imported = build()
    if imported.weights is not None:
        starts, state, places = _starts_of(imported.weights, content), imported.graph.__getstate__(), dict[int, Any]()
        for position, (value, (name, bits)) in enumerate(
            zip(imported.graph._constants(), state["constants"], strict=True)
        ):
            if value._op == "constant" and (start := starts.get(id(constant_array(value)))) is not None:
                places[position], state["constants"][position] = (start, bits.dtype.str, bits.shape), (name, None)
        if sum(bits.nbytes for _, bits in state["constants"] if bits is not None) <= _MOST_COPIED:
            store(key, (state, places, imported.unused_patterns))
    return imported


def _starts_of(weights: list[Array], content: bytes) -> dict[int, int]:
    """Finds the arrays that the file holds byte for byte."""
    starts, end = {}, 0
    for array in (each for each in weights if each.nbytes >= _LEAST_LOCATED):
        bits = array.tobytes()
        if (start := content.find(bits[:_LEAST_LOCATED], end)) < 0:
            break  # it is stored in another way, and so most likely are the rest
        if content.startswith(bits, start):
            starts[id(array)], end = start, start + len(bits)
    return starts
