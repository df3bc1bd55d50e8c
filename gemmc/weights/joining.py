"""Puts quantized weights together, as a file's experts or its gate and up matrices are. Codes stay codes."""

import math
from collections.abc import Sequence

import numpy as np

from ..passes.core.errors import Error
from ..passes.core.integers import ceildiv
from ..passes.machine.encodings import ENCODINGS
from .parameters import SECOND_LEVEL, Parameters, multiplied_out
from .placed import PlacedCodes
from .quantized import QuantizedWeight


def stacked(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Makes a stack of matrices of one shape."""
    return concatenated([each._rows(lambda rows: rows[None]) for each in parts], 0)


def concatenated(parts: Sequence[QuantizedWeight], axis: int) -> QuantizedWeight:
    """Joins weights along an axis that is not K, counted from the first."""
    if any(each._places is not None for each in parts):
        raise Error("weights that have a group index cannot be joined")
    if len(set(map(_form_of, parts))) > 1:
        parts = _in_one_form(parts)
    ends = np.cumsum([0, *(each.shape[axis] for each in parts)]).tolist()
    rows = *parts[0].shape[:axis], ends[-1], *parts[0].shape[axis + 1 : -1]
    places = [(*[slice(None)] * axis, slice(*ends[at : at + 2])) for at in range(len(parts))]
    codes = PlacedCodes.gathered(rows, [(place, each._codes) for place, each in zip(places, parts, strict=True)])
    parameters = {}
    for name, first in parts[0]._parameters.items():
        arrays = [each._parameters[name] for each in parts]
        if first.size == 1 and all(np.array_equal(first, each) for each in arrays):
            parameters[name] = first
            continue
        width, dtypes = max(each.shape[-1] for each in arrays), {each.dtype for each in arrays}
        parameters[name] = np.empty((*rows, width), first.dtype if len(dtypes) == 1 else np.float32)
        for place, each in zip(places, arrays, strict=True):
            parameters[name][place] = each
    return QuantizedWeight._of_parts(codes, parameters, parts[0].group_size)


def _form_of(w: QuantizedWeight) -> object:
    widths = () if w._parameters.keys().isdisjoint(SECOND_LEVEL) else w._parameters.values()
    return w.encoding, w.group_size, tuple(w._parameters), *((each.shape[-1], each.dtype) for each in widths)


def _in_one_form(parts: Sequence[QuantizedWeight]) -> list[QuantizedWeight]:
    """Restates weights of different formats exactly, in the narrowest encoding that they have in common."""
    encodings = {each._encoding for each in parts}
    if len(encodings) > 1 and not all(each.integers for each in encodings):
        raise Error(f"weights of {' and '.join(sorted(map(str, encodings)))} cannot be joined")
    group, plain = math.gcd(*(each.group_size for each in parts)), [each._with_sign(False) for each in parts]
    is_shared = len({each._encoding for each in plain}) == 1
    common = plain[0]._encoding if is_shared else ENCODINGS[f"s{max(each._encoding.numbers.bits for each in plain)}"]
    names = {name for each in plain for name in multiplied_out(each._parameters)}

    def restated(w: QuantizedWeight) -> QuantizedWeight:
        numbers = np.array(w._encoding.table, np.int8)[w.codes] if w._encoding.table and not is_shared else w.codes
        count, parameters = ceildiv(w.shape[-1], group), Parameters()
        for name in (name for name in ("scale", "zero_point", "offset") if name in names):
            given = getattr(w, name)
            values = np.zeros_like(w.scale) if given is None else given
            parameters[name] = np.ascontiguousarray(values.repeat(w.group_size // group, -1)[..., :count])
        return QuantizedWeight._of_parts(PlacedCodes.of(numbers, common), parameters, group)

    return list(map(restated, plain))
