"""Reads from a GEMM on tensors what the choice of its instance depends on."""

from ...core.sizes import Size, factors, product
from ...dialect.gemm import Gemm, K, formats_of
from ...ir.mlir import ir, is_marked, refuse
from ...ir.scalars import element_of
from ...ir.shapes import Shapes
from ...ir.structured import blocks_in, indexing_maps
from ..machine.instances import WORD_BITS, Workload, alignment
from .accesses import alignment_of
from .attributes import CODES
from .bodies import runs_along_rows


def workload_of(gemm: Gemm, shapes: Shapes) -> Workload:
    contraction, epilogue = gemm.contraction, gemm.epilogue
    if epilogue is None:
        raise refuse(contraction, "has no epilogue; run fuse first")
    if str(element_of(contraction.result)) != "f32":
        raise refuse(contraction, "sums integers, and a GPU target multiplies only floats; choose a CPU target")

    def of(tensor: ir.Value) -> int:
        return alignment_of(tensor, factors(shapes.of(tensor)[-1])[0])

    (lhs, rhs, sums), (*batch, m, n, k) = contraction.operands, shapes.loops(contraction)
    activations, weights = (each.name for each in formats_of(contraction))
    if is_decoded := is_marked(rhs.owner, CODES):
        weights = f"s{WORD_BITS // blocks_in(indexing_maps(rhs.owner)[0])[0].size}"
    matrices = (
        each for each, map in zip(epilogue.operands, indexing_maps(epilogue), strict=True) if runs_along_rows(map)
    )
    return Workload(
        batch=_static(product(batch)),
        sizes=(_static(m), _static(n), _static(k)),
        multiples=(factors(m)[0], factors(n)[0], factors(k)[0]),
        activations=activations,
        weights=weights,
        is_decoded=is_decoded,
        layout="rc" if gemm.rhs_axes[-1] == K else "rr",
        alignments=(
            of(lhs) if gemm.lhs_axes[-1] == K else alignment(factors(k)[0]),
            alignment() if is_decoded else of(rhs),  # packed codes are read in their own way
            alignment(of(sums), *map(of, matrices)),
        ),
    )


def _static(size: Size) -> int | None:
    return size if isinstance(size, int) else None
