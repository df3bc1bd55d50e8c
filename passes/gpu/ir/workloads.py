"""Reads from a GEMM on tensors what the choice of its instance depends on."""

from ...core.sizes import Size, factors, product
from ...dialect.base import K
from ...dialect.gemm import Gemm
from ...ir.mlir import ir, refuse
from ...ir.shapes import Shapes
from ...ir.structured import runs_along_rows
from ..machine.instances import Workload, alignment
from .accesses import alignment_of


def workload_of(gemm: Gemm, shapes: Shapes) -> Workload:
    if gemm.epilogue is None or not len(gemm.op.results):
        raise refuse(gemm.op, "is not on tensors with an epilogue; this pass runs between fuse and bufferize")
    if gemm.accumulator.is_integer:
        raise refuse(gemm.op, "sums integers, and a GPU target multiplies only floats; choose a CPU target")

    def of(tensor: ir.Value) -> int:
        return alignment_of(tensor, factors(shapes.of(tensor)[-1])[0])

    *batch, m, n, k = map(shapes.size, gemm.sizes)
    matrices = *(value for value, map in gemm.inputs if runs_along_rows(map)), *gemm.outputs
    of_lhs = of(gemm.lhs) if gemm.loops.lhs[-1] == K else alignment(factors(k)[0])
    of_rhs = alignment() if gemm.decode else of(gemm.rhs)  # packed codes are read in their own way
    return Workload(
        batch=_static(product(batch)),
        sizes=(_static(m), _static(n), _static(k)),
        multiples=(factors(m)[0], factors(n)[0], factors(k)[0]),
        activations=gemm.activations.name,
        weights=f"s{gemm.encoding.bits}" if gemm.decode else gemm.encoding.name,
        is_decoded=bool(gemm.decode),
        layout="rc" if gemm.loops.rhs[-1] == K else "rr",
        alignments=(of_lhs, of_rhs, alignment(factors(n)[0], *map(of, matrices))),
    )


def _static(size: Size) -> int | None:
    return size if isinstance(size, int) else None
