"""Gives a temporary wider rows, where a GEMM would otherwise copy it only to move its rows apart.

    %codes = memref.alloc : memref<?x4096xi8>            %wide  = memref.alloc : memref<?x4160xi8>
    linalg.generic outs(%codes)                    ->    %codes = memref.subview %wide
    gemmc.gemm(%codes, %w) {staged = "s8"}               linalg.generic outs(%codes)
                                                         gemmc.gemm(%codes, %w)

Rows that lie a multiple of 4096 bytes apart share cache sets, so `decode-activations` asks for a copy, which each piece
of a thread's work makes again. An input must be copied. What the graph itself computes can be written apart at once.
"""

from ..dialect.base import K, M
from ..dialect.gemm import Gemm
from ..dialect.ops import GROUP, GemmOp
from ..ir.attributes import read_attribute
from ..ir.base import Pass
from ..ir.index import dims
from ..ir.mlir import before, ir, memref, replace, users
from ..ir.rows import works_by_rows
from ..ir.scalars import element_of
from ..ir.structured import scratch


class PadRows(Pass):
    """Pad the rows of temporaries that a GEMM reads, so that it need not copy them."""

    def run(self, module: ir.Module) -> None:
        readers: dict[ir.Value, list[Gemm]] = {}
        for gemm in filter(_copies_only_to_pad, Gemm.on_buffers(module)):
            readers.setdefault(gemm.lhs, []).append(gemm)
        for buffer, gemms in readers.items():
            if _can_be_padded(buffer, gemms):
                *_, padding = gemms[0].require_plan().instruction.staging
                with before(buffer.owner):
                    height, width = dims(buffer)
                    replace(buffer.owner, [scratch([height, width], element_of(buffer), [height, width + padding])])
                for gemm in gemms:
                    gemm.update(staged=None)


def _is_plain(gemm: Gemm) -> bool:
    return not (gemm.is_batched or gemm.windows or gemm.chooses)


def _copies_only_to_pad(gemm: Gemm) -> bool:
    is_ready = gemm.loops.lhs == (M, K) and gemm.staged == gemm.activations
    return is_ready and _is_plain(gemm) and not gemm.require_plan().instruction.on_tiles


def _can_be_padded(buffer: ir.Value, gemms: list[Gemm]) -> bool:
    """Whether it is a temporary whose users take any stride. One that a GEMM's own group computes is never stored."""
    groups = {gemm.group for gemm in gemms} - {None}

    def takes_any_stride(op: ir.OpView) -> bool:
        if isinstance(op, GemmOp):
            return _is_plain(Gemm.of(op))
        return isinstance(op, memref.DimOp) or (works_by_rows(op) and read_attribute(op, GROUP) not in groups)

    return isinstance(buffer.owner, memref.AllocOp) and all(map(takes_any_stride, users(buffer)))
