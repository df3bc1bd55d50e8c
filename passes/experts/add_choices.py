"""Has a GEMM whose rows choose their weights also take the weighted sum of each row's results.

    %each = gemmc.gemm(%h, %stack, %choices) : tensor<80x64xf32>       %y = gemmc.gemm(%h, %stack, %choices) {adds = 8}
    %y    = gemmc.gemm(%shares, %each) {loops = "amk,akn->amn"}   ->          epilogue { times the row's share }

So the results for the single choices are never stored. The second GEMM's own epilogue becomes an elementwise op.
"""

from dataclasses import replace

from ..core.sizes import product
from ..dialect.base import K, M, N, Operand
from ..dialect.gemm import Gemm
from ..dialect.ops import GemmOp, Loops
from ..ir import mlir
from ..ir.base import Pass, erase_dead_ops, remark
from ..ir.mlir import before, functions, ir, refuse, users
from ..ir.reshapes import behind_reshapes
from ..ir.scalars import multiply, type_of, widen
from ..ir.shapes import Shapes
from ..ir.structured import projection


class AddChoices(Pass):
    """Fuse the weighted sum over each row's choices into the GEMM that gives its terms."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            for total in Gemm.all_in(function):
                if terms := _terms_of(total):
                    if not (terms.epilogue and total.epilogue):
                        raise refuse(total.op, "is not as fuse leaves it; run that just before")
                    _fuse(terms, total, Shapes(function))
                    erase_dead_ops(module)
                    terms.op.erase()
        erase_dead_ops(module)


def _terms_of(total: Gemm) -> Gemm | None:
    """Returns the GEMM with choices of whose rows this one takes weighted sums, if nothing else reads them."""
    source, batch = behind_reshapes(total.rhs), tuple(range(3 - len(total.sizes), 0))
    if not isinstance(source.owner, GemmOp) or (terms := Gemm.of(source.owner)).choices is None:
        return None
    value = total.rhs
    while value != source and len(users(value)) == 1:
        value = value.owner.operands[0]
    is_alone = value == source and len(users(source)) == len(terms.outputs) == 1 and not terms.adds
    is_sum = total.loops == Loops((*batch, M, K), (*batch, K, N), (*batch, M, N)) and total.shape[M] == 1
    is_plain = (
        total.shape[K] and total.shape[N] == terms.shape[N] and not total.block and total.accumulator.name == "f32"
    )
    return terms if is_alone and is_sum and is_plain and terms.op.operation.block == total.op.operation.block else None


def _fuse(terms: Gemm, total: Gemm, shapes: Shapes) -> None:
    f32, count = type_of("f32"), len(terms.inputs)

    def epilogue(row: ir.Value, column: ir.Value, sums: ir.Value, *rest: ir.Value) -> list[ir.Value]:
        assert terms.epilogue is not None
        [term] = terms.epilogue(row, column, sums, *rest[:count], rest[-1])
        return [multiply(widen(term, total.encoding.codes, f32), widen(rest[count], total.activations, f32))]

    with before(total.op):
        shares = Operand(shapes.reshape(total.lhs, (product(shapes.of(total.lhs)),)), projection(2, [0]))
        sums = shapes.empty(shapes.of(total.outputs[0]), f32)
        fused = replace(terms, inputs=(*terms.inputs, shares), epilogue=epilogue, outputs=(sums,), adds=total.shape[K])
        with terms.op.location:
            op = fused.emit()
        mlir.replace(total.op, total.finish(op.results[0]).results)
    remark(terms.id, "fused", f"after it: the weighted sum of each {total.shape[K]} rows")
