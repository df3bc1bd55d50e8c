"""A converted module's compiled kernels, and the only copy of its weights."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np
import torch

from ..arrays import Array
from ..dtypes import FLOATS
from ..graph import CONSTANTS
from ..layer import Layer
from ..runtime.arguments import size_of
from ..weights import QuantizedWeight
from .scheme import Weights


class Packed:
    """It never changes. The graphs of its `layers` take in the matrices in order, whole or cut into runs of rows.

    A bias is an input, so that it can stay the module's own parameter.
    """

    def __init__(
        self, matrices: Mapping[str, Weights], layers: Iterable[Layer], dtype: torch.dtype, has_bias: bool
    ) -> None:
        self.layers, self.dtype, self.has_bias, self.threads = list(layers), dtype, has_bias, torch.get_num_threads()
        self._heights = {name: each.shape[0] for name, each in matrices.items()}
        self._places = {name: each._places for name, each in matrices.items() if isinstance(each, QuantizedWeight)}

    @property
    def nbytes(self) -> int:
        return sum(size_of(each, {}) for layer in self.layers for each in layer._program.layer.with_role("constant"))

    def weights(self) -> dict[str, Weights]:
        """Read back, exactly."""
        parts, found = itertools.chain.from_iterable(map(_parts_of, self.layers)), {}
        for name, height in self._heights.items():
            first = next(parts)
            whole = _stacked([first, *itertools.islice(parts, height // len(first.matrix) - 1)])
            found[name] = _quantized(whole, self._places[name]) if name in self._places else whole.matrix
        return found

    def __deepcopy__(self, _: object) -> Self:
        return self


class _Part(NamedTuple):
    matrix: Array  # floats, or codes
    parameters: dict[str, Array]
    bits: int = 0
    group_size: int = 0


def _parts_of(layer: Layer) -> Iterator[_Part]:
    assert not isinstance(layer._outline, str)
    nodes = layer._outline.nodes
    positions = {number: at for at, number in enumerate(n for n, (op, *_) in enumerate(nodes) if op in CONSTANTS)}
    of_codes = {operand for op, _, _, operands, _ in nodes if op == "weight" for operand in operands}
    for number, (op, dtype, _, operands, described) in enumerate(nodes):
        if op == "weight":
            (codes, *arrays), (bits, group_size, *names) = (layer._original(positions[n]) for n in operands), described
            yield _Part(codes, dict(zip(names, arrays, strict=True)), bits, group_size)
        elif op == "constant" and dtype in FLOATS and number not in of_codes:
            yield _Part(layer._original(positions[number]), {})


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
    codes, parameters, bits, group_size = part
    codes, groups = (codes, None) if places is None else (codes[:, places], places // group_size)
    scale = parameters.pop("scale")
    scale = np.broadcast_to(scale, (len(scale), -(-codes.shape[1] // group_size)))
    return QuantizedWeight(codes, scale, **parameters, bits=bits, group_size=group_size, group_index=groups)
