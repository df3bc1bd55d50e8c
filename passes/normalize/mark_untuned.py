"""Marks the ops for which there is no vector code, and says why.

    linalg.generic { math.atan2 }        ->      linalg.generic {gemmc.untuned} { math.atan2 }

Every later pass leaves such an op alone, until `lower-untuned` gives it to upstream, which makes scalar loops of it.
"""

from ..conv.convolution import convolutions, is_convolution, why_no_convolution
from ..ir.base import Pass
from ..ir.mlir import functions, ir, linalg, walk
from ..ir.ordering import operations_of
from ..ir.rows import reduces_blocks
from ..ir.shapes import Shapes
from ..ir.structured import axes_of, indexing_maps
from ..ir.untuned import leave_untuned

_ARITH = (
    "constant select cmpf cmpi addf subf mulf divf negf maximumf minimumf maxnumf minnumf "
    "addi subi muli divsi divui remsi remui andi ori xori shli shrsi shrui maxsi minsi maxui minui "
    "extf truncf extsi extui trunci sitofp uitofp fptosi fptoui bitcast index_cast index_castui"
)
_IN_ANY_TYPE = {
    *(f"arith.{name}" for name in _ARITH.split()),
    *(
        f"math.{name}"
        for name in ("absf", "absi", "copysign", "sqrt", "rsqrt", "fma", "floor", "ceil", "trunc", "roundeven")
    ),
    *("linalg.index", "linalg.yield", "tensor.extract", "tensor.dim"),
}
_IN_F32 = {f"math.{name}" for name in ("exp", "erf", "tanh", "log", "sin", "cos", "powf", "fpowi")}


class MarkUntuned(Pass):
    """Mark each op that only upstream's generic lowering can compile."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            for op in operations_of(function):
                if isinstance(op, linalg.GenericOp) and (reason := why_untuned(op)):
                    leave_untuned(op, reason)
            if found := convolutions(function):
                shapes = Shapes(function)
                for op in found:
                    if reason := why_no_convolution(op, shapes):
                        leave_untuned(op, reason)


def why_untuned(op: linalg.GenericOp) -> str | None:
    return _of_body(op) or _of_results(op)


def _of_body(op: linalg.GenericOp) -> str | None:
    for inner in walk(op)[:-1]:
        if inner.name not in _IN_ANY_TYPE and (inner.name not in _IN_F32 or str(inner.result.type) == "f64"):
            return f"there is no vector code for {inner.name}" + " in f64" * (inner.name in _IN_F32)
    return None


def _of_results(op: linalg.GenericOp) -> str | None:
    first, *others = indexing_maps(op)[len(op.inputs) :]
    if first.is_permutation and not others:
        return None
    if any(map != first for map in others):
        return "its results have different indexing maps"
    loops = [loop for loop in axes_of(first) if loop is not None]
    fixed = [
        str(index) == "0" and size == 1 for index, size in zip(first.results, op.results[0].type.shape, strict=True)
    ]
    if len(set(loops)) + sum(fixed) == len(fixed) or is_convolution(op) or reduces_blocks(op):
        return None
    return f"it writes its result through {first}"
