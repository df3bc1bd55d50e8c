"""Takes scales and zero points out of a GEMM, so that it multiplies the codes themselves.

    %a    = (%p - %za) * %sa                 %sums = gemm(%p, %q) : i32
    %w    = (%q - %zw) * %sw         ->      %y    = (%sums - %za * rowsum(%q - %zw) - %zw * rowsum(%p))
    %y    = gemm(%a, %w) : f32                       * (%sa * %sw)

`fuse` puts the last line in the epilogue, and `hoist-constants` computes once whatever in it is
constant. If a parameter changes along K, the GEMM sums each block apart, and its rescale
adds the blocks, each with its own scales. An operand that does not fit stays dequantized, and
`explain()` says why. A convolution gathers its image's codes, with the zero point for its padding.
"""

from collections.abc import Callable
from functools import partial

from ..core.sizes import product
from ..dialect.base import K, M, N
from ..dialect.gemm import Gemm
from ..dialect.ops import Loops
from ..ir.annotations import limit_size, target_of
from ..ir.base import Pass, erase_dead_ops, remark
from ..ir.mlir import before, func, functions, ir, refuse, replace, tensor, users
from ..ir.ordering import operations_of
from ..ir.reshapes import cast_tensor
from ..ir.shapes import Shapes
from ..ir.windows import Windows
from ..machine import blocking
from ..machine.formats import format_of_type
from ..machine.target import Target
from .code_product import CodeProduct, SharedSums
from .corrections import real_product
from .quantized import Quantized, is_dequantized, recognize
from .quantized_windows import recognize_windows
from .schemes import Scheme, activations_objection, weights_objection


class FactorScales(Pass, needs_target=True):
    """Multiply quantized operands as codes, and apply their scales and zero points to the sums."""

    def run(self, module: ir.Module) -> None:
        target = target_of(module)
        for function in functions(module):
            shapes = Shapes(function) if _has_codes(function) else None
            shared: SharedSums = {}
            for gemm in Gemm.all_in(function):
                if gemm.block or gemm.epilogue or gemm.encoding.layout or not len(gemm.op.results):
                    raise refuse(gemm.op, "is not as normalize-contractions leaves it; run that just before")
                if shapes is None:
                    continue
                with before(gemm.op):
                    if not _has_fixed_weights(gemm):
                        _leave_as_given(gemm, function, shapes)
                    elif scheme := _scheme(gemm, shapes, target):
                        [output], sums = gemm.outputs, real_product(CodeProduct(gemm, scheme, target, shapes, shared))
                        sums = cast_tensor(shapes.reshape(sums, shapes.of(output)), output.type)
                        replace(gemm.op, [shapes.record(sums, shapes.of(output))])
        erase_dead_ops(module)


def _has_codes(function: func.FuncOp) -> bool:
    results = (result for op in operations_of(function) for result in op.results)
    read = (each for each in function.arguments if not all(isinstance(user, tensor.DimOp) for user in users(each)))
    types = {value.type for value in (*read, *results)}
    return any((format := format_of_type(getattr(each, "element_type", each))) and format.is_code for each in types)


def _has_fixed_weights(gemm: Gemm) -> bool:
    """Whether they are one matrix of a static size, a convolution's groups, or a stack that has its own rows."""
    batch = tuple(range(3 - len(gemm.sizes), 0))
    if None in gemm.shape[N:] or any(size.static is None for size in gemm.sizes[:-3]):
        return False
    if not batch or Windows.of(gemm.lhs.owner):
        return not batch or gemm.loops.rhs[1:] == (N, K)
    return gemm.loops == Loops((*batch, M, K), (*batch, N, K), (*batch, M, N)) and is_dequantized(gemm.rhs)


def _as_given(gemm: Gemm) -> Scheme:
    return Scheme(Quantized(gemm.lhs, gemm.activations), Quantized(gemm.rhs, gemm.encoding.codes))


def _leave_as_given(gemm: Gemm, function: func.FuncOp, shapes: Shapes) -> None:
    """Checks and explains a GEMM that stays as it is. Every target has an exact instruction for any two bytes."""
    scheme = _as_given(gemm)
    for name, operand in ("activations", scheme.activations), ("weights", scheme.weights):
        if is_dequantized(operand.codes):
            reason = "there is a dynamic N or K, or a batch that is not a stack of N x K weights"
            remark(gemm.id, "scheme", f"the {name} are dequantized to f32: {reason}")
    if scheme.is_integer:
        remark(gemm.id, "scheme", "integer")
        if isinstance(k := shapes.size(gemm.sizes[-1]), int):
            _require_exact(gemm, scheme, k)
        else:
            limit_size(function, k, scheme.longest_exact_sum)


def _scheme(gemm: Gemm, shapes: Shapes, target: Target) -> Scheme | None:
    windows = Windows.of(gemm.lhs.owner)

    def as_matrix(operand: ir.Value) -> ir.Value:
        return shapes.reshape(operand, (product(shapes.of(operand)[:-1]), shapes.of(operand)[-1]))

    lhs, rhs = gemm.lhs if windows else as_matrix(gemm.lhs), as_matrix(gemm.rhs)

    def accepted(
        name: str, found: Quantized | str | None, objection: Callable[[Quantized], str | None]
    ) -> Quantized | None:
        if reason := objection(found) if isinstance(found, Quantized) else found:
            wide = gemm.encoding.codes if name == "weights" else gemm.activations
            remark(gemm.id, "scheme", f"the {name} are dequantized to {wide}: {reason}")
        return found if isinstance(found, Quantized) and not reason else None

    n, k = rhs.type.shape[:: 1 if gemm.loops.rhs[-1] == K else -1]
    found = recognize(rhs, gemm.loops.rhs[-2:].index(K), shapes)
    weights = accepted("weights", found, partial(weights_objection, k=k, windows=windows))
    weights = weights or Quantized(rhs, gemm.encoding.codes)
    along = gemm.loops.lhs[-2:].index(K)
    found = recognize_windows(lhs.owner, windows, shapes) if windows else recognize(lhs, along, shapes)
    activations = accepted("activations", found, partial(activations_objection, weights=weights, k=k, windows=windows))
    scheme = Scheme(activations or Quantized(lhs, gemm.activations), weights)
    if not scheme.activations.format.is_code and not weights.format.is_code:
        return None
    if is_dequantized(rhs) and _is_for_dots(gemm, scheme, target):
        remark(gemm.id, "scheme", f"the weights are dequantized to {gemm.encoding.codes}: they have so few columns")
        return None
    if scheme.is_integer:
        _require_exact(gemm, scheme, scheme.block or k)
    remark(gemm.id, "scheme", scheme.describe(n, k))
    return scheme


def _is_for_dots(gemm: Gemm, scheme: Scheme, target: Target) -> bool:
    """Whether `dot-few-columns` would take the weights as floats, which beats a padded panel of their codes."""
    rows, (_, n, k) = scheme.activations.format, gemm.shape
    if rows.is_code or gemm.is_batched or gemm.chooses or gemm.loops.lhs[-1] != K:
        return False
    instruction = target.instruction_for(rows, scheme.weights.encoding)
    return bool(n and instruction and blocking.gains_by_dots(instruction, n, k, rows))


def _require_exact(gemm: Gemm, scheme: Scheme, depth: int) -> None:
    if depth > scheme.longest_exact_sum:
        codes = f"{scheme.activations.format} and {scheme.weights.format} codes"
        advice = f"at most {scheme.longest_exact_sum} fit, so split K, or give the weights scales for shorter groups"
        raise refuse(gemm.op, f"adds {depth} products of {codes}, which could overflow s32; {advice}")
