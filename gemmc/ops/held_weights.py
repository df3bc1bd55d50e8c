"""A matrix of weights that many graphs share, with one copy in memory: the packed one, once there is one."""

from ..arrays.conversion import Array
from ..arrays.dtypes import dtype_name
from ..graph.values import Value
from ..weights.held import HeldArray
from ..weights.placed import Packing, PlacedCodes
from ..weights.quantized import QuantizedWeight
from .operands import weight_of


class HeldWeights:
    """Floats or codes of `[..., N, K]`. It takes the array over, and does not copy it."""

    def __init__(self, weights: Array | QuantizedWeight) -> None:
        self._parameters, self._places, self._group_size = dict[str, HeldArray](), None, 0
        if not isinstance(weights, QuantizedWeight):
            self._matrix = HeldArray(weights)
            return
        weights = weights._plainest()
        self._matrix, self._places, self._group_size = HeldArray(weights._codes), weights._places, weights.group_size
        self._parameters = {name: HeldArray(each) for name, each in weights._parameters.items()}

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self._matrix, *self._parameters.values()))

    @property
    def is_packed(self) -> bool:
        return self._matrix.is_packed

    @property
    def is_mapped(self) -> bool:
        """Whether its codes still lie in a file."""
        return bool(self._matrix.placed and self._matrix.placed.give_back)

    def leave_file(self, packing: Packing | None) -> None:
        """Copies its codes into memory of their own, packed that way if it is known how a layer will want them."""
        codes = self._matrix.codes()
        if packing and packing.shape == codes.shape:
            self._matrix.keep_only(PlacedCodes.in_panels(codes.packed(packing), packing, codes.encoding))
        else:
            self._matrix = HeldArray(codes.in_own_memory())

    def value(self) -> Value:
        """Returns the floats as a value of a new graph."""
        if not self._parameters:
            return held_constant(self._matrix)
        codes = held_constant(self._matrix)
        parameters = {name: held_constant(each) for name, each in self._parameters.items()}
        return weight_of(codes, parameters, self._group_size, self._places)

    def read(self) -> Array | QuantizedWeight:
        """Returns the weights, exactly as they were given. Codes stay where they lie."""
        if not self._parameters:
            return self._matrix.read()
        parameters = {name: each.read() for name, each in self._parameters.items()}
        return QuantizedWeight._of_parts(self._matrix.codes(), parameters, self._group_size, self._places)


def held_constant(held: HeldArray) -> Value:
    """Returns it as a value. Codes that are packed already say how, so that the graph can read that same copy."""
    packing = held.placed and held.placed.packing
    parameters = (held, (*(packing.encoding.layout or ()), int(packing.is_flipped))) if packing else (held,)
    return Value(held.shape, dtype_name(held.dtype), "codes" if held.encoding else "constant", _parameters=parameters)
