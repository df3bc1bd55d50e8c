"""A matrix of weights that many graphs share, with one copy in memory: the packed one, once there is one."""

import numpy as np

from ..arrays.conversion import Array
from ..arrays.dtypes import dtype_name, numpy_dtype
from ..arrays.held import HeldArray
from ..graph.values import Value
from ..weights.kinds import element_type, encoding_named
from ..weights.quantized import QuantizedWeight
from ..weights.subbytes import from_low_bits
from .operands import constant, gather


class HeldWeights:
    """`[N, K]` floats or codes. It takes the array over, and does not copy it."""

    def __init__(self, weights: Array | QuantizedWeight) -> None:
        self._parameters, self._places, self._group_size = dict[str, HeldArray](), None, 0
        if not isinstance(weights, QuantizedWeight):
            self._matrix = HeldArray.of(weights)
            return
        encoding = weights._centred_encoding()
        dtype = numpy_dtype(element_type(encoding))
        self._matrix = HeldArray(weights.shape, dtype, weights._centred_codes, weights._stored.nbytes)
        self._matrix.encoding, self._places, self._group_size = encoding.name, weights._places, weights.group_size
        self._parameters = {name: HeldArray.of(each) for name, each in weights._centred_parameters().items()}

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self._matrix, *self._parameters.values()))

    @property
    def is_packed(self) -> bool:
        return self._matrix.is_packed

    def value(self) -> Value:
        """Returns the floats as a value of a new graph."""
        if not self._parameters:
            return held_constant(self._matrix)
        operands = tuple(map(held_constant, (self._matrix, *self._parameters.values())))
        described = self._matrix.encoding, self._group_size, *self._parameters
        floats = Value(self._matrix.shape, "f32", "weight", operands, described)
        return floats if self._places is None else gather(floats, constant(self._places.astype(np.int32)))

    def read(self) -> Array | QuantizedWeight:
        """Returns the weights, exactly as they were given."""
        if not self._parameters:
            return self._matrix.read()
        encoding, size, places = self._matrix.encoding, self._group_size, self._places
        codes = from_low_bits(self._matrix.read(), encoding_named(encoding).codes)  # a packed copy has only those
        codes, groups = (codes, None) if places is None else (codes[:, places], places // size)
        parameters = {name: each.read() for name, each in self._parameters.items()}
        scale = parameters.pop("scale")
        scale = np.broadcast_to(scale, (len(scale), -(-codes.shape[1] // size)))
        return QuantizedWeight(codes, scale, **parameters, bits=encoding, group_size=size, group_index=groups)


def held_constant(held: HeldArray) -> Value:
    return Value(held.shape, dtype_name(held.dtype), "codes" if held.encoding else "constant", _parameters=(held,))
