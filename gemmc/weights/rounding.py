"""`quantize_weight`: floats to codes, with a search for each group's scale."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from ..arrays.conversion import Array, as_constant
from ..arrays.dtypes import numpy_dtype
from ..machine.host import default_threads
from ..passes.core.errors import Error, require_count
from ..passes.core.limits import MAX_DIMENSION
from ..passes.core.sizes import check_shape, spell
from ..passes.machine.formats import FORMATS, FP8_MAX, Format
from .quantized import QuantizedWeight, by_element

# How far past the codes' range a group's extremes are stretched. Long groups gain by clipping their outliers.
_STRETCHES = {
    4: (0.9, 0.95, 1, 1.05, 1.1, 1.17, 1.25, 1.4, 1.6, 1.85, 2.2),
    8: (0.985, 1, 1.005),  # six more would take 1% off the error, in twice the time
}
_FP8_STRETCHES = (1, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.65)
_CHUNK = 1 << 18  # elements: few enough to stay in cache, and enough that the threads seldom wait for the GIL
_SHORT_GROUP = 64  # up to this, NumPy's loops run across the groups and not along them
_ALLOWED_GROWTH = 1.005  # of the squared error, for parameters half the size


class _Fit(NamedTuple):
    """Each is a column, with a row for each group."""

    scale: Array
    offset: Array
    error: Array


def quantize_weight(w: Any, bits: int | str, group_size: int | None = None, symmetric: bool = True) -> QuantizedWeight:
    """`bits` is 4, 8 or "fp8". Without a group size each output channel is one group.

    Each group gets the scale, and unless `symmetric` the offset, with the least squared error that the search finds.
    """
    return quantize_with_error(w, bits, group_size, symmetric)[0]


def quantize_with_error(
    w: Any, bits: int | str, group_size: int | None, symmetric: bool = True
) -> tuple[QuantizedWeight, float]:
    """With the result's relative distance from `w`."""
    w = as_constant(w, "quantize_weight's w")
    if w.ndim != 2 or w.dtype.name not in ("float64", "float32", "float16", "bfloat16"):
        raise Error(f"quantize_weight takes an [N, K] matrix of floats, not {spell(w.shape)} {w.dtype.name}")
    check_shape(w.shape)
    format = _format(bits, symmetric)
    size = w.shape[1] if group_size is None else min(require_count("group_size", group_size, MAX_DIMENSION), w.shape[1])
    step = max(_CHUNK // w.shape[1], 1)
    chunks = [slice(start, start + step) for start in range(0, len(w), step)]
    codes = np.empty(w.shape, numpy_dtype(format.name.replace("4", "8")))
    with ThreadPoolExecutor(default_threads(), initializer=lambda: np.seterr(all="ignore")) as pool:
        fits = pool.map(lambda rows: _search_rows(w[rows], size, format), chunks)
        scale, offset = map(np.vstack, zip(*fits, strict=True))

        def round_all(scale: Array, offset: Array) -> Array:
            sums = pool.map(
                lambda rows: _round_rows(w[rows], scale[rows], offset[rows], size, format, codes[rows]), chunks
            )
            return np.sum(list(sums), axis=0)

        error, whole = round_all(scale, offset)
        if size < w.shape[1]:
            with np.errstate(all="ignore"):
                halves = scale.astype(np.float16), offset.astype(np.float16)
            if (coarser := round_all(*halves)[0]) <= _ALLOWED_GROWTH * error:
                (scale, offset), error = halves, coarser
            else:
                round_all(scale, offset)
    weights = QuantizedWeight(codes, scale, offset=None if symmetric else offset, bits=format.bits, group_size=size)
    return weights, float(np.sqrt(error / (whole or 1)))


def _format(bits: Any, symmetric: Any) -> Format:
    if not isinstance(symmetric, bool | np.bool_):
        raise Error(f"quantize_weight's symmetric must be True or False, not {symmetric!r:.60}")
    if not isinstance(bits, int | np.integer | str) or bits not in (4, 8, "fp8"):
        raise Error(f"quantize_weight's bits must be 4, 8 or 'fp8', not {bits!r:.60}")
    if bits == "fp8" and not symmetric:
        raise Error("fp8 codes are symmetric; leave symmetric at True")
    return FORMATS["fp8" if bits == "fp8" else f"{'s' if symmetric else 'u'}{bits}"]


def _search_rows(w: Array, size: int, format: Format) -> tuple[Array, Array]:
    w = w.astype(np.float32, copy=False)
    if not np.isfinite(w).all():
        raise Error("quantize_weight's w holds a NaN, an infinity or a number past the range of f32")
    whole = w.shape[1] // size * size
    parts = [w[:, :whole].reshape(-1, size), *([w[:, whole:]] if whole < w.shape[1] else [])]
    fits = [_search(groups, format) for groups in parts]
    scale, offset = (np.hstack([each.reshape(len(w), -1) for each in column]) for column in zip(*fits, strict=True))
    return scale, offset


def _search(groups: Array, format: Format) -> tuple[Array, Array]:
    """Rounds with each candidate, refits the scale to those codes by least squares, and keeps the best."""
    groups = np.asarray(groups, order="F" if groups.shape[1] <= _SHORT_GROUP else "C")
    low, high = groups.min(axis=1, keepdims=True), groups.max(axis=1, keepdims=True)
    # The extreme keeps its sign, so that it can have the extra negative code. Dividing by it keeps squares finite.
    extreme = np.where(high > -low, high, low)
    unit = np.where(extreme == 0, np.float32(1), extreme)
    groups, low, high = groups / unit, np.minimum(low / unit, high / unit), np.maximum(low / unit, high / unit)
    exact, codes = np.empty_like(groups), np.empty_like(groups)
    if format.is_unsigned:
        centred, fits = np.nan_to_num((groups - (high + low) / 2) / (high - low), nan=0), []
        for stretch in _STRETCHES[format.bits]:
            np.multiply(centred, format.high * stretch, out=exact)
            exact += format.high / 2
            fits.append(_fit_with_offset(groups, _nearest(exact, format, codes)))
    else:
        fits = [_fit(np.multiply(groups, end, out=exact), end, format, codes) for end in _ends(format)]
    best = np.argmin(np.hstack([fit.error for fit in fits]), axis=1, keepdims=True)
    scale, offset, _ = (np.take_along_axis(np.hstack(column), best, axis=1) for column in zip(*fits, strict=True))
    return scale * unit, offset * unit


def _ends(format: Format) -> list[float]:
    """Where a group's extreme may land."""
    if not format.is_integer:
        return [FP8_MAX * stretch for stretch in _FP8_STRETCHES]
    plain = -format.high, format.low + 0.5  # the two usual ways of rounding to min and max
    return [*plain, *(format.low * stretch for stretch in _STRETCHES[format.bits])]


def _fit(exact: Array, end: float, format: Format, scratch: Array) -> _Fit:
    """From what rounding loses, which is small, so that nothing cancels. It overwrites both arrays."""
    codes = _nearest(exact, format, scratch)
    lost = np.subtract(exact, codes, out=exact)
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


def _nearest(exact: Array, format: Format, out: Array) -> Array:
    if format.is_integer:
        return np.rint(exact, out=out).clip(format.low, format.high, out=out)
    out[...] = exact.clip(-FP8_MAX, FP8_MAX).astype(numpy_dtype("fp8"))
    return out


def _round_rows(w: Array, scale: Array, offset: Array, size: int, format: Format, codes: Array) -> list[float]:
    """Fills in `codes`, and returns the sums of the squares of the errors and of the weights."""
    scale, offset = (by_element(each, size, w.shape[1]) for each in (scale, offset))
    shifted = np.subtract(w, offset, dtype=np.float32)
    steps = shifted / np.where(scale == 0, np.float32(np.inf), scale)
    codes[...] = _nearest(steps, format, steps)
    shifted -= np.multiply(steps, scale, out=steps)
    return [float(_dot(wide := each.astype(np.float64), wide).sum()) for each in (shifted, w)]
