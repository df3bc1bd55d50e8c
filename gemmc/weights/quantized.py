"""`QuantizedWeight`: codes, and the scales that turn them back into a matrix of weights."""

from __future__ import annotations

import itertools
from numbers import Integral
from typing import Any

import numpy as np

from ..arrays.conversion import Array, as_constant, as_reals
from ..arrays.dtypes import numpy_dtype
from ..passes.core.errors import Error, require_count
from ..passes.core.integers import ceildiv
from ..passes.core.limits import MAX_DIMENSION
from ..passes.core.sizes import check_shape, spell
from ..passes.machine.formats import FORMATS, Format
from ..storage.stored import FORMAT, State, load_array, reading, store_array
from . import nibbles

_PARAMETERS = ("scale", "zero_point", "offset")
_CODE_TYPES = {"int8": "s", "uint8": "u", "float8_e4m3fn": "fp"}


class QuantizedWeight:
    """`(codes - zero_point) * scale + offset`, for `[N, K]` codes and parameters that broadcast to `[N, groups]`.

    `group_index` gives each of the K columns its group, where they are not neighbours, as in GPTQ's act-order.
    It copies what it is given and never changes. 4-bit codes are kept two to a byte.
    """

    __module__ = "gemmc"  # which is all that a pickle names

    def __init__(
        self,
        codes: Any,
        scale: Any,
        zero_point: Any = None,
        offset: Any = None,
        bits: int = 8,
        group_size: int | None = None,
        *,
        group_index: Any = None,
    ) -> None:
        codes = as_constant(codes, "QuantizedWeight's codes")
        self._format = _format_of(codes, bits)
        self._shape: tuple[int, int] = codes.shape
        given = dict(zip(_PARAMETERS, (scale, zero_point, offset), strict=True))
        reals = {
            name: as_reals(value, f"QuantizedWeight's {name}")
            for name, value in given.items()
            if value is not None or name == "scale"
        }
        self._group_size, parameters = _fit_to_groups(reals, len(codes), codes.shape[1], group_size)
        if "zero_point" in parameters:
            _check_zero_point(parameters["zero_point"], self._format)
        self._parameters = {name: _narrowed(values, name) for name, values in parameters.items()}
        # The codes are stored sorted by group. This is where each column went, if any moved.
        self._places = None if group_index is None else _places_of(group_index, codes.shape[1], self._group_size)
        codes = codes if self._places is None else codes[:, np.argsort(self._places)]
        self._stored = nibbles.pack(codes) if bits == 4 else np.array(codes, order="C")

    @classmethod
    def from_packed(
        cls, packed: Any, scale: Any, zero_point: Any = 8, group_size: int | None = None
    ) -> QuantizedWeight:
        """From unsigned 4-bit codes, lowest nibble first, in `[N, K/2]` uint8 or `[N, K/8]` int32."""
        packed = as_constant(packed, "from_packed's packed")
        if packed.ndim != 2 or packed.dtype.name not in ("uint8", "int32", "uint32"):
            raise Error(
                f"from_packed takes [N, K/2] uint8 or [N, K/8] int32, not {spell(packed.shape)} {packed.dtype.name}"
            )
        check_shape(packed.shape)
        as_bytes = np.ascontiguousarray(packed, packed.dtype.newbyteorder("<")).view(np.uint8)
        return cls(nibbles.unpack(as_bytes), scale, zero_point, bits=4, group_size=group_size)

    @classmethod
    def from_tinygemm(
        cls, packed: Any, scales_and_zeros: Any, group_size: int, layout: str = "host"
    ) -> QuantizedWeight:
        """From PyTorch's `_convert_weight_to_int4pack_for_cpu`, with `[K/g, N, 2]` scales and offsets.

        `layout` names the CPU that packed it: "avx512", "avx2", "generic", or "host" for what PyTorch uses here.
        """
        codes = nibbles.from_tinygemm(as_constant(packed, "from_tinygemm's packed"), layout)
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
    def shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def bits(self) -> int:
        return self._format.bits

    @property
    def group_size(self) -> int:
        return self._group_size

    @property
    def nbytes(self) -> int:
        """What the codes and their parameters take up."""
        return sum(array.nbytes for array in self._arrays().values())

    @property
    def codes(self) -> Array:
        """A new `[N, K]` array, one code to an element."""
        return self._as_given(self._sorted_codes())

    @property
    def group_index(self) -> Array | None:
        """The group of each column; None if the groups are runs of neighbours."""
        return None if self._places is None else self._places // self._group_size

    @property
    def scale(self) -> Array:
        """A new `[N, groups]` array of f32, as `zero_point` and `offset` are if they were given."""
        return self._for_each_group(self._parameters["scale"])

    @property
    def zero_point(self) -> Array | None:
        return self._for_each_group(self._parameters["zero_point"]) if "zero_point" in self._parameters else None

    @property
    def offset(self) -> Array | None:
        return self._for_each_group(self._parameters["offset"]) if "offset" in self._parameters else None

    def dequantize(self) -> Array:
        """The weights, in f32."""
        weights = self._sorted_codes().astype(np.float32)
        with np.errstate(over="ignore", under="ignore"):
            for name, apply in ("zero_point", np.subtract), ("scale", np.multiply), ("offset", np.add):
                if name in self._parameters:
                    apply(weights, by_element(self._parameters[name], self._group_size, self._shape[1]), out=weights)
        return self._as_given(weights)

    def _sorted_codes(self) -> Array:
        if self.bits == 8:
            return self._stored.copy()
        return nibbles.unpack(self._stored, signed=not self._format.is_unsigned)[:, : self._shape[1]]

    def _as_given(self, matrix: Array) -> Array:
        return matrix if self._places is None else matrix.take(self._places, axis=1)

    def _arrays(self) -> dict[str, Array]:
        return {"codes": self._stored, **self._parameters} | ({} if self._places is None else {"places": self._places})

    def _for_each_group(self, values: Array) -> Array:
        n, k = self._shape
        return np.broadcast_to(values, (n, ceildiv(k, self._group_size))).astype(np.float32)

    def _centred_codes(self) -> Array:
        """As signed numbers, which makes the usual zero point, the middle of the range, vanish."""
        if not self._format.is_unsigned:
            return np.ascontiguousarray(self._sorted_codes())
        return (self._sorted_codes() - np.uint8(1 << self.bits - 1)).view(np.int8)

    def _centred_parameters(self) -> dict[str, Array]:
        """Those that go with `_centred_codes`, less any that change nothing."""
        scale, offset = self._parameters["scale"], self._parameters.get("offset", np.zeros((1, 1), np.float32))
        zero_point = self._parameters.get("zero_point", np.zeros((1, 1))).astype(np.float32)
        zero_point -= (1 << self.bits - 1) * self._format.is_unsigned
        if ((whole := zero_point.clip(-128, 127).astype(np.int8)) != zero_point).any():
            offset, whole = offset - zero_point * scale.astype(np.float32), np.zeros((1, 1), np.int8)
        return {"scale": scale} | {
            name: each for name, each in [("zero_point", whole), ("offset", offset)] if each.any()
        }

    def __getstate__(self) -> State:
        arrays = {name: store_array(array) for name, array in self._arrays().items()}
        return {"format": FORMAT, "kind": self._format.name, "shape": self._shape, "group": self._group_size, **arrays}

    def __setstate__(self, state: State) -> None:
        with reading(state, "the pickled QuantizedWeight"):
            self._format, self._shape, self._group_size = FORMATS[state["kind"]], state["shape"], state["group"]
            self._stored = load_array(state["codes"])
            self._parameters = {name: load_array(state[name]) for name in _PARAMETERS if name in state}
            self._places = load_array(state["places"]) if "places" in state else None
            n, k = self._shape
            fitting = itertools.product((1, n), (1, ceildiv(k, self._group_size)))
            shapes = {each.shape for each in (self._parameters["scale"], *self._parameters.values())}
            if self._stored.shape != (n, ceildiv(k * self.bits, 8)) or not shapes.issubset(fitting):
                raise Error(f"its arrays do not fit its shape, {spell(self._shape)}")

    def __repr__(self) -> str:
        return (
            f"<gemmc.QuantizedWeight {self._format}{spell(self._shape)}, "
            f"with {' and '.join(self._parameters)} for groups of {self._group_size}>"
        )


def by_element(values: Array, group_size: int, k: int) -> Array:
    """`[N, groups]` values as f32 that broadcast to `[N, K]`."""
    values = values.astype(np.float32)
    return values if values.shape[1] == 1 else values.repeat(group_size, axis=1)[:, :k]


def _format_of(codes: Array, bits: Any) -> Format:
    if codes.ndim != 2 or codes.dtype.name not in _CODE_TYPES:
        raise Error(
            f"QuantizedWeight's codes must be [N, K], of {' or '.join(_CODE_TYPES)}, "
            f"not {spell(codes.shape)} {codes.dtype.name}; for floats use gemmc.quantize_weight"
        )
    check_shape(codes.shape)
    format = FORMATS.get(f"{_CODE_TYPES[codes.dtype.name]}{bits}") if isinstance(bits, Integral) else None
    if format is None or not format.is_code:
        raise Error(f"QuantizedWeight's bits must be 8, or 4 for integer codes, not {bits!r:.60}")
    if not format.is_integer and ((codes.view(np.uint8) | 0x80) == 0xFF).any():
        raise Error("QuantizedWeight's codes hold a NaN; clip the weights to 448 before converting them to fp8")
    if bits == 4 and not format.low <= codes.min() <= codes.max() <= format.high:
        raise Error(
            f"QuantizedWeight's codes run from {codes.min()} to {codes.max()}, but 4-bit {codes.dtype.name} codes "
            f"must be from {format.low} to {format.high}; int8 holds signed codes and uint8 unsigned ones"
        )
    return format


def _fit_to_groups(given: dict[str, Array], n: int, k: int, group_size: Any) -> tuple[int, dict[str, Array]]:
    """The group size, and each parameter as `[N or 1, groups or 1]`."""
    if group_size is not None:
        group_size = min(require_count("group_size", group_size, MAX_DIMENSION), k)
        if 1 < n == ceildiv(k, group_size) and any(values.shape == (n,) for values in given.values()):
            raise Error(f"a parameter of shape [{n}] could be for each channel or each group; give it two axes")
    matrices = {name: each[:, None] if each.shape == (n,) else np.atleast_2d(each) for name, each in given.items()}
    widest = max(values.shape[-1] for values in matrices.values())
    if group_size is None and k % widest:
        raise Error(f"K = {k} does not divide into {widest} groups; if the last group is short, give group_size")
    group_size = group_size or k // widest
    groups = ceildiv(k, group_size)
    for name, values in matrices.items():
        # A single column of scales, when groups were asked for, is far more often a mistake than a broadcast.
        may_be_narrow = name != "scale" or not given[name].ndim or widest == groups
        if (
            values.ndim != 2
            or values.shape[0] not in (1, n)
            or values.shape[1] not in (groups, may_be_narrow or groups)
        ):
            raise Error(
                f"QuantizedWeight's {name} has shape {spell(given[name].shape)}; "
                f"expected {spell((n, groups))} for N = {n}, K = {k} and groups of {group_size}"
            )
    return group_size, matrices


def _places_of(group_index: Any, k: int, group_size: int) -> Array | None:
    groups, in_order = as_constant(group_index, "QuantizedWeight's group_index"), np.arange(k) // group_size
    if groups.shape != (k,) or groups.dtype.kind not in "iu" or (np.sort(groups) != in_order).any():
        raise Error(
            f"QuantizedWeight's group_index must be {k} integers that put {group_size} columns in each group "
            f"from 0 to {in_order[-1]}, of which only the last may be short"
        )
    return None if (groups == in_order).all() else np.argsort(np.argsort(groups, stable=True)).astype(np.int32)


def _check_zero_point(values: Array, format: Format) -> None:
    if not format.is_integer and values.any():
        raise Error("fp8 codes have no zero point; leave it out")
    # One past the highest code is what some quantizers give a group of negative weights.
    if format.is_integer and not format.low <= values.min() <= values.max() <= format.high + 1:
        raise Error(
            f"QuantizedWeight's zero_point runs from {values.min():g} to {values.max():g}, outside the codes' own "
            f"{format.low} to {format.high}; to shift the weights further, give an offset"
        )


def _narrowed(values: Array, name: str) -> Array:
    """In the smallest type that changes none of them. One token's time goes into reading these and the codes."""
    if name == "zero_point" and (values == values.flat[0]).all():
        values = values[:1, :1]
    values = np.array(values, np.float32, order="C")
    if values.shape[1] == 1:
        return values
    with np.errstate(all="ignore"):
        for dtype in (np.int8, np.uint8, np.float16) if name == "zero_point" else (np.float16,):
            if ((narrow := values.astype(dtype)) == values).all():
                return narrow
    return values if (values.view(np.uint32) & 0xFFFF).any() else values.astype(numpy_dtype("bf16"))
