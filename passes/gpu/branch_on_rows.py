"""Gives each class of a dynamic M its own copy of the GEMM. The host takes the branch, so a call launches one.

linalg.generic {gemmc.instances = [{most = 8, name = A}, {name = B}]}

scf.if %M <= 8 { linalg.generic {gemmc.instances = [{most = 8, name = A}]} } else { ... B ... }
"""

from dataclasses import dataclass

from ..dialect.gemm import M
from ..ir.base import Pass
from ..ir.buffers import root_of
from ..ir.mlir import before, clone, erase_dead_ops, ir, scf
from .ir.attributes import RowClass, classes_of, set_classes
from .ir.buffered import BufferedGemm


@dataclass(frozen=True)
class BranchOnRows(Pass):
    """Branch on M, to a copy of each GEMM for each of its instances."""

    def run(self, module: ir.Module) -> None:
        for gemm in BufferedGemm.all_in(module):
            if len(classes := classes_of(gemm.contraction)) > 1:
                with before(gemm.epilogue):
                    _branch(gemm, classes)
                for op in gemm.ops:
                    op.erase()
        erase_dead_ops(module)


def _branch(gemm: BufferedGemm, classes: list[RowClass]) -> None:
    first, *others = classes
    if not others or first.most is None:
        _copy(gemm, first)
        return
    branch = scf.IfOp(gemm.extent(M).at_most(first.most), has_else=True)
    for block, remaining in (branch.then_block, [first]), (branch.else_block, others):
        with ir.InsertionPoint(block):
            _branch(gemm, remaining)
            scf.YieldOp([])


def _copy(gemm: BufferedGemm, chosen: RowClass) -> None:
    """With buffers of its own for the sums and the decoded weights, since those are what tie its ops together."""
    mapping: dict[ir.Value, ir.Value] = {}

    def renew(view: ir.Value) -> None:
        if view not in mapping:
            if view != root_of(view):
                renew(view.owner.operands[0])
            clone(view.owner, mapping)

    for view in (gemm.sums, gemm.epilogue.inputs[0], *([] if gemm.decode is None else [gemm.rhs])):
        renew(view)
    for op in gemm.ops:
        copy = clone(op, mapping)
        if op == gemm.contraction:
            set_classes(copy, [chosen])
