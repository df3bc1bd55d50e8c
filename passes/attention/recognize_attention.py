"""Makes one op of a product, a softmax and a product, so that the scores are never stored whole.

    %scores  = contract(rotate(%q), %k), scaled and masked        %y = gemmc.attention(%k, %v) {
    %weights = exp(%scores - max) / sum                     ->      query { rotate(%q) }, score { scale, mask }
    %y       = contract(%weights, %v)                             }

Transposes, slices and repeats of the operands, and a transpose of the result, become strides. Heads along which the
keys and values repeat are a group. If anything else needs the scores or the weights, the ops stay as they are.
"""

from dataclasses import replace
from typing import NamedTuple

from ..core.sizes import Shape, product
from ..dialect.attention import BAND, Attention, Band, Placed
from ..ir.attributes import read_attribute
from ..ir.base import Pass, erase_dead_ops, remark
from ..ir.index import Index
from ..ir.lookups import flattened
from ..ir.mlir import arith, before, find_all, functions, ir, linalg, refuse, source_name, tensor, users
from ..ir.ordering import constant_values, operations_of
from ..ir.reductions import reduced_loops
from ..ir.reshapes import behind_reshapes, is_reshape
from ..ir.scalars import constant, convert, element_of, literal_of
from ..ir.shapes import Shapes
from ..ir.strided import Run
from ..ir.structured import (
    Body,
    axes_of,
    indexing_maps,
)
from ..ir.sums import is_zero
from ..normalize.contractions import is_reduction, why_no_contraction
from .inlining import MOST_STEPS, QueryFunction, ScoreFunction, is_inlinable, repositioned
from .operands import Loop, Rows, common_loops, destination, operand_rows, rows_of
from .softmax_pattern import Softmax, in_order, softmax_of

_ONCE: Loop = 1, [0] * 4
_LARGEST_GROUP = 128  # past it, the heads that share keys are taken apart
_MOST_DIVISOR = 2.0**126  # whose reciprocal is a normal number


class RecognizeAttention(Pass):
    """Replace each product, softmax and product by gemmc.attention."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            if not find_all(function, arith.MaxNumFOp, arith.MaximumFOp):
                continue
            shapes, constants = Shapes(function), constant_values(function)
            for op in list(filter(_is_product, operations_of(function))):
                any((found := _match(op, side, constants, shapes)) and found.rewrite() for side in (0, 1))
            erase_dead_ops(module)


def _is_product(op: ir.OpView) -> bool:
    """Whether it is a contraction of floats over one loop, from zero."""
    if not isinstance(op, linalg.GenericOp) or len(op.operands) != 3 or not is_reduction(op) or why_no_contraction(op):
        return False
    are_floats = all(isinstance(element_of(each), ir.FloatType) for each in op.operands)
    return are_floats and len(reduced_loops(op)) == 1 and is_zero(op.outputs[0])


def _steps_from_product(scores: ir.Value, shapes: Shapes) -> tuple[ir.OpView, set[ir.OpView]] | None:
    """Finds the first product that the scores follow from element by element, and the ops between."""
    products, seen = list[ir.OpView](), dict[ir.OpView, bool]()

    def follows(value: ir.Value) -> bool:
        op = behind_reshapes(value).owner
        if _is_product(op):
            products.append(op)
            return bool(op == products[0])
        if not is_inlinable(op) or len(seen) > MOST_STEPS or not isinstance(element_of(value), ir.FloatType):
            return False
        if op not in seen:
            seen[op] = False
            seen[op] = sum(follows(each) for at, each in enumerate(op.inputs) if in_order(op, at, shapes)) > 0
        return seen[op]

    return (products[0], {op for op in seen if seen[op]}) if follows(scores) else None


def _is_private(first: ir.OpView, steps: set[ir.OpView], last: ir.OpView) -> bool:
    """Whether all that follows from the first product goes through those steps to the last."""
    pending, seen = [first], {last}
    while pending:
        for user in {user for result in pending.pop().results for user in users(result)} - seen:
            if user not in steps and not is_reshape(user) and not isinstance(user, tensor.DimOp):
                return False
            seen.add(user)
            pending += [user] * (not isinstance(user, tensor.DimOp))
    return True


def _match(second: ir.OpView, side: int, constants: set[ir.Value], shapes: Shapes) -> "_Match | None":
    """Looks for such a softmax in a product's operand on that side."""
    maps, [summed] = indexing_maps(second), reduced_loops(second)
    *leading, last = (loop for loop in axes_of(maps[side]) if loop is not None)
    across = [loop for loop in axes_of(maps[2]) if loop is not None and loop not in leading]
    if last != summed or (keys := shapes.loops(second)[last]) == 1 or len(across) != 1:
        return None
    softmax = softmax_of(weights := second.operands[side], keys, shapes)
    if not softmax or not (found := _steps_from_product(softmax.scores, shapes)):
        return None
    (first, steps), shape = found, shapes.of(softmax.scores)
    *operands, (*_, key) = map(axes_of, indexing_maps(first))
    if key is None or sum(key in axes for axes in operands) != 1 or across[0] not in axes_of(maps[1 - side]):
        return None
    if (shapes.loops(first)[key], shape[-1], product(shape)) != (keys, keys, product(shapes.of(weights))):
        return None
    if not _is_private(first, softmax.steps | steps, second):
        remark(None, "attention", f"{source_name(second)} stays apart, since other ops need its scores or its weights")
        return None
    return _Match(first, int(key in operands[0]), steps, softmax, second, side, leading, across[0], constants, shapes)


class _Match(NamedTuple):
    first: ir.OpView
    queries: int  # which of its operands
    steps: set[ir.OpView]
    softmax: Softmax
    second: ir.OpView
    weights: int  # which of its operands
    leading: list[int]  # its loops over the rows of the scores
    across: int  # its loop along a value
    constants: set[ir.Value]
    shapes: Shapes

    def rewrite(self) -> bool:
        """Replaces the second product, unless the operands' loops have nothing in common."""
        first, second, shapes = self.first, self.second, self.shapes
        (*own, key), [depth], [summed] = axes_of(indexing_maps(first)[2]), reduced_loops(first), reduced_loops(second)
        *heads, queries, _ = 1, *shapes.of(self.softmax.scores)
        for in_place in True, False:
            old, view = destination(second.result, shapes, in_place)
            with before(second):
                k = operand_rows(
                    first, 1 - self.queries, [at for at in own if at is not None], key, depth, shapes, in_place
                )
                v = operand_rows(second, 1 - self.weights, self.leading, summed, self.across, shapes, in_place)
            result = rows_of(
                view, axes_of(indexing_maps(second)[2]), shapes.loops(second), self.leading, None, self.across
            )
            by_query = [Run(product(heads), 0), Run(queries, 0)]
            if result and (loops := common_loops([k.leading, v.leading, result.leading, by_query])) is not None:
                query, *outer = [_ONCE] * (queries == 1) + loops
                if (query[0], *query[1][:2]) == (queries, 0, 0):
                    with ir.InsertionPoint(old.owner), second.location:
                        new = self._emit([k, v, result], [*_heads_and_group(outer), query])
                    shapes.replace(old.owner, [new])
                    return True
        return False

    def _emit(self, operands: list[Rows], loops: list[Loop]) -> ir.Value:
        shapes, written = self.shapes, operands[2].view.root
        count, space = (product(shapes.of(written)),), tuple(size for size, _ in loops)
        flats = [
            *(flattened(shapes, each.view.root) for each in operands[:2]),
            shapes.empty(count, element_of(written)),
        ]

        def placed(at: int) -> Placed:
            *outer, last = (strides[at] for _, strides in loops)
            row = last if (key := operands[at].key) is None else key.stride
            return Placed(flats[at], operands[at].view.offset(shapes), tuple(map(shapes.index, (*outer, row))))

        (*heads, group, queries), (score, band) = map(shapes.index, space), self._score(space)
        sizes = (
            shapes.of(self.softmax.scores)[-1],
            shapes.loops(self.first)[reduced_loops(self.first)[0]],
            shapes.loops(self.second)[self.across],
        )
        (k, v, result), (keys, depth, width) = map(placed, range(3)), map(shapes.index, sizes)
        op = Attention(
            self._query(space), k, v, result, tuple(heads), group.static or 1, queries, keys, depth, width, score, band
        )
        rounds = element_of(self.second.operands[self.weights]).width < 32
        return shapes.record(
            replace(op, zeroes_empty_rows=self.softmax.zeroes_empty_rows, rounds=rounds).emit().result, count
        )

    def _query(self, space: Shape) -> Body:
        maps, [depth] = indexing_maps(self.first), reduced_loops(self.first)
        axes, rows = axes_of(maps[self.queries]), axes_of(maps[2])[:-1]
        function = QueryFunction(self.first.operands[self.queries], axes[-1] == depth, self.shapes)

        def query(*arguments: ir.Value) -> list[ir.Value]:
            *position, column = map(Index, arguments)
            own = repositioned(position, space, self.shapes.of(self.first.result)[:-1], self.shapes)
            at = dict(zip(rows, own, strict=True))
            return function.emit(lambda d: [d if loop == depth else at.get(loop, Index(0)) for loop in axes], column)

        return query

    def _score(self, space: Shape) -> tuple[Body, Band | None]:
        scores, shapes, band = self.softmax.scores, self.shapes, None
        shape, last = shapes.of(scores), behind_reshapes(scores).owner
        if (fields := read_attribute(last, BAND)) is not None:
            try:
                band, scores = Band.from_fields(fields), shapes.reshape(last.operands[0], shape)
            except (TypeError, ValueError, AttributeError):
                raise refuse(last, f"has a {BAND} that no graph wrote") from None
        function = ScoreFunction(scores, self.first.result, self.steps, space[-1] * shape[-1], self.constants, shapes)

        def score(*arguments: ir.Value) -> list[ir.Value]:
            *position, total = arguments
            own = repositioned(list(map(Index, position)), (*space, shape[-1]), shape, shapes)
            result = convert(function.emit(own, total), total.type)
            return [_without_divisions(total, result)]

        return score, band


def _without_divisions(total: ir.Value, score: ir.Value) -> ir.Value:
    """Multiplies a product by the reciprocal of a constant that divides it. That errs less than the sum itself did."""
    for op in users(total):
        divisor = literal_of(op.rhs) if isinstance(op, arith.DivFOp) else None
        if divisor is not None and 1 / _MOST_DIVISOR <= abs(divisor) <= _MOST_DIVISOR:
            with before(op):
                scaled = arith.mulf(total, constant(total.type, 1 / divisor))
            op.result.replace_all_uses_with(scaled)
            score = scaled if score == op.result else score
            op.erase()
    return score


def _heads_and_group(loops: list[Loop]) -> list[Loop]:
    """Orders the loops, given innermost first, with one last along which the keys and values repeat."""
    size, strides = loops[0] if loops else _ONCE
    is_group = bool(loops) and isinstance(size, int) and size <= _LARGEST_GROUP and strides[:2] == [0, 0]
    return [*reversed(loops), *[_ONCE] * (not is_group)]
