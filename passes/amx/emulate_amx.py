"""Replaces the AMX ops, and nothing else, by plain code, if the target says that they are emulated.

    %c = x86.amx.tile_mulf %a, %b, %sums     ->     scf.for %row { scf.for %step { mulf, addf } }

Each tile becomes a buffer on the stack. The arithmetic follows the pseudocode in Intel's manual:
`tdpbf16ps` sums the even and the odd products of a row apart, adds the two, and then adds that to
the tile, with denormals read and written as zero throughout.
"""

import re
from collections.abc import Sequence
from functools import reduce

from ..ir import mlir
from ..ir.annotations import target_of
from ..ir.base import Pass
from ..ir.buffers import load_vector, reinterpret
from ..ir.index import Index, loop, values
from ..ir.mlir import arith, before, find_all, func, functions, ir, memref, name_of, refuse, replace, vector, x86
from ..ir.scalars import add, constant, element_of, integer_type
from ..machine.instructions import INSTRUCTIONS
from ..vector.products import plain_dot
from ..vector.soft_float import widen_bf16


class EmulateAmx(Pass, needs_target=True):
    """Replace AMX ops by plain code with the same results, on a target that emulates them."""

    def run(self, module: ir.Module) -> None:
        if any(INSTRUCTIONS[name].on_tiles for name in target_of(module).emulated):
            for function in functions(module):
                _emulate(function)


def _emulate(function: func.FuncOp) -> None:
    ops = find_all(function)
    for value in mlir.defined_in(ops):
        if found := re.fullmatch(r"!x86\.amx\.tile(<.*>)", str(value.type)):
            value.set_type(ir.Type.parse(f"memref{found[1]}"))
    for op in (op for op in ops if name_of(op).startswith("x86.amx.")):
        if isinstance(op, x86.TileLoadOp | x86.TileStoreOp) and op.stride is not None:
            raise refuse(op, "has a stride of its own, which is not emulated")
        with ir.InsertionPoint.at_block_begin(function.entry_block):
            results = [memref.alloca(result.type, [], []) for result in op.results]
        with before(op):
            tile = results[0] if results else op.val
            with loop(0, tile.type.shape[0]) as row:
                if results:
                    vector.store(_row_of_result(op, row.index), tile, values([row.index, 0]))
                else:
                    vector.store(_row(tile, row.index), op.base, values(_below(op.indices, row.index)))
        replace(op, results)


def _row(tile: ir.Value, row: Index) -> ir.Value:
    return load_vector(tile, [row, 0], tile.type.shape[1])


def _below(indices: Sequence[ir.Value], rows: Index) -> list[Index]:
    *outer, row, column = map(Index, indices)
    return [*outer, row + rows, column]


def _row_of_result(op: ir.OpView, row: Index) -> ir.Value:
    width, element = op.result.type.shape[1], element_of(op.result)
    if isinstance(op, x86.TileZeroOp):
        return constant(ir.VectorType.get([width], element), 0)
    if isinstance(op, x86.TileLoadOp):
        return load_vector(op.base, _below(op.indices, row), width)
    is_float, earlier = isinstance(op, x86.TileMulFOp), _row(op.acc, row)
    if is_float and not isinstance(element_of(op.lhs), ir.BF16Type):
        raise refuse(op, f"multiplies {element_of(op.lhs)}, which is not emulated")
    group = op.rhs.type.shape[1] // width
    start = constant(ir.VectorType.get([2 * width], element), 0) if is_float else earlier
    with loop(0, op.rhs.type.shape[0], carried=[start]) as step:
        word = reinterpret(load_vector(op.lhs, [row, step.index * group], group), integer_type(32))
        a = reinterpret(vector.broadcast(ir.VectorType.get([width], integer_type(32)), word), element_of(op.lhs))
        b, [total] = _row(op.rhs, step.index), step.carried
        if is_float:  # the product of two bf16 is exact in f32, so this rounds once, as the manual's FMA does
            step.carried = [_flush(add(total, arith.mulf(_flush(widen_bf16(a)), _flush(widen_bf16(b)))))]
        else:
            step.carried = [plain_dot(a, b, total, op.isZextLhs, op.isZextRhs)]
    [sums] = step.carried
    if not is_float:
        return sums
    even_and_odd = (vector.shuffle(sums, sums, list(range(first, 2 * width, 2))) for first in (0, 1))
    return _flush(add(_flush(earlier), _flush(reduce(add, even_and_odd))))


def _flush(x: ir.Value) -> ir.Value:
    bits = reinterpret(x, integer_type(32))
    sign, exponent = (arith.andi(bits, constant(bits.type, mask)) for mask in (-(1 << 31), 0xFF << 23))
    is_denormal = arith.cmpi(arith.CmpIPredicate.eq, exponent, constant(bits.type, 0))
    return reinterpret(arith.select(is_denormal, sign, bits), element_of(x))
