"""`QuantizedWeight`: codes, and the scales that turn them back into a matrix of weights, or a stack of them."""

from __future__ import annotations

import copy
from collections.abc import Iterator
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
from .parameters import by_element, check_zero_point, fit_to_groups, fits, grouped_shape, narrowed

_PARAMETERS = ("scale", "zero_point", "offset")
_CODE_TYPES = "int8", "uint8", "float8_e4m3fn"


class QuantizedWeight:
    """Weights stored as codes, which stand for `(codes - zero_point) * scale + offset`.

    The codes are `[N, K]`, and the parameters broadcast to `[N, groups]`. `bits` is the codes' width or the name of an
    encoding. If that has a table, as "nf4" does, the codes index it and the weights are `table[codes] * scale +
    offset`. Codes of `[..., N, K]` are a stack, and `w[i]` is one of it. `group_index` gives each of the K columns its
    group, where they are not neighbours, as in GPTQ's act-order. It copies what it is given and never changes. Codes of
    under 8 bits are kept several to a byte.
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
        self._encoding = encoding_of(codes, bits)
        self._shape: tuple[int, ...] = codes.shape
        given = dict(zip(_PARAMETERS, (scale, zero_point, offset), strict=True))
        reals = {
            name: as_reals(value, f"QuantizedWeight's {name}")
            for name, value in given.items()
            if value is not None or name == "scale"
        }
        self._group_size, parameters = fit_to_groups(reals, codes.shape, group_size)
        if "zero_point" in parameters:
            check_zero_point(parameters["zero_point"], self._encoding)
        self._parameters = {name: narrowed(values, name) for name, values in parameters.items()}
        # The codes are stored sorted by group. This is where each column went, if any moved.
        self._places = None if group_index is None else _places_of(group_index, codes.shape, self._group_size)
        codes = codes if self._places is None else codes[:, np.argsort(self._places)]
        self._stored = subbytes.pack(codes, self._encoding.codes)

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
        return self._shape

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
        return sum(array.nbytes for array in self._arrays().values())

    @property
    def codes(self) -> Array:
        """A new `[..., N, K]` array, one code to an element."""
        return self._as_given(self._sorted_codes())

    @property
    def group_index(self) -> Array | None:
        """The group of each column; None if the groups are runs of neighbours."""
        return None if self._places is None else self._places // self._group_size

    @property
    def scale(self) -> Array:
        """A new `[..., N, groups]` array of f32, as `zero_point` and `offset` are if they were given."""
        return self._for_each_group(self._parameters["scale"])

    @property
    def zero_point(self) -> Array | None:
        return self._for_each_group(self._parameters["zero_point"]) if "zero_point" in self._parameters else None

    @property
    def offset(self) -> Array | None:
        return self._for_each_group(self._parameters["offset"]) if "offset" in self._parameters else None

    def dequantize(self) -> Array:
        """Returns the weights in f32."""
        codes, table = self._sorted_codes(), self._encoding.table
        weights = np.array(table, np.float32)[codes] if table else codes.astype(np.float32)
        with np.errstate(over="ignore", under="ignore"):
            for name, apply in ("zero_point", np.subtract), ("scale", np.multiply), ("offset", np.add):
                if name in self._parameters:
                    apply(weights, by_element(self._parameters[name], self._group_size, self._shape[-1]), out=weights)
        return self._as_given(weights)

    def __getitem__(self, index: int | tuple[int, ...]) -> QuantizedWeight:
        """Returns one weight of a stack, which shares the stack's memory."""
        indices, leading = index if isinstance(index, tuple) else (index,), self._leading_axes()
        if len(indices) > len(leading) or not all(map(_is_index, indices, leading)):
            raise Error(f"a stack of {spell(leading)} matrices takes whole indices within it, not {index!r:.60}")
        part = copy.copy(self)
        part._shape, part._stored = self._shape[len(indices) :], self._stored[indices]
        part._parameters = {
            name: values[tuple(i if size > 1 else 0 for i, size in zip(indices, values.shape, strict=False))]
            for name, values in self._parameters.items()
        }
        return part

    def __iter__(self) -> Iterator[QuantizedWeight]:
        return (self[index] for index in range(self._leading_axes()[0]))

    def _leading_axes(self) -> tuple[int, ...]:
        if len(self._shape) == 2:
            raise Error(f"a QuantizedWeight of shape {spell(self._shape)} is one matrix; only a stack can be indexed")
        return self._shape[:-2]

    def _sorted_codes(self) -> Array:
        return subbytes.unpack(self._stored, self._encoding.codes, self._shape[-1])

    def _as_given(self, matrix: Array) -> Array:
        return matrix if self._places is None else matrix.take(self._places, axis=1)

    def _arrays(self) -> dict[str, Array]:
        return {"codes": self._stored, **self._parameters} | ({} if self._places is None else {"places": self._places})

    def _for_each_group(self, values: Array) -> Array:
        return np.broadcast_to(values, grouped_shape(self._shape, self._group_size)).astype(np.float32)

    def _middle(self) -> int:
        """Returns what centring takes off each code. Only unsigned integers move; a table's indices do not."""
        return 1 << self.bits - 1 if self._encoding.is_integer and self._encoding.codes.is_unsigned else 0

    def _centred_encoding(self) -> Encoding:
        """Returns the encoding of `_centred_codes`."""
        return self._encoding.flipped if self._middle() else self._encoding

    def _centred_codes(self) -> Array:
        """Returns the codes with integers signed, which makes the usual zero point, the middle of the range, vanish."""
        if not self._middle():
            return np.ascontiguousarray(self._sorted_codes())
        return (self._sorted_codes() - np.uint8(self._middle())).view(np.int8)

    def _centred_parameters(self) -> dict[str, Array]:
        """Returns the parameters that go with `_centred_codes`, less any that change nothing."""
        zero = np.zeros((1,) * len(self._shape), np.float32)
        scale, offset = self._parameters["scale"], self._parameters.get("offset", zero)
        zero_point = self._parameters.get("zero_point", zero).astype(np.float32) - self._middle()
        if ((whole := zero_point.clip(-128, 127).astype(np.int8)) != zero_point).any():
            offset, whole = offset - zero_point * scale.astype(np.float32), zero.astype(np.int8)
        return {"scale": scale} | {
            name: each for name, each in [("zero_point", whole), ("offset", offset)] if each.any()
        }

    def __getstate__(self) -> State:
        arrays = {name: store_array(array) for name, array in self._arrays().items()}
        return {"format": FORMAT, "kind": self.encoding, "shape": self._shape, "group": self._group_size, **arrays}

    def __setstate__(self, state: State) -> None:
        with reading(state, "the pickled QuantizedWeight"):
            self._encoding, self._shape, self._group_size = (
                encoding_named(state["kind"]),
                state["shape"],
                state["group"],
            )
            self._stored = load_array(state["codes"])
            self._parameters = {name: load_array(state[name]) for name in _PARAMETERS if name in state}
            self._places = load_array(state["places"]) if "places" in state else None
            *rows, k = self._shape
            stored, groups = (
                (*rows, subbytes.packed_length(k, self._encoding.codes)),
                grouped_shape(self._shape, self._group_size),
            )
            parameters = self._parameters["scale"], *self._parameters.values()
            if not rows or self._stored.shape != stored or not all(fits(each, groups) for each in parameters):
                raise Error(f"its arrays do not fit its shape, {spell(self._shape)}")

    def __repr__(self) -> str:
        return (
            f"<gemmc.QuantizedWeight {self._encoding}{spell(self._shape)}, "
            f"with {' and '.join(self._parameters)} for groups of {self._group_size}>"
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
