"""Takes scales and zero points out of a contraction, so that it multiplies the codes themselves.

    %a    = (%p - %za) * %sa                 %sums = contraction(%p, %q) : i32
    %w    = (%q - %zw) * %sw         ->      %y    = (%sums - %za * rowsum(%q - %zw) - %zw * rowsum(%p))
    %y    = contraction(%a, %w) : f32                * (%sa * %sw)

`fuse` puts the last line in the epilogue, and `hoist-constants` computes once whatever in it is
constant. If a parameter changes along K, the contraction sums each block apart, and a rescale op
adds the blocks, each with its own scales. An operand that does not fit stays dequantized, and
`explain()` says why.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from .support.annotations import target_of
from .support.base import Pass, remark
from .support.code_product import CodeProduct, SharedSums
from .support.corrections import real_product
from .support.gemm import Gemm, K, formats_of
from .support.mlir import before, erase_dead_ops, functions, ir, refuse, replace
from .support.quantized import Quantized, recognize
from .support.schemes import Scheme, activations_objection, weights_objection
from .support.shapes import Shapes, cast_tensor
from .support.structured import axes_of, indexing_maps


@dataclass(frozen=True)
class FactorScales(Pass):
    """Multiply quantized operands as codes, and apply their scales and zero points to the sums."""

    needs_target = True

    def run(self, module: ir.Module) -> None:
        target = target_of(module)
        for function in functions(module):
            shapes = Shapes(function)
            shared: SharedSums = {}
            for gemm in Gemm.all_in(function):
                if gemm.rescale or gemm.layout or not gemm.starts_at_zero:
                    raise refuse(gemm.contraction, "is not as normalize-contractions leaves it; run that just before")
                with before(gemm.contraction):
                    k_axis = axes_of(indexing_maps(gemm.contraction)[1]).index(K)
                    if scheme := _scheme(gemm, k_axis, shapes):
                        sums = real_product(CodeProduct(gemm, scheme, k_axis, target, shapes, shared))
                        replace(gemm.contraction, [shapes.record(cast_tensor(sums, gemm.init.type), shapes.of(sums))])
        erase_dead_ops(module)


def _scheme(gemm: Gemm, k_axis: int, shapes: Shapes) -> Scheme | None:
    lhs, rhs, _ = gemm.contraction.operands
    as_given = Scheme(*map(Quantized, (lhs, rhs), formats_of(gemm.contraction)))

    def accepted(
        name: str, found: Quantized | str | None, objection: Callable[[Quantized], str | None]
    ) -> Quantized | None:
        if reason := objection(found) if isinstance(found, Quantized) else found:
            remark(gemm.id, "scheme", f"the {name} are dequantized to f32: {reason}")
        return found if isinstance(found, Quantized) and not reason else None

    weights = accepted("weights", recognize(rhs, k_axis, shapes), weights_objection) or as_given.weights
    activations = accepted("activations", recognize(lhs, 1, shapes), partial(activations_objection, weights=weights))
    scheme = Scheme(activations or as_given.activations, weights)
    if not scheme.activations.format.is_code and not weights.format.is_code:
        return None

    n, k = shapes.of(gemm.init)[1], shapes.of(lhs)[1]
    if not isinstance(n, int) or not isinstance(k, int):
        raise refuse(gemm.contraction, "has a dynamic N or K; both must be static")
    if scheme.is_integer and (depth := scheme.block or k) > scheme.longest_exact_sum:
        raise refuse(
            gemm.contraction,
            f"adds {depth} products of {scheme.activations.format} and {weights.format} codes, which could overflow "
            f"s32; at most {scheme.longest_exact_sum} fit, so split K, or give the weights scales for shorter groups",
        )
    remark(gemm.id, "scheme", scheme.describe(n, k))
    return scheme
