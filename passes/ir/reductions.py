"""The ops by which a reduction may combine its terms in any order."""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

from .mlir import arith, body_of, ir, terminator
from .structured import axes_of, indexing_maps


class Combination(NamedTuple):
    kind: str  # in `vector.reduction`
    neutral: Callable[[int], float]  # from the width of an integer


COMBINATIONS = {
    arith.AddFOp: Combination("add", lambda _: 0),
    arith.MulFOp: Combination("mul", lambda _: 1),
    arith.MaximumFOp: Combination("maximumf", lambda _: -inf),
    arith.MinimumFOp: Combination("minimumf", lambda _: inf),
    arith.MaxNumFOp: Combination("maxnumf", lambda _: -inf),
    arith.MinNumFOp: Combination("minnumf", lambda _: inf),
    arith.AddIOp: Combination("add", lambda _: 0),
    arith.MulIOp: Combination("mul", lambda _: 1),
    arith.MaxSIOp: Combination("maxsi", lambda bits: -(1 << bits - 1)),
    arith.MinSIOp: Combination("minsi", lambda bits: (1 << bits - 1) - 1),
    arith.MaxUIOp: Combination("maxui", lambda _: 0),
    arith.MinUIOp: Combination("minui", lambda _: -1),
    arith.AndIOp: Combination("and", lambda _: -1),
    arith.OrIOp: Combination("or", lambda _: 0),
    arith.XOrIOp: Combination("xor", lambda _: 0),
}


def combiner_of(op: ir.OpView, output: int) -> ir.OpView | None:
    """Returns the op that folds a term into that output, if nothing else sees the total."""
    total, result = body_of(op).arguments[len(op.inputs) + output], terminator(op).operands[output]
    is_alone = len(list(total.uses)) == len(list(result.uses)) == 1
    return (
        result.owner
        if is_alone and type(result.owner) in COMBINATIONS and total in list(result.owner.operands)
        else None
    )


def term_of(op: ir.OpView, output: int) -> ir.Value:
    """Returns what the combiner of that output folds in."""
    left, right = terminator(op).operands[output].owner.operands
    return right if left == body_of(op).arguments[len(op.inputs) + output] else left


def has_combiners(op: ir.OpView) -> bool:
    return all(combiner_of(op, output) for output in range(len(op.outputs)))


def reduced_loops(op: ir.OpView) -> list[int]:
    """Lists the loops that do not index the last output."""
    written = indexing_maps(op)[-1]
    return sorted(set(range(written.n_dims)).difference(axes_of(written)))
