"""Refuses, by name and location, whatever the later passes cannot compile.

It also records each op's name in its location, so that a later refusal or `explain()` can speak
of the `linalg.matmul` that the user wrote after it has become a `linalg.generic`.
"""

from dataclasses import dataclass

from .support.base import Pass
from .support.errors import Refusal
from .support.limits import MAX_OPS, MAX_SCALAR_OPS, MAX_TENSORS
from .support.mlir import arith, find_all, func, ir, name_of, refuse, tensor
from .support.structured import axes_of, indexing_maps, is_structured, results_of


def _named(dialect: str, names: str) -> set[str]:
    return {f"{dialect}.{name}" for name in names.split()}


_FLOAT_OPS = {
    *_named("arith", "constant addf subf mulf divf negf maximumf minimumf maxnumf minnumf cmpf select extf truncf"),
    *_named("math", "absf sqrt rsqrt fma exp erf tanh floor ceil"),
}
_SHAPE_OPS = {
    *_named("tensor", "empty splat dim cast collapse_shape expand_shape extract"),
    *_named("arith", "constant muli divui divsi"),
}
_LINALG_OPS = _named(
    "linalg",
    "matmul contract matvec vecmat dot generic map elementwise fill copy transpose broadcast "
    "add sub mul div max min abs negf exp erf tanh sqrt rsqrt reciprocal square floor ceil",
)
_FLOATS = ir.F32Type | ir.BF16Type | ir.F16Type


@dataclass(frozen=True)
class CheckInput(Pass):
    """Refuse ops and types that gemmc cannot compile."""

    def run(self, module: ir.Module) -> None:
        function = _only_function(module)
        operations = list(function.entry_block.operations)
        if len(operations) > MAX_OPS or len(find_all(function)) > MAX_OPS + MAX_SCALAR_OPS:
            raise refuse(function, f"is past the limit of {MAX_OPS} ops, with {MAX_SCALAR_OPS} in their bodies")
        for op in operations[:-1]:
            _check_op(op)
            if not isinstance(op.location, ir.NameLoc):
                op.operation.location = ir.Location.name(name_of(op), op.location)
        if not isinstance(operations[-1], func.ReturnOp):
            raise refuse(operations[-1], "is not supported: the function must end in 'func.return'")
        _check_signature(function)


def _only_function(module: ir.Module) -> func.FuncOp:
    operations = list(module.body.operations)
    if not operations:
        raise Refusal("the module is empty; it must hold one 'func.func' of linalg on tensors")
    for position, op in enumerate(operations):
        if position or not isinstance(op, func.FuncOp):
            raise refuse(op, "is not supported here: the module must hold one 'func.func' and nothing else")
    if len(operations[0].body.blocks) != 1:
        raise refuse(operations[0], "must have a body of one block")
    return operations[0]


def _is_float_tensor(type: ir.Type) -> bool:
    return isinstance(type, ir.RankedTensorType) and isinstance(type.element_type, _FLOATS) and type.encoding is None


def _check_signature(function: func.FuncOp) -> None:
    inputs, results = list(function.type.inputs), list(function.type.results)
    if not results:
        raise refuse(function, "returns nothing; it must return at least one tensor")
    if len(inputs) + len(results) > MAX_TENSORS:
        raise refuse(function, f"is past the limit of {MAX_TENSORS} arguments and results")
    for type in (*(type for type in inputs if not isinstance(type, _FLOATS)), *results):
        if not _is_float_tensor(type):
            raise refuse(function, f"has {type} in its signature; expected ranked tensors of f32, bf16 or f16")


def _check_op(op: ir.OpView) -> None:
    name = name_of(op)
    if name not in _LINALG_OPS | _SHAPE_OPS | _FLOAT_OPS:
        raise refuse(op, "is not supported: gemmc compiles 2-D contractions, elementwise ops, reshapes and transposes")
    for value in (*op.operands, *op.results):
        is_size = name in _SHAPE_OPS and isinstance(value.type, ir.IndexType)
        if not (is_size or isinstance(value.type, _FLOATS) or _is_float_tensor(value.type)):
            raise refuse(op, f"works on {value.type}; expected ranked tensors of f32, bf16 or f16")
    if isinstance(op, tensor.ExtractOp) and (len(op.indices) or not isinstance(op.tensor.owner, ir.Block)):
        raise refuse(op, "is supported only on an argument of rank 0")
    if isinstance(op, arith.ConstantOp) and not isinstance(
        op.value, ir.DenseElementsAttr | ir.FloatAttr | ir.IntegerAttr
    ):
        raise refuse(op, "must hold its values as dense<...>; pass large weights as arguments")
    if is_structured(op):
        _check_structured(op)


def _check_structured(op: ir.OpView) -> None:
    for map in indexing_maps(op):
        loops = [axis for axis in axes_of(map) if axis is not None]
        others = [str(result) for result in results_of(map) if not isinstance(result, ir.AffineDimExpr)]
        if len(set(loops)) != len(loops) or set(others) - {"0"}:
            raise refuse(op, f"has the indexing map {map}; only permutations and broadcasts are supported")
    for inner in list(op.regions[0].blocks[0].operations)[:-1]:
        types = [value.type for value in (*inner.operands, *inner.results)]
        if name_of(inner) not in _FLOAT_OPS or not all(isinstance(t, _FLOATS) or str(t) == "i1" for t in types):
            if not name_of(op).endswith(("generic", "map")):
                raise refuse(op, f"computes '{name_of(inner)}', which is not supported")
            raise refuse(inner, f"is not supported in a body; these are, on floats: {', '.join(sorted(_FLOAT_OPS))}")
