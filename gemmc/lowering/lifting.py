"""Makes arguments of the large constants in MLIR text, so that they are packed as a graph's weights are.

func.func @f(%x) {                                  func.func @f(%x, %w) {
  %w = arith.constant dense_resource<w>      ->       linalg.matmul ins(%x, %w)
  linalg.matmul ins(%x, %w)
"""

import math
from collections.abc import Mapping

from ..arrays.dtypes import DTYPES
from ..graph.source import Lifted, Weight
from ..passes.core.literals import LARGE, data_in, decoded
from ..passes.ir.annotations import argument_notes, result_notes, retype
from ..passes.ir.mlir import arith, context, find_all, functions, ir, replace, users
from ..passes.ir.parsing import parse
from ..passes.ir.resources import require_bytes, resource_of
from ..passes.machine.formats import FORMATS, format_of_type
from ..passes.normalize.resolve_symbols import keep_one_function

_MOST_IN_DECIMAL = 100  # MLIR prints more elements in hexadecimal


def lift(text: str, sizes: Mapping[str, int]) -> Lifted:
    """Lifts the constants of `text`. `sizes` has the bytes of each resource whose data was taken out of it."""
    with context():
        module = parse(text)
        keep_one_function(module)
        if len(functions(module)) != 1:  # which `check-input` will explain
            return Lifted(text, (), ())
        [function] = functions(module)
        notes, results = argument_notes(function), result_notes(function)
        arguments: dict[ir.Attribute, ir.Value] = {}
        weights, left = [], {}
        for op in find_all(function, arith.ConstantOp):
            name, type = resource_of(op), op.result.type
            if name not in sizes and not _is_large_literal(op):
                continue
            if not users(op.result):
                op.erase()
                continue
            if name is not None:
                require_bytes(op, name, sizes[name])
            if dtype := dtype_of(type):
                if op.value not in arguments:
                    arguments[op.value] = function.entry_block.add_argument(type, op.location)
                    weights.append(Weight(_bytes_of(op.value) if name is None else name, dtype, tuple(type.shape)))
                replace(op, [arguments[op.value]])
            elif name is not None:
                left[name] = str(op.value).removesuffix(f" : {type}")
        if not weights and not sizes:
            return Lifted(text, (), ())
        if weights:
            retype(function, notes + [{}] * len(weights), results)
        return Lifted(module.operation.get_asm(enable_debug_info=True), tuple(weights), tuple(left.items()))


def dtype_of(type: ir.Type) -> str | None:
    """Returns the dtype of a tensor that a layer can take as an argument."""
    format = format_of_type(type.element_type) if isinstance(type, ir.RankedTensorType) and not type.encoding else None
    return format.name if format and format.name in DTYPES else None


def _is_large_literal(op: arith.ConstantOp) -> bool:
    """Whether it is a large `dense<[...]>`, whose numbers only MLIR's parser can read."""
    if not isinstance(op.value, ir.DenseElementsAttr) or op.value.is_splat or not (dtype := dtype_of(op.result.type)):
        return False
    count = math.prod(op.result.type.shape)
    return count > _MOST_IN_DECIMAL and count * FORMATS[dtype].bits > 8 * LARGE


def _bytes_of(value: ir.DenseElementsAttr) -> bytes:
    text = str(value).encode()  # since the bindings give no buffer for bf16 or fp8
    return decoded(text, data_in(text)[0])
