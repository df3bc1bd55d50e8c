"""Looks up a costly function of a code, such as an activation between two quantizers, in a table of its 256 results.

                                          %table = linalg.generic { quantize(silu(dequantize(linalg.index))) }
    epilogue {                            epilogue {
      %code = quantize(%sum)       ->       %code = quantize(%sum)
      quantize(silu(dequantize(%code)))     tensor.extract %table[%code]
    }                                     }

The table has the same ops as the body had, so no result changes. It is constant, so `hoist-constants` computes it once.
"""

from typing import NamedTuple

from ..dialect.gemm import Gemm
from ..ir.base import Pass, erase_dead_ops
from ..ir.index import Index
from ..ir.lookups import BYTE_VALUES, computed, flattened
from ..ir.mlir import arith, before, body_of, find_all, functions, ir, linalg, math, refuse, repeat, tensor, users
from ..ir.ordering import constant_values
from ..ir.scalars import element_of, integer_type
from ..ir.shapes import Shapes
from ..ir.structured import is_elementwise

_COSTLY = math.LogOp, math.ErfOp, math.ExpOp, math.TanhOp, math.PowFOp, arith.DivFOp
_LEAST_COSTLY = 2  # such ops that a lookup must replace; a lone quantizer is no slower than one


class _Body(NamedTuple):
    op: ir.OpView
    block: ir.Block
    operands: dict[ir.Value, ir.Value]  # of which its arguments are elements


class TabulateBytes(Pass):
    """Replace costly arithmetic from one byte to another by a lookup in a constant table."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            if bodies := [each for each in _bodies(function) if any(map(_is_byte, _results(each.block)))]:
                shapes, constants = Shapes(function), constant_values(function)
                for body in (each for each in bodies if not constants.issuperset(each.op.results)):
                    _tabulate(body, constants, shapes)
        erase_dead_ops(module)


def _bodies(function: ir.OpView) -> list[_Body]:
    found = []
    for op in filter(is_elementwise, find_all(function, linalg.GenericOp)):
        found.append(_Body(op, body_of(op), dict(zip(body_of(op).arguments, op.inputs, strict=False))))
    for gemm in (gemm for gemm in Gemm.all_in(function) if gemm.epilogue):
        [block] = gemm.op.epilogue.blocks
        elements = list(block.arguments)[3:]  # after the row, the column and the sum
        found.append(_Body(gemm.op, block, dict(zip(elements, (each.value for each in gemm.inputs), strict=False))))
    for body in (each for each in found if not len(each.op.results)):
        raise refuse(body.op, "is on buffers, where nothing is known to be constant; run this before bufferize")
    return found


def _results(block: ir.Block) -> list[ir.Value]:
    return [result for op in block.operations for result in op.results]


def _is_byte(value: ir.Value) -> bool:
    return bool(value.type == integer_type(8))


def _tabulate(body: _Body, constants: set[ir.Value], shapes: Shapes) -> None:
    numbers = {each: whole for each, whole in body.operands.items() if whole in constants and _is_one_number(whole)}
    sources, spared = _sources(body.block, set(numbers)), set[ir.OpView]()
    for result in (each for each in reversed(_results(body.block)) if _is_byte(each) and each in sources):
        if result.owner in spared:
            continue
        code = sources[result]
        ops = _ops_between(code, result, body.block)
        unneeded = {result.owner}
        for op in reversed(ops):
            unneeded |= {op} if op.result in sources and unneeded.issuperset(users(op.result)) else set()
        if sum(isinstance(op, _COSTLY) for op in unneeded) >= _LEAST_COSTLY:
            with before(body.op):
                table = _table(ops, code, numbers, shapes)
            with before(result.owner):
                result.replace_all_uses_with(tensor.extract(table, [arith.index_castui(ir.IndexType.get(), code)]))
            spared |= unneeded


def _is_one_number(operand: ir.Value) -> bool:
    return isinstance(operand.type, ir.RankedTensorType) and all(size == 1 for size in operand.type.shape)


def _sources(block: ir.Block, fixed: set[ir.Value]) -> dict[ir.Value, ir.Value]:
    """Finds, for each value that follows from one byte and the `fixed` values alone, the earliest such byte."""
    sources: dict[ir.Value, ir.Value] = {}
    for op in (op for op in block.operations if op.operation.name.startswith(("arith.", "math."))):
        origins = {sources.get(each, each) for each in op.operands if each not in fixed}
        if not origins and len(op.results) == 1:
            fixed.add(op.result)
        elif len(origins) == len(op.results) == 1 and _is_byte(origin := origins.pop()):
            sources[op.result] = origin
    return sources


def _ops_between(code: ir.Value, result: ir.Value, block: ir.Block) -> list[ir.OpView]:
    needed = {result}
    for op in reversed(list(block.operations)):
        if not needed.isdisjoint(op.results) and code not in list(op.results):
            needed.update(op.operands)
    return [op for op in block.operations if not (needed - {code}).isdisjoint(op.results)]


def _table(ops: list[ir.OpView], code: ir.Value, numbers: dict[ir.Value, ir.Value], shapes: Shapes) -> ir.Value:
    used = {operand for op in ops for operand in op.operands}
    flat = {each: flattened(shapes, whole) for each, whole in numbers.items() if each in used}

    def entry(_: Index, place: Index) -> ir.Value:
        scalars = {each: tensor.extract(whole, [Index(0).value]) for each, whole in flat.items()}
        return repeat(ops, scalars | {code: arith.index_cast(code.type, place.value)}, [ops[-1].result])[0]

    return flattened(shapes, computed(shapes, (1, BYTE_VALUES), element_of(code), entry))
