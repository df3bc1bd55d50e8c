"""A converted module's compiled kernels, and the only copy of its weights."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ..arrays.conversion import Array
from ..arrays.dtypes import FLOATS
from ..driver.layer import Layer
from ..graph.values import CONSTANTS
from ..runtime.arguments import size_of
from ..weights.kinds import encoding_named
from ..weights.quantized import QuantizedWeight
from ..weights.subbytes import from_low_bits
from .precision import Weights


class PackedWeights:
    """Compiled layers, and the matrices that they hold packed. It never changes.

    The graphs of its `layers` take in the matrices in order, whole or cut into runs of rows. A bias is an input, so
    that it can stay the module's own parameter.
    """

    def __init__(self, matrices: Mapping[str, Weights], layers: Iterable[Layer]) -> None:
        self.layers, self.threads = list(layers), torch.get_num_threads()
        self._heights = {name: each.shape[0] for name, each in matrices.items()}
        self._places = {name: each._places for name, each in matrices.items() if isinstance(each, QuantizedWeight)}
        self._sizes = {name: each.nbytes for name, each in matrices.items()}

    @property
    def nbytes(self) -> int:
        return sum(size_of(each, {}) for layer in self.layers for each in layer._program.layer.with_role("constant"))

    def share_of(self, name: str) -> int:
        """Returns that matrix's share of `nbytes`."""
        return self.nbytes * self._sizes[name] // sum(self._sizes.values())

    def matrix(self, name: str) -> Weights:
        """Reads a matrix back, exactly, from the layers' packed constants."""
        parts, reads = itertools.chain.from_iterable(map(_parts_of, self.layers)), {}
        for each, height in self._heights.items():
            rows, first = next(parts)
            reads[each] = [first, *(read for _, read in itertools.islice(parts, height // rows - 1))]
        whole = _stacked([read() for read in reads[name]])
        return _quantized(whole, self._places[name]) if name in self._places else whole.matrix


class _Part(NamedTuple):
    matrix: Array  # floats, or codes
    parameters: dict[str, Array]
    encoding: str
    group_size: int


def _parts_of(layer: Layer) -> Iterator[tuple[int, Callable[[], _Part]]]:
    """Yields, for each matrix in the layer's graph, its number of rows and a function that reads it."""
    assert not isinstance(layer._outline, str)
    nodes = layer._outline.nodes
    positions = {number: at for at, number in enumerate(n for n, (op, *_) in enumerate(nodes) if op in CONSTANTS)}
    of_codes = {operand for op, _, _, operands, _ in nodes if op == "weight" for operand in operands}

    def read(numbers: Sequence[int], encoding: str = "", group_size: int = 0, *names: str) -> _Part:
        matrix, *arrays = (layer._original(positions[number]) for number in numbers)
        return _Part(matrix, dict(zip(names, arrays, strict=True)), encoding, group_size)

    for number, (op, dtype, shape, operands, described) in enumerate(nodes):
        if op == "weight":
            yield int(shape[0]), partial(read, operands, *described)
        elif op == "constant" and dtype in FLOATS and number not in of_codes:
            yield int(shape[0]), partial(read, [number])


def _stacked(parts: list[_Part]) -> _Part:
    first = parts[0]
    if len(parts) == 1:
        return first
    parameters = {
        name: np.concatenate([part.parameters[name] for part in parts]) if len(each) == len(first.matrix) else each
        for name, each in first.parameters.items()
    }
    return first._replace(matrix=np.concatenate([part.matrix for part in parts]), parameters=parameters)


def _quantized(part: _Part, places: Array | None) -> QuantizedWeight:
    codes, parameters, encoding, group_size = part
    codes = from_low_bits(codes, encoding_named(encoding).codes)  # a packed copy gives back only those
    codes, groups = (codes, None) if places is None else (codes[:, places], places // group_size)
    scale = parameters.pop("scale")
    scale = np.broadcast_to(scale, (len(scale), -(-codes.shape[1] // group_size)))
    return QuantizedWeight(codes, scale, **parameters, bits=encoding, group_size=group_size, group_index=groups)
