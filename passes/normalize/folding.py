"""Folds the loops of any contraction into M, N, K and a batch, reading its operands in place where it can."""

from ..core.sizes import Shape, product
from ..dialect.gemm import K, M, N, contract
from ..ir.mlir import ir
from ..ir.scalars import type_of
from ..ir.shapes import Shapes
from ..ir.structured import projection, zeros
from ..machine.formats import Format
from .views import Loops, View, extents_of


class Folding:
    def __init__(self, lhs: View, rhs: View, result: Loops, loops: Shape, shapes: Shapes, is_constant: bool) -> None:
        """`is_constant` speaks of the weights: copying those costs a call nothing."""
        self.lhs, self.rhs, self.loops, self.shapes = lhs, rhs, loops, shapes
        rows = [loop for loop in result if loop not in rhs.order]
        columns = [loop for loop in result if loop not in lhs.order]
        depth = [loop for loop in lhs.order if loop not in result]
        is_one_matrix = _last_run(columns, result, result if is_constant else rhs.order) == columns
        if not is_one_matrix or len(rows + columns) < len(result):
            rows, columns = _last_run(rows, result, lhs.order), _last_run(columns, result, rhs.order)
        batch = [loop for loop in result if loop not in rows + columns]
        # The old loops in each new one. Those of the batch are numbered below M.
        self.parts = {new: [old] for new, old in enumerate(batch, -len(batch))} | {M: rows, N: columns, K: depth}
        self.sums_axes = self._axes_in_place(result, M, N) or []
        if self.sums_axes[-1:] != [N]:
            self.sums_axes = [new for new in self.parts if new != K]

    def sums(self, formats: list[Format], accumulator: str) -> tuple[ir.OpView, View]:
        (lhs, lhs_axes), (rhs, rhs_axes) = self._operand(self.lhs, M), self._operand(self.rhs, N)
        shape, rank = self._shape(self.sums_axes), len(self.parts)
        maps = [projection(rank, [new + rank - 3 for new in axes]) for axes in (lhs_axes, rhs_axes, self.sums_axes)]
        op = contract([lhs, rhs, zeros(self.shapes.empty(shape, type_of(accumulator)))], maps, formats)
        return op, View(self.shapes.record(op.result, shape), self._order(self.sums_axes))

    def _operand(self, view: View, outer: int) -> tuple[ir.Value, list[int]]:
        source, axes = view.tensor, self._axes_in_place(view.order, outer, K)
        if axes is None:
            axes = [*(new for new, old in self.parts.items() if new < M and old[0] in view.order), outer, K]
            order, source = self._order(axes), self.shapes.reshape(source, extents_of(self.loops, view.order))
            source = self.shapes.copy(source, list(map(order.index, view.order)), extents_of(self.loops, order))
        return self.shapes.reshape(source, self._shape(axes)), axes

    def _axes_in_place(self, order: Loops, outer: int, inner: int) -> list[int] | None:
        """The new loops as they walk a tensor, if each is one axis of it and the last is no batch's."""
        present = [new for new, old in self.parts.items() if old and old[0] in order]
        axes = sorted(present, key=lambda new: order.index(self.parts[new][0]))
        if inner not in axes:
            axes.append(inner)
        if outer not in axes:
            axes.insert(axes.index(inner), outer)
        return axes if self._order(axes) == order and axes[-1] >= M else None

    def _order(self, axes: list[int]) -> Loops:
        return [old for new in axes for old in self.parts[new]]

    def _shape(self, axes: list[int]) -> Shape:
        return tuple(product(extents_of(self.loops, self.parts[new])) for new in axes)


def _last_run(loops: Loops, *orders: Loops) -> Loops:
    """The longest end of `loops` that is unbroken in each of `orders`, and so can be one axis."""

    def is_unbroken(run: Loops, order: Loops) -> bool:
        return order[order.index(run[0]) :][: len(run)] == run

    ends = (loops[start:] for start in range(len(loops)))
    return next((run for run in ends if all(is_unbroken(run, order) for order in orders)), [])
