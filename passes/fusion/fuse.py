"""Merges elementwise ops into two-dimensional kernels; those behind a GEMM become its epilogue.

    %sums = gemmc.gemm(%x, %w)
    %3d   = tensor.expand_shape %sums                     %2d = gemmc.gemm(%x, %w, %bias)
    %b    = linalg.generic ins(%3d, %bias) { addf }  ->         epilogue { addf, maximumf }
    %y    = linalg.generic ins(%b) { maximumf }           %y  = tensor.expand_shape %2d

A kernel has a result for each value that is needed outside it. An operand that is not a whole
matrix, a row, a column or a scalar (a transpose; `[S, N]` against `[B * S, N]`) cannot be
described by an indexing map, so the body computes its index. So it does for a slice, which it reads where that lies.
A transpose that swaps two wide runs of axes stands alone, and keeps its map.

Upstream's elementwise fusion is not used: it would recompute producers inside the contraction,
and it moves reshapes by giving the contraction more loops, not fewer.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..core.sizes import Shape, Size, product, quotient
from ..dialect.base import Operand
from ..dialect.gemm import Gemm
from ..ir import mlir
from ..ir.base import Pass, erase_dead_ops, remark
from ..ir.index import Index, IndexLike
from ..ir.lookups import unravel
from ..ir.mlir import clone, find_all, func, functions, ir, linalg, refuse, tensor, users
from ..ir.ordering import blocks_of, operations_of, sink_early_readers
from ..ir.reshapes import behind_reshapes, cast_tensor, is_reshape
from ..ir.rows import works_by_rows
from ..ir.scalars import constant, element_of
from ..ir.shapes import Shapes
from ..ir.strided import Strided, read_in_body
from ..ir.structured import axes_of, counters, generic, indexing_maps, inline_body, is_blockwise, is_copy, projection
from .clusters import Cluster, Node, Use, clusters_in, is_fusable, varying_axes
from .transposes import Transpose

ROW, COLUMN = 0, 1


class Fuse(Pass):
    """Fuse elementwise ops with each other and into the epilogue of the contraction before them."""

    def run(self, module: ir.Module) -> None:
        erase_dead_ops(module)
        unfused = list(Gemm.all_in(module))
        for gemm in (gemm for gemm in unfused if gemm.epilogue or not len(gemm.op.results)):
            raise refuse(gemm.op, "is fused already")
        for function in functions(module):
            if find_all(function, tensor.ExtractSliceOp):
                _read_behind_slices(function, Shapes(function))
                erase_dead_ops(module)
            shapes = Shapes(function)
            clusters = [cluster for block in blocks_of(function) for cluster in clusters_in(block, shapes)]
            kernels = [Transpose.of(cluster, shapes) or _Merged(cluster, shapes, function) for cluster in clusters]
            for kernel in kernels:
                kernel.take_over()
            # A kernel stands where its last op stood, which may be after a reader of its first.
            for block in blocks_of(function):
                sink_early_readers(block)
        erase_dead_ops(module)
        for gemm in reversed(unfused):
            if not users(gemm.op.results[0]):
                gemm.op.erase()
        erase_dead_ops(module)


def _read_behind_slices(function: func.FuncOp, shapes: Shapes) -> None:
    pending, readers = find_all(function, tensor.ExtractSliceOp), dict[ir.OpView, None]()
    while pending:
        for op in (op for op in users(pending.pop().results[0]) if op not in readers):
            pending += [op] * (is_reshape(op) or is_copy(op))
            readers |= {op: None} if is_fusable(op) else {}
    # The last first, since each looks behind the copies before it.
    for op in [op for op in reversed(operations_of(function)) if op in readers]:
        tensors = ((at, each) for at, each in enumerate(op.inputs) if isinstance(each.type, ir.ShapedType))
        if sliced := [at for at, each in tensors if (view := Strided.of(each, shapes)).origin and not view.is_one_run]:
            read_in_body(op, sliced, shapes)


class _Merged:
    """One cluster as one op, built where the cluster's last op stands."""

    def __init__(self, cluster: Cluster, shapes: Shapes, function: func.FuncOp) -> None:
        self.cluster, self.shapes, self.function = cluster, shapes, function
        self.sums = cluster.gemm.op.results[0] if cluster.gemm else None
        self.nodes = [node for node in cluster.members if not cluster.gemm or node.op != cluster.gemm.op]
        self.own = {result for node in cluster.members for result in node.op.results}
        self.space = _matrix(cluster, shapes) if self.sums is None else shapes.of(self.sums)
        self.inputs: dict[tuple[ir.Value, tuple[int, ...]], ir.Value] = {}
        self.fetchers: dict[ir.Value, Callable[[], ir.Value]] = {}
        self.scalars: dict[ir.Value, ir.Value] = {}
        self.arguments: dict[tuple[ir.Value, tuple[int, ...]], ir.Value] = {}

        last = cluster.members[-1].op
        with ir.InsertionPoint.after(last), last.location:
            if self.sums is not None:
                self._input(self.sums, (ROW, COLUMN))  # the sums are always operand 0
            for node in self.nodes:
                self.fetchers.update({read.scalar: self._fetcher(node, read) for read in node.reads})
            outputs = [shapes.empty(self.space, element_of(value)) for value in cluster.outputs]
            inputs = [Operand(value, projection(2, axes)) for (_, axes), value in self.inputs.items()]
            if gemm := cluster.gemm:
                with gemm.op.location:
                    fused = replace(gemm, inputs=tuple(inputs[1:]), outputs=tuple(outputs), epilogue=self._body)
                    self.op = fused.emit()
            else:
                maps = [*(each.map for each in inputs), *[projection(2, [ROW, COLUMN])] * len(outputs)]
                tensors = [each.value for each in inputs]
                self.op = generic(tensors, outputs, maps, lambda *items: self._body(*counters(2), *items))
            self.results = [
                cast_tensor(shapes.reshape(shapes.record(result, self.space), shapes.of(old)), old.type)
                for result, old in zip(self.op.results, cluster.outputs, strict=True)
            ]

    def take_over(self) -> None:
        names = ", ".join(dict.fromkeys(mlir.source_name(node.op) for node in self.nodes))
        for old, new in zip(self.cluster.outputs, self.results, strict=True):
            old.replace_all_uses_with(new)
        if self.cluster.gemm is None:
            self.op.operation.location = ir.Location.name(names, self.op.location)
            return
        remark(self.cluster.gemm.id, "fused", names or "nothing")

    def _body(self, row: IndexLike, column: IndexLike, *arguments: ir.Value) -> list[ir.Value]:
        self.counters = Index(row), Index(column)
        self.arguments = dict(zip(self.inputs, arguments, strict=False))
        if self.sums is not None:
            self.scalars[self.sums] = arguments[0]
        for node in self.nodes:
            self.scalars.update({read.scalar: self.fetchers[read.scalar]() for read in node.reads})
            for outer in mlir.captured_values(node.op):
                if not isinstance(outer.type, ir.ShapedType | ir.IndexType):
                    self._inline(outer)
            yielded = inline_body(node.op, self.scalars, partial(self._loop_counter, node))
            self.scalars.update(zip(node.op.results, yielded, strict=True))
        return [self.scalars[value] for value in self.cluster.outputs]

    def _loop_counter(self, node: Node, loop: int) -> Index:
        """Returns where this iteration's element is along one of a node's own loops."""
        axis, sides = axes_of(indexing_maps(node.op)[-1]).index(loop), self._sides(node.shape)
        if node.shape[axis] == 1:
            return Index(0)
        if sides:
            counter, axes = next((self.counters[side], axes) for side, axes in sides.items() if axis in axes)
        else:
            counter = self.counters[ROW] * self.shapes.index(self.space[COLUMN]) + self.counters[COLUMN]
            axes = varying_axes(node.shape)
        return unravel(counter, [self.shapes.index(node.shape[each]) for each in axes])[axes.index(axis)]

    def _inline(self, scalar: ir.Value) -> ir.Value:
        """Recomputes in the body a scalar from outside it."""
        pending, needed = [scalar], set()
        while pending:
            value = pending.pop()
            if (
                value not in self.scalars
                and value not in needed
                and not isinstance(value.type, ir.ShapedType | ir.IndexType)
            ):
                needed.add(value)
                pending.extend(value.owner.operands)
        for op in operations_of(self.function) if len(needed) > 1 else [value.owner for value in needed]:
            if needed.intersection(op.results):
                clone(op, self.scalars)
        return self.scalars.get(scalar, scalar)

    def _fetcher(self, node: Node, read: Use) -> Callable[[], ir.Value]:
        """Prepares, outside the body, what the returned function needs to fetch the operand inside it."""
        root = behind_reshapes(read.source)
        if root in self.own:
            return lambda: self.scalars[root]
        if not isinstance(read.source.type, ir.ShapedType):
            return lambda: self._inline(read.source)
        if isinstance(root.owner, tensor.EmptyOp):
            return lambda: constant(read.scalar.type, 0)
        walked = [(axis, size) for axis, size in zip(read.axes, self.shapes.of(read.source), strict=True) if size != 1]
        sides = self._sides(node.shape)
        patterns = {(): [], (ROW, COLUMN): varying_axes(node.shape)} | {(side,): axes for side, axes in sides.items()}
        for loops, axes in patterns.items():
            if axes == [axis for axis, _ in walked]:
                return self._input(read.source, loops)
        return self._gather(node, read, sides)

    def _sides(self, shape: Shape) -> dict[int, list[int]]:
        """Divides the axes of `shape` into rows and columns, or returns nothing if an axis straddles the two."""
        varying = varying_axes(shape)
        for count in range(len(varying) + 1):
            if product(shape[axis] for axis in varying[:count]) == self.space[ROW]:
                return {ROW: varying[:count], COLUMN: varying[count:]}
        return {}

    def _input(self, source: ir.Value, loops: tuple[int, ...]) -> Callable[[], ir.Value]:
        key = (behind_reshapes(source), loops)
        if key not in self.inputs:
            self.inputs[key] = self.shapes.reshape(source, tuple(self.space[loop] for loop in loops))
        return lambda: self.arguments[key]

    def _gather(self, node: Node, read: Use, sides: dict[int, list[int]]) -> Callable[[], ir.Value]:
        shape = self.shapes.of(read.source)
        flat = self.shapes.reshape(read.source, (product(shape),))
        strides = [product(shape[axis + 1 :]) for axis in range(len(shape))]
        counters: dict[int | None, list[int]] = dict(sides.items()) or {None: varying_axes(node.shape)}
        columns = self.shapes.index(self.space[COLUMN])

        def extent(axes: list[int]) -> Size:
            return product(node.shape[axis] for axis in axes)

        # Neighbouring axes stay merged, so that a contiguous stretch is still seen to be one.
        terms: list[tuple[int | None, Index, Index | None, Index]] = []

        def add_term(side: int | None, step: Size, period: Size | None, stride: Size) -> None:
            """Splits one that counts through the whole matrix, if it can, so that no lane need divide."""
            if side is None and (rows := quotient(step, self.space[COLUMN])) is not None:
                side, step = ROW, rows
            elif side is None and period and quotient(self.space[COLUMN], step * period) is not None:
                side = COLUMN
            elif side is None and period and step == 1 and (rows := quotient(period, self.space[COLUMN])) is not None:
                add_term(ROW, 1, rows, stride * self.space[COLUMN])
                side, period = COLUMN, None
            index = self.shapes.index
            terms.append((side, index(step), None if period is None else index(period), index(stride)))

        walked = [position for position, size in enumerate(shape) if size != 1]
        while walked:
            run = [walked.pop(0)]
            if (first := read.axes[run[0]]) is None:
                continue
            side, axes = next((side, axes) for side, axes in counters.items() if first in axes)
            start = axes.index(first)
            while walked and [read.axes[walked[0]]] == axes[start + len(run) :][:1]:
                run.append(walked.pop(0))
            period = extent(axes[start : start + len(run)]) if start else None
            add_term(side, extent(axes[start + len(run) :]), period, strides[run[-1]])

        def fetch() -> ir.Value:
            row, column = self.counters
            position = Index(0)
            for side, step, period, stride in terms:
                counter = row * columns + column if side is None else (row, column)[side]
                position += (counter // step if period is None else counter // step % period) * stride
            return tensor.extract(flat, [position.value])

        return fetch


def _matrix(cluster: Cluster, shapes: Shapes) -> Shape:
    for node in cluster.members:
        if find_all(node.op, linalg.IndexOp) and len(node.shape) == 2:
            return node.shape  # so that what it looks up is still seen to be contiguous
    shape = cluster.members[-1].shape
    for reduced in (behind_reshapes(read.source) for node in cluster.members for read in node.reads):
        # It keeps the rows of the reduction before it, so that `tile-rows` can run the two together.
        if is_blockwise(reduced.owner) and works_by_rows(reduced.owner):
            rows = shapes.of(reduced)[0]
            for at in (at for at in range(len(shape) + 1) if product(shape[:at]) == rows):
                return rows, product(shape[at:])
    last = max(varying_axes(shape), default=0)
    return product(shape[:last]), product(shape[last:])
