"""Works out the elements of small values while a graph is built. That is how arithmetic on shapes becomes sizes."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..arrays.conversion import Array
from ..arrays.dtypes import FLOATS, numpy_dtype
from ..graph.values import Value, constant_array, sizes_in
from ..passes.core.errors import Error
from ..passes.core.limits import MAX_ELEMENTS
from ..passes.core.sizes import Dynamic, Size, derived, is_never_negative, quotient
from ..passes.machine.formats import FORMATS, Format
from .facts import facts

_MOST_ELEMENTS = 256


class _Unknown(Exception):
    pass


def contents(value: Value) -> Array | None:
    """Returns the elements, as Python's numbers and sizes, or None unless they are the same in every call."""
    known, pending = facts().contents, [value]
    while pending:
        last = pending[-1]
        is_small = all(isinstance(size, int) for size in last.shape) and math.prod(last.shape) <= _MOST_ELEMENTS  # type: ignore[operator]
        stays_codes = last.dtype == "fp8" or (last._op == "dequantize" and len(last.shape) > 1)  # as weights must
        if last in known or not is_small or last._op not in _KNOWN_OPS or stays_codes:
            known.setdefault(pending.pop(), None)
        elif missing := [each for each in last._operands if each not in known]:
            pending += missing
        else:
            known[pending.pop()] = _evaluated(last, [known[each] for each in last._operands])
    return known[value]


def listed(x: Value | Array, what: str) -> list[Any]:
    if (found := contents(x) if isinstance(x, Value) else x) is None:
        raise Error(f"its {what} must follow from constants and shapes alone")
    return list(found.reshape(-1).tolist())


def integers(x: Value | Array, what: str) -> list[int]:
    if not all(isinstance(each, int) for each in listed(x, what)):
        raise Error(f"its {what} must be constant integers")
    return listed(x, what)


def number_in(x: Value) -> Any:
    """Returns the one number or size that all of a value's elements are, or None."""
    while x._op in ("broadcast", "reshape"):
        [x] = x._operands
    found = contents(x) if all(size == 1 for size in x.shape) else None
    return None if found is None else found.item()


def _evaluated(value: Value, operands: list[Any]) -> Array | None:
    if any(each is None for each in operands):
        return None
    try:
        with np.errstate(all="ignore"):
            result = np.broadcast_to(np.asarray(_computed(value, operands), object), value.shape)  # type: ignore[arg-type]
            return np.asarray(np.frompyfunc(partial(_as_element, value.dtype), 1, 1)(result), object)
    except (_Unknown, Error, TypeError, ValueError, ArithmeticError, IndexError):
        return None


def _computed(value: Value, operands: list[Any]) -> Any:
    shape: Any = value.shape
    starts: Any = list(map(facts().simplest, sizes_in(value)))
    match value._op:
        case "constant":
            return constant_array(value).astype(np.float64 if value.dtype in FLOATS else np.int64).tolist()
        case "number":
            return value._parameters[0]
        case "size" | "arange":
            return np.array([starts[0] + at for at in range(math.prod(shape))], object).reshape(shape)
        case "reshape":
            return operands[0].reshape(shape)
        case "transpose":
            return operands[0].transpose(*value._parameters)
        case "slice":
            places = zip(starts, shape, value._parameters[1], strict=True)
            return operands[0][np.ix_(*(range(start, start + count * step, step) for start, count, step in places))]
        case "concatenate":
            return np.concatenate(operands, *value._parameters)
        case "take":
            return operands[0].take(operands[1].astype(np.intp), value._parameters[0])
        case "quantize":
            return np.frompyfunc(partial(_code, FORMATS[value.dtype]), len(operands), 1)(*operands)
    return np.frompyfunc(_ON_ELEMENTS[value._op], len(operands), 1)(*operands)


def _as_element(dtype: str, number: Any) -> Any:
    if isinstance(number, Dynamic):
        if dtype not in ("s64", "s32"):
            raise _Unknown
        return number
    if dtype in FLOATS:
        return float(np.float32(number).astype(numpy_dtype(dtype)))
    return int(bool(number)) if dtype == "bool" else np.int64(int(number)).astype(numpy_dtype(dtype)).item()


def _code(format: Format, y: float, scale: float, zero_point: int = 0) -> Any:
    return np.clip(np.rint(np.nan_to_num(np.float32(y) / np.float32(scale))) + zero_point, format.low, format.high)


def _is_at_most(left: Any, right: Any) -> bool:
    if not isinstance(left, Dynamic) and not isinstance(right, Dynamic):
        return bool(left <= right)
    if isinstance(bound := right if isinstance(left, Dynamic) else left, int) and abs(bound) > MAX_ELEMENTS:
        return (bound > 0) == (bound is right)
    if is_never_negative(right - left) or is_never_negative(left - right - 1):
        return is_never_negative(right - left)
    raise _Unknown


def _is_equal(left: Any, right: Any) -> bool:
    if isinstance(right, Dynamic) and not isinstance(left, Dynamic):
        left, right = right, left
    if not isinstance(left, Dynamic) or left == right:
        return bool(left == right)
    return not (_is_at_most(right + 1, left) or _is_at_most(left + 1, right))


def _times(left: Any, right: Any) -> Any:
    for size, number in (left, right), (right, left):
        if isinstance(size, Dynamic) and isinstance(number, int) and number < 0:
            return 0 - size * -number
    return left * right


def _quotient(left: Size, right: Size) -> Size:
    if isinstance(left, int) and isinstance(right, int):
        return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)
    if (whole := quotient(left, right)) is not None:
        return whole
    if not isinstance(right, int) or not is_never_negative(left + 1):
        raise _Unknown
    return derived(left, 0, right)


def _extreme(pick_right: bool, left: Any, right: Any) -> Any:
    if left != left or right != right:
        return math.nan
    return right if _is_at_most(left, right) == pick_right else left


_ON_ELEMENTS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": _times,
    "divide": operator.truediv,
    "quotient": _quotient,
    "power": math.pow,
    "sqrt": math.sqrt,
    "floor": math.floor,
    "ceil": math.ceil,
    "abs": lambda x: x if _is_at_most(0, x) else 0 - x,
    "maximum": partial(_extreme, True),
    "minimum": partial(_extreme, False),
    "equal": _is_equal,
    "not_equal": lambda a, b: not _is_equal(a, b),
    "less_equal": _is_at_most,
    "greater_equal": lambda a, b: _is_at_most(b, a),
    "less": lambda a, b: a == a and b == b and not _is_at_most(b, a),
    "greater": lambda a, b: a == a and b == b and not _is_at_most(a, b),
    "logical_and": lambda a, b: a and b,
    "logical_or": lambda a, b: a or b,
    "logical_not": operator.not_,
    "where": lambda condition, if_true, if_false: if_true if condition else if_false,
    "dequantize": lambda code, scale, zero_point=0: np.float32(code - zero_point) * scale,
    "cast": lambda x: x,
    "broadcast": lambda x: x,
}
_MOVES = "reshape", "transpose", "slice", "concatenate", "take"
_KNOWN_OPS = {*_ON_ELEMENTS, *_MOVES, "constant", "number", "size", "arange", "quantize"}
