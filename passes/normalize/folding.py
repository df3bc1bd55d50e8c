"""Folds the loops of any contraction into M, N, K and a batch, reading its operands in place where it can."""

from ..core.sizes import Shape, product
from ..dialect.base import K, M, N
from ..dialect.gemm import emit_product
from ..dialect.ops import Loops
from ..ir.mlir import ir
from ..ir.shapes import Shapes
from ..machine.encodings import Encoding
from ..machine.formats import FORMATS, Format
from .views import Order, View, extents_of

_LEAST_SIDE = 64  # of a product that fills the widest register tile


class Folding:
    def __init__(self, lhs: View, rhs: View, result: Order, loops: Shape, shapes: Shapes, is_constant: bool) -> None:
        """Sorts the loops. If the weights are constant, copying them costs a call nothing."""
        self.lhs, self.rhs, self.loops, self.shapes = lhs, rhs, loops, shapes
        rows = [loop for loop in result if loop not in rhs.order]
        columns = [loop for loop in result if loop not in lhs.order]
        depth = [loop for loop in lhs.order if loop not in result]
        is_one_matrix = _last_run(columns, result, result if is_constant else rhs.order) == columns
        runs = _last_run(rows, result, lhs.order), _last_run(columns, result, rhs.order)
        # The tiles of a blocked layout are too small to be products of their own, so they are copied together.
        are_tiles = runs[0] != rows and runs[1] != columns and any(map(self._is_short, runs))
        if len(rows + columns) < len(result) or not (is_one_matrix or are_tiles):
            rows, columns = runs
        batch = [loop for loop in result if loop not in rows + columns]
        # The old loops in each new one. Those of the batch are numbered below M.
        self.parts = {new: [old] for new, old in enumerate(batch, -len(batch))} | {M: rows, N: columns, K: depth}
        self.sums_axes = self._axes_in_place(result, M, N) or []
        if self.sums_axes[-1:] != [N]:
            self.sums_axes = [new for new in self.parts if new != K]

    def sums(self, formats: list[Format], accumulator: str, number: int) -> View:
        """Emits the GEMM."""
        (lhs, lhs_axes), (rhs, rhs_axes) = self._operand(self.lhs, M), self._operand(self.rhs, N)
        loops, sizes = Loops(*map(tuple, (lhs_axes, rhs_axes, self.sums_axes))), self._shape(list(self.parts))
        kinds = {"activations": formats[0], "encoding": Encoding(formats[1]), "accumulator": FORMATS[accumulator]}
        sums = emit_product(self.shapes, (lhs, rhs), loops, sizes, id=number, **kinds)
        return View(sums, self._order(self.sums_axes))

    def _operand(self, view: View, outer: int) -> tuple[ir.Value, list[int]]:
        source, axes = view.tensor, self._axes_in_place(view.order, outer, K)
        if axes is None:
            axes = [*(new for new, old in self.parts.items() if new < M and old[0] in view.order), outer, K]
            order, source = self._order(axes), self.shapes.reshape(source, extents_of(self.loops, view.order))
            source = self.shapes.copy(source, list(map(order.index, view.order)), extents_of(self.loops, order))
        return self.shapes.reshape(source, self._shape(axes)), axes

    def _axes_in_place(self, order: Order, outer: int, inner: int) -> list[int] | None:
        """Returns the new loops as they walk a tensor, if each is one axis of it and the last is no batch's."""
        present = [new for new, old in self.parts.items() if old and old[0] in order]
        axes = sorted(present, key=lambda new: order.index(self.parts[new][0]))
        if inner not in axes:
            axes.append(inner)
        if outer not in axes:
            axes.insert(axes.index(inner), outer)
        return axes if self._order(axes) == order and axes[-1] >= M else None

    def _is_short(self, run: Order) -> bool:
        return isinstance(size := product(extents_of(self.loops, run)), int) and size < _LEAST_SIDE

    def _order(self, axes: list[int]) -> Order:
        return [old for new in axes for old in self.parts[new]]

    def _shape(self, axes: list[int]) -> Shape:
        return tuple(product(extents_of(self.loops, self.parts[new])) for new in axes)


def _last_run(loops: Order, *orders: Order) -> Order:
    """Returns the longest end of `loops` that is unbroken in each of `orders`, and so can be one axis."""

    def is_unbroken(run: Order, order: Order) -> bool:
        return order[order.index(run[0]) :][: len(run)] == run

    ends = (loops[start:] for start in range(len(loops)))
    return next((run for run in ends if all(is_unbroken(run, order) for order in orders)), [])
