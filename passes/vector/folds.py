"""Reduces several vectors at once, so that each shuffle serves two of them."""

from ..ir.buffers import halves
from ..ir.mlir import ir, vector

_QUAD = 4  # lanes. On x86 a shuffle that keeps each element within its four is the cheapest.
# Where a quad's first elements come from: which of two vectors, and which lane of the same quad there.
_BY_ONES, _BY_TWOS = ((0, 0), (1, 0), (0, 1), (1, 1)), ((0, 0), (0, 1), (1, 0), (1, 1))


def fold_each(combiner: type[ir.OpView], vectors: list[ir.Value]) -> ir.Value:
    """Returns a vector with a lane for each. They are four, or as many as they have lanes."""
    lanes, count = vectors[0].type.shape[0], len(vectors)

    def in_pairs(first: list[int], apart: int) -> list[ir.Value]:
        masks = first, [each + apart for each in first]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        return [combiner(*(vector.shuffle(*pair, mask) for mask in masks)).result for pair in pairs]

    run = _QUAD if lanes > _QUAD else 1  # Arm combines neighbours in one instruction
    for sources in (_BY_ONES, _BY_TWOS) if run > 1 else ():
        vectors = in_pairs([side * lanes + quad + at for quad in range(0, lanes, run) for side, at in sources], 2)
    while len(vectors) > 1:
        vectors = in_pairs([start + at for start in range(0, 2 * lanes, 2 * run) for at in range(run)], run)
    [folded] = vectors
    while folded.type.shape[0] > count:
        folded = combiner(*halves(folded)).result
    return folded
