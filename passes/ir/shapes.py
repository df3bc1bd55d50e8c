"""Symbolic shapes for a function on tensors, and the reshapes between them.

MLIR's `?` says that a size is dynamic but not which. This analysis gives each a name, and learns
from the ops which names are one and the same.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from ..core import sizes
from ..core.errors import Error
from ..core.integers import ceildiv
from ..core.size_facts import SizeFacts
from ..core.sizes import Dynamic, Shape, Size, check_shape, derived, difference, factors, names_in, product, quotient
from . import structured
from .annotations import argument_notes, noted_shape
from .attributes import integers
from .index import Index, dim
from .mlir import DYNAMIC, arith, func, ir, linalg, name_of, refuse, scf, tensor, terminator
from .reshapes import cast_tensor, collapse, expand, grouping, is_reshape, tensor_type
from .scalars import element_of
from .structured import axes_of, blocked, copy, empty, indexing_maps, is_structured, projection, results_of

_ALGEBRA = "sizes must be the arguments' own, products or exact quotients of them, or those plus or over a number"


class Shapes:
    def __init__(self, function: func.FuncOp) -> None:
        self._arguments = list(function.arguments)
        self._shapes: dict[ir.Value, Shape] = {}
        self._indices: dict[ir.Value, Size] = {}
        self._counters: dict[ir.Value, tuple[int, Size]] = {}  # the least value of each, and how many it takes
        self._seen: dict[object, Any] = {}  # a model repeats its layers, so most questions have been asked before
        self.facts, self._visited = SizeFacts(), function
        try:
            self._name_arguments(function)
            self._visit_all(function.entry_block)
            self._visited = function
            self._sources = sizes.sources(self.of(argument) for argument in self._arguments)
        except Error as error:
            raise refuse(self._visited, f"cannot be compiled: {error}") from None

    def of(self, value: ir.Value) -> Shape:
        if (shape := self._shapes.get(value)) is None and not isinstance(value.type, ir.ShapedType):
            return ()
        return tuple(map(self.facts.simplest, self._shapes[value] if shape is None else shape))

    def loops(self, op: ir.OpView) -> Shape:
        """Returns the extent of each loop of a structured op."""
        if (key := (linalg.get_indexing_maps(op.operation), *(self.of(each) for each in op.operands))) in self._seen:
            return tuple(self.facts.simplest(each) for each in self._seen[key])
        maps, extents = indexing_maps(op), dict[int, Size]()
        for operand, map in zip(op.operands, maps, strict=True):
            for axis, size in zip(axes_of(map), self.of(operand), strict=True):
                if axis is not None:
                    self.facts.equate(extents.setdefault(axis, size), size)
        loops = self._seen[key] = tuple(self.facts.simplest(extents[axis]) for axis in range(maps[0].n_dims))
        for operand, map in zip(op.operands, maps, strict=True):
            for block, size in zip([blocked(each) for each in results_of(map)], self.of(operand), strict=True):
                if block is not None:
                    if not isinstance(extent := loops[block.loop], int):
                        raise Error(f"it divides the size {extent} into blocks, so that size must be static")
                    self.facts.equate(size, ceildiv(extent, block.size))
        return loops

    def size(self, index: Index) -> Size:
        """Returns what an index that was in the function stands for."""
        return self._size(index.value) if index.static is None else index.static

    def index(self, size: Size) -> Index:
        """Emits the computation of `size` from the function's arguments."""
        return sizes.evaluate(size, {name: self._named(name) for name in names_in(size)}, Index)

    def _named(self, name: str) -> Index:
        """Reads a size once, at the top. Upstream's bufferization is quadratic in the uses of a tensor."""
        if name not in self._seen:
            (position, axis, factor), block = self._sources[name], self._arguments[0].owner
            with ir.InsertionPoint(next((op for op in block if not isinstance(op, arith.ConstantOp)), block)):
                self._seen[name] = dim(self._arguments[position], axis) // factor
        return self._seen[name]

    def empty(self, shape: Shape, element: ir.Type) -> ir.Value:
        return self.record(empty([self.index(size) for size in shape], element), shape)

    def copy(self, source: ir.Value, axes: Sequence[int | None], shape: Shape) -> ir.Value:
        """Emits a transpose or a broadcast: axis i of `source` is axis `axes[i]` of the copy."""
        maps = [projection(len(shape), axes), ir.AffineMap.get_identity(len(shape))]
        return self.record(copy(source, self.empty(shape, element_of(source)), maps), shape)

    def turn_operand(self, op: ir.OpView, position: int, order: Sequence[int]) -> None:
        """Makes a generic read a transposed copy of an operand, whose axes are the old ones in `order`."""
        source, maps = op.operands[position], indexing_maps(op)
        places = [order.index(axis) for axis in range(len(order))]
        op.operands[position] = self.copy(source, places, tuple(self.of(source)[axis] for axis in order))
        maps[position] = ir.AffineMap.get(maps[position].n_dims, 0, [maps[position].results[axis] for axis in order])
        op.attributes["indexing_maps"] = structured.maps_attribute(maps)

    def record(self, value: ir.Value, shape: Shape) -> ir.Value:
        """Notes the shape of a value that the caller has built."""
        self._shapes[value] = shape
        return value

    def reshape(self, value: ir.Value, shape: Shape) -> ir.Value:
        """Gives `value` that shape, with its elements in the same order and exactly the type that this implies."""
        while self.of(value) != shape and is_reshape(value.owner):
            value = value.owner.operands[0]
        source = self.of(value)
        value = self.record(cast_tensor(value, tensor_type(source, element_of(value))), source)
        if source == shape:
            return value
        if (groups := grouping(source, shape)) is not None:
            return self.record(collapse(value, groups), shape)
        if (groups := grouping(shape, source)) is None:
            value = self.record(collapse(value, [range(len(source))]), (product(source),))
            groups = [range(len(shape))]
        return self.record(expand(value, groups, [self.index(size) for size in shape]), shape)

    def _name_arguments(self, function: func.FuncOp) -> None:
        given = [noted_shape(notes) for notes in argument_notes(function)]
        for size in itertools.chain.from_iterable(filter(None, given)):
            self.facts.introduce(names_in(size))
        unused = (name for number in itertools.count() if (name := f"d{number}") not in self.facts.ages)
        for argument, shape in zip(self._arguments, given, strict=True):
            if not isinstance(argument.type, ir.ShapedType):
                continue
            if not isinstance(argument.type, ir.RankedTensorType):
                raise Error(f"it takes {argument.type}; expected ranked tensors")
            if shape is None:
                shape = tuple(self._new_name(next(unused)) if size == DYNAMIC else size for size in argument.type.shape)
            if len(shape) != argument.type.rank:
                raise Error(f"gemmc.shape {sizes.spell(shape)} does not fit {argument.type}")
            self._define(argument, shape)

    def _new_name(self, name: str) -> Dynamic:
        self.facts.introduce([name])
        return Dynamic(1, (name,))

    def _define(self, value: ir.Value, shape: Sequence[Size]) -> None:
        self._shapes[value] = tuple(shape)
        if self._seen.setdefault((value.type, *shape), value) is value:
            for size, declared in zip(shape, value.type.shape, strict=True):
                self.facts.require_defined(size)
                self.facts.equate(size, size if declared == DYNAMIC else declared)
            check_shape(self.of(value))

    def _visit_all(self, block: ir.Block) -> None:
        for self._visited in block.operations:
            self._visit(self._visited)

    def _visit(self, op: ir.OpView) -> None:
        if (has_loops := is_structured(op)) or name_of(op).startswith("gemmc."):  # both write into their last operands
            if has_loops:
                self.loops(op)
            for result, destination in zip(op.results, op.operands[-len(op.results) :], strict=False):
                self._define(result, self.of(destination))
        elif isinstance(op, tensor.EmptyOp | tensor.SplatOp):
            self._define(op.result, self._mixed(op.result.type.shape, op.dynamicSizes))
        elif isinstance(op, tensor.CastOp):
            self._define(op.result, self.of(op.source))
        elif isinstance(op, tensor.CollapseShapeOp):
            source = self.of(op.src)
            self._define(op.result, [product(source[axis] for axis in integers(group)) for group in op.reassociation])
        elif isinstance(op, tensor.ExpandShapeOp):
            shape = self._mixed(integers(op.static_output_shape), op.output_shape)
            for size, group in zip(self.of(op.src), op.reassociation, strict=True):
                self.facts.equate(size, product(shape[axis] for axis in integers(group)))
            self._define(op.result, shape)
        elif isinstance(op, arith.ConstantOp) and isinstance(op.result.type, ir.RankedTensorType):
            self._define(op.result, op.result.type.shape)
        elif isinstance(op, tensor.PadOp):
            margins = (self._mixed(integers(op.static_low), op.low), self._mixed(integers(op.static_high), op.high))
            by_axis = zip(self.of(op.source), *margins, strict=True)
            self._define(op.result, [_sum(_sum(size, low), high) for size, low, high in by_axis])
        elif isinstance(op, tensor.ExtractSliceOp):
            self._define(op.result, self._slice(op, op.source, op.result))
        elif isinstance(op, tensor.InsertSliceOp):
            self._equate_all(self.of(op.source), self._slice(op, op.dest, op.source))
            self._define(op.result, self.of(op.dest))
        elif isinstance(op, scf.ForOp):
            self._visit_loop(op)
        elif isinstance(op, arith.SubIOp) and (counter := self._counted_down(op)):
            self._counters[op.result] = counter
        elif len(op.results) == 1 and isinstance(op.result.type, ir.IndexType):
            self._indices[op.result] = self._evaluate(op)
        elif any(isinstance(result.type, ir.ShapedType) for result in op.results):
            raise Error("its shape does not follow from the function's arguments")

    def _equate_all(self, left: Shape, right: Shape) -> None:
        for one, other in zip(left, right, strict=True):
            self.facts.equate(one, other)

    def _visit_loop(self, op: scf.ForOp) -> None:
        if (self._size(op.lowerBound), self._size(op.step)) != (0, 1):
            raise Error("a loop must count from 0 in steps of 1")
        self._counters[op.induction_variable] = 0, self._size(op.upperBound)
        for start, carried in zip(op.initArgs, op.inner_iter_args, strict=True):
            self._define(carried, self.of(start))
        self._visit_all(op.body)
        for start, last, result in zip(op.initArgs, terminator(op).operands, op.results, strict=True):
            self._equate_all(self.of(start), self.of(last))
            self._define(result, self.of(start))

    def _counted_down(self, op: arith.SubIOp) -> tuple[int, Size] | None:
        """Recognizes `count - counter - 1`, at which a loop that runs backwards reads."""
        if op.rhs in self._counters and self._counters[op.rhs] == (0, self._size(op.lhs)):
            return 1, self._size(op.lhs)
        if op.lhs in self._counters and self._counters[op.lhs][0] == self._size(op.rhs):
            return 0, self._counters[op.lhs][1]
        return None

    def _slice(self, op: ir.OpView, whole: ir.Value, part: ir.Value) -> Shape:
        """Returns the shape of `part`, once it is shown to lie inside `whole`."""
        shape, moving = self._mixed(integers(op.static_sizes), op.sizes), iter(op.offsets)
        for offset, size, extent in zip(integers(op.static_offsets), shape, self.of(whole), strict=True):
            if offset == DYNAMIC:
                least, count = self._counters.get(next(moving), (1, 0))
                is_inside = (least, self.facts.simplest(count), size) == (0, extent, 1)
            else:
                is_inside = (room := difference(extent, size)) is not None and 0 <= offset <= room
            if not is_inside:
                raise Error("a slice must be a fixed way from each end of an axis, or one index at a loop's counter")
        dropped = len(shape) - part.type.rank
        if set(integers(op.static_strides)) != {1} or dropped >= len(shape) or set(shape[:dropped]) - {1}:
            raise Error("a slice must have strides of 1, and may drop only its leading axes")
        return shape[dropped:]

    def _evaluate(self, op: ir.OpView) -> Size:
        if isinstance(op, arith.ConstantOp):
            return int(op.value.value)
        if isinstance(op, tensor.DimOp):
            axis, shape = self._size(op.index), self.of(op.source)
            if isinstance(axis, int) and 0 <= axis < len(shape):
                return shape[axis]
        elif isinstance(op, arith.MulIOp):
            size = self._size(op.lhs) * self._size(op.rhs)
            check_shape((factors(size)[0] or 1, *(1 for _ in factors(size)[1])))
            return size
        elif isinstance(op, arith.AddIOp):
            return _sum(self._size(op.lhs), self._size(op.rhs))
        elif isinstance(op, arith.SubIOp) and isinstance(less := self._size(op.rhs), int):
            self.facts.require(self._size(op.lhs), less)
            return derived(self._size(op.lhs), -less)
        elif isinstance(op, arith.DivUIOp | arith.DivSIOp):
            dividend, divisor = self._size(op.lhs), self._size(op.rhs)
            if (exact := quotient(dividend, divisor)) is not None:
                return exact
            if isinstance(divisor, int) and divisor > 0:
                return derived(dividend, 0, divisor)
        raise Error(_ALGEBRA)

    def _size(self, value: ir.Value) -> Size:
        if value not in self._indices:
            raise Error("a size must come from the shapes of the arguments")
        return self.facts.simplest(self._indices[value])

    def _mixed(self, static: Sequence[int], dynamic: Sequence[ir.Value]) -> Shape:
        operands = iter(dynamic)
        return tuple(self._size(next(operands)) if size == DYNAMIC else size for size in static)


def _sum(left: Size, right: Size) -> Size:
    size, number = sorted((left, right), key=lambda each: isinstance(each, int))
    if not isinstance(number, int):
        raise Error(_ALGEBRA)
    return derived(size, number)
