"""Finds the record in `ENCODINGS` that a user or a file means. Nothing here lists the encodings itself."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np

from ..arrays.conversion import Array
from ..arrays.dtypes import dtype_name, numpy_dtype
from ..passes.core.errors import Error
from ..passes.machine.encodings import ENCODINGS, Encoding

_SUB_BYTE_GROUP = 32


def weight_encodings() -> dict[str, Encoding]:
    """Returns the encodings that a `QuantizedWeight` can have, by name."""
    return {name: each for name, each in ENCODINGS.items() if each.codes.is_code}


def encoding_named(name: Any) -> Encoding:
    known = weight_encodings()
    if not isinstance(name, str) or name not in known:
        raise Error(f"this gemmc has no encoding called {name!r:.60}; it has {', '.join(known)}")
    return known[name]


def encoding_with_table(table: Array) -> Encoding:
    for each in weight_encodings().values():
        if each.table and np.array_equal(each.table, table):
            return each
    raise Error(f"this gemmc has no encoding with the table {table.tolist()!s:.200}")


def element_type(encoding: Encoding) -> str:
    """Returns the dtype of an array that has one code to an element."""
    codes = encoding.codes
    return f"{'u' if codes.is_unsigned else 's'}8" if codes.is_integer else codes.name


def encoding_of(codes: Array, bits: Any) -> Encoding:
    """Returns the encoding that `QuantizedWeight`'s `bits` means for these codes, and checks that they fit it."""
    dtype, known = dtype_name(codes.dtype), weight_encodings()
    fitting = {name: each for name, each in known.items() if element_type(each) == dtype}
    by_width = {each.bits: each for each in fitting.values() if not each.table}
    if isinstance(bits, str) and bits in known and bits not in fitting:
        raise Error(f"{bits} codes must be {numpy_dtype(element_type(known[bits])).name}, not {codes.dtype.name}")
    choices: dict[Any, Encoding] = {**by_width, **fitting}
    if not isinstance(bits, Integral | str) or bits not in choices:
        raise Error(f"QuantizedWeight's bits must be {either(choices)} for {codes.dtype.name} codes, not {bits!r:.60}")
    _check_codes(codes, choices[bits])
    return choices[bits]


def _check_codes(codes: Array, encoding: Encoding) -> None:
    format = encoding.codes
    if not format.is_integer and ((codes.view(np.uint8) | 0x80) == 0xFF).any():
        raise Error("QuantizedWeight's codes hold a NaN; clip the weights to 448 before converting them to fp8")
    if encoding.is_sub_byte and not format.low <= codes.min() <= codes.max() <= format.high:
        kind = encoding.name if encoding.table else f"{format.bits}-bit {codes.dtype.name}"
        hint = "they index its table" if encoding.table else "int8 holds signed codes and uint8 unsigned ones"
        raise Error(
            f"QuantizedWeight's codes run from {codes.min()} to {codes.max()}, "
            f"but {kind} codes must be from {format.low} to {format.high}; {hint}"
        )


def scheme_of(encoding: Encoding) -> str:
    """Returns the name for `optimize(weights=...)` and `--weights`, the same for signed and unsigned integers."""
    return f"int{encoding.bits}" if encoding.is_integer else encoding.name


def schemes() -> dict[str, Encoding]:
    """Returns the encodings that symmetric rounding can give, by their `scheme_of` names, the integers first."""
    found = sorted(weight_encodings().values(), key=lambda each: not each.is_integer)
    return {scheme_of(each): each for each in found if not (each.is_integer and each.codes.is_unsigned)}


def schemes_for_quantized_activations() -> list[str]:
    """Returns the schemes whose weights `ops.linear` takes with `activations=`."""
    return [name for name, each in schemes().items() if each.codes.is_integer]


def bits_of(encoding: Encoding) -> int | str:
    """Returns the `bits` that asks `quantize_weight` for the encoding."""
    return encoding.bits if encoding.is_integer else encoding.name


def default_group_size(scheme: str | None) -> int | None:
    """Returns the group size that a scheme has by default. None stands for a whole channel."""
    known = schemes()
    return _SUB_BYTE_GROUP if scheme in known and known[scheme].is_sub_byte else None


def either(choices: Iterable[Any]) -> str:
    """Lists the choices for a message: `4, 8 or 'fp8'`."""
    *rest, last = map(repr, choices)
    return f"{', '.join(rest)} or {last}" if rest else last
