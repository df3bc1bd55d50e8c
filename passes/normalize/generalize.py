"""Leaves `linalg.generic` as the only op that computes on tensors.

func.func @f(%x: tensor<4xf32>, %alpha: f32)      func.func @f(%x: tensor<4xf32>, %boxed: tensor<f32>)
  %ones = arith.constant dense<1.0>                 %alpha = tensor.extract %boxed[]
  %y = arith.addf %x, %ones                 ->      %ones = linalg.generic { yield 1.0 }
                                                    %y = linalg.generic ins(%x, %ones) { addf }
"""

from ..ir.annotations import argument_notes, result_notes, retype
from ..ir.base import Pass, run_upstream
from ..ir.mlir import DYNAMIC, arith, before, find_all, func, functions, ir, replace, tensor
from ..ir.reshapes import cast_tensor
from ..ir.structured import empty, filled


class Generalize(Pass):
    """Turn named ops, splats and arithmetic on tensors into linalg.generic."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            _box_scalar_arguments(function)
        for op in find_all(module, tensor.SplatOp, arith.ConstantOp):
            _splat_to_fill(op)
        run_upstream(module, "convert-elementwise-to-linalg", "linalg-generalize-named-ops")


def _box_scalar_arguments(function: func.FuncOp) -> None:
    """Makes each scalar argument a tensor, since a layer takes every argument by pointer."""
    scalars = [argument for argument in function.arguments if isinstance(argument.type, ir.FloatType | ir.IntegerType)]
    for argument in scalars:
        argument.set_type(ir.RankedTensorType.get([], argument.type))
        with ir.InsertionPoint.at_block_begin(function.entry_block):
            unboxed = tensor.ExtractOp(argument, [])
        argument.replace_all_uses_except(unboxed.result, unboxed.operation)
    if scalars:
        retype(function, argument_notes(function), result_notes(function))


def _splat_to_fill(op: ir.OpView) -> None:
    if not isinstance(op.result.type, ir.RankedTensorType):
        return
    type = op.result.type
    with before(op):
        if isinstance(op, tensor.SplatOp):
            scalar, dynamic = op.input, iter(op.dynamicSizes)
        elif isinstance(op.value, ir.DenseElementsAttr) and op.value.is_splat:
            scalar, dynamic = arith.constant(type.element_type, op.value.get_splat_value()), iter(())
        else:
            return
        sizes = [next(dynamic) if size == DYNAMIC else size for size in type.shape]
        replace(op, [cast_tensor(filled(empty(sizes, type.element_type), scalar), type)])
