"""A weight's scale, zero point and offset: their shapes, their checks and the dtypes that they are kept in.

A scale or an offset may have two levels, as a K-quant's do. It then serves several groups, and each of those
multiplies it by a byte of its own: its `subscale` or `suboffset`, or a half of its `subpair`, the scale's the lower.
"""

from typing import Any

import numpy as np

from ..arrays.conversion import Array
from ..arrays.dtypes import numpy_dtype
from ..passes.core.errors import Error, require_count
from ..passes.core.integers import ceildiv
from ..passes.core.limits import MAX_DIMENSION
from ..passes.core.sizes import spell
from ..passes.machine.encodings import Encoding

Parameters = dict[str, Array]

FIRST_LEVEL = "scale", "zero_point", "offset"
SECOND_LEVEL = "subscale", "suboffset", "subpair"
_DTYPES = "float32", "float16", "bfloat16", "int8", "uint8"


def group_of(count: int, group_size: int, k: int) -> int:
    """Returns how much of K each value serves, of a parameter that has `count` for a row."""
    return group_size if count == ceildiv(k, group_size) else k // count


def multiplied_out(parameters: Parameters) -> Parameters:
    """Returns the parameters with one level."""
    plain = {name: each for name, each in parameters.items() if name in FIRST_LEVEL}
    second = {name: parameters[f"sub{name}"] for name in plain if f"sub{name}" in parameters}
    if (pair := parameters.get("subpair")) is not None:
        second = {"scale": pair.astype(np.uint8) & 15, "offset": pair.astype(np.uint8) >> 4}
    for name, factors in second.items():
        plain[name] = plain[name].astype(np.float32).repeat(factors.shape[-1] // plain[name].shape[-1], -1) * factors
    return plain


def check_levels(parameters: Parameters, shape: tuple[int, ...], group_size: int) -> None:
    """Checks parameters that were stored or read from a file, for weights of that shape."""
    groups, has_pair = grouped_shape(shape, group_size), "subpair" in parameters
    seconds = {
        name: ("scale", "offset") if name == "subpair" else (name[3:],) for name in parameters if name in SECOND_LEVEL
    }
    coarse = [first for firsts in seconds.values() for first in firsts]
    is_known = {"scale"} <= parameters.keys() <= {*FIRST_LEVEL, *SECOND_LEVEL}
    if not is_known or len(set(coarse) & parameters.keys()) != len(coarse):
        raise Error(f"it has {', '.join(parameters)}, which do not make up a weight's parameters")
    for name, values in parameters.items():
        if name in seconds:
            is_sound = values.shape == groups and values.dtype in ((np.uint8,) if has_pair else (np.uint8, np.int8))
        elif name in coarse:
            is_sound = (
                values.shape[:-1] == shape[:-1] and values.size and not shape[-1] % (values.shape[-1] * group_size)
            )
        else:
            is_sound = fits(values, groups)
        if not is_sound or values.dtype.name not in _DTYPES:
            raise Error(
                f"its {name}, {spell(values.shape)} {values.dtype.name}, does not fit its shape, {spell(shape)}"
            )
        if not _is_finite(values):
            raise Error(f"its {name} holds a NaN or an infinity")


def _is_finite(values: Array) -> bool:
    if values.dtype == np.float16:  # whose own test is slower than reading a file
        return bool((values.view(np.uint16) & 0x7FFF).max() < 0x7C00)
    return values.dtype.kind in "iu" or bool(np.isfinite(values).all())


def by_element(values: Array, group_size: int, k: int) -> Array:
    """Expands `[..., N, groups]` values to f32 that broadcast to `[..., N, K]`."""
    values = values.astype(np.float32)
    return values if values.shape[-1] == 1 else values.repeat(group_size, axis=-1)[..., :k]


def grouped_shape(shape: tuple[int, ...], group_size: int) -> tuple[int, ...]:
    """Returns `[..., N, groups]` for weights of `[..., N, K]`."""
    return *shape[:-1], ceildiv(shape[-1], group_size)


def fits(values: Array, shape: tuple[int, ...]) -> bool:
    """Whether `values` has the rank of `shape`, with each axis whole or 1."""
    return values.ndim == len(shape) and all(
        size in (1, whole) for size, whole in zip(values.shape, shape, strict=True)
    )


def fit_to_groups(given: dict[str, Array], shape: tuple[int, ...], group_size: Any) -> tuple[int, dict[str, Array]]:
    """Checks the parameters against the weights' shape. Returns the group size, and each with the weights' rank."""
    n, k = shape[-2:]
    if group_size is not None:
        group_size = min(require_count("group_size", group_size, MAX_DIMENSION), k)
        if 1 < n == ceildiv(k, group_size) and any(values.shape == (n,) for values in given.values()):
            raise Error(f"a parameter of shape [{n}] could be for each channel or each group; give it two axes")
    parameters = {name: _with_rank_of(values, shape, name) for name, values in given.items()}
    widest = max(values.shape[-1] for values in parameters.values())
    if group_size is None and k % widest:
        raise Error(f"K = {k} does not divide into {widest} groups; if the last group is short, give group_size")
    group_size = group_size or k // widest
    expected = grouped_shape(shape, group_size)
    for name, values in parameters.items():
        # A single column of scales, when groups were asked for, is far more often a mistake than a broadcast.
        is_too_narrow = name == "scale" and given[name].ndim and widest != expected[-1]
        if is_too_narrow or not fits(values, expected):
            raise Error(
                f"QuantizedWeight's {name} has shape {spell(given[name].shape)}; "
                f"expected {spell(expected)} for N = {n}, K = {k} and groups of {group_size}"
            )
    return group_size, parameters


def _with_rank_of(values: Array, shape: tuple[int, ...], name: str) -> Array:
    """Reshapes a parameter to the rank of the weights. A vector of N values becomes a column."""
    if len(shape) > 2 and values.shape == shape[:-1] and values.size > 1:  # broadcasting would take N for the groups
        raise Error(
            f"QuantizedWeight's {name} has shape {spell(values.shape)}; give it all {len(shape)} axes of the stack, "
            f"such as {spell((*values.shape, 1))} for one value for each channel"
        )
    values = values[:, None] if values.shape == shape[-2:-1] else values
    return values.reshape((1,) * (len(shape) - values.ndim) + values.shape)


def check_zero_point(values: Array, encoding: Encoding) -> None:
    format = encoding.codes
    if not encoding.is_integer and values.any():
        raise Error(f"{encoding} codes have no zero point; leave it out")
    # One past the highest code is what some quantizers give a group of negative weights.
    if encoding.is_integer and not format.low <= values.min() <= values.max() <= format.high + 1:
        raise Error(
            f"QuantizedWeight's zero_point runs from {values.min():g} to {values.max():g}, outside the codes' own "
            f"{format.low} to {format.high}; to shift the weights further, give an offset"
        )


def narrowed(values: Array, name: str, was_bf16: bool = False) -> Array:
    """Returns a parameter in the smallest type that changes none of its values.

    One token's time goes into reading these and the codes. A scale or an offset that `was_bf16` stays so.
    """
    if name == "zero_point" and (values == values.flat[0]).all():
        values = np.full((1,) * values.ndim, values.flat[0])
    values = np.array(values, np.float32, order="C")
    if values.shape[-1] == 1:
        return values
    with np.errstate(all="ignore"):
        for dtype in (np.int8, np.uint8, np.float16) if name == "zero_point" else () if was_bf16 else (np.float16,):
            if ((narrow := values.astype(dtype)) == values).all():
                return narrow
    return values if (values.view(np.uint32) & 0xFFFF).any() else values.astype(numpy_dtype("bf16"))
