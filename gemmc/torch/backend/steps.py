"""What each ATen op is in gemmc. Every tensor is taken as a matrix, with its last axis for the columns."""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ... import ops
from ...graph.graph import Graph
from ...graph.values import Value
from ...passes.core.errors import Error
from ...weights.quantized import QuantizedWeight
from ..tensors import FLOAT_DTYPES, NAMES, to_array
from . import constants, quantization
from .constants import WeightSource
from .nodes import are_equal, arguments_of, name_of, require_tensors, shape_of, short_name, static, tensor_of
from .quantization import READERS

MATRIX, ROW, COLUMN, SCALAR = "matrix", "row", "column", "scalar"
PRODUCTS = {
    *("mm", "bmm", "addmm", "baddbmm", "_int_mm", "gemmc.linear"),
    *("_weight_int8pack_mm", "_weight_int4pack_mm_for_cpu"),
}

Layouts = dict[str, tuple[Any, ...]]  # the shapes that an op's operands may have, with all the result's axes


class StepInput(NamedTuple):
    node: Node
    layout: str  # how it is broadcast to the result or, for a scale or a zero point, the key of its reader

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which a kernel takes this input."""
        return READERS[self.layout].dtype if self.layout in READERS else tensor_of(self.node).dtype


class Step(NamedTuple):
    """One op, as gemmc computes it. `build` takes the product, if the op has one, and then the operands."""

    operands: list[StepInput]
    build: Callable[..., Value]
    factors: tuple[Node, ...] = ()  # the activations, and the weights unless they are constant
    weights: WeightSource | None = None


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _power(x: Value, exponent: float) -> Value:
    if exponent not in (2, 3):
        raise Error("only squares and cubes are fused")
    return x * x if exponent == 2 else x * x * x


def _to_copy(x: Value, dtype: torch.dtype | None, *_: Any) -> Value:
    return quantization.rounded(x, NAMES[dtype] if dtype else x.dtype)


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
    "quantize_per_tensor": quantization.quantize,
    "dequantize_per_tensor": quantization.dequantize,
    **{
        name: getattr(ops, name)
        for name in ("relu", "gelu", "silu", "sigmoid", "tanh", "hardswish", "hardsigmoid", "leaky_relu", "clamp")
    },
}
# These are computed again inside the region that reads them, where they decide its kernel.
PROLOGUES = {"_to_copy", "quantize_per_tensor", "dequantize_per_tensor"}


def step_of(node: Node, parameters: Collection[Node]) -> Step | None:
    try:
        if short_name(node) in PRODUCTS:
            return product_step(node, parameters)
        if short_name(node) in _ELEMENTWISE:
            _require_matrix(node)
            return elementwise_step(node, _layouts(node))
    except Error:  # `leftovers.py` asks again, to tell the user why
        pass
    return None


def _require_matrix(result: Node) -> None:
    require_tensors(NAMES, result)
    if not tensor_of(result).ndim or not _is_contiguous(tensor_of(result)):
        raise Error("its result does not lie row by row")


def _is_contiguous(tensor: torch.Tensor) -> bool:
    axes = (axis for axis, size in enumerate(tensor.shape) if static(size) != 1)
    return all(are_equal([tensor.stride(axis)], [math.prod(tensor.shape[axis + 1 :])]) for axis in axes)


def _layouts(result: Node) -> Layouts:
    *rows, columns = whole = shape_of(result)
    return {MATRIX: whole, SCALAR: (1,) * len(whole), ROW: (*[1] * len(rows), columns), COLUMN: (*rows, 1)}


def _operand(node: Any, result: Node, layouts: Layouts) -> StepInput | None:
    if (tensor := tensor_of(node)) is None or tensor.dtype not in NAMES:
        return None
    shape = (1,) * (tensor_of(result).ndim - tensor.ndim) + shape_of(node)
    layout = next((layout for layout, wanted in layouts.items() if are_equal(shape, wanted)), None)
    return StepInput(node, layout) if layout else None


def _parameter(node: Node, reader: str | None) -> StepInput | None:
    tensor = tensor_of(node)
    is_one_number = tensor is not None and not tensor.is_complex() and static(tensor.numel()) == 1
    return StepInput(node, reader) if reader and is_one_number else None


def elementwise_step(node: Node, layouts: Layouts) -> Step | None:
    if (name := short_name(node)) not in _ELEMENTWISE:
        return None
    arguments, function = arguments_of(node), _ELEMENTWISE[name]
    if name_of(node).startswith("quantized_decomposed."):
        parameters = zip(arguments[1:], quantization.parameter_layouts(name, arguments), strict=True)
        operands = [_operand(arguments[0], node, layouts)]
        operands += (_parameter(each, reader) for each, reader in parameters if isinstance(each, Node))
    else:
        operands = [_operand(each, node, layouts) for each in arguments if isinstance(each, Node)]

    def build(*values: Value) -> Value:
        given = iter(values)
        return function(*(next(given) if isinstance(each, Node) else each for each in arguments))

    if not (known := [each for each in operands if each]) or known != operands:
        return None
    try:
        trial = build(*(Graph().input("x", (), NAMES[each.dtype]) for each in known))
    except (Error, TypeError, ArithmeticError):  # also an overload with other arguments, such as a rounding mode
        return None
    wanted = tensor_of(node).dtype
    return Step(known, build) if wanted in FLOAT_DTYPES or NAMES[wanted] == trial.dtype else None


def product_step(node: Node, parameters: Collection[Node]) -> Step:
    """Returns the step for a matrix product, or raises an error that says why gemmc does not take it."""
    _require_matrix(node)
    weights, b, addend, alpha, beta = None, None, None, 1.0, 1.0
    match short_name(node), arguments_of(node):
        case (("mm" | "bmm" | "_int_mm"), [a, b]):
            pass
        case (("addmm" | "baddbmm"), [addend, a, b, int() | float() as beta, int() | float() as alpha]):
            addend = addend if beta else None
        case "gemmc.linear", [a, weight, addend, layer, *_]:
            weights = constants.of_converted_layer(layer, weight)
        case "_weight_int8pack_mm", [a, codes, scales]:
            weights = WeightSource((codes, scales), _int8_weights)
        case "_weight_int4pack_mm_for_cpu", [a, packed, int(group_size), scales_and_zeros]:
            weights = WeightSource((packed, scales_and_zeros), partial(_int4_weights, group_size=group_size))
        case _:
            raise Error("it has an out_dtype, or a number that is complex or not known until it is called")
    require_tensors((*FLOAT_DTYPES, torch.int8, torch.uint8), *(each for each in (a, b) if each is not None))
    operand = None if addend is None else _operand(addend, node, _layouts(node))
    if addend is not None and not operand:
        raise Error("what it adds is not whole, a row, a column or one number")
    if not alpha:
        raise Error("its alpha is 0, so PyTorch may not read the factors at all")
    if tensor_of(a).dtype not in FLOAT_DTYPES and not _sums_fit(node, a):
        raise Error("its integer sums may wrap round")
    if b is not None and tensor_of(b).ndim == 2 and constants.is_constant(b, parameters):
        weights = constants.of_matrix(b)
    # Codes are weights even where a function takes them as arguments.
    inputs = {*parameters, *node.graph.find_nodes(op="placeholder")}
    if weights and not all(constants.is_constant(each, inputs) for each in weights.operands):
        raise Error("its codes or scales are computed in each call, or have a dynamic shape")
    if weights and not (static(shape_of(a)[-1]) and static(shape_of(node)[-1])):
        raise Error("its weights are constant, but its N or K is dynamic")

    def build(product: Value, *addends: Value) -> Value:
        return sum((_scaled(each, beta) for each in addends), _scaled(product, alpha))

    return Step([operand] if operand else [], build, (a,) if weights else (a, b), weights)


def _sums_fit(node: Node, a: Node) -> bool:
    """Whether an integer product's sums always fit s32. PyTorch lets them wrap round, where gemmc would refuse."""
    return bool(tensor_of(node).dtype == torch.int32 and (static(shape_of(a)[-1]) or math.inf) * 255 * 255 < 2**31)


def _int8_weights(codes: torch.Tensor, scales: torch.Tensor) -> tuple[QuantizedWeight, None]:
    return QuantizedWeight(to_array(codes), constants.by_channel(scales, len(codes))), None


def _int4_weights(
    packed: torch.Tensor, scales_and_zeros: torch.Tensor, group_size: int
) -> tuple[QuantizedWeight, None]:
    return QuantizedWeight.from_tinygemm(to_array(packed), to_array(scales_and_zeros), group_size), None
