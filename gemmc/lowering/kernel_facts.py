"""Describes a kernel for a profile."""

from collections import Counter

from ..passes.attention.products import Packed
from ..passes.dialect.attention import Attention
from ..passes.dialect.gemm import Gemm
from ..passes.ir.annotations import target_of
from ..passes.ir.mlir import find_all, ir, linalg, source_name
from ..runtime.program import KernelFacts


def facts_of(kernel: ir.Module) -> KernelFacts:
    target, gemms = target_of(kernel), list(Gemm.all_in(kernel))
    if gemms:
        counts = Counter(map(_weights_of, gemms))
        shapes = " + ".join(f"{count} of " * (count > 1) + shape for shape, count in counts.items())
        kind = "experts" if gemms[0].chooses else "convolution" if gemms[0].windows else "GEMM"
        return KernelFacts(f"{kind} {shapes}", gemms[0].require_plan().instruction.name, target.threads)
    for attention in Attention.all_in(kernel):
        return KernelFacts("attention", Packed(attention, target).first.plan.instruction.name, target.threads)
    names = (name for op in find_all(kernel, linalg.GenericOp) for name in source_name(op).split(", "))
    return KernelFacts(", ".join(dict.fromkeys(names)) or "fill", None, target.threads)


def _weights_of(gemm: Gemm) -> str:
    n, k = (size.static or "?" for size in (gemm.place.columns, gemm.sizes[-1]))
    return f"{n}x{k} {gemm.encoding.name}"
