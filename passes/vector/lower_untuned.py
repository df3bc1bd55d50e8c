"""Has upstream turn the ops that `mark-untuned` left alone into scalar loops."""

from ..ir.base import Pass, run_upstream
from ..ir.mlir import find_all, ir, linalg, refuse


class LowerUntuned(Pass):
    """Lower every linalg op that is left to plain loops."""

    def run(self, module: ir.Module) -> None:
        left = find_all(module, linalg.GenericOp)
        for op in (op for op in left if len(op.results)):
            raise refuse(op, "is on tensors; run bufferize first")
        if left:
            run_upstream(module, "convert-linalg-to-loops")
