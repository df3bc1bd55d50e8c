"""Gives each element of a tensor a whole number of bytes, as NumPy does.

    linalg.generic ins(%mask : tensor<4xi1>)        linalg.generic ins(%mask : tensor<4xi8>)
      ^bb0(%keep: i1):                        ->      ^bb0(%byte: i8): %keep = arith.cmpi ne, %byte, 0

Masks and codes of under 8 bits take a byte, and indices are i64. Bodies still compute in the types that they had.
"""

import numpy as np

from ..ir.annotations import argument_notes, result_notes, retype
from ..ir.base import Pass
from ..ir.mlir import arith, before, body_of, find_all, functions, ir, linalg, refuse, scf, tensor, terminator
from ..ir.ordering import operations_of
from ..ir.reductions import combiner_of, term_of
from ..ir.scalars import constant, element_of, integer_type
from ..ir.structured import is_structured

_BITS = {f"i{bits}": 8 for bits in range(1, 7)} | {"index": 64}


class WidenStorage(Pass):
    """Store masks and small integers as bytes, and indices as i64."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            operations = operations_of(function)
            carried = [each for op in operations if isinstance(op, scf.ForOp) for each in op.inner_iter_args]
            every = [*function.arguments, *carried, *(result for op in operations for result in op.results)]
            types = {type for type in {value.type for value in every} if isinstance(type, ir.RankedTensorType)}
            narrow = {type for type in types if str(type.element_type) in _BITS}
            if not narrow:
                continue
            for read in (op for op in find_all(function, tensor.ExtractOp) if op.tensor.type in narrow):
                with ir.InsertionPoint.after(read):
                    _load(read.result)
            for op in operations:
                _rewrite(op, narrow)
            for value in (value for value in every if value.type in narrow):
                value.set_type(ir.RankedTensorType.get(value.type.shape, _stored(element_of(value))))
            retype(function, argument_notes(function), result_notes(function))


def _stored(element: ir.Type) -> ir.Type:
    return integer_type(_BITS[str(element)])


def _rewrite(op: ir.OpView, narrow: set[ir.Type]) -> None:
    if isinstance(op, linalg.GenericOp):
        _rewrite_body(op, narrow)
    elif is_structured(op) and any(each.type in narrow for each in op.operands):
        raise refuse(op, "is a named op; run generalize first")
    elif isinstance(op, tensor.PadOp) and op.result.type in narrow:
        with before(end := terminator(op)):
            end.operands[0] = _store(end.operands[0])
    elif isinstance(op, arith.ConstantOp) and op.result.type in narrow:
        element = element_of(op.result)
        numbers = np.array([int(each) for each in op.value], f"i{_BITS[str(element)] // 8}")
        numbers = (numbers != 0).astype(np.int8) if str(element) == "i1" else numbers
        op.attributes["value"] = ir.DenseElementsAttr.get(numbers.reshape(op.result.type.shape), signless=True)


def _rewrite_body(op: linalg.GenericOp, narrow: set[ir.Type]) -> None:
    scalars, end = dict(enumerate(body_of(op).arguments)), terminator(op)
    for output in (at for at, result in enumerate(op.results) if result.type in narrow):
        combiner = combiner_of(op, output)
        if isinstance(combiner, arith.AndIOp | arith.OrIOp) and str(combiner.result.type) == "i1":  # it stays one
            with before(combiner):
                term, total = _store(term_of(op, output)), scalars.pop(len(op.inputs) + output)
            combiner.operands[0], combiner.operands[1] = total, term
            total.set_type(term.type)
            combiner.result.set_type(term.type)
        else:
            with before(end):
                end.operands[output] = _store(end.operands[output])
    with ir.InsertionPoint.at_block_begin(body_of(op)):
        for position in (position for position in scalars if op.operands[position].type in narrow):
            _load(scalars[position])


def _store(value: ir.Value) -> ir.Value:
    widen = {"i1": arith.extui, "index": arith.index_cast}.get(str(value.type), arith.extsi)
    return widen(_stored(value.type), value)


def _load(value: ir.Value) -> None:
    """Makes `value` the stored element, and gives its users the one that they had."""
    type, uses = value.type, [(use.owner, use.operand_number) for use in value.uses]
    value.set_type(_stored(type))
    if not uses:
        return
    if str(type) == "i1":
        own = arith.cmpi(arith.CmpIPredicate.ne, value, constant(value.type, 0))
    else:
        own = (arith.index_cast if str(type) == "index" else arith.trunci)(type, value)
    for user, position in uses:
        user.operands[position] = own
