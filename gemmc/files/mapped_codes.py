"""Makes quantized weights of safetensors' tensors. The codes stay in the mapped file, unless they must be reordered."""

import math
from typing import Any

import numpy as np

from ..arrays.conversion import Array, as_reals
from ..passes.core.errors import Error
from ..passes.core.integers import round_up
from ..passes.core.sizes import check_shape, spell
from ..passes.machine.encodings import ENCODINGS, Encoding
from ..weights.parameters import check_zero_point, fit_to_groups, narrowed
from ..weights.placed import PlacedCodes
from ..weights.placement import Placement
from ..weights.quantized import QuantizedWeight, _places_of
from .contents import Entry


def in_file(entry: Entry, shape: tuple[int, ...], encoding: Encoding, placement: Placement) -> PlacedCodes:
    """Views a tensor's bytes as the rows of `[..., N, K]` codes, one row after another."""
    assert entry.mapped is not None
    check_shape(shape)
    octets, give_back = entry.mapped()
    rows = octets.reshape(*shape[:-1], -1)
    period = math.lcm(placement.period, Placement.dense(encoding.bits).period)  # that a move reads whole
    if rows.shape[-1] < round_up(shape[-1], period) // placement.period * placement.stride:
        raise Error(f"its codes of {spell(shape)} need a K that is a multiple of {period}")
    return PlacedCodes.in_rows(rows, shape[-1], encoding, placement, give_back=give_back)


def bytes_in_file(entry: Entry, encoding: Encoding) -> PlacedCodes:
    """Views a tensor of int8 or fp8, which has one code to an element, and checks that the encoding holds them."""
    codes = in_file(entry, entry.shape, encoding, Placement.in_bytes(encoding.bits))
    signed, format = codes.memory.view(np.int8), encoding.codes
    if not format.is_integer and (signed.max() == 0x7F or codes.memory.max() == 0xFF):
        raise Error("its codes hold a NaN")
    if encoding.is_sub_byte and not format.low <= signed.min() <= signed.max() <= format.high:
        raise Error(f"its codes run from {signed.min()} to {signed.max()}, which {format.bits} bits do not hold")
    return codes


def fields_of(words: Array, bits: int) -> Array:
    """Unpacks the zero points that lie one after another along the last axis."""
    placement, octets = Placement.dense(bits), np.ascontiguousarray(words).view(np.uint8)
    padded = np.pad(octets, [*[(0, 0)] * (octets.ndim - 1), (0, -octets.shape[-1] % placement.stride)])
    return PlacedCodes.in_rows(padded, padded.shape[-1] * 8 // bits, ENCODINGS[f"u{bits}"], placement).read()


def transposed(codes: PlacedCodes, places: Array | None = None) -> PlacedCodes:
    """Copies `[R, C]` codes, whose rows are evenly spaced, to `[C, R]`. Column c becomes the row `places[c]`.

    The columns that have the same place in their periods are rows of one placement, whose period is a single code.
    """
    (rows, columns), placement = codes.shape, codes.placement
    if spare := -rows % Placement.dense(codes.encoding.bits).period:  # a move takes whole periods of its target
        codes = PlacedCodes.gathered([rows + spare], [(..., codes.with_rows(np.resize(codes.starts, rows + spare)))])
        placement = codes.placement
    places, parts = np.arange(columns) if places is None else places, []
    first, pitch = int(codes.starts[0]), int(codes.starts[-1] - codes.starts[0]) // max(len(codes.starts) - 1, 1)
    for place, addresses in enumerate(placement.addresses[:columns]):
        targets, skipped = places[place :: placement.period], min(addresses) // 8
        single = Placement((tuple(bit - 8 * skipped for bit in addresses),), pitch, placement.is_flipped)
        starts = first + skipped + placement.stride * np.arange(len(targets))
        parts.append((targets, PlacedCodes(codes.memory, starts, rows, codes.encoding, single)))
    moved = PlacedCodes.gathered([columns], parts)
    if codes.give_back:
        codes.give_back()
    return moved


def weight_of(
    codes: PlacedCodes, scale: Array, zero_point: Array | None, group_size: int | None, group_index: Any = None
) -> QuantizedWeight:
    """Does as `QuantizedWeight` does, with codes that are placed already."""
    given = {"scale": scale} | ({} if zero_point is None else {"zero_point": zero_point})
    reals = {name: as_reals(values, f"its {name}") for name, values in given.items()}
    group_size, parameters = fit_to_groups(reals, codes.shape, group_size)
    if "zero_point" in parameters:
        check_zero_point(parameters["zero_point"], codes.encoding)
    places = None if group_index is None else _places_of(group_index, codes.shape, group_size)
    # A placement cannot reorder columns freely, but a move can put rows anywhere.
    codes = codes if places is None else transposed(transposed(codes, places))
    parameters = {name: narrowed(values, name) for name, values in parameters.items()}
    return QuantizedWeight._of_parts(codes, parameters, group_size, places)


def for_each_row(values: Array, rows: int, n: int) -> Array:
    """Repeats `[..., blocks, groups]` parameters, of which each serves so many rows, for all n."""
    return values if values.shape[-2] == 1 else values.repeat(rows, -2)[..., :n, :]
