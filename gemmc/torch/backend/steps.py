"""What each ATen op is in gemmc. Every tensor is taken as a matrix, with its last axis for the columns."""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ... import ops
from ...graph import Graph, Value
from ...passes.support.errors import Error
from ...passes.support.formats import FORMATS
from ...weights import QuantizedWeight
from ..tensors import FLOAT_DTYPES, NAMES, to_array
from . import constants
from .constants import Weights
from .nodes import are_equal, arguments_of, name_of, shape_of, static, tensor_of

MATRIX, ROW, COLUMN, SCALAR = "matrix", "row", "column", "scalar"
NARROWED = {torch.float64: torch.float32, torch.int64: torch.int32}  # for a scale or a zero point that is one number


Layouts = dict[str, tuple[Any, ...]]  # the shapes that an op's operands may have, with all the result's axes


class Operand(NamedTuple):
    node: Node
    layout: str  # how it is broadcast to the result


class Step(NamedTuple):
    """`build` takes the product, if the op has one, and then the operands."""

    operands: list[Operand]
    build: Callable[..., Value]
    factors: tuple[Node, ...] = ()  # the activations, and the weights unless they are constant
    weights: Weights | None = None


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _power(x: Value, exponent: float) -> Value:
    if exponent not in (2, 3):
        raise Error("only squares and cubes are fused")
    return x * x if exponent == 2 else x * x * x


def _quantize(x: Value, scale: Any, zero_point: Any, low: int, high: int, dtype: torch.dtype) -> Value:
    """PyTorch multiplies by the scale's reciprocal, which rounds some ties the other way than a division would."""
    format, steps = FORMATS[NAMES[dtype]], ops.cast(x, "f32") * (1 / scale)
    if (low, high) != (format.low, format.high):
        if isinstance(zero_point, Value):
            raise Error("a narrower range needs a zero point that is a number")
        steps = ops.clamp(steps, low - zero_point, high - zero_point)
    return ops.quantize(steps, 1, zero_point, format.name)


def _to_copy(x: Value, dtype: torch.dtype | None, *_: Any) -> Value:
    return ops.cast(x, NAMES[dtype] if dtype else x.dtype)


# Each takes all the op's arguments. One that raises an error on them leaves the op to PyTorch.
_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "add": lambda a, b, alpha: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha: b - _scaled(a, alpha),
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "neg": lambda x: -x,
    "pow": _power,
    "hardtanh": ops.clamp,
    "clamp_min": ops.clamp,
    "clamp_max": lambda x, high: ops.clamp(x, None, high),
    "_to_copy": _to_copy,
    "quantize_per_tensor": _quantize,
    "dequantize_per_tensor": lambda x, scale, zero_point, *_: ops.dequantize(x, scale, zero_point),
    **{
        name: getattr(ops, name)
        for name in ("relu", "gelu", "silu", "sigmoid", "tanh", "hardswish", "hardsigmoid", "leaky_relu", "clamp")
    },
}
# These are computed again inside the region that reads them, where they decide its kernel.
PROLOGUES = {"_to_copy", "quantize_per_tensor", "dequantize_per_tensor"}


def short_name(node: Node) -> str:
    namespace, name, _ = (name_of(node) or "..").split(".")
    return name if namespace in ("aten", "quantized_decomposed") else f"{namespace}.{name}"


def step_of(node: Node, parameters: Collection[Node]) -> Step | None:
    result = tensor_of(node)
    if result is None or not name_of(node) or result.dtype not in NAMES or not result.ndim:
        return None
    if 0 in map(static, result.shape) or not _is_contiguous(result):
        return None
    return elementwise_step(node, _layouts(node)) or _product(node, parameters)


def _is_contiguous(tensor: torch.Tensor) -> bool:
    axes = (axis for axis, size in enumerate(tensor.shape) if static(size) != 1)
    return all(are_equal([tensor.stride(axis)], [math.prod(tensor.shape[axis + 1 :])]) for axis in axes)


def _layouts(result: Node) -> Layouts:
    *rows, columns = whole = shape_of(result)
    return {MATRIX: whole, SCALAR: (1,) * len(whole), ROW: (*[1] * len(rows), columns), COLUMN: (*rows, 1)}


def _operand(node: Any, result: Node, layouts: Layouts) -> Operand | None:
    if (tensor := tensor_of(node)) is None or (NARROWED.get(tensor.dtype, tensor.dtype) not in NAMES):
        return None
    shape = (1,) * (tensor_of(result).ndim - tensor.ndim) + shape_of(node)
    layout = next((layout for layout, wanted in layouts.items() if are_equal(shape, wanted)), None)
    is_exact = tensor.dtype in NAMES or (layout == SCALAR and "quantize" in short_name(result))
    return Operand(node, layout) if layout and is_exact else None


def elementwise_step(node: Node, layouts: Layouts) -> Step | None:
    if short_name(node) not in _ELEMENTWISE:
        return None
    arguments, function = arguments_of(node), _ELEMENTWISE[short_name(node)]
    operands = [_operand(each, node, layouts) for each in arguments if isinstance(each, Node)]

    def build(*values: Value) -> Value:
        given = iter(values)
        return function(*(next(given) if isinstance(each, Node) else each for each in arguments))

    if not (known := [each for each in operands if each]) or known != operands:
        return None
    try:
        dtypes = (NARROWED.get(dtype := tensor_of(each.node).dtype, dtype) for each in known)
        trial = build(*(Graph().input("x", (), NAMES[dtype]) for dtype in dtypes))
    except (Error, TypeError, ArithmeticError):  # also an overload with other arguments, such as a rounding mode
        return None
    wanted = tensor_of(node).dtype
    return Step(known, build) if wanted in FLOAT_DTYPES or NAMES[wanted] == trial.dtype else None


def _product(node: Node, parameters: Collection[Node]) -> Step | None:
    weights, b, addend, alpha, beta = None, None, None, 1.0, 1.0
    match short_name(node), arguments_of(node):
        case (("mm" | "bmm" | "_int_mm"), [a, b]):
            pass
        case (("addmm" | "baddbmm"), [addend, a, b, int() | float() as beta, int() | float() as alpha]):
            addend = addend if beta else None
        case "gemmc.linear", [a, key, addend, _]:
            weights = constants.of_converted_layer(key)
        case "_weight_int8pack_mm", [a, codes, scales]:
            weights = Weights((codes, scales), _int8_weights)
        case "_weight_int4pack_mm_for_cpu", [a, packed, int(group_size), scales_and_zeros]:
            weights = Weights((packed, scales_and_zeros), partial(_int4_weights, group_size=group_size))
        case _:
            return None
    operand = None if addend is None else _operand(addend, node, _layouts(node))
    factors = [tensor_of(each) for each in (a, b) if each is not None]
    if (addend is not None and not operand) or any(each is None or 0 in map(static, each.shape) for each in factors):
        return None
    if any(each.dtype not in (*FLOAT_DTYPES, torch.int8, torch.uint8) for each in factors):
        return None
    if factors[0].dtype not in FLOAT_DTYPES and not _sums_fit(node, a):
        return None
    if b is not None and factors[1].ndim == 2 and constants.is_constant(b, parameters):
        weights = constants.of_matrix(b)
    # Codes are weights even where a function takes them as arguments.
    inputs = {*parameters, *node.graph.find_nodes(op="placeholder")}
    if weights and not all(constants.is_constant(each, inputs) for each in weights.operands):
        return None
    if weights and not (static(shape_of(a)[-1]) and static(shape_of(node)[-1])):
        return None

    def build(product: Value, *addends: Value) -> Value:
        return sum((_scaled(each, beta) for each in addends), _scaled(product, alpha))

    return Step([operand] if operand else [], build, (a,) if weights else (a, b), weights)


def _sums_fit(node: Node, a: Node) -> bool:
    """PyTorch lets integer sums wrap round, where gemmc would refuse them."""
    return bool(tensor_of(node).dtype == torch.int32 and (static(shape_of(a)[-1]) or math.inf) * 255 * 255 < 2**31)


def _int8_weights(codes: torch.Tensor, scales: torch.Tensor) -> tuple[QuantizedWeight, None]:
    return QuantizedWeight(to_array(codes), constants.by_channel(scales, len(codes))), None


def _int4_weights(
    packed: torch.Tensor, scales_and_zeros: torch.Tensor, group_size: int
) -> tuple[QuantizedWeight, None]:
    return QuantizedWeight.from_tinygemm(to_array(packed), to_array(scales_and_zeros), group_size), None
