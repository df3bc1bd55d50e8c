"""The ops that each thread does by itself, on its own registers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...arrays.conversion import Array
from ...arrays.dtypes import numpy_dtype
from ...passes.ir.attributes import integers
from ...passes.ir.mlir import arith, ir, llvm, name_of
from ...passes.machine.formats import format_of_type

ArrayFunction = Callable[..., Any]


def dtype_of(type: ir.Type) -> np.dtype[Any]:
    element = type.element_type if isinstance(type, ir.ShapedType) else type
    if isinstance(element, ir.F64Type):  # of a literal
        return np.dtype(np.float64)
    if isinstance(element, ir.FloatType):
        return numpy_dtype(str(format_of_type(element)))
    return np.dtype(
        "i8" if isinstance(element, ir.IndexType) else bool if element.width == 1 else f"i{element.width // 8}"
    )


def length_of(type: ir.Type) -> int:
    return math.prod(type.shape) if isinstance(type, ir.VectorType) else 1


def uniform(value: Any, dtype: Any = np.int64) -> Array:
    return np.array(value, dtype).reshape(1, 1, -1)


def _unsigned(x: Array) -> Array:
    return x if x.dtype == bool else x.view(f"u{x.itemsize}")


def _signed(x: Array) -> Array:
    return -x.astype(np.int8) if x.dtype == bool else x


def _as_unsigned(function: ArrayFunction) -> ArrayFunction:
    return lambda *operands: function(*map(_unsigned, operands))


def _as_signed(function: ArrayFunction) -> ArrayFunction:
    return lambda *operands: function(*map(_signed, operands))


def _same(x: Array) -> Array:
    return x


def _table(dialect: str, **functions: ArrayFunction) -> dict[str, ArrayFunction]:
    return {f"{dialect}.{name}": function for name, function in functions.items()}


def _ceildiv(a: Array, b: Array) -> Array:
    return (a + b - 1) // b


# Each result is then converted to its type.
_FUNCTIONS = {
    **_table("arith", addf=np.add, subf=np.subtract, mulf=np.multiply, divf=np.divide, negf=np.negative),
    **_table("arith", maximumf=np.maximum, minimumf=np.minimum, maxnumf=np.fmax, minnumf=np.fmin, select=np.where),
    **_table("arith", andi=np.bitwise_and, ori=np.bitwise_or, xori=np.bitwise_xor, shli=np.left_shift),
    **_table("arith", addi=_as_signed(np.add), subi=_as_signed(np.subtract), muli=_as_signed(np.multiply)),
    **_table("arith", maxsi=_as_signed(np.maximum), minsi=_as_signed(np.minimum), shrsi=np.right_shift),
    **_table(
        "arith", maxui=_as_unsigned(np.maximum), minui=_as_unsigned(np.minimum), shrui=_as_unsigned(np.right_shift)
    ),
    **_table("arith", divui=_as_unsigned(np.floor_divide), remui=_as_unsigned(np.remainder)),
    **_table("arith", extf=_same, truncf=_same, trunci=_same, index_cast=_same, extsi=_signed, sitofp=_signed),
    **_table("arith", extui=_unsigned, uitofp=_unsigned, index_castui=_unsigned),
    **_table("arith", fptosi=lambda x: x.astype(np.int64), fptoui=lambda x: x.astype(np.int64)),
    **_table("index", minu=_as_unsigned(np.minimum), maxu=_as_unsigned(np.maximum), ceildivu=_as_unsigned(_ceildiv)),
    **_table("math", absf=np.abs, sqrt=np.sqrt, rsqrt=lambda x: 1 / np.sqrt(x), floor=np.floor, ceil=np.ceil),
    **_table("math", trunc=np.trunc, roundeven=np.rint, fma=lambda a, b, c: a.astype(np.float64) * b + c),
}
_ORDERS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _compare_integers(predicate: str) -> ArrayFunction:
    return (_as_unsigned if predicate[0] == "u" else _as_signed)(_ORDERS[predicate[-2:]])


def _compare_floats(predicate: str, a: Array, b: Array) -> Array:
    is_unordered = np.isnan(a) | np.isnan(b)
    if predicate.startswith("always"):
        return np.full_like(is_unordered, predicate == "alwaystrue")
    if predicate in ("ord", "uno"):
        return is_unordered == (predicate == "uno")
    return np.where(is_unordered, predicate[0] == "u", _ORDERS[predicate[1:]](a, b))


def _constant(op: ir.OpView) -> Array:
    dtype, value = dtype_of(op.result.type), op.attributes["value"]
    if isinstance(value, ir.DenseElementsAttr):  # the passes make no vector but of one number
        value = value.get_splat_value()
    number = value.value if dtype.kind != "i" else np.array(value.value).astype(dtype)
    return uniform([number] * length_of(op.result.type), dtype)


def _joined(*parts: Array) -> Array:
    shape = np.broadcast_shapes(*(part.shape[:2] for part in parts))
    return np.concatenate([np.broadcast_to(part, (*shape, part.shape[2])) for part in parts], 2)


def _picking(op: ir.OpView) -> Array | None:
    """Returns the indices that an op picks among all its operands' elements, or None if it does more than pick."""
    types = [operand.type for operand in op.operands]
    first = np.arange(length_of(types[0])).reshape(getattr(types[0], "shape", ())) if types else np.zeros(0, int)
    match name_of(op):
        case "vector.from_elements" | "vector.shape_cast":
            return np.arange(length_of(op.result.type))
        case "vector.broadcast":
            return np.broadcast_to(first, op.result.type.shape)
        case "vector.shuffle":
            return np.arange(sum(map(length_of, types))).reshape(-1, *first.shape[1:])[integers(op.mask)]
        case "vector.extract":
            return first[tuple(integers(op.static_position))]
        case "vector.extract_strided_slice":
            return first[
                tuple(slice(at, at + size) for at, size in zip(integers(op.offsets), integers(op.sizes), strict=True))
            ]
    return None


def function_of(op: ir.OpView) -> ArrayFunction | None:
    """Returns a NumPy function for an arithmetic op. It takes the operands, and gives a list of the results."""
    name = name_of(op)
    if name in ("arith.constant", "index.constant"):
        value = _constant(op)
        return lambda: [value]
    if name == "llvm.mlir.zero":  # the sums of `wgmma` are a struct
        zeros = uniform([0] * len(llvm.StructType(op.result.type).body), np.float32)
        return lambda: [zeros]
    if name == "llvm.extractvalue":
        position = integers(op.attributes["position"])
        return lambda x: [x[..., position]]
    if name in ("arith.bitcast", "vector.bitcast"):
        dtype = dtype_of(op.result.type)
        return lambda x: [np.ascontiguousarray(x).view(dtype)]
    if name == "vector.to_elements":
        return lambda x: [x[..., at : at + 1] for at in range(x.shape[-1])]
    if name == "ub.poison":  # what the canonicalizer leaves of a value that nothing uses
        size = (dtype := dtype_of(op.result.type)).itemsize * length_of(op.result.type)
        return lambda: [np.full((1, 1, size), 0xFF, np.uint8).view(dtype)]
    if (
        name.startswith("vector.")
        and name not in ("vector.load", "vector.store")
        and (picked := _picking(op)) is not None
    ):
        return lambda *parts: [_joined(*parts)[..., np.reshape(picked, -1)]]
    function = _FUNCTIONS.get(name)
    if name == "arith.cmpi":
        function = _compare_integers(arith.CmpIPredicate(op.predicate.value).name)
    elif name == "arith.cmpf":
        function = functools.partial(_compare_floats, arith.CmpFPredicate(op.predicate.value).name.lower())
    if function is None:
        return None
    if (dtype := dtype_of(op.result.type)).kind == "b":
        return lambda *operands: [(function(*operands) & 1).astype(bool)]
    return lambda *operands: [function(*operands).astype(dtype, copy=False)]
