"""Gives one of two forms to each reduction that is no contraction, whatever its axes.

One over its operands' last axes reduces the rows of a matrix, a vector at a time:

    linalg.generic (b, s, k) ins(%x) outs(%sums)       ->   linalg.generic (row, k) ins(%matrix) outs(%column)

Any other, such as a pooling or a sum down the columns, is an elementwise op with loops in its body. The lanes are then
neighbours in the result, and it fuses as any elementwise op does:

    linalg.generic (k, n) ins(%x) outs(%sums)          ->   linalg.generic (n) { scf.for %k { sum += %x[%k, n] } }
"""

from collections.abc import Callable, Sequence

from ..core.sizes import Shape, product
from ..ir.base import Pass, erase_dead_ops
from ..ir.index import Index, loop
from ..ir.mlir import arith, before, body_of, find_all, functions, ir, linalg, refuse, terminator, users
from ..ir.ordering import operations_of
from ..ir.reductions import combiner_of, has_combiners, reduced_loops, term_of
from ..ir.reshapes import behind_reshapes
from ..ir.rows import reduces_blocks
from ..ir.scalars import constant, convert, element_of, type_of
from ..ir.shapes import Shapes
from ..ir.strided import reader_of
from ..ir.structured import (
    axes_of,
    blocks_in,
    counters,
    filled,
    generic,
    has_computed_indices,
    indexing_maps,
    indices_at,
    inline_body,
    is_blockwise,
    is_structured,
    projection,
)
from ..ir.sums import factor_formats
from ..ir.untuned import explain_loops
from .contractions import is_reduction, why_no_contraction
from .views import varying

_STRETCH = 1024  # terms that a loop adds by themselves, so that a long sum keeps its digits


class NormalizeReductions(Pass):
    """Make each reduction one of rows, or an elementwise op with loops in its body."""

    def run(self, module: ir.Module) -> None:
        erase_dead_ops(module)
        for function in functions(module):
            ops = [op for op in operations_of(function) if is_reduction(op) and not reduces_blocks(op)]
            ops = [op for op in ops if why_no_contraction(op)]
            shapes = Shapes(function) if ops else None
            for op in ops:
                assert shapes is not None
                if not isinstance(op, linalg.GenericOp):
                    raise refuse(op, "is a named op; run generalize first")
                with before(op):
                    results = _by_rows(op, shapes) or _with_loops(op, shapes)
                shapes.replace(op, results)
        erase_dead_ops(module)


def _start_of(totals: ir.Value, shape: Shape, element: ir.Type, shapes: Shapes) -> ir.Value:
    """Emits the totals that a reduction starts from, as a fill if they are all alike."""
    maker = behind_reshapes(totals).owner
    if is_structured(maker) and len(maker.results) == 1 and not is_blockwise(maker):
        yielded = terminator(maker).operands[0]
        yielded = maker.operands[yielded.arg_number] if yielded.owner == body_of(maker) else yielded
        if isinstance(yielded.owner, arith.ConstantOp) and not isinstance(yielded.type, ir.ShapedType):
            return filled(shapes.empty(shape, element), constant(element, yielded.owner.value.value))
    return _converted(shapes.reshape(totals, shape), element, shapes)


def _converted(matrix: ir.Value, element: ir.Type, shapes: Shapes) -> ir.Value:
    shape, maps = shapes.of(matrix), [ir.AffineMap.get_identity(2)] * 2
    return shapes.record(
        generic([matrix], [shapes.empty(shape, element)], maps, lambda x, _: [convert(x, element)]).result, shape
    )


def _wide(element: ir.Type) -> ir.Type:
    return type_of("f32") if isinstance(element, ir.FloatType) and element.width < 32 else element


def _by_rows(op: linalg.GenericOp, shapes: Shapes) -> list[ir.Value] | None:
    loops, maps = shapes.loops(op), indexing_maps(op)
    if not has_combiners(op) or has_computed_indices(op) or blocks_in(*maps) or find_all(op, linalg.IndexOp):
        return None
    *orders, rows = (varying(loops, map) for map in maps[: len(op.inputs) + 1])
    reduced = {each for each in reduced_loops(op) if loops[each] != 1}
    columns = next(([each for each in order if each in reduced] for order in orders if reduced <= set(order)), [])
    forms = [(rows + columns, [0, 1]), (rows, [0]), (columns, [1]), ([], [])]
    walks = [next((axes for form, axes in forms if form == order), None) for order in orders]
    sizes = [product(loops[each] for each in side) for side in (rows, columns)]
    is_whole = all(
        product(shapes.of(x)) == product(loops[each] for each in order)
        for x, order in zip(op.inputs, orders, strict=True)
    )
    if None in walks or [0, 1] not in walks or len(columns) < len(reduced) or not is_whole:
        return None
    inputs = [
        shapes.reshape(x, tuple(sizes[axis] for axis in axes or ())) if isinstance(x.type, ir.ShapedType) else x
        for x, axes in zip(op.inputs, walks, strict=True)
    ]
    starts = [_start_of(each, (sizes[0], 1), _wide(element_of(each)), shapes) for each in op.outputs]
    new_maps = [projection(2, axes or []) for axes in walks] + [projection(2, [0, None])] * len(starts)
    new = generic(inputs, starts, new_maps, lambda *scalars: _step(op, scalars, lambda _: Index(0)), [1])
    results = [shapes.record(each, (sizes[0], 1)) for each in new.results]
    return [
        x if element_of(x) == element_of(old) else _converted(x, element_of(old), shapes)
        for x, old in zip(results, op.results, strict=True)
    ]


def _step(op: linalg.GenericOp, scalars: Sequence[ir.Value], counter: Callable[[int], Index]) -> list[ir.Value]:
    """Emits one step. Totals of narrow floats are kept in f32."""
    count, mapping = len(op.inputs), dict(zip(body_of(op).arguments, scalars, strict=True))
    if all(total.type == element_of(old) for total, old in zip(scalars[count:], op.outputs, strict=True)):
        return inline_body(op, mapping, counter)
    mapping.update({old: constant(old.type, 0) for old in list(body_of(op).arguments)[count:]})
    inline_body(op, mapping, counter)
    terms = (
        convert(mapping.get(term_of(op, at), term_of(op, at)), total.type) for at, total in enumerate(scalars[count:])
    )
    return [
        type(terminator(op).operands[at].owner)(total, term).result
        for at, (total, term) in enumerate(zip(scalars[count:], terms, strict=True))
    ]


def _with_loops(op: linalg.GenericOp, shapes: Shapes) -> list[ir.Value]:
    maps, extents, shape = indexing_maps(op), list(map(shapes.index, shapes.loops(op))), shapes.of(op.results[0])
    if len(op.operands) == 3 and factor_formats(op) and not all(len(axes_of(map)) == map.n_dims for map in maps[:2]):
        explain_loops(op, "vector loops, and not as a GEMM", str(why_no_contraction(op)))
    used = [at for at, scalar in enumerate(list(body_of(op).arguments)[: len(op.inputs)]) if users(scalar)]
    readers = {at: reader_of(op.inputs[at], shapes, is_reread=has_computed_indices(op)) for at in used}
    reduced = reduced_loops(op)
    can_widen = has_combiners(op)
    is_sum = all(isinstance(combiner_of(op, at), arith.AddFOp) for at in range(len(op.outputs)))

    def over(remaining: list[int], position: dict[int | None, Index], totals: list[ir.Value]) -> list[ir.Value]:
        if not remaining:
            at_loops = [position[each] for each in range(len(extents))]
            items = (
                readers[at](indices_at(maps[at], at_loops)) if at in used else None for at in range(len(op.inputs))
            )
            return _step(op, [*items, *totals], position.__getitem__)

        def steps(start: Index, stop: Index, totals: list[ir.Value]) -> list[ir.Value]:
            with loop(start, stop, carried=totals) as step:
                step.carried = over(remaining[1:], position | {remaining[0]: step.index}, step.carried)
            return step.carried

        extent = extents[remaining[0]]
        if not is_sum or (extent.static or _STRETCH + 1) <= _STRETCH:
            return steps(Index(0), extent, totals)
        with loop(0, extent, _STRETCH, totals) as stretch:
            sums = steps(
                stretch.index, (stretch.index + _STRETCH).min(extent), [constant(each.type, 0) for each in totals]
            )
            stretch.carried = list(map(arith.addf, stretch.carried, sums))
        return stretch.carried

    def body(*scalars: ir.Value) -> list[ir.Value]:
        starts = scalars[: len(op.outputs)]
        position = dict(zip(axes_of(maps[-1]), counters(len(shape)), strict=True))
        totals = over(reduced, position, [convert(each, _wide(each.type)) if can_widen else each for each in starts])
        return [convert(total, start.type) for total, start in zip(totals, starts, strict=True)]

    outputs = [shapes.empty(shape, element_of(each)) for each in op.outputs]
    new = generic(list(op.outputs), outputs, [ir.AffineMap.get_identity(len(shape))] * (2 * len(outputs)), body)
    return [shapes.record(each, shape) for each in new.results]
