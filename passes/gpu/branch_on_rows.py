"""Gives each class of a dynamic M its own copy of the GEMM. The host takes the branch, so a call launches one.

gemmc.gemm {instances = [{most = 8, name = A}, {name = B}]}

scf.if %M <= 8 { gemmc.gemm {instances = [{most = 8, name = A}]} } else { ... B ... }
"""

from ..dialect.base import M
from ..dialect.gemm import Gemm
from ..ir.base import Pass
from ..ir.index import branch
from ..ir.mlir import before, ir
from .ir.attributes import RowClass, classes_of, set_classes


class BranchOnRows(Pass):
    """Branch on M, to a copy of each GEMM for each of its instances."""

    def run(self, module: ir.Module) -> None:
        for gemm in Gemm.on_buffers(module):
            if len(classes := classes_of(gemm.op)) > 1:
                with before(gemm.op):
                    _branch(gemm, classes)
                gemm.op.erase()


def _branch(gemm: Gemm, classes: list[RowClass]) -> None:
    first, *others = classes
    if not others or first.most is None:
        set_classes(gemm.emit(), [first])
        return
    branch(gemm.extents[M].at_most(first.most), lambda: _branch(gemm, [first]), lambda: _branch(gemm, others))
