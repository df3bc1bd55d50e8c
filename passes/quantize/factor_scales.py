"""Takes scales and zero points out of a contraction, so that it multiplies the codes themselves.

    %a    = (%p - %za) * %sa                 %sums = contraction(%p, %q) : i32
    %w    = (%q - %zw) * %sw         ->      %y    = (%sums - %za * rowsum(%q - %zw) - %zw * rowsum(%p))
    %y    = contraction(%a, %w) : f32                * (%sa * %sw)

`fuse` puts the last line in the epilogue, and `hoist-constants` computes once whatever in it is
constant. If a parameter changes along K, the contraction sums each block apart, and a rescale op
adds the blocks, each with its own scales. An operand that does not fit stays dequantized, and
`explain()` says why. A convolution gathers its image's codes, with the zero point for its padding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..core.sizes import product
from ..dialect.gemm import Gemm, K, N, formats_of
from ..ir.annotations import limit_size, target_of
from ..ir.base import Pass, remark
from ..ir.mlir import before, erase_dead_ops, func, functions, ir, refuse, replace
from ..ir.reshapes import cast_tensor
from ..ir.shapes import Shapes
from .code_product import CodeProduct, SharedSums
from .corrections import real_product
from .quantized import Quantized, is_dequantized, recognize
from .quantized_windows import recognize_windows
from .schemes import Scheme, activations_objection, weights_objection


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
                    if not (gemm.is_one_fixed_matrix or (gemm.windows and gemm.rhs_axes[1:] == [N, K])):
                        _leave_as_given(gemm, function, shapes)
                    elif scheme := _scheme(gemm, shapes):
                        sums = real_product(CodeProduct(gemm, scheme, target, shapes, shared))
                        sums = shapes.reshape(sums, shapes.of(gemm.init))
                        replace(gemm.contraction, [shapes.record(cast_tensor(sums, gemm.init.type), shapes.of(sums))])
        erase_dead_ops(module)


def _as_given(gemm: Gemm) -> Scheme:
    return Scheme(*map(Quantized, list(gemm.contraction.operands)[:2], formats_of(gemm.contraction)))


def _leave_as_given(gemm: Gemm, function: func.FuncOp, shapes: Shapes) -> None:
    """Every target has an exact instruction for any two kinds of byte, though for some pairs not its fastest."""
    scheme = _as_given(gemm)
    for name, operand in ("activations", scheme.activations), ("weights", scheme.weights):
        if is_dequantized(operand.codes):
            remark(gemm.id, "scheme", f"the {name} are dequantized to f32: there is a batch, or a dynamic N or K")
    if scheme.is_integer:
        remark(gemm.id, "scheme", "integer")
        if isinstance(k := shapes.of(scheme.activations.codes)[gemm.lhs_axes.index(K)], int):
            _require_exact(gemm, scheme, k)
        else:
            limit_size(function, k, scheme.longest_exact_sum)


def _scheme(gemm: Gemm, shapes: Shapes) -> Scheme | None:
    (lhs, rhs, _), as_given, windows = gemm.contraction.operands, _as_given(gemm), gemm.windows
    if gemm.is_batched:  # a convolution's groups, whose weights are one matrix
        rhs = shapes.reshape(rhs, (product(shapes.of(rhs)[:2]), shapes.of(rhs)[2]))

    def accepted(
        name: str, found: Quantized | str | None, objection: Callable[[Quantized], str | None]
    ) -> Quantized | None:
        if reason := objection(found) if isinstance(found, Quantized) else found:
            remark(gemm.id, "scheme", f"the {name} are dequantized to f32: {reason}")
        return found if isinstance(found, Quantized) and not reason else None

    found = recognize(rhs, gemm.rhs_axes[-2:].index(K), shapes)
    weights = accepted("weights", found, partial(weights_objection, windows=windows))
    weights = weights or Quantized(rhs, as_given.weights.format)
    found = recognize_windows(lhs.owner, windows, shapes) if windows else recognize(lhs, gemm.lhs_axes.index(K), shapes)
    activations = accepted("activations", found, partial(activations_objection, weights=weights, windows=windows))
    scheme = Scheme(activations or as_given.activations, weights)
    if not scheme.activations.format.is_code and not weights.format.is_code:
        return None
    n, k = rhs.type.shape[:: 1 if gemm.rhs_axes[-1] == K else -1]
    if scheme.is_integer:
        _require_exact(gemm, scheme, scheme.block or k)
    remark(gemm.id, "scheme", scheme.describe(n, k))
    return scheme


def _require_exact(gemm: Gemm, scheme: Scheme, depth: int) -> None:
    if depth > scheme.longest_exact_sum:
        raise refuse(
            gemm.contraction,
            f"adds {depth} products of {scheme.activations.format} and {scheme.weights.format} codes, which could "
            f"overflow s32; at most {scheme.longest_exact_sum} fit, so split K, or give the weights scales for "
            "shorter groups",
        )
