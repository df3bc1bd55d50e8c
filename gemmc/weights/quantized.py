"""`QuantizedWeight`: codes, and the scales that turn them back into a matrix of weights, or a stack of them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any

import numpy as np

from ..arrays.conversion import Array, as_constant, as_reals
from ..passes.core.errors import Error, require_count
from ..passes.core.integers import ceildiv
from ..passes.core.limits import MAX_DIMENSION
from ..passes.core.sizes import check_shape, spell
from ..passes.machine.encodings import Encoding
from ..passes.machine.formats import FORMATS
from ..storage.stored import FORMAT, State, load_array, reading, store_array
from . import subbytes, tinygemm
from .kinds import encoding_named, encoding_of
from .parameters import (
    FIRST_LEVEL,
    SECOND_LEVEL,
    Parameters,
    by_element,
    check_levels,
    check_zero_point,
    fit_to_groups,
    grouped_shape,
    multiplied_out,
    narrowed,
)
from .placed import PlacedCodes

_CODE_TYPES = "int8", "uint8", "float8_e4m3fn"


class QuantizedWeight:
    """Weights stored as codes, which stand for `(codes - zero_point) * scale + offset`.

    The codes are `[N, K]`, and the parameters broadcast to `[N, groups]`. `bits` is the codes' width or the name of an
    encoding. If that has a table, as "nf4" does, the codes index it and the weights are `table[codes] * scale +
    offset`. Codes of `[..., N, K]` are a stack, and `w[i]` is one of it. `group_index` gives each of the K columns its
    group, where they are not neighbours, as in GPTQ's act-order. It copies what it is given and never changes. Codes
    take only as many bits as they have.
    """

    __module__ = "gemmc"  # which is all that a pickle names

    def __init__(
        self,
        codes: Any,
        scale: Any,
        zero_point: Any = None,
        offset: Any = None,
        bits: int | str = 8,
        group_size: int | None = None,
        *,
        group_index: Any = None,
    ) -> None:
        codes = as_constant(codes, "QuantizedWeight's codes")
        if codes.ndim < 2 or codes.dtype.name not in _CODE_TYPES:
            raise Error(
                f"QuantizedWeight's codes must be [N, K] or [..., N, K], of {' or '.join(_CODE_TYPES)}, "
                f"not {spell(codes.shape)} {codes.dtype.name}; for floats use gemmc.quantize_weight"
            )
        check_shape(codes.shape)
        encoding = encoding_of(codes, bits)
        given = dict(zip(FIRST_LEVEL, (scale, zero_point, offset), strict=True))
        reals = {
            name: as_reals(value, f"QuantizedWeight's {name}")
            for name, value in given.items()
            if value is not None or name == "scale"
        }
        self._group_size, parameters = fit_to_groups(reals, codes.shape, group_size)
        if "zero_point" in parameters:
            check_zero_point(parameters["zero_point"], encoding)
        # A GPU is quickest if offsets and their scales have the activations' type, which they are usually given in.
        in_bf16 = all(str(getattr(each, "dtype", "")).endswith("bfloat16") for each in (scale, offset))
        self._parameters = {name: narrowed(values, name, in_bf16) for name, values in parameters.items()}
        # The codes are stored sorted by group. This is where each column went, if any moved.
        self._places = None if group_index is None else _places_of(group_index, codes.shape, self._group_size)
        codes = codes if self._places is None else codes[:, np.argsort(self._places)]
        self._codes = PlacedCodes.of(codes, encoding)

    @classmethod
    def _of_parts(
        cls, codes: PlacedCodes, parameters: Parameters, group_size: int, places: Array | None = None
    ) -> QuantizedWeight:
        """Makes a weight that shares those codes, wherever they lie, and those parameters, which have their rank."""
        check_levels(parameters, codes.shape, group_size)
        self = object.__new__(cls)
        self._codes, self._parameters, self._group_size, self._places = codes, parameters, group_size, places
        return self

    def _with(self, codes: PlacedCodes, parameters: Parameters) -> QuantizedWeight:
        other = copy.copy(self)
        other._codes, other._parameters = codes, parameters
        return other

    def __copy__(self) -> QuantizedWeight:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    @property
    def _encoding(self) -> Encoding:
        return self._codes.encoding

    @classmethod
    def from_packed(
        cls, packed: Any, scale: Any, zero_point: Any = 8, group_size: int | None = None
    ) -> QuantizedWeight:
        """Makes a weight from unsigned 4-bit codes, lowest nibble first, in `[N, K/2]` uint8 or `[N, K/8]` int32."""
        packed = as_constant(packed, "from_packed's packed")
        if packed.ndim != 2 or packed.dtype.name not in ("uint8", "int32", "uint32"):
            raise Error(
                f"from_packed takes [N, K/2] uint8 or [N, K/8] int32, not {spell(packed.shape)} {packed.dtype.name}"
            )
        check_shape(packed.shape)
        as_bytes = np.ascontiguousarray(packed, packed.dtype.newbyteorder("<")).view(np.uint8)
        return cls(subbytes.unpack(as_bytes, FORMATS["u4"]), scale, zero_point, bits=4, group_size=group_size)

    @classmethod
    def from_tinygemm(
        cls, packed: Any, scales_and_zeros: Any, group_size: int, layout: str = "host"
    ) -> QuantizedWeight:
        """Makes a weight from PyTorch's `_convert_weight_to_int4pack_for_cpu`, and `[K/g, N, 2]` scales and offsets.

        `layout` names the CPU that packed it: "avx512", "avx2", "generic", or "host" for what PyTorch uses here.
        """
        codes = tinygemm.from_tinygemm(as_constant(packed, "from_tinygemm's packed"), layout)
        n, k = codes.shape
        expected = ceildiv(k, require_count("group_size", group_size, MAX_DIMENSION)), n, 2
        both = as_reals(scales_and_zeros, "from_tinygemm's scales_and_zeros")
        if both.shape != expected:
            raise Error(
                f"from_tinygemm's scales_and_zeros has shape {spell(both.shape)}; "
                f"expected {spell(expected)} for N = {n}, K = {k} and groups of {group_size}"
            )
        return cls(codes, both[..., 0].T, 8, both[..., 1].T, bits=4, group_size=group_size)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._codes.shape

    @property
    def bits(self) -> int:
        return self._encoding.bits

    @property
    def encoding(self) -> str:
        """The name of what the codes are, such as "s8", "u4", "fp8" or "nf4". `bits=` takes it."""
        return self._encoding.name

    @property
    def group_size(self) -> int:
        return self._group_size

    @property
    def nbytes(self) -> int:
        """The bytes that the codes and their parameters take up."""
        return self._codes.nbytes + sum(array.nbytes for array in self._arrays().values())

    @property
    def codes(self) -> Array:
        """A new `[..., N, K]` array, one code to an element."""
        return self._as_given(self._codes.read())

    @property
    def group_index(self) -> Array | None:
        """The group of each column; None if the groups are runs of neighbours."""
        return None if self._places is None else self._places // self._group_size

    @property
    def scale(self) -> Array:
        """A new `[..., N, groups]` array of f32, as `zero_point` and `offset` are if they were given."""
        return self._for_each_group("scale")

    @property
    def zero_point(self) -> Array | None:
        return self._for_each_group("zero_point") if "zero_point" in self._parameters else None

    @property
    def offset(self) -> Array | None:
        return self._for_each_group("offset") if "offset" in self._parameters else None

    def dequantize(self) -> Array:
        """Returns the weights in f32."""
        codes, table, parameters = self._codes.read(), self._encoding.table, multiplied_out(self._parameters)
        weights = np.array(table, np.float32)[codes] if table else codes.astype(np.float32)
        with np.errstate(over="ignore", under="ignore"):
            for name, apply in ("zero_point", np.subtract), ("scale", np.multiply), ("offset", np.add):
                if name in parameters:
                    apply(weights, by_element(parameters[name], self._group_size, self.shape[-1]), out=weights)
        return self._as_given(weights)

    def __getitem__(self, index: int | tuple[int, ...]) -> QuantizedWeight:
        """Returns one weight of a stack, which shares the stack's memory."""
        indices, leading = index if isinstance(index, tuple) else (index,), self._leading_axes()
        if len(indices) > len(leading) or not all(map(_is_index, indices, leading)):
            raise Error(f"a stack of {spell(leading)} matrices takes whole indices within it, not {index!r:.60}")
        return self._rows(lambda rows: rows[indices])

    def __iter__(self) -> Iterator[QuantizedWeight]:
        return (self[index] for index in range(self._leading_axes()[0]))

    def _leading_axes(self) -> tuple[int, ...]:
        if len(self.shape) == 2:
            raise Error(f"a QuantizedWeight of shape {spell(self.shape)} is one matrix; only a stack can be indexed")
        return self.shape[:-2]

    def _rows(self, pick: Callable[[Array], Array]) -> QuantizedWeight:
        """Returns the rows that `pick` takes, in any order or shape, from an array whose first axes are `[..., N]`."""

        def picked(values: Array) -> Array:
            if values.size == values.shape[-1]:  # every row has the same
                return values.reshape(*[1] * starts.ndim, -1)
            return np.ascontiguousarray(pick(np.broadcast_to(values, (*self.shape[:-1], values.shape[-1]))))

        starts = pick(self._codes.starts)
        return self._with(
            self._codes.with_rows(starts), {name: picked(each) for name, each in self._parameters.items()}
        )

    def _in_own_memory(self) -> QuantizedWeight:
        """Returns the same weight, with no tie to a mapped file."""
        return self._with(self._codes.in_own_memory(), self._parameters)

    def _as_given(self, matrix: Array) -> Array:
        return matrix if self._places is None else matrix.take(self._places, axis=1)

    def _arrays(self) -> dict[str, Array]:
        return self._parameters | ({} if self._places is None else {"places": self._places})

    def _for_each_group(self, name: str) -> Array:
        values = multiplied_out(self._parameters)[name]
        return np.broadcast_to(values, grouped_shape(self.shape, self._group_size)).astype(np.float32)

    def _plainest(self) -> QuantizedWeight:
        """Returns the same weights with the signedness that needs no zero point, or else signed."""
        signed = self._with_sign(is_unsigned=False)
        other = self._with_sign(is_unsigned=True) if "zero_point" in signed._parameters else signed
        return signed if "zero_point" in other._parameters else other

    def _with_sign(self, is_unsigned: bool) -> QuantizedWeight:
        """Returns the same weights with integer codes signed or not, less any parameter that changes nothing."""
        codes, zero = self._codes, np.zeros((1,) * len(self.shape), np.int8)
        parameters = dict(self._parameters)
        zero_point = parameters.pop("zero_point", zero).astype(np.float32)
        if self._encoding.is_integer and self._encoding.codes.is_unsigned != is_unsigned:
            codes = codes.flipped()
            zero_point += codes.encoding.codes.low - self._encoding.codes.low
        if ((whole := zero_point.clip(-128, 127).astype(np.int8)) != zero_point).any():
            if is_unsigned:
                return self._with(codes, parameters | {"zero_point": zero_point})
            parameters, whole = multiplied_out(parameters), zero
            parameters["offset"] = parameters.get("offset", zero) - zero_point * parameters["scale"].astype(np.float32)
        is_idle = parameters.keys().isdisjoint(SECOND_LEVEL) and not parameters.get("offset", zero).any()
        kept = {name: each for name, each in parameters.items() if name != "offset" or not is_idle}
        kept |= {"zero_point": whole} if whole.any() else {}
        return self._with(codes, {name: kept[name] for name in (*FIRST_LEVEL, *SECOND_LEVEL) if name in kept})

    def __getstate__(self) -> State:
        arrays = {"codes": subbytes.pack(self._codes.read(), self._encoding.codes), **self._arrays()}
        stored = {name: store_array(array) for name, array in arrays.items()}
        return {"format": FORMAT, "kind": self.encoding, "shape": self.shape, "group": self._group_size, **stored}

    def __setstate__(self, state: State) -> None:
        with reading(state, "the pickled QuantizedWeight"):
            encoding, (*rows, k), stored = encoding_named(state["kind"]), state["shape"], load_array(state["codes"])
            if not rows or stored.shape != (*rows, subbytes.packed_length(k, encoding.codes)) or stored.itemsize != 1:
                raise Error(f"its arrays do not fit its shape, {spell(state['shape'])}")
            parameters = {name: load_array(state[name]) for name in (*FIRST_LEVEL, *SECOND_LEVEL) if name in state}
            places = load_array(state["places"]) if "places" in state else None
            codes = PlacedCodes.of(subbytes.unpack(stored, encoding.codes, k), encoding)
            self.__dict__ = self._of_parts(codes, parameters, state["group"], places).__dict__

    def __repr__(self) -> str:
        names = " and ".join(name for name in self._parameters if name in FIRST_LEVEL)
        return (
            f"<gemmc.QuantizedWeight {self._encoding}{spell(self.shape)}, "
            f"with {names} for groups of {self._group_size}>"
        )


def _is_index(index: Any, size: int) -> bool:
    return isinstance(index, Integral) and not isinstance(index, bool) and -size <= int(index) < size


def _places_of(group_index: Any, shape: tuple[int, ...], group_size: int) -> Array | None:
    if len(shape) > 2:
        raise Error(f"a stack of {spell(shape)} takes no group_index; make a QuantizedWeight of each matrix")
    k = shape[1]
    groups, in_order = as_constant(group_index, "QuantizedWeight's group_index"), np.arange(k) // group_size
    if groups.shape != (k,) or groups.dtype.kind not in "iu" or (np.sort(groups) != in_order).any():
        raise Error(
            f"QuantizedWeight's group_index must be {k} integers that put {group_size} columns in each group "
            f"from 0 to {in_order[-1]}, of which only the last may be short"
        )
    return None if (groups == in_order).all() else np.argsort(np.argsort(groups, stable=True)).astype(np.int32)
