"""Refuses, by name and location, whatever is not linalg on tensors, or could not be run safely.

It also records each op's name in its location, so that a later refusal or `explain()` can speak
of the `linalg.matmul` that the user wrote after it has become a `linalg.generic`.
"""

from ..core.errors import Error
from ..core.limits import MAX_OPS, MAX_SCALAR_OPS, MAX_TENSORS
from ..ir.base import Pass
from ..ir.mlir import arith, func, ir, name_of, refuse, scf, terminator, walk
from ..ir.ordering import operations_of


def _named(dialect: str, names: str) -> set[str]:
    return {f"{dialect}.{name}" for name in names.split()}


_ANYWHERE = {*_named("tensor", "dim extract"), *_named("affine", "apply min max"), "cf.assert"}
_IN_BODIES = _ANYWHERE | {"linalg.index", "linalg.yield", "tensor.yield", *_named("scf", "if for yield")}
_ON_TENSORS = _ANYWHERE | {
    *_named("tensor", "empty splat from_elements generate insert cast collapse_shape expand_shape reshape"),
    *_named("tensor", "extract_slice insert_slice concat pad"),
    *_named("linalg", "softmax pack unpack"),
}
_ARITHMETIC = "arith.", "math."
_FLOATS = "f32", "bf16", "f16", "f64", "f8E4M3FN"
_ELEMENTS = *_FLOATS, "i1", "i2", "i3", "i4", "i5", "i6", "i8", "i16", "i32", "i64", "index"
_EXPECTED = f"expected ranked tensors of {', '.join(_ELEMENTS)}"
_MOVING_FP8 = _named("arith", "extf truncf constant select")


class CheckInput(Pass):
    """Refuse ops and types that gemmc cannot compile."""

    def run(self, module: ir.Module) -> None:
        function = _only_function(module)
        operations = list(function.entry_block.operations)
        if len(operations) > MAX_OPS or len(walk(function)) > MAX_OPS + MAX_SCALAR_OPS:
            raise refuse(function, f"is past the limit of {MAX_OPS} ops, with {MAX_SCALAR_OPS} in their bodies")
        sound: set[ir.Type] = set()
        for op in (op for op in operations_of(function)[:-1] if not isinstance(op, scf.YieldOp)):
            _check_op(op, sound)
            if not isinstance(op.location, ir.NameLoc):
                op.operation.location = ir.Location.name(name_of(op), op.location)
        if not isinstance(operations[-1], func.ReturnOp):
            raise refuse(operations[-1], "is not supported: the function must end in 'func.return'")
        _check_signature(function)


def _only_function(module: ir.Module) -> func.FuncOp:
    operations = list(module.body.operations)
    if not operations:
        raise Error("the module is empty; it must hold one 'func.func' of linalg on tensors")
    for position, op in enumerate(operations):
        if position or not isinstance(op, func.FuncOp):
            raise refuse(op, "is not supported here: the module must hold one 'func.func' and nothing else")
    if len(operations[0].body.blocks) != 1:
        raise refuse(operations[0], "must have a body of one block")
    return operations[0]


def _check_signature(function: func.FuncOp) -> None:
    inputs, results = list(function.type.inputs), list(function.type.results)
    if not results:
        raise refuse(function, "returns nothing; it must return at least one tensor")
    if len(inputs) + len(results) > MAX_TENSORS:
        raise refuse(function, f"is past the limit of {MAX_TENSORS} arguments and results")
    for type in dict.fromkeys((*(type for type in inputs if str(type) not in _ELEMENTS), *results)):
        if not _is_tensor(type) or str(type.element_type) not in _ELEMENTS:
            raise refuse(function, f"has {type} in its signature; {_EXPECTED}")


def _is_tensor(type: ir.Type) -> bool:
    return isinstance(type, ir.RankedTensorType) and type.encoding is None


def _check_op(op: ir.OpView, sound: set[ir.Type]) -> None:
    name = name_of(op)
    if isinstance(op, scf.ForOp):
        _check_loop(op)
        return
    is_structured = name.startswith("linalg.") and len(op.regions)
    if not (is_structured or name in _ON_TENSORS or name.startswith(_ARITHMETIC)):
        raise refuse(op, "is not supported: gemmc compiles linalg on tensors, with the tensor, arith and math dialects")
    _check_types(op, op, sound)
    if isinstance(op, arith.ConstantOp) and not isinstance(
        op.value, ir.DenseElementsAttr | ir.FloatAttr | ir.IntegerAttr | ir.BoolAttr
    ):
        raise refuse(op, "must hold its values as dense<...> or dense_resource<...>")
    has_own_body = not is_structured or name.endswith(("generic", "map", "reduce"))
    for inner in walk(op)[:-1] if len(op.regions) else ():
        if inner.name not in _IN_BODIES and not inner.name.startswith(_ARITHMETIC):
            raise refuse(inner, "is not supported in a body, which must compute on scalars and have no side effect")
        values = inner.results if inner.name in _ANYWHERE else (*inner.operands, *inner.results)
        if any(isinstance(value.type, ir.ShapedType) for value in values):
            raise refuse(inner, "must work on scalars, since it is in a body")
        _check_types(inner, inner if has_own_body else op, sound)


def _check_loop(op: scf.ForOp) -> None:
    is_outermost = isinstance(op.operation.parent.opview, func.FuncOp)
    if not (is_outermost and isinstance(op.step.type, ir.IndexType) and all(_is_tensor(r.type) for r in op.results)):
        raise refuse(op, "must count an index and carry only tensors, inside no other loop")
    for old, new in zip(op.inner_iter_args, terminator(op).operands, strict=True):
        if new != old and new in list(op.inner_iter_args):
            raise refuse(op, "passes one of its tensors on in another's place; compute each anew")


def _check_types(op: ir.OpView, written: ir.OpView, sound: set[ir.Type]) -> None:
    """Checks the types that are not yet known to be `sound` in any op."""
    if "roundingmode" in op.attributes:
        raise refuse(op, "has a rounding mode; gemmc always rounds to nearest even, so leave it out")
    for type in (type for value in (*op.operands, *op.results) if (type := value.type) not in sound):
        element = str(type.element_type if _is_tensor(type) else type)
        if element not in _ELEMENTS:
            raise refuse(written, f"works on {type}; {_EXPECTED}")
        if element != "f8E4M3FN":
            sound.add(type)
        elif name_of(op).startswith(_ARITHMETIC) and name_of(op) not in _MOVING_FP8:
            raise refuse(written, f"computes in {element}; extend it to f32 first")
