"""Refuses, by name and location, whatever the later passes cannot compile.

It also records each op's name in its location, so that a later refusal or `explain()` can speak
of the `linalg.matmul` that the user wrote after it has become a `linalg.generic`.
"""

import re

from ..core.errors import Error
from ..core.limits import MAX_OPS, MAX_SCALAR_OPS, MAX_TENSORS
from ..ir.attributes import integers
from ..ir.base import Pass
from ..ir.gather import is_gather, looked_up, stays_in_bounds
from ..ir.mlir import arith, func, ir, name_of, refuse, scf, tensor, terminator, users, walk
from ..ir.ordering import operations_of
from ..ir.scalars import WIDENINGS, element_of, is_sub_byte
from ..ir.structured import axes_of, blocked, blocks_in, indexing_maps, is_structured, results_of, sliding


def _named(dialect: str, names: str) -> set[str]:
    return {f"{dialect}.{name}" for name in names.split()}


_SCALAR_OPS = {
    *_named("arith", "constant addf subf mulf divf negf maximumf minimumf maxnumf minnumf cmpf select extf truncf"),
    *_named("math", "absf sqrt rsqrt fma exp erf tanh floor ceil trunc roundeven"),
    *_named("arith", "addi subi muli andi ori xori maxsi minsi maxui minui cmpi"),
    *_named("arith", "extsi extui trunci sitofp uitofp fptosi fptoui bitcast"),
}
_SHAPE_OPS = {
    *_named("tensor", "empty splat dim cast collapse_shape expand_shape extract extract_slice insert_slice pad"),
    *_named("arith", "constant addi subi muli divui divsi"),
}
_LINALG_OPS = _named(
    "linalg",
    "matmul contract matvec vecmat dot batch_matmul batch_matvec batch_vecmat batch_reduce_matmul "
    "generic map elementwise fill copy transpose broadcast "
    "add sub mul div max min abs negf exp erf tanh sqrt rsqrt reciprocal square floor ceil",
)
_SUPPORTED = _LINALG_OPS | _SHAPE_OPS | _SCALAR_OPS
_NAMED_CONVOLUTION = re.compile(r"linalg\.(depthwise_)?conv_[123]d(_[a-z]{2,})*")  # less those that end in _q
_STORED = ("f32", "bf16", "f16", "f8E4M3FN", "i8", "i32")
_EXPECTED = f"expected ranked tensors of {', '.join(_STORED)}"
_CONVERSIONS = arith.ExtFOp | arith.TruncFOp


class CheckInput(Pass):
    """Refuse ops and types that gemmc cannot compile."""

    def run(self, module: ir.Module) -> None:
        function = _only_function(module)
        operations = list(function.entry_block.operations)
        if len(operations) > MAX_OPS or len(walk(function)) > MAX_OPS + MAX_SCALAR_OPS:
            raise refuse(function, f"is past the limit of {MAX_OPS} ops, with {MAX_SCALAR_OPS} in their bodies")
        for op in (op for op in operations_of(function)[:-1] if not isinstance(op, scf.YieldOp)):
            _check_op(op)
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
    for type in (*(type for type in inputs if str(type) not in _STORED), *results):
        if not _is_tensor(type) or str(type.element_type) not in _STORED:
            raise refuse(function, f"has {type} in its signature; {_EXPECTED}")


def _is_tensor(type: ir.Type) -> bool:
    return isinstance(type, ir.RankedTensorType) and type.encoding is None


def _check_op(op: ir.OpView) -> None:
    name = name_of(op)
    if isinstance(op, scf.ForOp):
        _check_loop(op)
        return
    if name not in _SUPPORTED and not _NAMED_CONVOLUTION.fullmatch(name):
        kinds = "contractions, convolutions, elementwise ops, reshapes and transposes"
        raise refuse(op, f"is not supported: gemmc compiles {kinds}")
    if isinstance(op, tensor.PadOp):
        _check_pad(op)
    _check_types(op, op)
    if isinstance(op, tensor.ExtractOp) and (len(op.indices) or not isinstance(op.tensor.owner, ir.Block)):
        raise refuse(op, "is supported only on an argument of rank 0")
    if isinstance(op, arith.ConstantOp):
        if not isinstance(op.value, ir.DenseElementsAttr | ir.FloatAttr | ir.IntegerAttr | ir.BoolAttr):
            raise refuse(op, "must hold its values as dense<...>; pass large weights as arguments")
        if isinstance(op.result.type, ir.IndexType) and op.value.value < 0:
            raise refuse(op, "is a negative size")
    if is_structured(op):
        _check_structured(op)


def _check_loop(op: scf.ForOp) -> None:
    is_outermost = isinstance(op.operation.parent.opview, func.FuncOp)
    if not (is_outermost and isinstance(op.step.type, ir.IndexType) and all(_is_tensor(r.type) for r in op.results)):
        raise refuse(op, "must count an index and carry only tensors, inside no other loop")
    for old, new in zip(op.inner_iter_args, terminator(op).operands, strict=True):
        if new != old and new in list(op.inner_iter_args):
            raise refuse(op, "passes one of its tensors on in another's place; compute each anew")


def _check_pad(op: tensor.PadOp) -> None:
    filler = terminator(op).operands[0].owner
    is_zero = isinstance(filler, arith.ConstantOp) and filler.value.value == 0
    if not is_zero or min((*integers(op.static_low), *integers(op.static_high)), default=0) < 0:
        raise refuse(op, "must add a static number of zeros to each end")


def _check_types(op: ir.OpView, written: ir.OpView) -> None:
    """Allows the stored types, masks and small codes. A literal may have any type, since exporters write f64 ones."""
    if "roundingmode" in op.attributes:
        raise refuse(op, "has a rounding mode; gemmc always rounds to nearest even, so leave it out")
    if isinstance(op, arith.ConstantOp) and not isinstance(op.result.type, ir.ShapedType):
        return
    is_literal = isinstance(op, arith.TruncFOp) and isinstance(op.operands[0].owner, arith.ConstantOp)
    values = op.results if is_literal and isinstance(op.result.type, ir.F32Type) else (*op.operands, *op.results)
    for type, value in {value.type: value for value in values}.items():
        is_size = name_of(op) in _SHAPE_OPS and isinstance(type, ir.IndexType)
        element = str(type.element_type if _is_tensor(type) else type)
        is_mask = element == "i1" and not isinstance(op, arith.ConstantOp | arith.DivUIOp | arith.DivSIOp)
        is_code = isinstance(op, WIDENINGS | arith.TruncIOp) and not _is_tensor(type) and is_sub_byte(value)
        if isinstance(op, arith.DivUIOp | arith.DivSIOp) and not is_size:
            raise refuse(op, "is supported only on sizes")
        if not (is_size or is_mask or is_code or element in _STORED):
            raise refuse(written, f"works on {type}; {_EXPECTED}")
        if element == "f8E4M3FN" and name_of(op) in _SCALAR_OPS and not isinstance(op, _CONVERSIONS | arith.ConstantOp):
            raise refuse(written, f"computes in {element}; extend it to f32 first")


def _loops_in(result: ir.AffineExpr) -> tuple[int, ...]:
    block, window = blocked(result), sliding(result)
    return (block.loop,) if block else window.loops if window else ()


def _check_structured(op: ir.OpView) -> None:
    mapped = zip(op.operands, indexing_maps(op), strict=True)
    for operand, map in ((operand, map) for operand, map in mapped if not map.is_projected_permutation):
        results = zip(axes_of(map), results_of(map), strict=True)
        walked = [_loops_in(result) if axis is None else (axis,) for axis, result in results]
        loops = [loop for each in walked for loop in each]
        fixed = [(axis, str(result)) for axis, result in enumerate(results_of(map)) if not walked[axis]]
        if len(set(loops)) != len(loops) or any(index != "0" for _, index in fixed):
            kinds = "permutations, broadcasts, `floordiv` blocks and windows"
            raise refuse(op, f"has the indexing map {map}; only {kinds} are supported")
        if any(operand.type.is_dynamic_dim(axis) for axis, _ in fixed):
            raise refuse(op, f"reads index 0 of a dynamic axis of {operand.type}, which may be empty")
    if blocks_in(*indexing_maps(op)) and any(str(element_of(result)) == "i1" for result in op.results):
        raise refuse(op, "makes a mask that would have to be stored; compare where you select")
    if is_gather(op) and stays_in_bounds(op):
        return
    has_own_body = name_of(op).endswith(("generic", "map"))
    body = list(op.regions[0].blocks[0].operations)[:-1]
    reads = [inner for inner in body if isinstance(inner, tensor.ExtractOp) and looked_up(inner.result)]
    indices = [read.indices[0].owner for read in reads if set(users(read.indices[0])) <= set(reads)]
    for inner in (inner for inner in body if inner not in (*reads, *indices)):
        if name_of(inner) not in _SCALAR_OPS:
            supported = ", ".join(sorted(_SCALAR_OPS))
            if has_own_body:
                raise refuse(inner, f"is not supported in a body; these are: {supported}")
            raise refuse(op, f"computes '{name_of(inner)}', which is not supported")
        if any(isinstance(value.type, ir.ShapedType) for value in (*inner.operands, *inner.results)):
            raise refuse(inner, "must work on scalars, since it is in a body")
        _check_types(inner, inner if has_own_body else op)
