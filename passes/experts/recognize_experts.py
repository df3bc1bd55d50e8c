"""Finds the contractions whose rows each choose their weights from a stack, and makes GEMMs of them.

    linalg.generic (m, c, n, k) ins(%x, %choices) {        %checked = linalg.generic ins(%choices) { cf.assert inside }
      sum + x * tensor.extract %stack[choice, n, k]   ->   gemmc.gemm(%x, %stack, %checked) {chooses}
    }

It runs before `guard-bodies`, which turns the assertion into the call's fault.
"""

from typing import NamedTuple

from ..core.sizes import product
from ..dialect.base import K, M, N
from ..dialect.gemm import emit_product
from ..dialect.ops import Loops
from ..ir.base import Pass, erase_dead_ops
from ..ir.index import Index
from ..ir.lookups import is_below
from ..ir.mlir import arith, assertion, before, body_of, find_all, functions, ir, linalg, source_name, tensor
from ..ir.reductions import reduced_loops
from ..ir.reshapes import behind_reshapes
from ..ir.scalars import constant, element_of, integer_type, unwiden, widen
from ..ir.shapes import Shapes
from ..ir.structured import axes_of, generic, indexing_maps
from ..ir.sums import factors_of, is_zero
from ..machine.encodings import Encoding
from ..machine.formats import FORMATS, Format

_AXES = [[0, 3], [0, 1], [0, 1, 2]]  # of the activations, the choices and the sums


class _Found(NamedTuple):
    op: linalg.GenericOp
    stack: ir.Value
    activations: Format
    weights: Format
    choices: Format


class RecognizeExperts(Pass):
    """Make a GEMM of each product whose rows choose their weights from a stack."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            reads = (read for read in find_all(function, tensor.ExtractOp) if len(read.indices) == 3)
            if not (products := list(filter(None, map(_product_round, reads)))):
                continue
            shapes, checked = Shapes(function), dict[object, ir.Value]()
            for number, found in enumerate(products):
                with before(found.op):
                    _rewrite(found, number, shapes, checked)
            erase_dead_ops(module)


def _product_round(read: tensor.ExtractOp) -> _Found | None:
    op = read.operation.parent.opview
    if not isinstance(op, linalg.GenericOp) or list(map(axes_of, indexing_maps(op))) != _AXES or len(op.inputs) != 2:
        return None
    (x, choice, _), (index, *position), stack = body_of(op).arguments, read.indices, read.tensor
    formats = dict(map(unwiden, factors_of(op)))
    chosen, choices = unwiden(index.owner.operands[0]) if isinstance(index.owner, arith.IndexCastOp) else (None, None)
    loops = [each.owner.dim.value if isinstance(each.owner, linalg.IndexOp) else None for each in position]
    is_product = formats.keys() == {x, read.result} and list(reduced_loops(op)) == [3] and loops == [2, 3]
    is_plain = is_zero(op.outputs[0]) and str(element_of(op.result)) == "f32" and not find_all(op, "cf.assert")
    is_whole = stack.type.has_static_shape and stack.type.shape[1:] == [
        op.result.type.shape[2],
        op.inputs[0].type.shape[1],
    ]
    activations, weights = formats.get(x), formats.get(read.result)
    if not (is_product and is_plain and is_whole and chosen == choice and choices and activations and weights):
        return None
    are_floats = {activations.name, weights.name} <= {"f32", "bf16", "f16"}
    return (
        _Found(op, stack, activations, weights, choices)
        if are_floats and not op.result.type.is_dynamic_dim(1)
        else None
    )


def _rewrite(found: _Found, number: int, shapes: Shapes, checked: dict[object, ir.Value]) -> None:
    (x, given), (count, n, k) = found.op.inputs, found.stack.type.shape
    if (key := (behind_reshapes(given), found.choices, count, found.op.operation.block)) not in checked:
        checked[key] = _checked(shapes.reshape(given, (1, product(shapes.of(given)))), found, count, shapes)
    choices, rows = shapes.reshape(checked[key], shapes.of(given)), shapes.of(x)[0]
    kinds = {"activations": found.activations, "encoding": Encoding(found.weights), "accumulator": FORMATS["f32"]}
    loops = Loops((M, K), (-1, N, K), (M, N))
    shapes.replace(
        found.op, [emit_product(shapes, (x, found.stack), loops, (rows, n, k), id=number, choices=choices, **kinds)]
    )


def _checked(choices: ir.Value, found: _Found, count: int, shapes: Shapes) -> ir.Value:
    """Emits the choices as i32. One that is outside the stack fails the call."""

    def body(choice: ir.Value, _: ir.Value) -> list[ir.Value]:
        index = arith.index_cast(ir.IndexType.get(), widen(choice, found.choices, integer_type(64)))
        is_inside = is_below(index, Index(count))
        assertion(is_inside, f"a choice of '{source_name(found.op)}' is outside its stack of {count}")
        return [arith.select(is_inside, arith.index_cast(integer_type(32), index), constant(integer_type(32), 0))]

    shape = shapes.of(choices)
    op = generic([choices], [shapes.empty(shape, integer_type(32))], [ir.AffineMap.get_identity(2)] * 2, body)
    return shapes.record(op.result, shape)
