"""The elementwise ops that attention takes in, as functions of a position: those on its scores and on its queries."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache

from ..core.sizes import Shape, Size, factors, product, quotient
from ..ir.index import Index, values
from ..ir.lookups import ravel, unravel
from ..ir.mlir import arith, body_of, find_all, ir, math, tensor, users
from ..ir.reshapes import behind_reshapes, is_reshape
from ..ir.scalars import convert, element_of
from ..ir.shapes import Shapes
from ..ir.strided import Reader, Strided, reader_of
from ..ir.structured import (
    axes_of,
    indexing_maps,
    indices_at,
    inline_body,
    is_blockwise,
    is_elementwise,
)
from ..normalize.mark_untuned import why_untuned
from ..normalize.views import varying
from .softmax_pattern import in_order

MOST_STEPS = 64  # ops in one function
_MOST_PIECES = 4
_MOST_CONSTANT = 1 << 20  # elements of a bias that is kept, which L3 then holds beside the weights
_SLOW = math.LogOp, math.ExpOp, math.PowFOp, math.TanhOp, arith.FPToSIOp


def is_inlinable(op: object) -> bool:
    if not isinstance(op, ir.OpView) or not is_elementwise(op) or is_blockwise(op) or len(op.results) != 1:
        return False
    return indexing_maps(op)[-1].is_permutation and why_untuned(op) is None


def repositioned(position: Sequence[Index], source: Shape, target: Shape, shapes: Shapes) -> list[Index]:
    """Returns where an element is once its tensor has another shape. It divides only where axes are split."""
    walked = [(index, size) for index, size in zip(position, source, strict=True) if size != 1]
    axes, result = [axis for axis, size in enumerate(target) if size != 1], [Index(0)] * len(target)
    while axes:
        ends = ((i, j) for i in range(1, len(walked) + 1) for j in range(1, len(axes) + 1))
        i, j = next(
            (i, j) for i, j in ends if product(size for _, size in walked[:i]) == product(target[at] for at in axes[:j])
        )
        number = ravel([index for index, _ in walked[:i]], [shapes.index(size) for _, size in walked[:i]])
        for axis, index in zip(axes, unravel(number, [shapes.index(target[at]) for at in axes[:j]]), strict=False):
            result[axis] = index
        walked, axes = walked[i:], axes[j:]
    return result


class _Inliner(ABC):
    """A subclass says which tensors are computed where they are read."""

    def __init__(self, value: ir.Value, shapes: Shapes) -> None:
        """Emits what the function needs outside itself."""
        self.shapes, self.inlined, self.known = shapes, 0, dict[tuple[object, ...], ir.Value]()
        self.reader = cache(self.new_reader)
        self.read = self.reader(value, True)

    @abstractmethod
    def new_reader(self, value: ir.Value, is_aligned: bool) -> Reader:
        """`is_aligned` says that the value is walked as the function's result is, in whatever way matters to it."""

    def computing(self, value: ir.Value, follows: Callable[[ir.OpView, int], bool]) -> Reader:
        """Inlines the op that makes `value`. `follows` says which of its operands are aligned."""
        op, shapes, self.inlined = (root := behind_reshapes(value)).owner, self.shapes, self.inlined + 1
        maps, scalars = indexing_maps(op), list(body_of(op).arguments)
        readers = {at: self.reader(op.operands[at], follows(op, at)) for at, each in enumerate(scalars) if users(each)}

        def read(position: Sequence[Index]) -> ir.Value:
            own = repositioned(position, shapes.of(value), shapes.of(root), shapes)
            if (key := (op, *values(own))) not in self.known:
                loops = [own[axes_of(maps[-1]).index(loop)] for loop in range(maps[-1].n_dims)]
                elements = {scalars[at]: reader(indices_at(maps[at], loops)) for at, reader in readers.items()}
                [self.known[key]] = inline_body(op, elements, loops.__getitem__)
            return self.known[key]

        return read


class ScoreFunction(_Inliner):
    """Masks and biases that have a value for every query and key are computed in it too, and so are not stored.

    One that is transposed would take a gather for every score. It is stored, if that saves reading it so many times.
    So is what is slow to compute, if it is one matrix that the heads share, as T5's buckets are, or a small constant.
    """

    def __init__(
        self,
        scores: ir.Value,
        sums: ir.Value,
        steps: set[ir.OpView],
        area: Size,
        constants: set[ir.Value],
        shapes: Shapes,
    ) -> None:
        """`steps` lead from the product's `sums` to the scores. `area` is the queries times the keys."""
        self._sums, self._steps, self._area, self._count = sums, steps, area, product(shapes.of(scores))
        self._constants = constants
        super().__init__(scores, shapes)

    def emit(self, position: Sequence[Index], total: ir.Value) -> ir.Value:
        self._total = total
        return self.read(position)

    def new_reader(self, value: ir.Value, is_aligned: bool) -> Reader:
        op = (root := behind_reshapes(value)).owner
        if is_aligned and root == self._sums:
            return lambda _: convert(self._total, element_of(root))
        if is_aligned and isinstance(op, ir.OpView) and op in self._steps:
            return self.computing(value, lambda op, at: in_order(op, at, self.shapes))
        if is_inlinable(op) and self.inlined < MOST_STEPS:
            is_large = quotient(product(self.shapes.of(root)), self._area) is not None
            if is_large and self._is_better_stored(op):
                return Strided.whole(value, self.shapes).reader(self.shapes)
            if is_large or not any(isinstance(each.type, ir.ShapedType) for each in op.inputs):
                return self.computing(value, lambda *_: False)
        return reader_of(value, self.shapes)

    def _is_better_stored(self, op: ir.OpView) -> bool:
        size = product(self.shapes.of(op.result))
        if op.result in self._constants and isinstance(size, int) and size <= _MOST_CONSTANT:
            return _has_any(op, (*_SLOW, tensor.ExtractOp), set()) or _moves_last_axis(op, self.shapes)
        is_slow = size == self._area and _has_any(op, _SLOW, set())
        return size != self._count and (is_slow or _moves_last_axis(op, self.shapes))


class QueryFunction(_Inliner):
    """What only the queries need is computed as they are staged, a rotary embedding among it.

    If a row is a concatenation of equal pieces, the function gives an element of each at once.
    """

    def __init__(self, queries: ir.Value, has_rows: bool, shapes: Shapes) -> None:
        self._depth, self.pieces = shapes.of(queries)[-1] if has_rows else None, 1
        super().__init__(queries, shapes)

    def emit(self, position: Callable[[Index], Sequence[Index]], column: Index) -> list[ir.Value]:
        """Emits the element at `column` of each piece. `position` places an element of the whole row."""
        self._column, elements = column, []
        for piece in range(self.pieces):
            self._piece, start = piece, factors(self._depth or 0)[0] // self.pieces * piece
            elements.append(self.read(position(column + start)))
        return elements

    def new_reader(self, value: ir.Value, is_aligned: bool) -> Reader:
        root, shapes = value, self.shapes
        while len(users(root)) == 1 and is_reshape(root.owner):
            root = root.owner.operands[0]
        op, is_aligned = root.owner, is_aligned and shapes.of(root)[-1:] == (self._depth,)
        if len(users(root)) > 1 or self.inlined > MOST_STEPS:
            return reader_of(value, shapes)
        if is_inlinable(op):
            return self.computing(value, lambda op, at: is_aligned and _keeps_last_axis(op, at))
        if not (is_aligned and isinstance(op, tensor.ConcatOp) and self._takes_pieces(op)):
            return reader_of(value, shapes)
        self.pieces, readers = len(op.inputs), [self.reader(each, False) for each in op.inputs]

        def read(position: Sequence[Index]) -> ir.Value:
            *row, _ = repositioned(position, shapes.of(value), shapes.of(root), shapes)
            return readers[self._piece]([*row, self._column])

        return read

    def _takes_pieces(self, op: tensor.ConcatOp) -> bool:
        are_equal = len({self.shapes.of(each) for each in op.inputs}) == 1 and isinstance(self._depth, int)
        is_last = op.dim.value == op.result.type.rank - 1
        return are_equal and is_last and len(op.inputs) <= _MOST_PIECES and self.pieces in (1, len(op.inputs))


def _has_any(op: ir.OpView, kinds: tuple[type, ...], seen: set[ir.OpView]) -> bool:
    """Whether the body of an op, or of one that would be inlined with it, has one of those."""
    if not is_inlinable(op) or op in seen or len(seen) > MOST_STEPS:
        return False
    seen.add(op)
    return bool(find_all(op, *kinds)) or any(_has_any(behind_reshapes(each).owner, kinds, seen) for each in op.inputs)


def _moves_last_axis(op: ir.OpView, shapes: Shapes) -> bool:
    """Whether neighbours in a row of the result come from different rows of an operand."""
    *read, written = (varying(shapes.loops(op), map) for map in indexing_maps(op))
    return any(loop in each[:-1] for loop in written[-1:] for each in read)


def _keeps_last_axis(op: ir.OpView, position: int) -> bool:
    maps = indexing_maps(op)
    return axes_of(maps[position])[-1:] == axes_of(maps[-1])[-1:]
