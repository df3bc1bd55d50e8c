"""Joins a reduction of rows to the op that computes its terms, so that those are summed while in registers.

%powers = linalg.generic { exp }                     %powers, %sums = linalg.generic { exp, addf }
%sums   = linalg.generic ins(%powers) { addf }  ->
"""

from ..ir.mlir import before, body_of, find_all, inline, ir, linalg, replace, scf, users
from ..ir.rows import Run, works_by_rows
from ..ir.structured import axes_of, blocks_in, generic, indexing_maps, is_elementwise


def joined(run: Run) -> Run:
    """Returns the ops of a run that are left. They must stand together, with nothing between."""
    left: Run = []
    for op in run:
        made = (each.owner for each in op.inputs if isinstance(each.owner, ir.OpView) and each.owner in left)
        place = max(map(left.index, made), default=None)
        if place is not None and _can_join(left[place], op):
            left[place] = _join(left[place], op)
        else:
            left.append(op)
    return left


def _can_join(first: linalg.GenericOp, reduction: linalg.GenericOp) -> bool:
    if is_elementwise(reduction) or not works_by_rows(reduction) or find_all(first, scf.ForOp):
        return False
    maps, whole = (indexing_maps(first), indexing_maps(reduction)), ir.AffineMap.get_identity(2)
    written = dict(zip(first.results, maps[0][len(first.inputs) :], strict=True))
    read = [(written[each], map) for each, map in zip(reduction.inputs, maps[1], strict=False) if each in written]
    return not blocks_in(*maps[0], *maps[1]) and all(pair == (whole, whole) for pair in read)


def _join(first: linalg.GenericOp, reduction: linalg.GenericOp) -> linalg.GenericOp:
    maps, own_maps, count = indexing_maps(first), indexing_maps(reduction), len(first.inputs)
    results = list(first.results)
    others = [at for at, each in enumerate(reduction.inputs) if each not in results]
    is_needed = [any(user != reduction for user in users(result)) for result in results]
    kept = [at for at, start in enumerate(list(body_of(first).arguments)[count:]) if is_needed[at] or users(start)]

    if not any(
        1 in axes_of(map)
        for map in (*maps[:count], *(own_maps[at] for at in others), *(maps[count + at] for at in kept))
    ):
        kept = sorted({0, *kept})  # some operand must give the rows' length

    def body(*scalars: ir.Value) -> list[ir.Value]:
        remaining = iter(scalars)
        inputs, extra = [next(remaining) for _ in first.inputs], {at: next(remaining) for at in others}
        starts = [next(remaining) if at in kept else None for at in range(len(results))]
        values = inline(body_of(first), *inputs, *starts)
        terms = [extra[at] if at in extra else values[results.index(each)] for at, each in enumerate(reduction.inputs)]
        return [*(values[at] for at in kept), *inline(body_of(reduction), *terms, *remaining)]

    with before(first):
        new = generic(
            [*first.inputs, *(reduction.inputs[at] for at in others)],
            [*(first.outputs[at] for at in kept), *reduction.outputs],
            [
                *maps[:count],
                *(own_maps[at] for at in others),
                *(maps[count + at] for at in kept),
                *own_maps[len(reduction.inputs) :],
            ],
            body,
            [1],
        )
    replace(reduction, list(new.results)[len(kept) :])
    for at, result in zip(kept, new.results, strict=False):
        results[at].replace_all_uses_with(result)
    first.erase()
    return new
