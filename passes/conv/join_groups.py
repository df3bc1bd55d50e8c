"""Joins neighbouring groups of a convolution of 8-bit codes, if one group's filters would fill only part of a vector.

    gemmc.gemm(windows(%x) {groups = 32}, %w : tensor<32x8x72xi8>)

    %joined = linalg.generic { %w, with zeros between a filter and the other group's channels } -> tensor<16x16x144xi8>
    gemmc.gemm(windows(%x) {groups = 16}, %joined)

The zeros take as many instructions as the padding did. But the windows are gathered in longer runs, and the epilogue
has whole vectors. Floats are left apart, since a zero would spread an infinity to the next group.
"""

from dataclasses import replace

from ..dialect.base import N
from ..dialect.gemm import Gemm, emit_product
from ..dialect.ops import Loops
from ..ir import mlir
from ..ir.annotations import target_of
from ..ir.base import Pass, erase_dead_ops
from ..ir.index import Index
from ..ir.lookups import computed, flattened, unravel
from ..ir.mlir import arith, before, functions, ir, refuse, tensor
from ..ir.ordering import constant_values
from ..ir.reshapes import cast_tensor
from ..ir.scalars import constant, element_of
from ..ir.shapes import Shapes
from ..ir.windows import Windows
from ..machine.target import Target

_IN_GROUPS = Loops.parse("amk,ank->man")


class JoinGroups(Pass, needs_target=True):
    """Join as many narrow groups of a convolution of 8-bit integers as fill a vector."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            for gemm in (gemm for gemm in Gemm.all_in(function) if _has_groups_of_codes(gemm)):
                if gemm.epilogue:
                    raise refuse(gemm.op, "is fused already; this pass runs between factor-scales and fuse")
                if (count := _fitting(gemm, target_of(module))) > 1 and gemm.rhs in constant_values(function):
                    with before(gemm.op), gemm.op.location:
                        mlir.replace(gemm.op, [_joined(gemm, count, Shapes(function))])
        erase_dead_ops(module)


def _has_groups_of_codes(gemm: Gemm) -> bool:
    are_bytes = {gemm.activations.name, gemm.encoding.name} <= {"u8", "s8"}
    is_plain = gemm.loops == _IN_GROUPS and not gemm.block and all(gemm.shape[N:])
    return bool(are_bytes and is_plain and (gemm.windows or Windows.of(gemm.lhs.owner)))


def _fitting(gemm: Gemm, target: Target) -> int:
    """Returns the most groups whose filters fit in one vector, of the counts that divide them all."""
    (groups, filters, _), instruction = gemm.rhs.type.shape, target.instruction_for(gemm.activations, gemm.encoding)
    most = instruction.lanes // filters if instruction else 1
    return max((count for count in range(1, most + 1) if groups % count == 0), default=1)


def _joined(gemm: Gemm, count: int, shapes: Shapes) -> ir.Value:
    windows, (groups, filters, depth) = Windows.of(gemm.lhs.owner), gemm.rhs.type.shape
    assert windows is not None
    flat, channels = flattened(shapes, gemm.rhs), windows.channels

    def weight(row: Index, column: Index) -> ir.Value:
        tap, member, channel = unravel(column, [0, count, channels])
        own = tensor.extract(flat, [(row * depth + tap * channels + channel).value])
        is_own = arith.cmpi(arith.CmpIPredicate.eq, member.value, (row // filters % count).value)
        return arith.select(is_own, own, constant(own.type, 0))

    rows = replace(windows, groups=groups // count).whole(shapes)
    *batch, m, k = shapes.of(rows)
    weights = computed(shapes, (groups * filters, k), element_of(flat), weight)
    operands, sizes = [rows, shapes.reshape(weights, (*batch, count * filters, k))], (*batch, m, count * filters, k)
    kinds = {"activations": gemm.activations, "encoding": gemm.encoding, "accumulator": gemm.accumulator}
    sums = emit_product(shapes, operands, _IN_GROUPS if batch else Loops(), sizes, id=gemm.id, **kinds)
    return shapes.record(cast_tensor(sums, gemm.outputs[0].type), (m, groups * filters))
