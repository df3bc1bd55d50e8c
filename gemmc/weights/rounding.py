"""`quantize_weight`: floats to codes, with a search for each group's scale."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..arrays.conversion import Array, as_constant
from ..arrays.dtypes import numpy_dtype
from ..machine.host import default_threads
from ..passes.core.errors import Error, require_count
from ..passes.core.limits import MAX_DIMENSION
from ..passes.core.sizes import check_shape, spell
from ..passes.machine.encodings import Encoding
from ..passes.machine.formats import FP8_MAX
from ..process.background import Background
from .kinds import bits_of, either, element_type, schemes
from .parameters import by_element
from .quantized import QuantizedWeight

# How far past the codes' range a group's extremes are stretched. Long groups gain by clipping their outliers.
_SUB_BYTE_STRETCHES = (0.9, 0.95, 1, 1.05, 1.1, 1.17, 1.25, 1.4, 1.6, 1.85, 2.2)
_BYTE_STRETCHES = (0.985, 1, 1.005)  # six more would take 1% off the error, in twice the time
_TABLE_STRETCHES = (0.9, 1, 1.1, 1.25, 1.5, 2)  # fewer, since each is tried in two ways
_WEIGHTED_STRETCHES = (0.88, 0.91, 0.94, 1, 1.03)  # close together, to put the columns that matter on a code
_LEAST_IMPORTANCE = 1e-6  # of the greatest, so that every group has a best scale
_FP8_STRETCHES = (1, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.65)
_CHUNK = 1 << 18  # elements: few enough to stay in cache, and enough that the threads seldom wait for the GIL
_SHORT_GROUP = 64  # up to this, NumPy's loops run across the groups and not along them
_ALLOWED_GROWTH = 1.005  # of the squared error, for parameters half the size


class _Fit(NamedTuple):
    """The scale, offset and error of a rounding. Each is a column, with a row for each group."""

    scale: Array
    offset: Array
    error: Array


def quantize_weight(w: Any, bits: int | str, group_size: int | None = None, symmetric: bool = True) -> QuantizedWeight:
    """Rounds `[N, K]` floats, or a stack of `[..., N, K]`. Without a group size each output channel is one group.

    `bits` is 8, 6, 5, 4, 3 or 2 for integers, "fp8", or the name of an encoding with a table, such as "nf4".
    Each group gets the scale, and unless `symmetric` the offset, with the least squared error that the search finds.
    """
    return quantize_with_error(w, bits, group_size, symmetric)[0]


def quantize_with_error(
    w: Any, bits: int | str, group_size: int | None, symmetric: bool = True, importance: Sequence[float] | None = None
) -> tuple[QuantizedWeight, float]:
    """Quantizes as `quantize_weight` does, and also returns the result's relative distance from `w`.

    A symmetric search weighs each column's squared error by its `importance`, such as its input's mean square.
    """
    w = as_constant(w, "quantize_weight's w")
    if w.ndim < 2 or w.dtype.name not in ("float64", "float32", "float16", "bfloat16"):
        raise Error(
            f"quantize_weight takes an [N, K] matrix of floats, or a stack of them, not {spell(w.shape)} {w.dtype.name}"
        )
    check_shape(w.shape)
    encoding, shape, w = _encoding(bits, symmetric), w.shape, w.reshape(-1, w.shape[-1])
    size = w.shape[1] if group_size is None else min(require_count("group_size", group_size, MAX_DIMENSION), w.shape[1])
    step = max(_CHUNK // w.shape[1], 1)
    chunks = [slice(start, start + step) for start in range(0, len(w), step)]
    codes = np.empty(w.shape, numpy_dtype(element_type(encoding)))
    shares = None if importance is None else np.maximum(np.divide(importance, max(importance)), _LEAST_IMPORTANCE)
    with Background(default_threads()) as pool:
        fits = pool.map(lambda rows: _search_rows(w[rows], size, encoding, symmetric, shares), chunks)
        scale, offset = map(np.vstack, zip(*fits, strict=True))

        def round_all(scale: Array, offset: Array) -> Array:
            sums = pool.map(
                lambda rows: _round_rows(w[rows], scale[rows], offset[rows], size, encoding, codes[rows]), chunks
            )
            return np.sum(sums, axis=0)

        error, whole = round_all(scale, offset)
        if size < w.shape[1]:
            with np.errstate(all="ignore"):
                halves = scale.astype(np.float16), offset.astype(np.float16)
            if (coarser := round_all(*halves)[0]) <= _ALLOWED_GROWTH * error:
                (scale, offset), error = halves, coarser
            else:
                round_all(scale, offset)
    codes, scale, offset = (each.reshape(*shape[:-1], -1) for each in (codes, scale, offset))
    weights = QuantizedWeight(codes, scale, offset=None if symmetric else offset, bits=encoding.name, group_size=size)
    return weights, float(np.sqrt(error / (whole or 1)))


def _encoding(bits: Any, symmetric: Any) -> Encoding:
    if not isinstance(symmetric, bool | np.bool_):
        raise Error(f"quantize_weight's symmetric must be True or False, not {symmetric!r:.60}")
    choices = {bits_of(each): each for each in schemes().values()}
    if not isinstance(bits, int | np.integer | str) or bits not in choices:
        raise Error(f"quantize_weight's bits must be {either(choices)}, not {bits!r:.60}")
    encoding = choices[bits if isinstance(bits, str) else int(bits)]
    if not symmetric and not encoding.codes.is_integer:
        raise Error(f"{encoding} codes are symmetric; leave symmetric at True")
    return encoding if symmetric or encoding.table else encoding.flipped


@np.errstate(all="ignore")
def _search_rows(
    w: Array, size: int, encoding: Encoding, symmetric: bool, importance: Array | None
) -> tuple[Array, Array]:
    w = w.astype(np.float32, copy=False)
    if not np.isfinite(w).all():
        raise Error("quantize_weight's w holds a NaN, an infinity or a number past the range of f32")
    parts = _in_groups(w, size)
    shares = (
        [None] * len(parts)
        if importance is None
        else _in_groups(np.tile(importance.astype(np.float32), (len(w), 1)), size)
    )
    fits = [_search(groups, encoding, symmetric, each) for groups, each in zip(parts, shares, strict=True)]
    scale, offset = (np.hstack([each.reshape(len(w), -1) for each in column]) for column in zip(*fits, strict=True))
    return scale, offset


def _in_groups(rows: Array, size: int) -> list[Array]:
    """Returns the whole groups, one to a row, and then any short ones."""
    whole = rows.shape[1] // size * size
    parts = [rows[:, :whole].reshape(-1, size), *([rows[:, whole:]] if whole < rows.shape[1] else [])]
    return [np.asarray(each, order="F" if each.shape[1] <= _SHORT_GROUP else "C") for each in parts]


def _search(groups: Array, encoding: Encoding, symmetric: bool, importance: Array | None) -> tuple[Array, Array]:
    """Rounds with each candidate, refits the scale to those codes by least squares, and keeps the best."""
    low, high = groups.min(axis=1, keepdims=True), groups.max(axis=1, keepdims=True)
    # The extreme keeps its sign, so that it can have the extra negative code. Dividing by it keeps squares finite.
    extreme = np.where(high > -low, high, low)
    unit = np.where(extreme == 0, np.float32(1), extreme)
    groups = groups / unit
    exact, codes = np.empty_like(groups), np.empty_like(groups)
    if symmetric:
        roots = None if importance is None else np.sqrt(importance)
        ends = _ends(encoding, _stretches(encoding) if roots is None else _WEIGHTED_STRETCHES)
        fits = [_fit(np.multiply(groups, end, out=exact), end, encoding, codes, roots) for end in ends]
    else:
        placed = _placements(groups, encoding, exact)
        fits = [_fit_with_offset(groups, _nearest(each, encoding, codes)) for each in placed]
    best = np.argmin(np.hstack([fit.error for fit in fits]), axis=1, keepdims=True)
    scale, offset, _ = (np.take_along_axis(np.hstack(column), best, axis=1) for column in zip(*fits, strict=True))
    return scale * unit, offset * unit


def _placements(groups: Array, encoding: Encoding, out: Array) -> Iterator[Array]:
    """Fills `out` with each way to shift and stretch the groups over the codes' range. Their extremes are 1."""
    low, high = groups.min(axis=1, keepdims=True), groups.max(axis=1, keepdims=True)
    least, most = min(encoding.values), max(encoding.values)
    spans = [((high + low) / 2, high - low)]
    if encoding.table:  # which may be densest in its middle, where the bulk of a group then belongs
        mean = groups.mean(axis=1, keepdims=True)
        spans.append((mean, 2 * np.maximum(high - mean, mean - low)))
        yield from (np.multiply(groups, end, out=out) for end in _plain_ends(encoding))
    for middle, width in spans:
        centred = np.nan_to_num((groups - middle) / width, nan=0)
        for stretch in _stretches(encoding):
            np.multiply(centred, (most - least) * stretch, out=out)
            out += (most + least) / 2
            yield out


def _stretches(encoding: Encoding) -> tuple[float, ...]:
    if encoding.table:
        return _TABLE_STRETCHES
    return _SUB_BYTE_STRETCHES if encoding.is_sub_byte else _BYTE_STRETCHES


def _ends(encoding: Encoding, stretches: tuple[float, ...]) -> list[float]:
    """Returns the values that the search tries mapping a group's extreme to."""
    if not encoding.codes.is_integer:
        return [FP8_MAX * stretch for stretch in _FP8_STRETCHES]
    least, most = min(encoding.values), max(encoding.values)
    ends = (least, most) if encoding.table else (least,)
    stretched = (end * stretch for end in ends if end for stretch in stretches)
    return list(dict.fromkeys([*_plain_ends(encoding), *stretched]))


def _plain_ends(encoding: Encoding) -> tuple[float, float]:
    """Returns where rounding with no search maps a group's extreme. Trying these keeps the search from doing worse."""
    least, most = min(encoding.values), max(encoding.values)
    return (max(-least, most), min(least, -most)) if encoding.table else (-most, least + 0.5)


def _fit(exact: Array, end: float, encoding: Encoding, scratch: Array, roots: Array | None) -> _Fit:
    """Returns the least-squares scale, and its error, for the codes nearest to `exact`.

    It works from what rounding loses, which is small, so that nothing cancels. It overwrites `exact` and `scratch`.
    `roots` are the square roots of the elements' importance.
    """
    codes = _nearest(exact, encoding, scratch)
    lost = np.subtract(exact, codes, out=exact)
    if roots is not None:
        lost *= roots
        codes *= roots
    along = _dot(lost, codes)
    correction = along / np.maximum(_dot(codes, codes), 1e-30)
    return _Fit((1 + correction) / end, np.zeros_like(along), (_dot(lost, lost) - correction * along) / end**2)


def _fit_with_offset(groups: Array, codes: Array) -> _Fit:
    mean, mean_code = (each.mean(axis=1, keepdims=True) for each in (groups, codes))
    groups, codes = groups - mean, codes - mean_code
    scale = _dot(groups, codes) / np.maximum(_dot(codes, codes), 1e-30)
    residual = groups - scale * codes
    return _Fit(scale, mean - scale * mean_code, _dot(residual, residual))


def _dot(left: Array, right: Array) -> Array:
    return (np.vecdot(left, right) if left.flags.c_contiguous else np.einsum("ij,ij->i", left, right))[:, None]


def _nearest(exact: Array, encoding: Encoding, out: Array) -> Array:
    """Fills `out` with the nearest numbers that codes stand for."""
    if encoding.is_integer:
        return np.rint(exact, out=out).clip(encoding.codes.low, encoding.codes.high, out=out)
    if encoding.table:
        out[...] = np.sort(np.array(encoding.table, np.float32))[_ranks(exact, encoding.table)]
    else:
        out[...] = exact.clip(-FP8_MAX, FP8_MAX).astype(numpy_dtype("fp8"))
    return out


def _ranks(exact: Array, table: tuple[float, ...]) -> Array:
    """Returns the rank of each value's nearest entry in the sorted table.

    For so few entries, a comparison with each beats a binary search.
    """
    ranks = np.zeros_like(exact, np.uint8)
    for below, above in pairwise(sorted(table)):
        ranks += (exact > (below + above) / 2).view(np.uint8)
    return ranks


@np.errstate(all="ignore")
def _round_rows(w: Array, scale: Array, offset: Array, size: int, encoding: Encoding, codes: Array) -> list[float]:
    """Fills in `codes`, and returns the sums of the squares of the errors and of the weights."""
    scale, offset = (by_element(each, size, w.shape[1]) for each in (scale, offset))
    shifted = np.subtract(w, offset, dtype=np.float32)
    steps = shifted / np.where(scale == 0, np.float32(np.inf), scale)
    if encoding.table:
        codes[...] = np.argsort(encoding.table, stable=True).astype(np.uint8)[_ranks(steps, encoding.table)]
        steps[...] = np.array(encoding.table, np.float32)[codes]
    else:
        codes[...] = _nearest(steps, encoding, steps)
    shifted -= np.multiply(steps, scale, out=steps)
    return [float(_dot(wide := each.astype(np.float64), wide).sum()) for each in (shifted, w)]
